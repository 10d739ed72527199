//! Packets of every size and build arrive, on each datapath, with and without offloads.

use std::net::IpAddr;

use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{
    Agent, Connection, Datapath, EchoServer, Host, Member, NIC, Network, Node, Offloads, Protocol,
    transfer,
};

use crate::checks::{pair, ping_output, tunnelled};
use crate::foreign::Program;
use crate::frames::Link;
use crate::wire::{Port, datagram, listen, mac, next_datagram, tunnel, v4};
use overlay_tests::Dice;

/// The largest UDP payload that a pod sends in one piece.
const FULL: usize = 1450 - 28;
const TRANSFER: usize = 2_000_000;

fn datagrams_of_every_size_arrive(from: &Host, to: &Host) {
    let server = EchoServer::start(to, 0);
    let connection = Connection::open(Protocol::Udp, from, server.address).unwrap();
    let edges = (1..=64)
        .chain(FULL - 60..FULL + 60)
        .chain(2 * FULL..2 * FULL + 20);
    for length in edges
        .chain((64..5000).step_by(61))
        .chain([8972, 32_768, 65_507])
    {
        (connection.echo(length)).unwrap_or_else(|error| panic!("{length} bytes: {error}"));
    }
}

fn a_segmented_send_arrives_as_its_datagrams(from: &Host, to: &Host) {
    let (sender, listener) = (listen(from), listen(to));
    for (segment, length) in [(FULL, 40 * FULL + 7), (100, 6000), (1000, 1001)] {
        let payload = Dice(1).bytes(length);
        setsockopt(&sender, sockopt::UdpGsoSegment, &(segment as i32)).unwrap();
        sender
            .send_to(&payload, listener.local_addr().unwrap())
            .unwrap();
        let mut sent: Vec<_> = payload.chunks(segment).collect();
        let mut received: Vec<_> = sent.iter().map(|_| next_datagram(&listener)).collect();
        // Two CPUs may deliver them.
        sent.sort();
        received.sort();
        assert!(received == sent, "{length} bytes in segments of {segment}");
    }
}

/// Joins two pods by a tunnel of their own, and returns its far end.
fn nest_a_tunnel(near: &Host, far: &Host) -> Host {
    for (pod, other, number) in [(near, far, 1), (far, near, 2)] {
        pod.sh(&format!(
            "ip link add nested up type vxlan id 7 dstport 4789 remote {} dev eth0
             ip address add 172.30.0.{number}/24 dev nested",
            other.address
        ));
    }
    Host {
        address: IpAddr::from([172, 30, 0, 2]),
        ..far.clone()
    }
}

fn hops(from: &Host, to: &Host) -> Vec<String> {
    let hop = |ttl| {
        let output = ping_output(from, &format!("-t {ttl}"), to).to_lowercase();
        let (_, rest) = output
            .split_once("from ")
            .unwrap_or_else(|| panic!("{output}"));
        rest.split([' ', ':']).next().unwrap().to_owned()
    };
    (1..=3).map(hop).collect()
}

fn everything_arrives(datapath: Datapath) {
    let network = Network::start([datapath; 2]);
    let [alder, birch] = &network.members;
    assert_eq!(
        hops(&alder.pod, &birch.pod),
        ["10.71.1.1", "10.71.2.0", "10.71.2.2"]
    );

    let nested = nest_a_tunnel(&alder.pod, &birch.pod);
    let (server, nested_server) = (
        EchoServer::start(&birch.pod, 0),
        EchoServer::start(&nested, 0),
    );
    // It sends what it gets from birch back into the overlay, with no socket in between.
    let relay = alder.node.add_pod("relay");
    relay.sh(&format!(
        "sysctl -w net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
         iptables -t nat -A PREROUTING -p tcp --dport 80 -j DNAT --to {}
         iptables -t nat -A POSTROUTING -j MASQUERADE",
        server.address
    ));
    for offloads in [Offloads::On, Offloads::WireSized, Offloads::Off] {
        println!("{datapath} with offloads {offloads:?}");
        network
            .members
            .iter()
            .for_each(|member| member.node.set_offloads(offloads));
        for to in [&birch.pod, &relay] {
            datagrams_of_every_size_arrive(&alder.pod, to);
            a_segmented_send_arrives_as_its_datagrams(&alder.pod, to);
        }
        transfer(&alder.pod, nested_server.address, TRANSFER).expect("a tunnel in a pod");
        transfer(&birch.pod, relay.at(80), TRANSFER).expect("a pod that forwards");
    }
    let status = alder.node.status();
    for counter in ["encap", "local", "fragment", "ttl_expired"] {
        assert_eq!(status.packets(counter) > 0, datapath != Kernel, "{counter}");
    }
}

#[test]
fn every_size_and_build_of_packet_arrives_with_tc() {
    everything_arrives(Tc);
}

#[test]
fn every_size_and_build_of_packet_arrives_with_xdp() {
    everything_arrives(Xdp);
}

#[test]
fn every_size_and_build_of_packet_arrives_by_the_kernel_path() {
    everything_arrives(Kernel);
}

#[test]
fn p2_headers_in_paged_data_take_the_fast_path() {
    let cluster = pair();
    let [alder, birch] = Node::back_to_back([&cluster[0], &cluster[1]]).map(|node| {
        node.sh(&format!("ip link set {NIC} mtu 9000"));
        let agent = Agent::start_on_nodes_file(&node, &cluster, Tc);
        Member {
            pod: node.add_pod("pod"),
            agent,
            node,
        }
    });
    let payload = Dice(2).bytes(8000);

    let (listener, paged) = (
        listen(&alder.pod),
        Program::counting_paged(&alder.node, NIC),
    );
    let packet = datagram(v4(&birch.pod), &listener, &payload);
    Port::open(&birch.node, NIC).paged()(&tunnel(&birch.node, &alder.node).frame(&packet));
    assert!(next_datagram(&listener) == payload);
    assert_eq!((paged.count(), tunnelled(&alder.node)), (1, [0, 1]));

    let device = alder.pod.host_device();
    let (listener, paged) = (
        listen(&birch.pod),
        Program::counting_paged(&alder.node, &device),
    );
    let link = Link {
        from: mac(&alder.pod, "eth0"),
        to: mac(&alder.node, &device),
    };
    Port::open(&alder.pod, "eth0").paged()(&link.frame(&datagram(
        v4(&alder.pod),
        &listener,
        &payload,
    )));
    assert!(next_datagram(&listener) == payload);
    assert_eq!((paged.count(), tunnelled(&alder.node)), (1, [1, 1]));
}
