//! Pods reach each other in every mode, and the counters show which way the packets took.

use std::collections::BTreeSet;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::paths::Trio;
use overlay_tests::checks::{Cluster, Counts, Layout, PATIENCE, Way, exchange, wait_for_peer};
use overlay_tests::{
    Capture, Datapath, EchoServer, Family, Flannel, NIC, Network, NodeSpec, Offloads, Protocol,
    Vtep, assert_mesh, assert_reaches, ping, seen_as, transfer, wait_for,
};

fn check_paths(datapaths: [Datapath; 3]) {
    let cluster = Cluster::borrow();
    Trio::join(&cluster, Layout::IPV4, datapaths).check_paths();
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
fn different_datapaths_work_together_and_killing_their_agents_loses_no_packet() {
    let cluster = Cluster::borrow();
    let mut trio = Trio::join(&cluster, Layout::IPV4, [Tc, Xdp, Kernel]);
    trio.check_paths();
    trio.check_restarts();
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
        Vtep::announced(&cluster.plane.get("node/alder"), Family::V4)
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
        counts.assert_only(Way::Tunnel, datapath, "traffic with flannel");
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
