//! Hosts with more than one NIC or address, and addresses that move.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::ensure;
use etherparse::EtherType;
use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{
    Agent, Connection, EchoServer, Fabric, Host, NIC, NODES_FILE, Network, Node, NodeSpec,
    NumberedStream, Protocol, assert_mesh, wait_for,
};
use serde_json::json;

use crate::checks::{
    PATIENCE, assert_carries, assert_datapath, assert_refused, exchange, join, list_nodes, pair,
    renumber, side_by_side, status_json, timed, tunnelled, wait_for_fast_path, wait_for_problem,
};
use crate::foreign::{Place, Program};
use crate::wire::{Port, datagram, listen, next_datagram, tunnel, v4};

/// The devices that have the program for the NIC.
fn hooked_devices(node: &Node) -> Vec<String> {
    let script = r"for pin in /sys/fs/bpf/overlay/links/*-overlay_wire; do
            index=${pin##*/}; grep -lx ${index%-*} /sys/class/net/*/ifindex | cut -d/ -f5
        done | sort";
    node.sh(script).lines().map(str::to_owned).collect()
}

#[track_caller]
fn wait_for_hook(node: &Node, device: &str) {
    timed(&format!("the move to {device}"), || {
        let hooked = hooked_devices(node);
        ensure!(hooked == [device], "the program is on {hooked:?}");
        Ok(())
    });
}

#[test]
fn u1_the_internal_ip_picks_the_nic_unless_a_range_or_the_node_says_otherwise() {
    let fabric = Fabric::new();
    let nodes = pair().map(|spec| fabric.add_node(&spec));
    nodes[0].connect("wan0", &nodes[1], "wan0");
    // Every node has the same address there, as behind Vagrant's NAT.
    for node in &nodes {
        node.sh(
            "ip address add 203.0.113.15/24 dev wan0; ip route replace default via 203.0.113.1",
        );
    }
    nodes[1].sh("ip route del default");
    let [mut alder, mut birch] = nodes.map(|node| join(node, &pair(), &[]));
    for member in [&alder, &birch] {
        let status = status_json(&member.node);
        assert_eq!(status["interface"], NIC);
        assert!(
            status["interface_reason"]
                .to_string()
                .contains("InternalIP"),
            "{status}"
        );
        assert_eq!(hooked_devices(&member.node), [NIC]);
    }
    assert_carries(&alder, &birch, Tc);

    let nodes = [alder.node.clone(), birch.node.clone()];
    let announce = |endpoints: [&str; 2]| {
        let mut listed = pair().map(|spec| spec.to_json());
        // The first only tells peers what alder's flag chooses. The second chooses for birch.
        for (index, key) in ["public-ip-overwrite", "node-public-ip"].iter().enumerate() {
            let key = format!("flannel.alpha.coreos.com/{key}");
            listed[index]["metadata"]["annotations"] = json!({ key: endpoints[index] });
        }
        nodes
            .iter()
            .for_each(|node| node.write_nodes_file(listed.clone()));
    };
    alder
        .agent
        .restart_with(&["--nodes-file", NODES_FILE, "--iface", "203.0.113.0/24"]);
    announce(["203.0.113.15"; 2]);
    let (message, _) = wait_for_problem(&alder.node, "DuplicateNodeAddress");
    assert!(
        message.contains("203.0.113.15") && message.contains("birch"),
        "{message}"
    );

    birch
        .node
        .sh("ip -4 address flush dev wan0; ip address add 203.0.113.16/24 dev wan0");
    announce(["203.0.113.15", "203.0.113.16"]);
    birch.agent.wait_ready();
    assert_carries(&alder, &birch, Tc);
    for member in [&alder, &birch] {
        wait_for_hook(&member.node, "wan0");
    }
}

#[test]
fn u2_a_floating_address_is_never_taken_for_the_nodes_own() {
    side_by_side([Tc, Kernel], |datapath| {
        let mut network = Network::start([datapath, Tc]);
        let [alder, birch] = &mut network.members;
        alder.agent.kill();
        // With one prefix, the kernel would promote the second address when the first goes, and
        // has no route to it meanwhile: even a bare host loses a packet then.
        alder.node.sh(&format!(
            "ip -4 address flush dev {NIC}
             ip address add 192.0.2.200/24 dev {NIC}
             ip address add 192.0.2.11/23 dev {NIC}"
        ));
        let route = alder.node.json("ip -j route get 192.0.2.12");
        assert_eq!(route[0]["prefsrc"], "192.0.2.200");
        assert_carries(alder, birch, datapath);
        let streams = [(&alder.pod, &birch.pod), (&birch.pod, &alder.pod)]
            .map(|(from, to)| NumberedStream::start(from, to));
        alder.agent.restart();
        assert_eq!(status_json(&alder.node)["endpoint"], "192.0.2.11");
        alder
            .node
            .sh(&format!("ip address del 192.0.2.200/24 dev {NIC}"));
        birch
            .node
            .sh(&format!("ip address add 192.0.2.200/24 dev {NIC}"));
        assert_carries(alder, birch, datapath);
        for stream in streams {
            stream.finish().assert_lossless();
        }
        assert_eq!(status_json(&birch.node)["endpoint"], "192.0.2.12");
        // Any other outer source would be counted here.
        assert_eq!(birch.node.status().packets("unknown_node"), 0);
    });
}

/// Bonds and VLAN devices are in the tests of other kernels. This is the NIC beneath them.
#[test]
fn u3_a_frame_of_another_vlan_is_passed_on_even_if_it_looks_like_ours() {
    let network = Network::start([Tc, Tc]);
    let [alder, birch] = &network.members;
    let next_in_line = Program::counting_all(&alder.node, NIC, Place::Last);
    let (listener, port) = (listen(&alder.pod), Port::open(&birch.node, NIC));
    let tunnel = tunnel(&birch.node, &alder.node);
    let packet = |text: &str| tunnel.packet(&datagram(v4(&birch.pod), &listener, text.as_bytes()));
    let vlans = [30_u16, 40, 50, 4094].repeat(25);
    for vlan in &vlans {
        let tagged = [&vlan.to_be_bytes()[..], &[8, 0], &packet("storage").bytes()].concat();
        port.send(&tunnel.link.frame_of(EtherType::VLAN_TAGGED_FRAME, &tagged));
    }
    port.send(&tunnel.link.frame(&packet("untagged")));
    assert_eq!(next_datagram(&listener), b"untagged");
    assert!(next_in_line.count() >= vlans.len() as u64);
    assert_eq!(tunnelled(&alder.node), [0, 1]);
}

#[test]
fn u4_the_programs_follow_the_address_onto_a_bridge_and_back() {
    let network = Network::start([Tc, Tc]);
    let [alder, birch] = &network.members;
    let visitor = network.fabric.add_visitor();
    let server = EchoServer::start(&alder.node, 0);
    let session = Connection::open(Protocol::Tcp, &visitor, server.address).unwrap();
    let onto_bridge = format!(
        "ip link add br0 up address $(cat /sys/class/net/{NIC}/address) type bridge
         ip link set {NIC} master br0
         ip -4 address flush dev {NIC}"
    );
    for (script, device) in [(onto_bridge.as_str(), "br0"), ("ip link del br0", NIC)] {
        alder.node.sh(&format!(
            "{script}\nip address add 192.0.2.11/24 dev {device}"
        ));
        wait_for_hook(&alder.node, device);
        assert_carries(alder, birch, Tc);
        assert_mesh(&[&alder.pod, &birch.pod]);
        session.echo(100_000).unwrap();
    }
}

#[test]
fn u5_a_node_changes_its_address_in_either_order_under_a_connection() {
    let variants = [(Tc, true), (Tc, false), (Kernel, true), (Kernel, false)];
    side_by_side(variants, |(datapath, is_host_first)| {
        let network = Network::start([datapath; 2]);
        let [alder, birch] = &network.members;
        let server = EchoServer::start(&birch.pod, 0);
        let connection =
            Connection::open_with(Protocol::Tcp, &alder.pod, 0, server.address, PATIENCE).unwrap();
        let (mut moved, address) = (pair(), IpAddr::from([192, 0, 2, 42]));
        moved[1].address = address;
        let steps: [&dyn Fn(); 2] = [&|| list_nodes(&network.members, &moved), &|| {
            renumber(&birch.node, address)
        }];
        steps[usize::from(is_host_first)]();
        wait_for_problem(&birch.node, "NoInterface");
        std::thread::scope(|scope| {
            let transfer = scope.spawn(|| connection.echo(5_000_000));
            steps[usize::from(!is_host_first)]();
            timed(&format!("{datapath}: a new node address"), || {
                exchange(&alder.pod, &birch.pod, 64)
            });
            transfer.join().unwrap().unwrap();
        });
        assert_carries(birch, alder, datapath);

        let heir = network.fabric.add_host("heir", birch.node.address);
        let listener = listen(&alder.pod);
        let frame = tunnel(&heir, &alder.node).frame(&datagram(v4(&birch.pod), &listener, b"old"));
        assert_refused(&alder.node, "unknown_node", "the old address", || {
            Port::open(&heir, NIC).send(&frame)
        });
    });
}

#[test]
fn peers_are_reached_through_different_nics_under_strict_rp_filter() {
    side_by_side([Tc, Kernel], |datapath| {
        let network = Network::start([datapath; 3]);
        let [alder, birch, cedar] = &network.members;
        alder.node.connect("direct", &birch.node, "direct");
        for (member, other) in [(alder, birch), (birch, alder)] {
            member
                .node
                .sh(&format!("ip route add {} dev direct", other.node.address));
        }
        for member in &network.members {
            member.node.set_net_sysctl("ipv4/conf/all/rp_filter", "1");
        }
        for (member, other) in [(alder, birch), (birch, alder), (alder, cedar)] {
            assert_carries(member, other, datapath);
        }
        let before = alder.node.device_counters("direct");
        network.assert_mesh();
        let direct = alder.node.device_counters("direct") - before;
        // Two transfers of 10 MB with birch, each echoed, and none of cedar's.
        for bytes in [direct.tx_bytes, direct.rx_bytes] {
            assert!((20_000_000..30_000_000).contains(&bytes), "{direct:?}");
        }
        let from_host = Host {
            address: Ipv4Addr::new(10, 71, 1, 0).into(),
            ..Host::clone(&alder.node)
        };
        assert_mesh(&[&from_host, &cedar.pod]);
    });
}

#[test]
fn u9_an_address_on_loopback_outlasts_either_of_two_uplinks() {
    let cluster = [NodeSpec::alder(), NodeSpec::birch()];
    let nodes = Node::back_to_back([&cluster[0], &cluster[1]]);
    nodes[0].connect("second", &nodes[1], "second");
    for (node, own, other) in [(&nodes[0], 11, 12), (&nodes[1], 12, 11)] {
        node.sh(&format!(
            "ip -4 address flush dev {NIC}
             echo 1 >/proc/sys/net/ipv4/conf/all/ignore_routes_with_linkdown
             ip address add 192.0.2.{own}/32 dev lo
             ip address add 172.30.1.{own}/24 dev {NIC}
             ip address add 172.30.2.{own}/24 dev second
             ip route add 192.0.2.{other} nexthop via 172.30.1.{other} nexthop via 172.30.2.{other}"
        ));
    }
    let [alder, birch] = nodes.map(|node| join(node, &cluster, &[]));
    assert_datapath(&alder.node, Tc);
    assert_eq!(status_json(&alder.node)["mtu"], 1450);
    for failing in [NIC, "second"] {
        alder.node.sh(&format!("ip link set {failing} down"));
        wait_for("the other uplink", PATIENCE, || {
            exchange(&alder.pod, &birch.pod, 3000)
        });
        wait_for_fast_path(&alder, &birch.pod);
        wait_for_fast_path(&birch, &alder.pod);
        alder.node.sh(&format!("ip link set {failing} up"));
    }
}

/// A direct route to that Node's pods would have this node as its gateway.
#[test]
fn a_stale_node_with_this_nodes_address_is_skipped_under_direct_routing() {
    let stale = NodeSpec::new("former", "192.0.2.11", "10.71.9.0/24");
    let (fabric, cluster) = (Fabric::new(), [stale, NodeSpec::alder(), NodeSpec::birch()]);
    let [node, _birch] = [1, 2].map(|index| fabric.add_node(&cluster[index]));
    let agent = Agent::start_on_nodes_file_with(&node, &cluster, Kernel, &["--direct-routing"]);
    let (message, _) = wait_for_problem(&node, "DuplicateNodeAddress");
    assert!(
        message.contains("former") && message.contains("192.0.2.11"),
        "{message}"
    );
    assert_eq!(node.sh("ip route show 10.71.9.0/24"), "");
    assert_eq!(node.json("ip -j route show 10.71.2.0/24")[0]["dev"], NIC);
    assert!(agent.is_ready());
}
