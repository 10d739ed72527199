//! A node whose peers know it by another address than its own.

use std::net::IpAddr;

use anyhow::ensure;
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Cluster, PATIENCE, Way, peer, wait_for_ping};
use overlay_tests::{
    Connection, Datapath, EchoServer, Family, Member, NIC, NodeSpec, Offloads, Protocol, Stack,
    Vtep, assert_mesh, ping, wait_for, wait_until,
};
use serde_json::json;

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// cedar announces `public`, and traffic with it takes each node's own datapath.
#[track_caller]
fn assert_known_as(
    cluster: &Cluster,
    pair: [&Member; 2],
    datapaths: [Datapath; 2],
    public: IpAddr,
) {
    let family = Family::of(public);
    wait_for("cedar's announcement", PATIENCE, || {
        let announced = Vtep::announced(&cluster.plane.get("node/cedar"), family)?.address;
        ensure!(announced == public, "it is {announced}");
        Ok(())
    });
    // Until then a ping may pass by the old address, or by the kernel path.
    wait_for("the peer's new address", PATIENCE, || {
        let row = peer(&pair[0].node, "cedar").to_string();
        ensure!(row.contains(&format!("\"{public}\"")), "{row}");
        Ok(())
    });
    wait_for_ping(pair[0], pair[1]);
    assert_way(pair, datapaths, family, Way::Tunnel);
    for (from, to) in [(pair[0], pair[1]), (pair[1], pair[0])] {
        ping(&from.node, to.pod.using(family).address).unwrap();
    }
}

fn annotate(cluster: &Cluster, key: &str, value: IpAddr) {
    let key = format!("flannel.alpha.coreos.com/{key}");
    let patch = json!({ "metadata": { "annotations": { key: value } } });
    cluster.plane.patch("node/cedar", &patch);
}

#[test]
fn n1_the_external_and_the_local_address_both_change_live() {
    const FLAGS: [&str; 2] = ["--advertise-external-ip", "--direct-routing"];
    let cluster = Cluster::borrow();
    let alder = cluster.join_with(&NodeSpec::alder(), Tc, &FLAGS);
    let cedar = cluster.join_with(&NodeSpec::cedar(), Tc, &FLAGS);
    let set_addresses = |local: IpAddr, public: IpAddr| {
        let addresses = json!([
            { "type": "InternalIP", "address": local },
            { "type": "ExternalIP", "address": public },
        ]);
        (cluster.plane).patch_status("node/cedar", &json!({ "addresses": addresses }));
    };
    let assert_known_as = |public| assert_known_as(&cluster, [&alder, &cedar], [Tc; 2], public);
    let [first, second, third] = ["203.0.113.13", "203.0.113.14", "203.0.113.15"].map(address);

    let wait_for_offer = |is_offered: bool| {
        wait_until(
            &format!("direct routing to be offered: {is_offered}"),
            PATIENCE,
            || {
                let annotations = &cluster.plane.get("node/cedar")["metadata"]["annotations"];
                annotations.get("overlay.internal/direct-routing").is_some() == is_offered
            },
        );
    };
    wait_for_offer(true);

    cluster.fabric.translate(&cedar.node, first);
    set_addresses(cedar.node.address, first);
    assert_known_as(first);
    // Peers on the translator's link would send it bare pod packets.
    wait_for_offer(false);
    assert_mesh(&[&alder.pod, &cedar.pod]);
    let server = EchoServer::start(&alder.pod, 0);
    let connection = Connection::open(Protocol::Tcp, &cedar.pod, server.address).unwrap();

    // Until the Node says so, the new address is a stranger's.
    cluster.fabric.translate(&cedar.node, second);
    let refused = alder.node.status().packets("unknown_node");
    let flow = Connection::open(Protocol::Udp, &cedar.pod, server.address).unwrap();
    flow.socket.send(b"too early").unwrap();
    wait_until("alder to refuse the new address", PATIENCE, || {
        alder.node.status().packets("unknown_node") > refused
    });
    set_addresses(cedar.node.address, second);
    assert_known_as(second);

    let moved = cedar.node.with_address(address("198.51.100.23"));
    moved.sh(&format!("ip -4 address flush dev {NIC}"));
    cluster.fabric.add_address(&moved, moved.address);
    cluster.fabric.translate(&moved, second);
    set_addresses(moved.address, second);
    assert_known_as(second);

    cluster.fabric.translate(&moved, third);
    annotate(&cluster, "public-ip-overwrite", third);
    assert_known_as(third);
    connection.echo(100_000).unwrap();
    connection.close().unwrap();
}

#[test]
fn flags_and_annotations_give_the_public_address_of_each_family() {
    let cluster = Cluster::borrow();
    let dual = |spec: NodeSpec| spec.with_stack(Stack::DUAL);
    let mut alder = cluster.join(&dual(NodeSpec::alder()), Kernel);
    let public = ["203.0.113.13", "2001:db8:99::13"];
    let flags = ["--public-ip", public[0], "--public-ipv6", public[1]];
    let cedar = cluster.join_with(&dual(NodeSpec::cedar()), Xdp, &flags);
    for family in [V4, V6] {
        let public = address(family.pick(public[0], public[1]));
        cluster.fabric.translate(&cedar.node.using(family), public);
    }
    // The NAT must leave valid checksums, and a zero one alone.
    alder.node.set_offloads(Offloads::Off);
    cedar.node.set_offloads(Offloads::Off);
    for public in public {
        assert_known_as(&cluster, [&alder, &cedar], [Kernel, Xdp], address(public));
    }

    alder.agent.switch_to(Tc);
    let next = address("2001:db8:99::14");
    cluster.fabric.translate(&cedar.node.using(V6), next);
    annotate(&cluster, "public-ipv6-overwrite", next);
    assert_known_as(&cluster, [&alder, &cedar], [Tc, Xdp], next);
}
