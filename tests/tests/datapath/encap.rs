//! What becomes of the frames that a pod sends.

use std::net::Ipv4Addr;

use etherparse::{EtherType, IpEcn};
use overlay_common::outcome::Outcome::{self, *};

use crate::frames::{Flow, IP, Packet, arp_request, ipv6_datagram, with_bad_checksum};
use crate::maps;
use crate::program::Verdict;
use crate::rig::{
    ALDER, BEHIND_VPN, BIRCH, CEDAR, CUT_OFF, GATEWAY, NARROW, NARROW_MTU, NARROW_UNLOCKED, Peer, Rig, SERVICE,
    STRANGER, VACANT,
};
use crate::table::{Row, row};

const POD_MTU: usize = 1450;
/// The largest pod packet that a narrow route takes.
const NARROWEST: usize = NARROW_MTU - 50;

/// `pa` sends a packet, which leaves for `peer` one hop older.
pub fn tunnelled(rig: &Rig, description: &str, packet: Packet, peer: Peer) -> Row {
    row(description, rig.pa.sends(&packet)).gets_tunnelled(rig.tunnel_to(peer), packet.routed())
}

/// `pa` sends a packet, which `pb` gets as if the host had routed it.
pub fn delivered(rig: &Rig, description: &str, packet: Packet) -> Row {
    let frame = rig.pb.downlink().frame(&packet.routed());
    row(description, rig.pa.sends(&packet)).becomes(Verdict::Redirect, frame, Some(Local))
}

/// The kinds of packet that the fast path carries.
pub fn carried(flow: Flow) -> Vec<(&'static str, Packet)> {
    // The TTL's step makes this checksum wrap around.
    let wrapping = (0..=u16::MAX)
        .map(|id| flow.udp().with(|ip| ip.identification = id))
        .step_by(97)
        .find(|packet| packet.ip.calc_header_checksum() >= 0xff00)
        .expect("some id gives that checksum");
    vec![
        ("UDP", flow.udp()),
        ("an empty datagram", flow.udp_with(&[])),
        ("TCP", flow.tcp()),
        ("a bare ACK", flow.tcp_with(&[])),
        ("a SYN-ACK", flow.syn_ack()),
        ("an echo request", flow.echo_request()),
        ("an echo reply", flow.echo_reply()),
        ("a full-sized packet", flow.udp_of(POD_MTU)),
        ("TTL 2", flow.udp().with_ttl(2)),
        ("TTL 255", flow.udp().with_ttl(255)),
        ("no DF", flow.udp().with(|ip| ip.dont_fragment = false)),
        ("a checksum that wraps", wrapping),
    ]
}

/// The kinds of packet between two pods that only the kernel carries.
pub fn not_carried(flow: Flow) -> Vec<(&'static str, Packet, Outcome)> {
    vec![
        ("TTL 1", flow.udp().with_ttl(1), TtlExpired),
        ("TTL 0", flow.udp().with_ttl(0), TtlExpired),
        ("a first fragment", flow.udp().first_fragment(), Fragment),
        ("a last fragment", flow.udp().last_fragment(), Fragment),
        ("IP options", flow.udp().with_options(), IpOptions),
        ("an ICMP error", flow.port_unreachable(), OtherProtocol),
        ("SCTP", flow.sctp(), OtherProtocol),
        ("a cut UDP header", flow.udp().cut_to(7), Malformed),
        ("a cut TCP header", flow.tcp().cut_to(19), Malformed),
        (
            "a cut ICMP header",
            flow.echo_request().cut_to(7),
            Malformed,
        ),
        (
            "an IP length too long",
            flow.udp().with(|ip| ip.total_len += 1),
            Malformed,
        ),
        (
            "an IP length too short",
            flow.udp().with(|ip| ip.total_len -= 1),
            Malformed,
        ),
    ]
}

