//! Underlays whose drivers a build machine's kernel may lack.

use std::time::Instant;

use overlay_tests::Datapath::{self, Kernel, Tc, Xdp};
use overlay_tests::{Agent, Host, Member, NIC, Node, NodeSpec, ping, wait_for, wait_until};

use crate::site::{Carried, PATIENCE, assert_exchange, problem};

const SECOND_NIC: &str = "enp4s0f1";

/// Alder and birch, joined by two cables and with no address yet.
fn cabled_pair() -> [Node; 2] {
    let nodes = Node::back_to_back([&NodeSpec::alder(), &NodeSpec::birch()]);
    nodes[0].connect(SECOND_NIC, &nodes[1], SECOND_NIC);
    for node in &nodes {
        node.sh(&format!("ip -4 address flush dev {NIC}"));
    }
    nodes
}

fn start(nodes: [Node; 2], datapaths: [Datapath; 2]) -> [Member; 2] {
    let specs = nodes.each_ref().map(|node| node.spec.clone());
    [0, 1].map(|index| {
        let node = nodes[index].clone();
        let agent = Agent::start_on_nodes_file(&node, &specs, datapaths[index]);
        let pod = node.add_pod(["pa", "pb"][index]);
        Member { pod, agent, node }
    })
}

/// The last octet of the node's address, which it has on every other network too.
fn number(node: &Node) -> u8 {
    if node.name() == "alder" { 11 } else { 12 }
}

fn ip(node: &Node, commands: &str) {
    node.sh(&format!("ip -batch - <<EOF\n{commands}\nEOF"));
}

fn add_vlan(node: &Node, id: u8, address: &str) {
    let commands = format!(
        "link add bond0.{id} up link bond0 type vlan id {id}
         address add {address}/24 dev bond0.{id}"
    );
    ip(node, &commands);
}

fn add_storage_vlan(node: &Node, id: u8) -> Host {
    let address = [172, 16, id, number(node)].into();
    let namespace = node.namespace.clone();
    let host = Host { namespace, address };
    add_vlan(node, id, &host.address.to_string());
    host
}

#[track_caller]
fn assert_fast_exchange(alder: &Member, birch: &Member) {
    wait_for("a ping", PATIENCE, || ping(&alder.pod, birch.pod.address));
    let nodes = [&alder.node, &birch.node];
    for carried in Carried::during(nodes, || assert_exchange(&alder.pod, &birch.pod)) {
        carried.assert_fast("decap");
    }
}

#[test]
#[ignore = "runs in the guests"]
fn a_vlan_on_a_bond_keeps_the_fast_path_and_its_storage_vlans() {
    let nodes = cabled_pair();
    for node in &nodes {
        let commands = format!(
            "link add bond0 up type bond mode active-backup miimon 100
             link set {NIC} down
             link set {SECOND_NIC} down
             link set {NIC} master bond0
             link set {SECOND_NIC} master bond0"
        );
        ip(node, &commands);
        add_vlan(node, 30, &node.address.to_string());
    }
    let early = nodes.each_ref().map(|node| add_storage_vlan(node, 40));
    let [alder, birch] = start(nodes, [Tc, Xdp]);

    let reason = problem(&birch.node, "XdpUnavailable");
    assert!(reason.contains("using TC on bond0.30"), "{reason}");
    assert_eq!(birch.node.status().datapath, Some(Tc));
    // A frame with no tag, or with two, would not reach the other end's bond0.30.
    assert_fast_exchange(&alder, &birch);

    let late = [&alder.node, &birch.node].map(|node| add_storage_vlan(node, 50));
    alder.node.sh(&format!("ip link set {NIC} down"));
    for node in [&alder.node, &birch.node] {
        wait_until("the bond to fail over", PATIENCE, || {
            let active = node.read("/sys/class/net/bond0/bonding/active_slave");
            active.unwrap().trim() == SECOND_NIC
        });
    }
    assert_fast_exchange(&alder, &birch);
    let [storage] = Carried::during([&alder.node], || {
        assert_exchange(&early[0], &early[1]);
        assert_exchange(&late[0], &late[1]);
    });
    assert_eq!(storage.packets("decap") + storage.kernel_packets, 0);

    // The VLAN comes back with a new index and MAC, and its end takes the tunnel device along.
    let commands = format!(
        "link set bond0 down
         link set bond0 up
         link delete bond0.30
         link add bond0.30 up link bond0 address 02:00:00:00:00:30 type vlan id 30
         address add {}/24 dev bond0.30",
        alder.node.address
    );
    ip(&alder.node, &commands);
    let start = Instant::now();
    let index = alder.node.read("/sys/class/net/bond0.30/ifindex").unwrap();
    let pin = format!("/sys/fs/bpf/overlay/links/{}-overlay_wire", index.trim());
    wait_until("the new VLAN's hook", PATIENCE, || alder.node.exists(&pin));
    println!("the new VLAN was hooked in {:.1?}", start.elapsed());
    wait_for("the fast path", PATIENCE, || {
        let [carried] = Carried::during([&alder.node], || {
            let _ = ping(&alder.pod, birch.pod.address);
        });
        let is_fast = carried.packets("encap") > 0 && carried.packets("decap") > 0;
        is_fast.then_some(()).ok_or_else(|| carried.summary())
    });
    assert_fast_exchange(&alder, &birch);
}

