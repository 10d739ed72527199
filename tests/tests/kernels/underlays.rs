//! Underlays whose drivers a build machine's kernel may lack. An agent takes long to start here, so
//! one pair of nodes is rewired from each to the next while its agents run.

use std::net::{SocketAddr, UdpSocket};

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{
    Agent, Host, Member, NIC, NODES_FILE, Node, NodeSpec, ping, wait_for, wait_until,
};
use serde_json::Value;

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

fn start(nodes: [Node; 2]) -> [Member; 2] {
    let specs = nodes.each_ref().map(|node| node.spec.clone());
    [(0, Tc, "pa"), (1, Xdp, "pb")].map(|(index, datapath, pod)| {
        let node = nodes[index].clone();
        let agent = Agent::start_on_nodes_file(&node, &specs, datapath);
        let pod = node.add_pod(pod);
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
fn wait_for_interface(node: &Node, name: &str) {
    wait_for(name, PATIENCE, || {
        let status: Value = node.overlayctl_json("status");
        let is_taken_up = status["interface"] == name && status["ready"] == true;
        is_taken_up.then_some(()).ok_or(status)
    });
}

#[track_caller]
fn wait_for_wire_hook(node: &Node, device: &str) {
    let index = node.read(format!("/sys/class/net/{device}/ifindex"));
    let index = index.expect("the device exists");
    let pin = format!("/sys/fs/bpf/overlay/links/{}-overlay_wire", index.trim());
    wait_until(&pin, PATIENCE, || node.exists(&pin));
}

/// `decap` is the counter that birch's packets arrive by.
#[track_caller]
fn assert_fast_exchange([alder, birch]: &[Member; 2], decap: &str) {
    let nodes = [&alder.node, &birch.node];
    wait_for("the fast path", PATIENCE, || {
        let [near, far] = Carried::during(nodes, || _ = ping(&alder.pod, birch.pod.address));
        let is_fast = near.packets("decap") > 0 && far.packets(decap) > 0;
        (is_fast && near.kernel_packets + far.kernel_packets == 0)
            .then_some(())
            .ok_or_else(|| format!("{}; {}", near.summary(), far.summary()))
    });
    let [near, far] = Carried::during(nodes, || assert_exchange(&alder.pod, &birch.pod));
    near.assert_fast("decap");
    far.assert_fast(decap);
}

fn a_vlan_on_a_bond_keeps_the_fast_path_and_its_storage_vlans() -> [Member; 2] {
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
    let members = start(nodes);
    let [alder, birch] = members.each_ref().map(|member| &member.node);

    let reason = problem(birch, "XdpUnavailable");
    assert!(reason.contains("using TC on bond0.30"), "{reason}");
    assert_eq!(birch.status().datapath, Some(Tc));
    // A frame with no tag, or with two, would not reach the other end's bond0.30.
    assert_fast_exchange(&members, "decap");

    let late = [alder, birch].map(|node| add_storage_vlan(node, 50));
    alder.sh(&format!("ip link set {NIC} down"));
    for node in [alder, birch] {
        wait_until("the bond to fail over", PATIENCE, || {
            let active = node.read("/sys/class/net/bond0/bonding/active_slave");
            active.unwrap().trim() == SECOND_NIC
        });
    }
    assert_fast_exchange(&members, "decap");
    let [storage] = Carried::during([alder], || {
        assert_exchange(&early[0], &early[1]);
        assert_exchange(&late[0], &late[1]);
    });
    assert_eq!(storage.packets("decap") + storage.kernel_packets, 0);
    members
}

fn a_recreated_vlan_is_taken_up_again(members: &[Member; 2]) {
    let alder = &members[0].node;
    let commands = format!(
        "link set bond0 down
         link set bond0 up
         link delete bond0.30
         link add bond0.30 up link bond0 address 02:00:00:00:00:30 type vlan id 30
         address add {}/24 dev bond0.30",
        alder.address
    );
    ip(alder, &commands);
    wait_for_wire_hook(alder, "bond0.30");
    assert_fast_exchange(members, "decap");
}

fn an_address_on_a_dummy_device_uses_both_ecmp_uplinks(members: &[Member; 2]) {
    let [alder, birch] = members;
    let uplinks = [NIC, SECOND_NIC];
    for (node, peer) in [(&alder.node, &birch.node), (&birch.node, &alder.node)] {
        // By ports too, or one pair of nodes would always take the same uplink.
        node.set_net_sysctl("ipv4/fib_multipath_hash_policy", "1");
        let (own, other) = (number(node), number(peer));
        let commands = format!(
            "link delete bond0
             link set {NIC} up
             link set {SECOND_NIC} up
             link add node0 up type dummy
             address add 172.16.1.{own}/24 dev {NIC}
             address add 172.16.2.{own}/24 dev {SECOND_NIC}
             address add {}/32 dev node0
             route add {} src {} nexthop via 172.16.1.{other} nexthop via 172.16.2.{other}",
            node.address, peer.address, node.address
        );
        ip(node, &commands);
    }
    for Member { node, .. } in members {
        wait_for_interface(node, "node0");
        for uplink in uplinks {
            wait_for_wire_hook(node, uplink);
        }
    }
    assert_fast_exchange(members, "decap_xdp");

    let sent = || uplinks.map(|name| alder.node.device_counters(name).tx_bytes);
    let before = sent();
    // The fast path picks an uplink for each remote address, and these need no pod.
    let socket = alder.pod.run(|| UdpSocket::bind(alder.pod.at(0))).unwrap();
    let [near, far] = Carried::during([&alder.node, &birch.node], || {
        for host in 100..164 {
            let vacant = SocketAddr::from(([10, 71, 2, host], 9));
            socket.send_to(&[0; 1400], vacant).unwrap();
        }
    });
    assert_eq!(near.packets("encap"), 64, "{}", near.summary());
    assert!(far.packets("not_to_pod") >= 64, "{}", far.summary());
    let after = sent();
    let each = [0, 1].map(|uplink| after[uplink] - before[uplink]);
    assert!(each.iter().all(|&bytes| bytes > 5000), "sent {each:?}");
}

fn wireguard_gets_the_kernel_path_and_a_reason(members: &[Member; 2]) {
    let keys = members.each_ref().map(|Member { node, .. }| {
        let key = node.sh("umask 077; wg genkey > /run/key; wg pubkey < /run/key");
        key.trim().to_owned()
    });
    for (own, other) in [(0, 1), (1, 0)] {
        let (node, peer) = (&members[own].node, &members[other].node);
        let commands = format!(
            "route delete {}
             link delete node0
             link add wg0 up type wireguard
             address add {}/24 dev wg0",
            peer.address, node.address
        );
        ip(node, &commands);
        node.sh(&format!(
            "wg set wg0 listen-port 51820 private-key /run/key \
             peer {} endpoint 172.16.1.{}:51820 allowed-ips {}",
            keys[other],
            number(peer),
            peer.address
        ));
    }
    for Member { node, pod, .. } in members {
        wait_for_interface(node, "wg0");
        assert_eq!(node.status().datapath, Some(Kernel));
        let reason = problem(node, "FastPathUnavailable");
        assert!(reason.contains("wg0 is not an Ethernet device"), "{reason}");
        assert_eq!(pod.mtu("eth0"), 1370);
    }
    let [alder, birch] = members;
    wait_for("a ping", PATIENCE, || ping(&alder.pod, birch.pod.address));
    let [carried] = Carried::during([&alder.node], || assert_exchange(&alder.pod, &birch.pod));
    assert!(carried.kernel_packets > 0);
}

/// At other levels the verifier skips the code that logs.
fn the_programs_load_at_debug_level(alder: &mut Member) {
    alder.agent.kill();
    alder.node.sh(&format!(
        "ip link delete wg0; ip address add {}/24 dev {NIC}",
        alder.node.address
    ));
    alder.agent.restart_with(&[
        "--nodes-file",
        NODES_FILE,
        "--datapath=xdp",
        "--log-level=info,overlay_ebpf=debug",
    ]);
    assert_eq!(alder.node.status().datapath, Some(Xdp));
}

/// By now alder is on the fast path, and birch has left it.
fn uninstalling_leaves_no_qdisc_and_spares_a_foreign_filter(members: &mut [Member; 2]) {
    let [alder, birch] = members.each_ref().map(|member| member.node.clone());
    alder.sh(&format!(
        "tc qdisc replace dev {NIC} clsact
         tc filter add dev {NIC} ingress pref 7 bpf bytecode '1,6 0 0 0'"
    ));
    for member in members {
        assert!(member.agent.process.terminate().success());
        member.node.overlayctl(&["uninstall"]);
        assert!(!member.node.exists("/sys/fs/bpf/overlay"));
    }
    let filters = alder.sh(&format!("tc filter show dev {NIC} ingress"));
    assert!(
        filters.contains("pref 7") && !filters.contains("overlay"),
        "{filters}"
    );
    for (node, foreign) in [(alder, 1), (birch, 0)] {
        let qdiscs = node.sh("tc qdisc");
        assert_eq!(qdiscs.matches("clsact").count(), foreign, "{qdiscs}");
    }
}

#[test]
#[ignore = "runs in a guest"]
fn running_nodes_move_from_a_bond_to_ecmp_to_wireguard_and_uninstall() {
    let mut members = a_vlan_on_a_bond_keeps_the_fast_path_and_its_storage_vlans();
    a_recreated_vlan_is_taken_up_again(&members);
    an_address_on_a_dummy_device_uses_both_ecmp_uplinks(&members);
    wireguard_gets_the_kernel_path_and_a_reason(&members);
    the_programs_load_at_debug_level(&mut members[0]);
    uninstalling_leaves_no_qdisc_and_spares_a_foreign_filter(&mut members);
}
