//! How nodes get their ranges, and pods their addresses, in two families.

use ipnetwork::IpNetwork;
use overlay_tests::Datapath::Tc;
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Cluster, Way, wait_for_ping};
use overlay_tests::{
    Agent, EchoServer, Fabric, Family, Network, NodeSpec, PodSpec, Protocol, Stack, seen_as,
};
use serde_json::{Value, json};

#[test]
fn a_new_pod_has_both_addresses_at_once_and_gives_both_back() {
    let network = Network::start_with([Stack::DUAL; 2], [Tc; 2], &[]);
    let [alder, birch] = &network.members;
    let visitor = network.fabric.add_dual_stack_visitor().twin(V6);
    let servers = [&birch.pod.using(V6), &visitor].map(|host| EchoServer::start(host, 0));

    let pod = alder.node.add_pod("new");
    assert_eq!(pod.sh("ip address show scope global tentative"), "");
    let own = EchoServer::start(&pod.using(V6), 0);
    seen_as(Protocol::Udp, &birch.pod, own.address).unwrap();
    seen_as(Protocol::Udp, &alder.node, own.address).unwrap();
    for server in &servers {
        seen_as(Protocol::Udp, &pod, server.address).unwrap();
    }
    let routes = pod.json("ip -6 -j route show default");
    assert_eq!(routes[0]["gateway"], "fe80::1");
    for family in Family::BOTH {
        let range = alder.node.spec.pod_cidr_in(family).unwrap();
        assert!(range.contains(pod.using(family).address));
    }

    pod.check().unwrap();
    let address = pod.using(V6).address;
    alder.node.sh(&format!(
        "ip route get {address} | grep -q {}",
        pod.host_device()
    ));
    pod.sh("ip -6 address flush dev eth0 scope global");
    assert!(pod.check().is_err());
    pod.delete().unwrap();
    let left = alder.node.sh("ip route; ip -6 route") + &alder.node.overlayctl(&["pods"]);
    for address in pod.addresses() {
        assert!(
            !left.contains(&format!("{address} ")),
            "{address} in {left}"
        );
    }
}

#[test]
fn a_pod_that_gets_no_address_in_one_family_keeps_none_in_the_other() {
    let fabric = Fabric::new();
    let mut spec = NodeSpec::alder().with_stack(Stack::DUAL);
    spec.pod_cidrs[1] = "fd71:0:0:1::/125".parse().unwrap();
    let node = fabric.add_node(&spec);
    let _agent = Agent::start_on_nodes_file(&node, &[spec], Tc);
    let status = || node.overlayctl_json::<Value>("status");
    let capacity = status()["pod_capacity"].as_u64().unwrap();
    assert!((5..=7).contains(&capacity), "{capacity}");
    let pods = Vec::from_iter((0..capacity).map(|_| node.add_pod("pod")));
    let add = || node.try_add_pod(PodSpec::new("late"));
    let refusal = add().err().expect("the range is full").to_string();
    assert!(refusal.contains("fd71:0:0:1::/125"), "{refusal}");
    assert_eq!(status()["pods"], json!(capacity));

    pods[0].delete().unwrap();
    assert_eq!(add().unwrap().using(V6).address, pods[0].using(V6).address);
}

#[test]
fn nodes_claim_a_block_from_each_pool() {
    let cluster = Cluster::borrow();
    let pools = ["10.73.0.0/16", "fd73::/48"];
    let flags = [
        "--subnet-source=allocate",
        "--pod-network",
        pools[1],
        "--pod-network",
        pools[0],
    ];
    cluster.plane.install_crds();
    let [alder, cedar] = [NodeSpec::alder(), NodeSpec::cedar()].map(|spec| {
        let mut spec = spec.with_stack(Stack::DUAL);
        spec.pod_cidrs.clear();
        cluster.join_with(&spec, Tc, &flags)
    });
    wait_for_ping(&alder, &cedar);
    for (family, pool, prefix) in [(V4, pools[0], 24), (V6, pools[1], 64)] {
        let pool: IpNetwork = pool.parse().unwrap();
        let blocks = [&alder, &cedar].map(|member| {
            let status: Value = member.node.overlayctl_json("status");
            let mut blocks: Vec<IpNetwork> =
                serde_json::from_value(status["subnets"].clone()).unwrap();
            blocks.retain(|block| pool.contains(block.ip()));
            let [block] = blocks.try_into().expect("one block");
            assert!(block.prefix() == prefix && block.contains(member.pod.using(family).address));
            block
        });
        assert_ne!(blocks[0], blocks[1]);
        assert_way([&alder, &cedar], [Tc; 2], family, Way::Tunnel);
    }
    // Later tests' agents would take claims as a sign to allocate.
    drop([alder, cedar]);
    cluster.plane.kubectl(&["delete", "subnetclaims", "--all"]);
}
