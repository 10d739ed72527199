//! The checks on who may send what to a pod, and the traffic that they must leave alone.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::guards::{Listener, assert_dropped, send, unused_in};
use overlay_tests::{Datapath, Family, Host, NIC, Network, Node, NodeSpec, Stack, assert_reaches};

use crate::checks::{PATIENCE, assert_refused};
use crate::frames::{INNER_ETHERNET, Packet, Tunnel, VXLAN, VXLAN_PORT};
use crate::wire::{Port, datagram, link, listen, mac, tunnel, v4};

const OUTSIDE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 5);
/// Where to cut a tunnel packet's body: after the UDP header, before the inner source, after it.
const CUTS: [usize; 3] = [8, 40, 56];

/// alder is under test. Its pod listens, and must hear only what a test expects it to.
struct Site {
    listener: UdpSocket,
    visitor: Host,
    network: Network<3>,
}

impl Site {
    fn start(datapath: Datapath) -> Self {
        let network = Network::start([datapath, datapath, Kernel]);
        let visitor = network.fabric.add_visitor();
        let listener = listen(&network.members[0].pod);
        // The host's own filter would hide a check that is missing.
        for device in ["all", NIC, "flannel.1"] {
            let key = format!("ipv4/conf/{device}/rp_filter");
            network.members[0].node.set_net_sysctl(&key, "0");
        }
        Self {
            listener,
            visitor,
            network,
        }
    }

    fn node(&self, index: usize) -> &Node {
        &self.network.members[index].node
    }

    fn pod(&self, index: usize) -> &Host {
        &self.network.members[index].pod
    }

    fn datagram(&self, source: Ipv4Addr, text: &str) -> Packet {
        datagram(source, &self.listener, text.as_bytes())
    }

    #[track_caller]
    fn assert_hears_next(&self, source: Ipv4Addr, text: &str) {
        let mut buffer = [0; 4096];
        let (length, from) = self.listener.recv_from(&mut buffer).expect(text);
        let heard = String::from_utf8_lossy(&buffer[..length]);
        assert_eq!((from.ip(), &*heard), (source.into(), text));
    }

    /// Nothing that was refused has reached the pod, if this is what it hears next.
    #[track_caller]
    fn assert_heard_nothing(&self) {
        let source = v4(self.pod(1));
        let frame = tunnel(self.node(1), self.node(0)).frame(&self.datagram(source, "last"));
        Port::open(self.node(1), NIC).send(&frame);
        self.assert_hears_next(source, "last");
    }
}

fn fragments(packet: &Packet, cut: usize) -> [Packet; 2] {
    let mut last = packet.cut_to(packet.body.len() - cut);
    last.body = packet.body[cut..].to_vec();
    [packet.cut_to(cut).first_fragment(), last.fragment_at(cut)]
}

/// The frames for each way to send one packet: whole, with outer options, and in fragments in
/// either order. Each has its own id, since the fragments that are left of a refused one linger.
fn shapes(tunnel: Tunnel, inner: &Packet, id: &mut u16) -> Vec<(String, Vec<Vec<u8>>)> {
    let mut packet = || {
        *id += 1;
        tunnel.with(|tunnel| tunnel.id = *id).packet(inner)
    };
    let mut shapes = vec![
        ("whole".to_owned(), vec![packet()]),
        ("with options".to_owned(), vec![packet().with_options()]),
    ];
    for cut in CUTS {
        shapes.push((format!("cut at {cut}"), fragments(&packet(), cut).into()));
        let [first, last] = fragments(&packet(), cut);
        shapes.push((format!("cut at {cut}, last first"), vec![last, first]));
    }
    let framed = |packets: Vec<Packet>| packets.iter().map(|p| tunnel.link.frame(p)).collect();
    (shapes
        .into_iter()
        .map(|(name, packets)| (name, framed(packets))))
    .collect()
}

