//! Pods reach each other in every mode, and the counters show which way the packets took.

use std::collections::BTreeSet;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{
    Capture, Connection, Datapath, EchoServer, Flannel, Host, Member, NIC, Network, Node, NodeSpec,
    Offloads, Protocol, VXLAN_DEVICE, Vtep, assert_mesh, assert_reaches, ping, seen_as, transfer,
    wait_for,
};

use crate::cluster::{Cluster, PATIENCE, wait_for_peer};

const DATAGRAMS: u64 = 50;

/// What a node's kernel and programs have counted.
#[derive(Debug)]
struct Counts {
    vxlan_device: u64,
    forwarded: u64,
    encap: u64,
    decap: u64,
    decap_xdp: u64,
    local: u64,
}

impl Counts {
    fn read(node: &Node) -> Self {
        let status = node.status();
        let forwarded = node.sh("awk '/^Ip: [0-9]/ { print $7 }' /proc/net/snmp");
        Self {
            vxlan_device: node.device_counters(VXLAN_DEVICE).packets(),
            forwarded: forwarded.trim().parse().unwrap(),
            encap: status.packets("encap"),
            decap: status.packets("decap"),
            decap_xdp: status.packets("decap_xdp"),
            local: status.packets("local"),
        }
    }

    fn since(self, before: &Self) -> Self {
        Self {
            vxlan_device: self.vxlan_device - before.vxlan_device,
            forwarded: self.forwarded - before.forwarded,
            encap: self.encap - before.encap,
            decap: self.decap - before.decap,
            decap_xdp: self.decap_xdp - before.decap_xdp,
            local: self.local - before.local,
        }
    }
}

/// Runs TCP and UDP of many sizes, and returns what each node counted meanwhile.
fn exchange<const N: usize>(from: &Host, to: &Host, nodes: [&Node; N]) -> [Counts; N] {
    let server = EchoServer::start(to, 0);
    let before = nodes.map(Counts::read);
    transfer(from, server.address, 2_000_000).unwrap();
    let flow = Connection::open(Protocol::Udp, from, server.address).unwrap();
    assert_eq!(flow.seen_as().unwrap(), flow.local_address());
    for step in 0..DATAGRAMS {
        // The first is the largest that needs no fragments.
        flow.echo(1422 - 29 * step as usize).unwrap();
    }
    std::array::from_fn(|index| Counts::read(nodes[index]).since(&before[index]))
}

#[track_caller]
fn assert_tunnelled_by(datapath: Datapath, counts: &Counts, case: &str) {
    let (used, unused) = match datapath {
        Tc => (
            [counts.encap, counts.decap],
            [counts.vxlan_device, counts.forwarded, counts.decap_xdp],
        ),
        Xdp => (
            [counts.encap, counts.decap_xdp],
            [counts.vxlan_device, counts.forwarded, counts.decap],
        ),
        Kernel => (
            [counts.vxlan_device, counts.forwarded],
            [counts.encap, counts.decap, counts.decap_xdp],
        ),
    };
    assert!(
        used.iter().all(|&count| count > DATAGRAMS) && unused == [0; 3],
        "{case} is not carried by {datapath} alone: {counts:?}"
    );
}

fn check_paths(datapaths: [Datapath; 3]) {
    let cluster = Cluster::borrow();
    let members = cluster.join_three(datapaths);
    let neighbour = members[0].node.add_pod("neighbour");
    let visitor = cluster.fabric.add_visitor();
    for offloads in [Offloads::On, Offloads::Off] {
        for Member { node, .. } in &members {
            node.set_offloads(offloads);
        }
        for ends in [[0, 1], [1, 2], [2, 0]] {
            let [from, to] = ends.map(|end| &members[end]);
            ping(&from.pod, to.pod.address).unwrap();
            let counts = exchange(&from.pod, &to.pod, [&from.node, &to.node]);
            for (end, counts) in ends.into_iter().zip(counts) {
                let case = format!("{ends:?} on node {end} with offloads {offloads:?}");
                assert_tunnelled_by(datapaths[end], &counts, &case);
            }
        }
        let [counts] = exchange(&members[0].pod, &neighbour, [&members[0].node]);
        let (used, unused) = match datapaths[0] {
            Kernel => (counts.forwarded, counts.local),
            Tc | Xdp => (counts.local, counts.forwarded),
        };
        assert!(
            used > 2 * DATAGRAMS && unused + counts.vxlan_device == 0,
            "same-node traffic: {counts:?}"
        );
        check_host_traffic(&members, &visitor);
    }
}

