//! A pod sends only from its own address, and only nodes send into the tunnel.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use etherparse::PacketBuilder;
use socket2::{Domain, Socket, Type};

use super::{Layout, PATIENCE};
use crate::{
    Agent, Datapath, Fabric, Family, Host, Member, Namespace, Network, Node, NodeSpec, Stack, Vtep,
    wait_for,
};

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
        self.socket.set_nonblocking(false).unwrap();
    }
}

/// The `source` need not be one of the sender's addresses.
pub fn send(from: &Namespace, source: IpAddr, to: SocketAddr, payload: &[u8]) {
    let socket = from.run(|| Socket::new(Domain::for_address(to), Type::DGRAM, None));
    let socket = socket.unwrap();
    // On a UDP socket, this sets the flag that IPv6 reads too.
    socket.set_ip_transparent_v4(true).unwrap();
    socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
    socket.send_to(payload, &to.into()).unwrap();
}

/// The drops that the programs and the nftables table have counted under one name.
fn drops(node: &Node, reason: &str) -> u64 {
    let listing = node.json(&format!("nft -j list counter inet overlay {reason}"));
    let by_kernel = listing["nftables"][1]["counter"]["packets"].as_u64();
    by_kernel.unwrap() + node.status().packets(reason)
}

/// Sends one packet for each case, and the node drops exactly those for that reason.
#[track_caller]
pub fn assert_dropped<T>(node: &Node, reason: &str, cases: &[T], send: impl FnMut(&T)) {
    let expected = drops(node, reason) + cases.len() as u64;
    cases.iter().for_each(send);
    wait_for(&format!("{expected} drops as {reason}"), PATIENCE, || {
        let counted = drops(node, reason);
        (counted == expected).then_some(()).ok_or(counted)
    });
}

/// An address in a node's pod range that no pod has.
pub fn unused_in(spec: NodeSpec, family: Family) -> IpAddr {
    let range = spec.with_stack(Stack::DUAL).pod_cidr_in(family);
    let address = range.and_then(|range| range.iter().nth(200));
    address.expect("the range is large enough")
}

pub fn a_pod_cannot_send_from_another_address(layout: Layout) {
    let mut network = Network::start_with([layout.stack; 2], [Datapath::Tc; 2], layout.flags());
    let [alder, birch] = &mut network.members;
    let [neighbour, victim] = ["neighbour", "victim"].map(|name| alder.node.add_pod(name));
    let visitor = network.fabric.add_dual_stack_visitor();
    on_each_datapath(alder, &[Datapath::Kernel], layout.stack, |alder, family| {
        let [liar, remote, neighbour, victim] =
            [&alder.pod, &birch.pod, &neighbour, &victim].map(|pod| pod.using(family));
        let listeners = [&remote, &neighbour, &visitor.twin(family)].map(Listener::start);
        let sources = [
            unused_in(NodeSpec::alder(), family),
            unused_in(NodeSpec::birch(), family),
            network.fabric.twin(family).address,
            victim.address,
        ];
        for listener in &listeners {
            assert_dropped(&alder.node, "spoofed_source", &sources, |&source| {
                send(&liar, source, listener.address, b"forged");
            });
            send(&liar, liar.address, listener.address, b"honest");
            listener.assert_got_only("honest");
        }
    });
}

/// Runs `check` in each family of the pods: on the member's present datapath, then on the `others`.
pub fn on_each_datapath(
    member: &mut Member,
    others: &[Datapath],
    stack: Stack,
    check: impl Fn(&Member, Family),
) {
    for next in [None].into_iter().chain(others.iter().map(Some)) {
        if let Some(&datapath) = next {
            println!("switching to {datapath}");
            member.agent.switch_to(datapath);
        }
        for &family in stack.pods {
            println!("{family:?} in {stack:?}");
            check(member, family);
        }
    }
}

/// The payload of a tunnel packet for `node`.
pub fn vxlan(node: &Node, from: IpAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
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

/// Strangers are refused, and so is a node that uses another's pod range. The stack has one underlay.
pub fn only_its_node_may_tunnel_for_a_pod(stack: Stack) {
    let (fabric, specs) = (Fabric::new(), NodeSpec::standard([stack; 2]));
    let node = fabric.add_node(&specs[0]);
    let agent = Agent::start_on_nodes_file(&node, &specs, Datapath::Tc);
    let pod = node.add_pod("pa");
    let birch = fabric.add_host("birch", specs[1].address);
    let visitor = fabric.add_dual_stack_visitor();
    let stranger = visitor.twin(birch.family());
    let others = [Datapath::Xdp, Datapath::Kernel];
    on_each_datapath(
        &mut Member { pod, agent, node },
        &others,
        stack,
        |alder, family| {
            let listener = Listener::start(&alder.pod.using(family));
            let tunnel = |&(sender, source, payload): &(&Host, IpAddr, &[u8])| {
                let packet = vxlan(&alder.node, source, listener.address, payload);
                send(sender, sender.address, alder.node.at(8472), &packet);
            };
            let [on_alder, on_birch] =
                [NodeSpec::alder(), NodeSpec::birch()].map(|spec| unused_in(spec, family));
            let outside = visitor.twin(family).address;
            // Every datapath leaves the long ones, which are fragmented, to the kernel.
            let (short, long) = (&b"forged"[..], &[b'x'; 2000][..]);
            let by_stranger = [(on_birch, short), (outside, short), (on_birch, long)];
            let by_stranger = by_stranger.map(|(source, payload)| (&stranger, source, payload));
            assert_dropped(&alder.node, "unknown_node", &by_stranger, tunnel);
            let by_birch = [(&birch, on_alder, short), (&birch, on_alder, long)];
            assert_dropped(&alder.node, "wrong_node", &by_birch, tunnel);
            tunnel(&(&birch, on_birch, b"honest"));
            listener.assert_got_only("honest");
        },
    );
}