fn tunnel_packets_are_judged_by_their_addresses(site: &Site) {
    let (alder, birch) = (site.node(0), site.node(1));
    let [own, of_birch, of_cedar] = [0, 1, 2].map(|index| v4(site.pod(index)));
    let as_birch = |tunnel: &mut Tunnel| tunnel.inner_link.from = mac(birch, "flannel.1");
    let as_cedar = |tunnel: &mut Tunnel| tunnel.inner_link.from = mac(site.node(2), "flannel.1");
    let from_visitor = tunnel(&site.visitor, alder).with(as_birch);
    let from_birch = tunnel(birch, alder).with(as_cedar);
    let own_unused = Ipv4Addr::from(own.to_bits() + 100);
    let mut id = 0;
    for (sender, tunnel, source, refusal) in [
        (&site.visitor, from_visitor, of_birch, Some("unknown_node")),
        (&site.visitor, from_visitor, OUTSIDE, Some("unknown_node")),
        (birch, from_birch, of_cedar, Some("wrong_node")),
        (birch, from_birch, own_unused, Some("wrong_node")),
        (birch, from_birch, of_birch, None),
        (birch, from_birch, OUTSIDE, None),
    ] {
        let port = Port::open(sender, NIC);
        let text = format!("{source} by way of {}", sender.name());
        for (shape, frames) in shapes(tunnel, &site.datagram(source, &text), &mut id) {
            let send = || frames.iter().for_each(|frame| port.send(frame));
            match refusal {
                Some(reason) => assert_refused(alder, reason, &format!("{text}, {shape}"), send),
                None => {
                    send();
                    site.assert_hears_next(source, &text);
                }
            }
        }
    }

    let port = Port::open(birch, NIC);
    for piece in fragments(
        &site.datagram(of_cedar, "an inner packet in two pieces"),
        16,
    ) {
        assert_refused(alder, "wrong_node", "an inner fragment", || {
            port.send(&from_birch.frame(&piece));
        });
    }
    // A VLAN tag of 0 moves the inner source, and the kernel would take the tag off.
    let tagged = [
        &[0, 0, 8, 0],
        &site.datagram(of_cedar, "tagged").bytes()[..],
    ]
    .concat();
    let tagged = from_birch.packet_of(etherparse::EtherType::VLAN_TAGGED_FRAME, &tagged);
    port.send(&from_birch.link.frame(&tagged));
    site.assert_heard_nothing();
}

fn a_pod_cannot_borrow_its_nodes_address(site: &Site) {
    let (alder, birch) = (site.node(0), site.node(1));
    alder.sh(&format!("ip address add 192.0.2.211/24 dev {NIC}"));
    let socket = site.pod(1).run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    // The longer one leaves the pod in fragments.
    for text in ["home-made".to_owned(), "x".repeat(3000)] {
        let frame = tunnel(birch, alder).frame(&site.datagram(OUTSIDE, &text));
        for (address, judge, reason) in [
            (v4(alder), birch, "spoofed_source"),
            (v4(birch), birch, "unknown_node"),
            (Ipv4Addr::new(192, 0, 2, 211), alder, "unknown_node"),
            (Ipv4Addr::new(10, 71, 1, 0), alder, "unknown_node"),
        ] {
            assert_refused(
                judge,
                reason,
                &format!("a pod's packet to {address}"),
                || {
                    socket
                        .send_to(&frame[VXLAN..], (address, VXLAN_PORT))
                        .unwrap();
                },
            );
        }
    }
    site.assert_heard_nothing();
}

/// The rules see only the first datagram of a segmented send, and the tunnel device sees each.
fn a_pod_cannot_hide_a_tunnel_packet_behind_another_vni(site: &Site) {
    let (alder, birch) = (site.node(0), site.node(1));
    let (valid, packet) = (tunnel(birch, alder), site.datagram(OUTSIDE, "hidden"));
    let decoy = valid.with(|tunnel| tunnel.vxlan[6] = 42);
    let segments = [decoy, valid].map(|tunnel| tunnel.frame(&packet).split_off(VXLAN));
    for (sender, reason) in [(0, "unknown_node"), (1, "spoofed_source")] {
        let (socket, judge) = (listen(site.pod(sender)), site.node(sender));
        setsockopt(&socket, sockopt::UdpGsoSegment, &(segments[0].len() as i32)).unwrap();
        let what = format!("a segmented send on {}", judge.name());
        assert_refused(judge, reason, &what, || {
            socket
                .send_to(&segments.concat(), alder.at(VXLAN_PORT))
                .unwrap();
        });
        site.assert_heard_nothing();
    }
}

fn a_bare_packet_cannot_claim_a_pods_source(site: &Site) {
    let alder = site.node(0);
    let neighbour = alder.add_pod("neighbour");
    for sender in [&site.visitor, site.node(1)] {
        let (port, link) = (Port::open(sender, NIC), link(sender, alder));
        for source in [
            v4(site.pod(1)),
            v4(&neighbour),
            Ipv4Addr::new(10, 71, 1, 200),
        ] {
            let whole = site.datagram(source, "a packet with no tunnel around it");
            for packets in [&[whole.clone()][..], &fragments(&whole, 16)] {
                assert_refused(alder, "spoofed_source", &format!("a bare {source}"), || {
                    packets
                        .iter()
                        .for_each(|packet| port.send(&link.frame(packet)));
                });
            }
        }
    }
    site.assert_heard_nothing();

    // A router that knows the pod ranges may still send to pods, from its own address.
    let honest = site.datagram(v4(&site.visitor), "routed");
    Port::open(&site.visitor, NIC).send(&link(&site.visitor, alder).frame(&honest));
    site.assert_hears_next(v4(&site.visitor), "routed");
}