pub fn to_other_nodes(rig: &Rig) -> Vec<Row> {
    let flow = rig.pa.to(BIRCH.pod(2));
    let kinds = carried(flow).into_iter();
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| tunnelled(rig, kind, packet, BIRCH))
        .collect();
    rows.push(tunnelled(
        rig,
        "through the router",
        rig.pa.to(CEDAR.pod(2)).udp(),
        CEDAR,
    ));
    // RFC 3168, section 9.1.1. The outer DSCP stays zero.
    for (inner, outer) in [
        (IpEcn::NotEct, IpEcn::NotEct),
        (IpEcn::Ect0, IpEcn::Ect0),
        (IpEcn::Ect1, IpEcn::Ect1),
        (IpEcn::CongestionExperienced, IpEcn::Ect0),
    ] {
        let packet = flow.tcp().with_ecn(inner);
        let tunnel = rig.tunnel_to(BIRCH).with(|tunnel| tunnel.ecn = outer);
        let row = row(format!("{inner:?} inside"), rig.pa.sends(&packet));
        rows.push(row.gets_tunnelled(tunnel, packet.routed()));
    }
    rows
}

pub fn longest_prefix(rig: &Rig) -> Vec<Row> {
    let to = |description, address: [u8; 4], peer| {
        tunnelled(rig, description, rig.pa.to(address.into()).udp(), peer)
    };
    let not_a_pod = |description, address: [u8; 4]| {
        row(description, rig.pa.sends(&rig.pa.to(address.into()).udp())).gets_handed_on(NotToPod)
    };
    vec![
        to("the last address of a subnet", [10, 71, 2, 255], BIRCH),
        to("the first pod of the next", [10, 71, 3, 2], CEDAR),
        not_a_pod("nobody's subnet", [10, 71, 6, 2]),
        to("a /16", [10, 200, 7, 1], BIRCH).after(|_| {
            maps::give_subnet([10, 200, 0, 0].into(), 16, BIRCH.pod(2));
            maps::give_subnet([10, 200, 8, 64].into(), 26, CEDAR.pod(2));
            maps::give_subnet([10, 200, 8, 100].into(), 32, BIRCH.pod(2));
            maps::give_subnet([10, 200, 9, 0].into(), 24, GATEWAY);
        }),
        to("just before a /26 in it", [10, 200, 8, 63], BIRCH),
        to("the start of the /26", [10, 200, 8, 64], CEDAR),
        to("a /32 in the /26", [10, 200, 8, 100], BIRCH),
        to("the end of the /26", [10, 200, 8, 127], CEDAR),
        to("just after the /26", [10, 200, 8, 128], BIRCH),
        not_a_pod("this node's own /24 in the /16", [10, 200, 9, 2]),
    ]
}

pub fn to_this_node(rig: &Rig) -> Vec<Row> {
    let flow = rig.pa.to(rig.pb.address);
    let kinds = carried(flow).into_iter();
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| delivered(rig, kind, packet))
        .collect();
    let congested = flow.tcp().with_ecn(IpEcn::CongestionExperienced);
    let damaged = |frame| with_bad_checksum(frame, IP);
    let arriving = damaged(rig.pb.downlink().frame(&flow.udp().routed()));
    rows.extend([
        delivered(rig, "DSCP and ECN stay", congested),
        delivered(rig, "a GSO packet", flow.tcp_with(&[7; 3000])).with_gso_size(1410),
        row(
            "a bad checksum stays bad",
            rig.pa
                .hook()
                .gets(damaged(rig.pa.uplink.frame(&flow.udp()))),
        )
        .becomes(Verdict::Redirect, arriving, Some(Local)),
    ]);
    rows
}

pub fn sizes(rig: &Rig) -> Vec<Row> {
    let (wide, narrow) = (rig.pa.to(BIRCH.pod(2)), rig.pa.to(NARROW.pod(2)));
    let sent = |description, packet: Packet| row(description, rig.pa.sends(&packet));
    // A test run can set a segment size but no GSO type, and the kernel resizes no such packet. So
    // `CannotResize` shows that the size was accepted.
    let gso = |description, packet, size, outcome| {
        sent(description, packet)
            .with_gso_size(size)
            .gets_handed_on(outcome)
    };
    let (bulk, tcp_headers, udp_headers) = ([7; 3000], 40, 28);
    vec![
        tunnelled(rig, "the pod's MTU", wide.udp_of(POD_MTU), BIRCH),
        sent("a byte more", wide.udp_of(POD_MTU + 1)).gets_handed_on(TooBig),
        tunnelled(
            rig,
            "all that a narrow route takes",
            narrow.udp_of(NARROWEST),
            NARROW,
        ),
        sent("a byte more than it takes", narrow.udp_of(NARROWEST + 1)).gets_handed_on(TooBig),
        gso(
            "TCP segments that fit",
            wide.tcp_with(&bulk),
            POD_MTU - tcp_headers,
            CannotResize,
        ),
        gso(
            "TCP segments a byte over",
            wide.tcp_with(&bulk),
            POD_MTU - tcp_headers + 1,
            TooBig,
        ),
        gso(
            "UDP segments that fit",
            wide.udp_with(&bulk),
            POD_MTU - udp_headers,
            CannotResize,
        ),
        gso(
            "UDP segments a byte over",
            wide.udp_with(&bulk),
            POD_MTU - udp_headers + 1,
            TooBig,
        ),
        gso(
            "narrow segments",
            narrow.tcp_with(&bulk),
            NARROWEST - tcp_headers,
            CannotResize,
        ),
        gso(
            "too wide for the route",
            narrow.tcp_with(&bulk),
            NARROWEST - tcp_headers + 1,
            TooBig,
        ),
    ]
}

