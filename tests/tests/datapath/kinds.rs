//! The kinds of packet that pass between two pods, whichever way they go.

use etherparse::IpNumber;
use overlay_common::outcome::Outcome::{self, *};
use overlay_tests::Family;

use crate::frames::{Flow, Packet};
use crate::rig::POD_MTU;

/// Those that the fast path carries.
pub fn carried(flow: Flow) -> Vec<(&'static str, Packet)> {
    let udp = flow.udp();
    let mut kinds = vec![
        ("UDP", flow.udp()),
        ("an empty datagram", flow.udp_with(&[])),
        ("TCP", flow.tcp()),
        ("a bare ACK", flow.tcp_with(&[])),
        ("a SYN-ACK", flow.syn_ack()),
        ("an echo request", flow.echo_request()),
        ("an echo reply", flow.echo_reply()),
        ("a full-sized packet", flow.udp_of(POD_MTU)),
        ("TTL 2", udp.with_ttl(2)),
        ("TTL 255", udp.with_ttl(255)),
    ];
    if flow.family() == Family::V4 {
        // The id takes up the whole checksum, which the TTL's step then makes wrap around.
        let wrapping = udp.with(|ip| ip.identification = ip.calc_header_checksum() + 0x80);
        assert_eq!(wrapping.bytes()[10], 0xff);
        kinds.extend([
            ("no DF", udp.with(|ip| ip.dont_fragment = false)),
            ("a checksum that wraps", wrapping),
        ]);
    }
    kinds
}

/// Those that only the kernel carries.
pub fn not_carried(flow: Flow) -> Vec<(&'static str, Packet, Outcome)> {
    let (udp, echo) = (flow.udp(), flow.echo_request());
    let other_icmp = flow.family().pick(IpNumber::IPV6_ICMP, IpNumber::ICMP);
    let mut kinds = vec![
        ("TTL 1", udp.with_ttl(1), TtlExpired),
        ("TTL 0", udp.with_ttl(0), TtlExpired),
        ("a first fragment", udp.first_fragment(), Fragment),
        ("a last fragment", udp.last_fragment(), Fragment),
        ("IP options", udp.with_options(), IpOptions),
        ("an ICMP error", flow.port_unreachable(), OtherProtocol),
        (
            "the other family's ICMP",
            echo.with_protocol(other_icmp),
            OtherProtocol,
        ),
        ("SCTP", flow.sctp(), OtherProtocol),
        ("a cut UDP header", udp.cut_to(7), Malformed),
        ("a cut TCP header", flow.tcp().cut_to(19), Malformed),
        ("a cut ICMP header", echo.cut_to(7), Malformed),
        (
            "an IP length too long",
            udp.with_length_off_by(1),
            Malformed,
        ),
    ];
    if flow.family() == Family::V6 {
        let behind = |kind| udp.with_extension(kind, 24);
        kinds.extend([
            (
                "hop-by-hop options",
                behind(IpNumber::IPV6_HEADER_HOP_BY_HOP),
                IpOptions,
            ),
            (
                "a routing header",
                behind(IpNumber::IPV6_ROUTE_HEADER),
                IpOptions,
            ),
            (
                "an authentication header",
                behind(IpNumber::AUTHENTICATION_HEADER),
                OtherProtocol,
            ),
            ("an atomic fragment", udp.fragment_at(0), Fragment),
            (
                "a fragment behind options",
                udp.first_fragment().with_options(),
                IpOptions,
            ),
            (
                "neighbour discovery",
                flow.neighbour_solicitation(),
                OtherProtocol,
            ),
        ]);
    }
    kinds
}
