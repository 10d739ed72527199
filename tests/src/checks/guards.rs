//! A pod sends only from its own address, and only nodes send into the tunnel.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use etherparse::PacketBuilder;

use super::{Layout, PATIENCE};
use crate::{Datapath, Family, Host, Network, Node, NodeSpec, Stack, Vtep, ping, wait_until};

/// A UDP socket that a test expects one datagram on.
pub struct Listener {
    socket: UdpSocket,
    pub address: SocketAddr,
}

impl Listener {
    pub fn start(host: &Host) -> Self {
        let socket = host.run(|| UdpSocket::bind(host.at(0))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let address = socket.local_addr().unwrap();
        Self { socket, address }
    }

    #[track_caller]
    pub fn assert_got_only(&self, payload: &str) {
        let mut buffer = [0; 32];
        let length = self.socket.recv(&mut buffer).unwrap();
        assert_eq!(String::from_utf8_lossy(&buffer[..length]), payload);
        self.socket.set_nonblocking(true).unwrap();
        let more = self.socket.recv(&mut buffer).map_err(|error| error.kind());
        assert_eq!(more, Err(ErrorKind::WouldBlock));
    }
}

pub fn send(from: &Host, source: IpAddr, to: SocketAddr, payload: &[u8]) {
    let socket = from.run(|| UdpSocket::bind((source, 0))).unwrap();
    socket.send_to(payload, to).unwrap();
}

/// The drops that the programs and the nftables table have counted under one name.
fn drops(node: &Node, reason: &str) -> u64 {
    let listing = node.json(&format!("nft -j list counter inet overlay {reason}"));
    let by_kernel = listing["nftables"][1]["counter"]["packets"].as_u64();
    by_kernel.unwrap() + node.status().packets(reason)
}

#[track_caller]
pub fn assert_dropped(node: &Node, reason: &str, send: impl FnOnce()) {
    let before = drops(node, reason);
    send();
    wait_until(&format!("a drop as {reason}"), PATIENCE, || {
        drops(node, reason) == before + 1
    });
}

/// An address in a node's pod range that no pod has.
pub fn unused_in(spec: NodeSpec, family: Family) -> IpAddr {
    let range = spec.with_stack(Stack::DUAL).pod_cidr_in(family);
    let address = range.and_then(|range| range.iter().nth(200));
    address.expect("the range is large enough")
}

pub fn a_pod_cannot_send_from_another_address(layout: Layout, datapath: Datapath) {
    let network = Network::start_with([layout.stack; 2], [datapath; 2], layout.flags());
    let [alder, birch] = &network.members;
    let [neighbour, victim] = ["neighbour", "victim"].map(|name| alder.node.add_pod(name));
    let visitor = network.fabric.add_dual_stack_visitor();
    for &family in layout.stack.pods {
        let [liar, remote, neighbour, victim] =
            [&alder.pod, &birch.pod, &neighbour, &victim].map(|pod| pod.using(family));
        let listeners = [&remote, &neighbour, &visitor.twin(family)].map(Listener::start);
        // Resolves the gateway while the pod has only its own address.
        ping(&liar, remote.address).unwrap();
        for source in [
            unused_in(NodeSpec::alder(), family),
            unused_in(NodeSpec::birch(), family),
            NodeSpec::cedar()
                .with_stack(Stack::DUAL)
                .address_in(family)
                .unwrap(),
            victim.address,
        ] {
            liar.sh(&format!(
                "ip address add {source} dev lo {}",
                family.pick("", "nodad")
            ));
            for listener in &listeners {
                assert_dropped(&alder.node, "spoofed_source", || {
                    send(&liar, source, listener.address, b"forged");
                });
            }
        }
        for listener in &listeners {
            send(&liar, liar.address, listener.address, b"honest");
            listener.assert_got_only("honest");
        }
    }
}

/// The payload of a tunnel packet for `node`.
fn vxlan(node: &Node, from: IpAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mac = Vtep::of(node).mac;
    let mac = std::array::from_fn(|at| u8::from_str_radix(&mac[3 * at..][..2], 16).unwrap());
    let frame = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], mac);
    let frame = match (from, to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => frame.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => frame.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} differ in family"),
    };
    let mut packet = vec![0x08, 0, 0, 0, 0, 0, 1, 0];
    frame
        .udp(4000, to.port())
        .write(&mut packet, payload)
        .unwrap();
    packet
}

/// Strangers are refused, and so is a node that uses another's pod range.
pub fn only_its_node_may_tunnel_for_a_pod(stack: Stack, datapath: Datapath) {
    let network = Network::start_with([stack; 2], [datapath, Datapath::Kernel], &[]);
    let [alder, birch] = &network.members;
    let visitor = network.fabric.add_dual_stack_visitor();
    for &family in stack.pods {
        let underlay = match stack.underlay.contains(&family) {
            true => family,
            false => stack.underlay[0],
        };
        let [receiver, peer] = [alder, birch].map(|member| member.node.using(underlay));
        let (stranger, peers_pod) = (visitor.twin(underlay), birch.pod.using(family).address);
        let listener = Listener::start(&alder.pod.using(family));
        let tunnel_from = |host: &Host, inner_source, payload: &[u8]| {
            let packet = vxlan(&receiver, inner_source, listener.address, payload);
            send(host, host.address, receiver.at(8472), &packet);
        };
        let (short, fragmented) = (&b"forged"[..], &[b'x'; 2000][..]);
        for (sender, inner_source, payload, reason) in [
            (&stranger, peers_pod, short, "unknown_node"),
            (
                &stranger,
                visitor.twin(family).address,
                short,
                "unknown_node",
            ),
            (
                &peer,
                unused_in(NodeSpec::alder(), family),
                short,
                "wrong_node",
            ),
            // Every datapath leaves these to the kernel.
            (&stranger, peers_pod, fragmented, "unknown_node"),
            (
                &peer,
                unused_in(NodeSpec::alder(), family),
                fragmented,
                "wrong_node",
            ),
        ] {
            println!(
                "{} bytes from {inner_source} by {}",
                payload.len(),
                sender.address
            );
            assert_dropped(&receiver, reason, || {
                tunnel_from(sender, inner_source, payload)
            });
        }
        tunnel_from(&peer, peers_pod, b"honest");
        listener.assert_got_only("honest");
    }
}
