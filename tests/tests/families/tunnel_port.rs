//! With direct routing, masquerade can make a flow to a pod come from a node's tunnel port.

use std::net::{SocketAddr, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::guards::{Listener, assert_dropped, send, vxlan};
use overlay_tests::checks::services::{ECHO_PORT, Site, TIMEOUT, draw_port};
use overlay_tests::checks::{Layout, PATIENCE};
use overlay_tests::{
    Connection, Family, Host, Network, Node, Offloads, PodSpec, Protocol, ProxyMode, Stack,
};

const TUNNEL_PORT: u16 = 8472;

#[test]
fn a_service_answers_a_flow_that_is_masqueraded_to_the_tunnels_port() {
    let mut site = Site::start_in(Layout::DIRECT, Tc, ProxyMode::Iptables);
    let services = Family::BOTH.map(|family| {
        site.use_family(family);
        let [remote, _] = site.expose_backends(ECHO_PORT);
        (family, remote)
    });
    site.near.set_offloads(Offloads::Off);
    site.far.set_offloads(Offloads::Off);
    for datapaths in [[Tc, Tc], [Xdp, Kernel], [Kernel, Xdp]] {
        site.switch_to(datapaths);
        for (family, service) in &services {
            site.use_family(*family);
            let (near, visitor) = (&site.near, site.visitor());
            draw_port(near, site.remote.pod.at(ECHO_PORT), TUNNEL_PORT);
            let ways: [(&Host, _); 3] = [
                (&visitor, near.at(service.node_port)),
                (&site.client, near.at(service.node_port)),
                (near, service.cluster_address),
            ];
            for (from, to) in ways {
                println!("{} to {to} with {datapaths:?}", from.name());
                // Only one flow at a time can have the port.
                near.sh("conntrack --flush");
                let flow = Connection::open_with(Protocol::Udp, from, 0, to, TIMEOUT).unwrap();
                assert_eq!(flow.seen_as().unwrap(), near.at(TUNNEL_PORT));
                flow.echo(1000).unwrap();
            }
        }
    }
}

/// A pod's socket, once `asker` has sent to it by way of `to`, from the tunnel's port.
fn asked(asker: &Node, to: SocketAddr, pod: &Host, port: u16) -> UdpSocket {
    let socket = pod.run(|| UdpSocket::bind(pod.at(port))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    draw_port(asker, to, TUNNEL_PORT);
    send(asker, asker.address, to, b"request");
    let (_, from) = socket.recv_from(&mut [0; 16]).unwrap();
    assert_eq!(from, asker.at(TUNNEL_PORT));
    socket.connect(from).unwrap();
    // As when the flow has timed out there, while the pod keeps it alive on its own node.
    asker.sh("conntrack --flush");
    socket
}

#[test]
fn a_pod_cannot_pass_a_tunnel_packet_off_as_a_reply() {
    let network = Network::start_with([Stack::DUAL; 2], [Tc; 2], Layout::DIRECT.flags());
    let [victim, host] = &network.members;
    let liar = PodSpec::new("liar").host_port(Protocol::Udp, 7000, 7001);
    let liar = host.node.try_add_pod(liar).unwrap();
    for family in Family::BOTH {
        let [alder, birch] = [victim, host].map(|member| member.node.using(family));
        let (liar, listener) = (
            liar.using(family),
            Listener::start(&victim.pod.using(family)),
        );
        let claimed = host.pod.using(family).address;
        let forged = vxlan(&alder, claimed, listener.address, b"forged");
        // The rules see only the first datagram of a segmented send.
        let mut hidden = forged.repeat(2);
        hidden[6] = 42;

        let straight = asked(&alder, liar.at(7002), &liar, 7002);
        let by_host_port = asked(&alder, birch.at(7000), &liar, 7001);
        for (socket, payload, judge, reason) in [
            (&straight, &forged, &birch, "spoofed_source"),
            (&straight, &hidden, &alder, "unknown_node"),
            (&by_host_port, &forged, &birch, "spoofed_source"),
            (&by_host_port, &hidden, &birch, "spoofed_source"),
        ] {
            setsockopt(socket, sockopt::UdpGsoSegment, &(forged.len() as i32)).unwrap();
            assert_dropped(judge, reason, &[payload], |payload| {
                socket.send(payload).unwrap();
            });
        }
        send(&liar, liar.address, listener.address, b"honest");
        listener.assert_got_only("honest");
    }
}
