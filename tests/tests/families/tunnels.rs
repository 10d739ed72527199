//! Pods of either family over an underlay of either family.

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::Way;
use overlay_tests::checks::paths::{assert_way, tunnel_address};
use overlay_tests::{
    Capture, EchoServer, Family, NIC, Network, Offloads, Protocol, Stack, ping, seen_as, transfer,
};

fn check_combination(stack: Stack) {
    let (inner, outer) = (stack.pods[0], stack.underlay[0]);
    let network = Network::start_with([stack; 2], [Tc, Xdp], &[]);
    let [alder, birch] = &network.members;
    assert_eq!(alder.pod.mtu("eth0"), 1500 - outer.vxlan_overhead());
    assert_eq!(alder.pod.addresses().len(), 1);
    for offloads in [Offloads::On, Offloads::Off] {
        alder.node.set_offloads(offloads);
        birch.node.set_offloads(offloads);
        assert_way([alder, birch], [Tc, Xdp], inner, Way::Tunnel);
    }
    network.assert_mesh();

    let server = EchoServer::start(&birch.pod, 0);
    let filter = format!("udp and src {}", alder.node.address);
    let capture = Capture::start(&alder.node, NIC, &filter);
    ping(&alder.pod, birch.pod.address).unwrap();
    transfer(&alder.pod, server.address, 100_000).unwrap();
    // The node has no other address of its pods' family, if its underlay is of the other.
    let seen = seen_as(Protocol::Udp, &alder.node, server.address).unwrap();
    assert_eq!(seen, tunnel_address(&alder.node, inner));
    let wire = capture.finish();
    wire.assert_valid_vxlan();

    let [inner_name, outer_name] = [inner, outer].map(|family| family.pick("ip", "ipv6"));
    let layers = format!("eth:ethertype:{outer_name}:udp:vxlan:eth:ethertype:{inner_name}:");
    let frames = wire.fields("vxlan", &["frame.protocols", "frame.len"]);
    for frame in &frames {
        assert!(frame[0].starts_with(&layers), "{frame:?}");
    }
    let longest = frames.iter().map(|frame| frame[1].parse::<u32>().unwrap());
    assert_eq!(longest.max(), Some(1514));
}

#[test]
fn ipv4_pods_are_fast_over_ipv4() {
    check_combination(Stack::IPV4);
}

#[test]
fn ipv4_pods_are_fast_over_ipv6() {
    check_combination(Stack::IPV4.over(&[V6]));
}

#[test]
fn ipv6_pods_are_fast_over_ipv4() {
    check_combination(Stack::IPV6.over(&[V4]));
}

#[test]
fn n2_ipv6_pods_are_fast_over_ipv6_with_70_bytes_of_overhead() {
    check_combination(Stack::IPV6);
}

#[test]
fn a_dual_stack_node_uses_whichever_underlay_its_peer_has() {
    let stacks = [
        Stack::DUAL,
        Stack::DUAL.over(&[V4]),
        Stack::DUAL.over(&[V6]),
    ];
    let network = Network::start_with(stacks, [Tc; 3], &[]);
    let [alder, over_ipv4, over_ipv6] = &network.members;
    for peer in [over_ipv4, over_ipv6] {
        for family in Family::BOTH {
            assert_way([alder, peer], [Tc; 2], family, Way::Tunnel);
            ping(&alder.node, peer.pod.using(family).address).unwrap();
            ping(&peer.node, alder.pod.using(family).address).unwrap();
        }
    }
}