fn check_host_traffic([alder, birch, cedar]: &[Member; 3], visitor: &Host) {
    let (pod, outside) = (
        EchoServer::start(&alder.pod, 0),
        EchoServer::start(visitor, 0),
    );
    let other_node = EchoServer::start(&birch.node, 0);
    let own_node = EchoServer::start(&alder.node, 0);
    for (from, to, source) in [
        (&*alder.pod, &outside, alder.node.address),
        (&*cedar.pod, &outside, cedar.node.address),
        (&*alder.pod, &other_node, alder.node.address),
        (&*alder.pod, &own_node, alder.pod.address),
        (&*birch.node, &pod, birch.node.spec.pod_cidrs[0].network()),
        (&*cedar.node, &pod, cedar.node.spec.pod_cidrs[0].network()),
    ] {
        for protocol in Protocol::BOTH {
            let case = format!("{protocol:?} from {} to {}", from.name(), to.address);
            assert_eq!(
                seen_as(protocol, from, to.address).expect(&case),
                source,
                "{case}"
            );
        }
        transfer(from, to.address, 500_000).unwrap();
    }
    // The way that the kubelet's probes take.
    transfer(&alder.node, pod.address, 500_000).unwrap();
    ping(&birch.node, alder.pod.address).unwrap();
}

#[test]
fn tc_carries_pod_traffic_and_the_kernel_only_that_of_hosts() {
    check_paths([Tc; 3]);
}

#[test]
fn xdp_carries_pod_traffic_and_the_kernel_only_that_of_hosts() {
    check_paths([Xdp; 3]);
}

#[test]
fn the_kernel_datapath_carries_everything() {
    check_paths([Kernel; 3]);
}

#[test]
fn nodes_with_different_datapaths_each_use_their_own() {
    check_paths([Tc, Xdp, Kernel]);
}

#[test]
fn a_flannel_node_and_overlay_learn_each_other_from_annotations() {
    let cluster = Cluster::borrow();
    let mut alder = cluster.join(&NodeSpec::alder(), Tc);
    let birch = cluster.fabric.add_node(&NodeSpec::birch());
    let flannel = Flannel::install(&birch);
    cluster.plane.create(&flannel.node_json());
    let bridged = birch.add_pod("bridged");
    flannel.add_peer(&wait_for("alder's annotations", PATIENCE, || {
        crate::api::announced_vtep(&cluster.plane.get("node/alder"))
    }));
    wait_for_peer(&alder.node, "birch", "vtep_mac", Vtep::of(&birch).mac);
    for (datapath, offloads) in [
        (Tc, Offloads::On),
        (Tc, Offloads::Off),
        (Xdp, Offloads::Off),
        (Kernel, Offloads::On),
    ] {
        alder.node.set_offloads(offloads);
        birch.set_offloads(offloads);
        alder.agent.switch_to(datapath);
        assert_mesh(&[&alder.pod, &bridged]);
        let [counts] = exchange(&bridged, &alder.pod, [&alder.node]);
        assert_tunnelled_by(datapath, &counts, "traffic with flannel");
        ping(&birch, alder.pod.address).unwrap();
        ping(&alder.node, bridged.address).unwrap();
    }
}

#[test]
fn tshark_decodes_the_fast_path_as_valid_vxlan() {
    let network = Network::start([Tc, Xdp]);
    let [alder, birch] = &network.members;
    alder.node.set_offloads(Offloads::Off);
    birch.node.set_offloads(Offloads::Off);
    let server = EchoServer::start(&birch.pod, 0);
    assert_reaches(&alder.pod, &birch.pod);
    for (sender, receiver) in [(alder, birch), (birch, alder)] {
        let node = &sender.node;
        let capture = Capture::start(node, NIC, &format!("udp and src {}", node.address));
        let before = Counts::read(node);
        ping(&alder.pod, birch.pod.address).unwrap();
        transfer(&alder.pod, server.address, 100_000).unwrap();
        for _ in 0..10 {
            seen_as(Protocol::Udp, &alder.pod, server.address).unwrap();
        }
        assert_eq!(Counts::read(node).since(&before).vxlan_device, 0);
        let wire = capture.finish();
        wire.assert_valid_vxlan();

        let fields = ["vxlan.vni", "ip.dst", "eth.dst", "udp.srcport", "frame.len"];
        let destinations = format!("{},{}", receiver.node.address, receiver.pod.address);
        let vtep_mac = Vtep::of(&receiver.node).mac;
        let mut outer_ports = BTreeSet::new();
        for frame in wire.fields("vxlan", &fields) {
            assert_eq!(frame[..2], ["1", &destinations]);
            assert!(frame[2].ends_with(&vtep_mac), "{frame:?}");
            assert!(frame[4].parse::<u32>().unwrap() <= 1514, "{frame:?}");
            outer_ports.extend(frame[3].split(',').next().map(str::to_owned));
        }
        // One for each of the twelve flows, short of a collision.
        assert!((10..=12).contains(&outer_ports.len()), "{outer_ports:?}");
    }
}
