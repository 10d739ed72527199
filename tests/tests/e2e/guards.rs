//! A pod sends only from its own address, and only nodes send into the tunnel.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use etherparse::PacketBuilder;
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{Datapath, Host, Network, Node, Vtep, wait_until};

use crate::cluster::PATIENCE;

struct Listener {
    socket: UdpSocket,
    address: SocketAddr,
}

impl Listener {
    fn start(host: &Host) -> Self {
        let socket = host.run(|| UdpSocket::bind(host.at(0))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let address = socket.local_addr().unwrap();
        Self { socket, address }
    }

    #[track_caller]
    fn assert_got_only(&self, payload: &str) {
        let mut buffer = [0; 32];
        let length = self.socket.recv(&mut buffer).unwrap();
        assert_eq!(String::from_utf8_lossy(&buffer[..length]), payload);
        self.socket.set_nonblocking(true).unwrap();
        let more = self.socket.recv(&mut buffer).map_err(|error| error.kind());
        assert_eq!(more, Err(ErrorKind::WouldBlock));
    }
}

fn send(from: &Host, source: IpAddr, to: SocketAddr, payload: &[u8]) {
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
fn assert_dropped(node: &Node, reason: &str, send: impl FnOnce()) {
    let before = drops(node, reason);
    send();
    wait_until(&format!("a drop as {reason}"), PATIENCE, || {
        drops(node, reason) == before + 1
    });
}

#[test]
fn a_pod_cannot_send_from_another_address() {
    for datapath in [Tc, Kernel] {
        let network = Network::start([datapath; 2]);
        let [alder, birch] = &network.members;
        let [neighbour, victim] = ["neighbour", "victim"].map(|name| alder.node.add_pod(name));
        let visitor = network.fabric.add_visitor();
        let listeners = [&*birch.pod, &neighbour, &visitor].map(Listener::start);
        // Resolves the gateway while the pod has only its own address.
        overlay_tests::ping(&alder.pod, birch.pod.address).unwrap();
        let unused = [[10, 71, 1, 200], [10, 71, 2, 200], [198, 51, 100, 7]].map(IpAddr::from);
        for source in unused.into_iter().chain([victim.address]) {
            alder.pod.sh(&format!("ip address add {source}/32 dev lo"));
            for listener in &listeners {
                assert_dropped(&alder.node, "spoofed_source", || {
                    send(&alder.pod, source, listener.address, b"forged");
                });
            }
        }
        for listener in &listeners {
            send(&alder.pod, alder.pod.address, listener.address, b"honest");
            listener.assert_got_only("honest");
        }
    }
}

/// The payload of a tunnel packet for `node`.
fn vxlan(node: &Node, from: IpAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let (IpAddr::V4(from), IpAddr::V4(destination)) = (from, to.ip()) else {
        panic!("the pods have IPv4 addresses");
    };
    let mac = Vtep::of(node).mac;
    let mac = std::array::from_fn(|at| u8::from_str_radix(&mac[3 * at..][..2], 16).unwrap());
    let mut packet = vec![0x08, 0, 0, 0, 0, 0, 1, 0];
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], mac)
        .ipv4(from.octets(), destination.octets(), 64)
        .udp(4000, to.port())
        .write(&mut packet, payload)
        .unwrap();
    packet
}

fn only_a_node_may_send_into_the_tunnel(datapath: Datapath) {
    let network = Network::start([datapath, Kernel]);
    let [alder, birch] = &network.members;
    let visitor = network.fabric.add_visitor();
    let listener = Listener::start(&alder.pod);
    let tunnel_from = |host: &Host, inner_source, payload: &[u8]| {
        let packet = vxlan(&alder.node, inner_source, listener.address, payload);
        send(host, host.address, alder.node.at(8472), &packet);
    };
    // The last is fragmented on the wire, so every datapath leaves it to the kernel.
    for (inner_source, payload) in [
        (birch.pod.address, &b"forged"[..]),
        (visitor.address, b"forged"),
        (birch.pod.address, &[b'x'; 2000]),
    ] {
        assert_dropped(&alder.node, "unknown_node", || {
            tunnel_from(&visitor, inner_source, payload);
        });
    }
    tunnel_from(&birch.node, birch.pod.address, b"honest");
    listener.assert_got_only("honest");
}

#[test]
fn tc_refuses_a_tunnel_packet_from_a_stranger() {
    only_a_node_may_send_into_the_tunnel(Tc);
}

#[test]
fn xdp_refuses_a_tunnel_packet_from_a_stranger() {
    only_a_node_may_send_into_the_tunnel(Xdp);
}

#[test]
fn the_kernel_path_refuses_a_tunnel_packet_from_a_stranger() {
    only_a_node_may_send_into_the_tunnel(Kernel);
}