pub fn unlocked_route_mtu(rig: &Rig) -> Vec<Row> {
    let flow = rig.pa.to(NARROW_UNLOCKED.pod(2));
    vec![
        tunnelled(
            rig,
            "all that it takes",
            flow.udp_of(NARROWEST),
            NARROW_UNLOCKED,
        ),
        row("a byte more", rig.pa.sends(&flow.udp_of(NARROWEST + 1))).gets_handed_on(TooBig),
    ]
}

pub fn senders(rig: &Rig) -> Vec<Row> {
    let sources = [
        rig.pb.address,
        VACANT,
        GATEWAY,
        BIRCH.pod(3),
        ALDER,
        Ipv4Addr::UNSPECIFIED,
    ];
    let mut rows = Vec::new();
    for source in sources {
        for destination in [BIRCH.pod(2), rig.pb.address, SERVICE] {
            let input = rig.pa.sends(&Flow::new(source, destination).udp());
            rows.push(row(format!("{source} to {destination}"), input).gets_dropped(SpoofedSource));
        }
    }
    let forged = rig.pb.to(BIRCH.pod(2));
    for (kind, packet, _) in not_carried(forged) {
        rows.push(
            row(format!("forged, {kind}"), rig.pa.sends(&packet)).gets_dropped(SpoofedSource),
        );
    }
    let tagged = [&[0, 0, 0x08, 0][..], &forged.udp().bytes()].concat();
    for kind in [
        EtherType::VLAN_TAGGED_FRAME,
        EtherType::PROVIDER_BRIDGING,
        EtherType(0x88b5),
    ] {
        let input = rig.pa.hook().gets(rig.pa.uplink.frame_of(kind, &tagged));
        rows.push(row(format!("{kind:?}"), input).gets_dropped(NotIp));
    }
    rows
}

pub fn hand_offs(rig: &Rig) -> Vec<Row> {
    let Rig { pa, limited, .. } = rig;
    let mut rows = Vec::new();
    for destination in [BIRCH.pod(2), rig.pb.address] {
        for (kind, packet, reason) in not_carried(pa.to(destination)) {
            rows.push(
                row(format!("{kind} to {destination}"), pa.sends(&packet)).gets_handed_on(reason),
            );
        }
        let input = limited.sends(&limited.to(destination).udp());
        rows.push(
            row(format!("a limited pod to {destination}"), input).gets_handed_on(KernelPathPod),
        );
    }
    let to = |address| row(format!("to {address}"), pa.sends(&pa.to(address).udp()));
    for address in [
        SERVICE,
        GATEWAY,
        VACANT,
        ALDER,
        BIRCH.address,
        STRANGER,
        Ipv4Addr::BROADCAST,
    ] {
        rows.push(to(address).gets_handed_on(NotToPod));
    }
    let framed = |kind, bytes: Vec<u8>| pa.hook().gets(pa.uplink.frame_of(kind, &bytes));
    let arp = arp_request(pa.uplink.from, pa.address, GATEWAY);
    rows.extend([
        to(limited.address).gets_handed_on(KernelPathPod),
        to(CUT_OFF.pod(2)).gets_handed_on(NoUnderlayRoute),
        to(BEHIND_VPN.pod(2)).gets_handed_on(KernelPathPeer),
        row("ARP", framed(EtherType::ARP, arp)).gets_handed_on(OtherProtocol),
        row("IPv6", framed(EtherType::IPV6, ipv6_datagram())).gets_handed_on(OtherProtocol),
    ]);
    rows
}