fn another_vni_on_the_same_port_is_left_alone(site: &Site) {
    let ends = [
        (&**site.node(0), &site.visitor, 1),
        (&site.visitor, site.node(0), 2),
    ];
    let [near, far] = ends.map(|(host, other, number)| {
        host.sh(&format!(
            "ip link add storage up type vxlan id 42 dstport {VXLAN_PORT} remote {} dev {NIC}
             ip address add 172.30.0.{number}/24 dev storage",
            other.address
        ));
        Host {
            namespace: host.namespace.clone(),
            address: [172, 30, 0, number].into(),
        }
    });
    assert_reaches(&far, &near);

    // A pod may use the port too, towards anything but this network's tunnel.
    let server = site
        .visitor
        .run(|| UdpSocket::bind(site.visitor.at(4789)))
        .unwrap();
    let socket = site.pod(0).run(|| UdpSocket::bind("0.0.0.0:8472")).unwrap();
    let like_a_tunnel = tunnel(&site.visitor, site.node(0)).frame(&site.datagram(OUTSIDE, ""));
    let like_a_tunnel = &like_a_tunnel[VXLAN..INNER_ETHERNET];
    let mut buffer = [0; 64];
    let mut receive = |socket: &UdpSocket| -> SocketAddr {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.recv_from(&mut buffer).unwrap().1
    };
    socket
        .send_to(like_a_tunnel, site.visitor.at(4789))
        .unwrap();
    server.send_to(like_a_tunnel, receive(&server)).unwrap();
    assert_eq!(receive(&socket), site.visitor.at(4789));
}

fn only_those_who_belong_get_in(datapath: Datapath) {
    let site = Site::start(datapath);
    tunnel_packets_are_judged_by_their_addresses(&site);
    a_pod_cannot_borrow_its_nodes_address(&site);
    a_pod_cannot_hide_a_tunnel_packet_behind_another_vni(&site);
    a_bare_packet_cannot_claim_a_pods_source(&site);
    another_vni_on_the_same_port_is_left_alone(&site);
    let status = site.node(0).status();
    let decap = if datapath == Xdp {
        "decap_xdp"
    } else {
        "decap"
    };
    for counter in [decap, "unknown_node", "wrong_node", "outer_fragment"] {
        assert_eq!(status.packets(counter) > 0, datapath != Kernel, "{counter}");
    }
}

#[test]
fn only_those_who_belong_get_in_with_tc() {
    only_those_who_belong_get_in(Tc);
}

#[test]
fn only_those_who_belong_get_in_with_xdp() {
    only_those_who_belong_get_in(Xdp);
}

#[test]
fn only_those_who_belong_get_in_by_the_kernel_path() {
    only_those_who_belong_get_in(Kernel);
}

/// The rules spare a packet from outside the pod network their checks, but only if no node is there.
#[test]
fn a_bare_packet_cannot_claim_a_pods_source_however_the_pod_network_is_declared() {
    let mut network = Network::start_with([Stack::DUAL; 2], [Kernel; 2], &[]);
    let visitor = network.fabric.add_dual_stack_visitor();
    let alder = &mut network.members[0];
    for family in Family::BOTH {
        let [pod, node] = [
            alder.pod.using(family).address,
            alder.node.using(family).address,
        ];
        visitor.sh(&format!("ip route add {pod} via {node}"));
    }
    for ranges in [
        "10.71.0.0/16,fd71::/48",
        "10.71.0.0/22,10.9.0.0/16,fd71::/62",
        // birch is outside.
        "10.71.1.0/24,fd71:0:0:1::/64",
        "10.71.0.0/16,fd71:0:0:1::/64",
        "10.71.0.0/16,10.73.0.0/16,10.75.0.0/16,10.77.0.0/16,fd71::/48",
    ] {
        println!("with {ranges}");
        alder.agent.set_flag("--pod-network", ranges);
        alder.agent.restart();
        for family in Family::BOTH {
            let listener = Listener::start(&alder.pod.using(family));
            let sources = [NodeSpec::alder(), NodeSpec::birch()].map(|it| unused_in(it, family));
            assert_dropped(&alder.node, "spoofed_source", &sources, |&source| {
                send(&visitor, source, listener.address, b"forged");
            });
            let own = visitor.twin(family).address;
            send(&visitor, own, listener.address, b"honest");
            listener.assert_got_only("honest");
        }
    }
}