#[test]
#[ignore = "runs in the guests"]
fn wireguard_gets_the_kernel_path_and_a_reason() {
    let nodes = cabled_pair();
    let keys = (nodes.each_ref()).map(|node| {
        let key = node.sh("umask 077; wg genkey > /run/key; wg pubkey < /run/key");
        key.trim().to_owned()
    });
    for (own, other) in [(0, 1), (1, 0)] {
        let (node, peer) = (&nodes[own], &nodes[other]);
        let commands = format!(
            "address add 172.16.0.{}/24 dev {NIC}
             link add wg0 up type wireguard
             address add {}/24 dev wg0",
            number(node),
            node.address
        );
        ip(node, &commands);
        node.sh(&format!(
            "wg set wg0 listen-port 51820 private-key /run/key \
             peer {} endpoint 172.16.0.{}:51820 allowed-ips {}",
            keys[other],
            number(peer),
            peer.address
        ));
    }
    let [alder, birch] = start(nodes, [Tc, Xdp]);
    for node in [&alder.node, &birch.node] {
        assert_eq!(node.status().datapath, Some(Kernel));
        let reason = problem(node, "FastPathUnavailable");
        assert!(reason.contains("wg0 is not an Ethernet device"), "{reason}");
    }
    let mtu = alder.pod.sh("ip -j link show dev eth0");
    assert!(mtu.contains("\"mtu\":1370"), "{mtu}");
    wait_for("a ping", PATIENCE, || ping(&alder.pod, birch.pod.address));
    let [carried] = Carried::during([&alder.node], || assert_exchange(&alder.pod, &birch.pod));
    assert!(carried.kernel_packets > 0);
}

#[test]
#[ignore = "runs in the guests"]
fn an_address_on_a_dummy_device_uses_both_ecmp_uplinks() {
    let nodes = cabled_pair();
    for (node, peer) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
        // By ports too, or one pair of nodes would always take the same uplink.
        node.set_net_sysctl("ipv4/fib_multipath_hash_policy", "1");
        let (own, other) = (number(node), number(peer));
        let commands = format!(
            "link add node0 up type dummy
             address add {}/32 dev node0
             address add 172.16.1.{own}/24 dev {NIC}
             address add 172.16.2.{own}/24 dev {SECOND_NIC}
             route add {} src {} nexthop via 172.16.1.{other} nexthop via 172.16.2.{other}",
            node.address, peer.address, node.address
        );
        ip(node, &commands);
    }
    let [alder, birch] = start(nodes, [Tc, Tc]);
    assert_fast_exchange(&alder, &birch);

    let uplinks = [NIC, SECOND_NIC];
    let sent = || uplinks.map(|name| alder.node.device_counters(name).tx_bytes);
    let before = sent();
    let [carried] = Carried::during([&alder.node], || {
        let server = overlay_tests::EchoServer::start(&birch.pod, 0);
        for _ in 0..32 {
            overlay_tests::transfer(&alder.pod, server.address, 20_000).unwrap();
        }
    });
    carried.assert_fast("decap");
    let after = sent();
    let each = [0, 1].map(|uplink| after[uplink] - before[uplink]);
    assert!(each.iter().all(|&bytes| bytes > 20_000), "sent {each:?}");
}
