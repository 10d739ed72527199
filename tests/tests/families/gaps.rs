//! Nodes that do not have the same families.

use overlay_tests::Datapath::Tc;
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{
    Cluster, PATIENCE, Streams, Way, assert_mentions, peer, wait_for_peer, wait_for_ping,
};
use overlay_tests::{
    Connection, EchoServer, Network, Node, NodeSpec, Protocol, Stack, assert_mesh, ping, wait_until,
};
use serde_json::{Value, json};

/// Each problem's code, and the peer that it is about.
fn problems(node: &Node) -> Value {
    let status: Value = node.overlayctl_json("status");
    let problems = status["problems"].as_array().unwrap().iter();
    (problems.map(|problem| json!([problem["code"], problem["peer"]]))).collect()
}

#[test]
fn n2_each_family_works_where_both_ends_have_it_in_whatever_order() {
    let ipv6_first = Stack {
        underlay: &[V6, V4],
        pods: &[V6, V4],
    };
    let network = Network::start_with([ipv6_first, Stack::IPV4, Stack::DUAL], [Tc; 3], &[]);
    let [alder, birch, cedar] = &network.members;
    assert_mesh(&[&alder.pod.using(V4), &birch.pod, &cedar.pod.using(V4)]);
    assert_way([alder, birch], [Tc; 2], V4, Way::Tunnel);
    assert_way([alder, cedar], [Tc; 2], V6, Way::Tunnel);

    for node in [&alder.node, &cedar.node] {
        assert!(node.status().ready);
        assert_eq!(problems(node), json!([["FamilyMissing", "birch"]]));
        let row = peer(node, "birch");
        assert_eq!(row["state"], "routed");
        assert_mentions(&row["problem"].to_string(), &["no IPv6", "IPv4 only"]);
    }
    assert_eq!(problems(&birch.node), json!([]));
}

#[test]
fn pods_with_no_family_in_common_are_named() {
    let network = Network::start_with([Stack::IPV4, Stack::IPV6.over(&[V4])], [Tc; 2], &[]);
    let [alder, birch] = &network.members;
    for (node, other) in [(&alder.node, "birch"), (&birch.node, "alder")] {
        assert!(node.status().ready);
        assert_eq!(problems(node), json!([["FamilyMissing", other]]));
        assert_eq!(peer(node, other)["state"], "skipped");
    }
}

#[test]
fn nodes_with_no_underlay_in_common_are_named_until_one_gains_an_address() {
    let cluster = Cluster::borrow();
    let specs = NodeSpec::standard([Stack::DUAL.over(&[V4]), Stack::DUAL.over(&[V6])]);
    let [alder, birch] = specs.each_ref().map(|spec| cluster.join(spec, Tc));
    for (node, other) in [(&alder.node, "birch"), (&birch.node, "alder")] {
        wait_for_peer(node, other, "state", "skipped");
        assert!(node.status().ready);
        assert_eq!(problems(node), json!([["NoCommonUnderlay", other]]));
    }
    assert!(ping(&alder.pod, birch.pod.using(V4).address).is_err());

    let dual = NodeSpec::birch().with_stack(Stack::DUAL);
    cluster.fabric.add_address(&birch.node, dual.address);
    (cluster.plane).patch_status("node/birch", &dual.to_json()["status"]);
    wait_for_peer(&alder.node, "birch", "state", "routed");
    wait_for_peer(&birch.node, "alder", "state", "routed");
    wait_for_ping(&alder, &birch);
    for family in [V4, V6] {
        assert_way([&alder, &birch], [Tc; 2], family, Way::Tunnel);
    }
    assert_eq!(problems(&alder.node), json!([]));
}

#[test]
fn n2_turning_dual_stack_on_disturbs_no_running_pod() {
    let before = Stack::IPV4.over(&[V4, V6]);
    let mut network = Network::start_with([before; 2], [Tc; 2], &[]);
    let [alder, birch] = &mut network.members;
    let server = EchoServer::start(&birch.pod, 0);
    let connection = Connection::open(Protocol::Tcp, &alder.pod, server.address).unwrap();
    let streams = Streams::between(&[(&alder.pod, &birch.pod)]);

    let specs = NodeSpec::standard([Stack::DUAL; 2]);
    for node in [&alder.node, &birch.node] {
        node.write_nodes_file(specs.iter().map(NodeSpec::to_json));
        wait_until("the IPv6 range", PATIENCE, || {
            node.overlayctl(&["status"]).contains("fd71:")
        });
    }
    connection.echo(1_000_000).unwrap();
    streams.assert_lossless();

    let old = [&mut *alder, birch].map(|member| {
        let new = member.node.add_pod("new");
        std::mem::replace(&mut member.pod, new)
    });
    let [alder, birch] = &network.members;
    for family in [V4, V6] {
        assert_way([alder, birch], [Tc; 2], family, Way::Tunnel);
    }
    assert_mesh(&[&old[0], &birch.pod]);
}
