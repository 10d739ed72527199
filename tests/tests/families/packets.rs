//! IPv6 packets that the fast path leaves to the kernel.

use std::os::fd::AsRawFd;

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::Family::V4;
use overlay_tests::checks::{Layout, PATIENCE, assert_mentions, wait_for_peer};
use overlay_tests::{
    Connection, EchoServer, Host, Member, NIC, Network, Offloads, Protocol, Stack, transfer,
    wait_for,
};

/// The socket options for a hop-by-hop and a destination options header.
pub const OPTION_HEADERS: [i32; 2] = [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS];

/// Gives each later packet of the connection a header that holds only padding.
pub fn add_option_header(connection: &Connection, option: i32) {
    const PADDED: [u8; 8] = [0, 0, 1, 4, 0, 0, 0, 0];
    let (socket, header) = (connection.socket.as_raw_fd(), PADDED);
    // SAFETY: the kernel reads the 8 bytes of `header`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            socket,
            libc::IPPROTO_IPV6,
            option,
            header.as_ptr().cast(),
            8,
        )
    };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[track_caller]
fn assert_counted(member: &Member, outcome: &str, work: impl FnOnce()) {
    let before = member.node.status().packets(outcome);
    work();
    let status = member.node.status();
    assert!(status.packets(outcome) > before, "no {outcome}: {status:?}");
}

/// What ping prints, whether or not an answer comes.
fn ping_with(options: &str, from: &Host, to: &Host) -> String {
    from.sh(&format!(
        "ping -n -c 1 -W 2 {options} {} 2>&1 || true",
        to.address
    ))
}

/// IPv6 pods over each underlay, and with no tunnel. A second pod is on alder.
fn in_each_setting(check: impl Fn(&[Member; 2], &Host)) {
    for (stack, flags) in [
        (Stack::IPV6, &[][..]),
        (Stack::IPV6.over(&[V4]), &[]),
        (Stack::IPV6, Layout::DIRECT.flags()),
    ] {
        println!("{stack:?} {flags:?}");
        let network = Network::start_with([stack; 2], [Tc, Xdp], flags);
        for member in &network.members {
            member.node.set_offloads(Offloads::Off);
        }
        let neighbour = network.members[0].node.add_pod("neighbour");
        check(&network.members, &neighbour);
    }
}

#[test]
fn extension_headers_fragments_and_the_hop_limit_work_as_on_a_router() {
    in_each_setting(|[alder, birch], neighbour| {
        for (to, receiver) in [(&*birch.pod, birch), (neighbour, alder)] {
            let server = EchoServer::start(to, 0);
            let open = |protocol| Connection::open(protocol, &alder.pod, server.address).unwrap();
            // Destination options go on single segments: Linux misjudges the size of a GSO or GRO
            // packet that has them when it forwards one, with or without overlay.
            for (protocol, lengths) in
                [(Protocol::Tcp, [100_000, 1000]), (Protocol::Udp, [1000; 2])]
            {
                let connection = open(protocol);
                connection.echo(100).unwrap();
                for (header, length) in OPTION_HEADERS.into_iter().zip(lengths) {
                    add_option_header(&connection, header);
                    assert_counted(receiver, "ip_options", || connection.echo(length).unwrap());
                }
            }

            let flow = open(Protocol::Udp);
            assert_counted(receiver, "fragment", || flow.echo(9000).unwrap());
            let fast = alder.node.status().fast_packets();
            flow.echo(100).unwrap();
            assert!(alder.node.status().fast_packets() >= fast + 2);
            assert_mentions(&ping_with("-s 9000", &alder.pod, to), &["1 received"]);

            assert_mentions(&ping_with("-t 1", &alder.pod, to), &["Time exceeded"]);
        }
        assert_mentions(
            &ping_with("-t 2", &alder.pod, &birch.pod),
            &["Time exceeded"],
        );
        assert_mentions(&ping_with("-t 3", &alder.pod, &birch.pod), &["ttl=62"]);
        assert_mentions(&ping_with("-t 2", &alder.pod, neighbour), &["ttl=63"]);
    });
}

/// The pod is told the limit when it sends one byte more, and can send up to it.
#[track_caller]
fn assert_limit(from: &Host, to: &Host, mtu: usize) {
    let send = |length: usize| ping_with(&format!("-M do -s {}", length - 48), from, to);
    let told = format!("Packet too big: mtu={mtu}");
    wait_for("the ICMPv6 error", PATIENCE, || {
        let answer = send(mtu + 1);
        answer.contains(&told).then_some(()).ok_or(answer)
    });
    assert_mentions(&send(mtu), &["1 received"]);
}

#[test]
fn a_packet_too_big_for_the_route_to_a_peer_gets_an_icmpv6_error() {
    for stack in [Stack::IPV6, Stack::IPV6.over(&[V4])] {
        let network = Network::start_with([stack; 2], [Tc; 2], &[]);
        let [alder, birch] = &network.members;
        let peer = birch.node.address;
        (alder.node).sh(&format!("ip route add {peer} dev {NIC} mtu 1400"));
        let mtu = 1400 - stack.underlay[0].vxlan_overhead();
        wait_for_peer(&alder.node, "birch", "mtu", mtu);
        assert_counted(alder, "too_big", || {
            assert_limit(&alder.pod, &birch.pod, mtu)
        });
        // A new pod has learnt nothing yet.
        let server = EchoServer::start(&birch.pod, 0);
        transfer(&alder.node.add_pod("fresh"), server.address, 1_000_000).unwrap();
    }
}

/// An IPv6 router never fragments, so the limit must travel from it to the node and on to the pod.
#[test]
fn a_narrow_ipv6_router_between_the_nodes_stalls_no_connection() {
    let network = Network::start_with([Stack::IPV6; 3], [Tc; 3], &["--peer-probes=true"]);
    let [alder, _, cedar] = &network.members;
    alder.node.set_offloads(Offloads::Off);
    cedar.node.set_offloads(Offloads::Off);
    (network.fabric).sh("ip link set lan0 mtu 1400; ip link set lan1 mtu 1400");
    let server = EchoServer::start(&cedar.pod, 0);
    let connection = Connection::open_with(Protocol::Tcp, &alder.pod, 0, server.address, PATIENCE);
    connection.unwrap().echo(1_000_000).unwrap();
    assert_limit(&alder.node.add_pod("fresh"), &cedar.pod, 1330);
}
