//! What becomes of the frames that arrive on the NIC. Most tables hold for TC and XDP alike.

use etherparse::EtherType;
use etherparse::IpEcn::{CongestionExperienced as Ce, Ect0, Ect1, NotEct};
use overlay_common::outcome::Outcome::*;

use crate::encap::{carried, not_carried};
use crate::frames::{
    Flow, INNER_IP, IP, Link, Packet, TRANSPORT, Tunnel, arp_request, ipv6_datagram,
    with_bad_checksum,
};
use crate::maps;
use crate::program::{Hook, Verdict};
use crate::rig::{ALDER, BIRCH, CEDAR, GATEWAY, LocalPod, Rig, STRANGER, VACANT};
use crate::table::{Row, row};

const OTHER_MAC: [u8; 6] = [0x02, 0x0f, 0, 0, 0, 1];

/// The Ethernet header that XDP leaves for TC.
pub fn signed_link(rig: &Rig) -> Link {
    let from = maps::settings().xdp_signature.octets;
    Link {
        from,
        to: rig.nic_mac,
    }
}

/// `row`'s frame is stripped, and `packet` is left of it for `pod`.
pub fn stripped(rig: &Rig, hook: Hook, row: Row, pod: &LocalPod, packet: &[u8]) -> Row {
    let (verdict, link, counter) = match hook {
        Hook::Xdp => (Verdict::Next, signed_link(rig), DecapXdp),
        _ => (Verdict::Redirect, pod.downlink(), Decap),
    };
    row.becomes(
        verdict,
        link.frame_of(EtherType::IPV4, packet),
        Some(counter),
    )
}

fn from_birch(rig: &Rig) -> (Tunnel, Flow) {
    (
        rig.tunnel_from(BIRCH),
        Flow::new(BIRCH.pod(2), rig.pa.address),
    )
}

pub fn deliveries(rig: &Rig, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(rig);
    let arrives = |description: &str, frame, pod, packet: &Packet| {
        stripped(
            rig,
            hook,
            row(description, hook.gets(frame)),
            pod,
            &packet.routed().bytes(),
        )
    };
    let kinds = carried(flow).into_iter().chain([("a SYN", flow.syn())]);
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| arrives(kind, tunnel.frame(&packet), &rig.pa, &packet))
        .collect();

    let udp = flow.udp();
    let outer = tunnel.packet(&udp);
    let other_mac = tunnel.with(|tunnel| tunnel.inner_link.from = OTHER_MAC);
    for (description, outer) in [
        (
            "an outer UDP checksum",
            tunnel.outer.udp_with(&outer.body[8..]),
        ),
        ("an outer TTL of 1", outer.with_ttl(1)),
        ("an outer DSCP, which is not copied", outer.with_ecn(NotEct)),
        ("any inner source MAC", other_mac.packet(&udp)),
    ] {
        rows.push(arrives(
            description,
            tunnel.link.frame(&outer),
            &rig.pa,
            &udp,
        ));
    }
    let far = Flow::new(CEDAR.pod(9), rig.pb.address).tcp();
    rows.push(arrives(
        "another node and pod",
        rig.tunnel_from(CEDAR).frame(&far),
        &rig.pb,
        &far,
    ));
    let damaged = hook.gets(with_bad_checksum(tunnel.frame(&udp), INNER_IP));
    let still_damaged = with_bad_checksum(udp.routed().bytes(), 0);
    let damaged = row("a bad inner checksum stays bad", damaged);
    rows.push(stripped(rig, hook, damaged, &rig.pa, &still_damaged));
    rows
}

/// Figure 4 of RFC 6040.
pub fn congestion(rig: &Rig, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(rig);
    let outers = [NotEct, Ect0, Ect1, Ce];
    let figure = [
        (NotEct, [Some(NotEct), Some(NotEct), Some(NotEct), None]),
        (Ect0, [Ect0, Ect0, Ect1, Ce].map(Some)),
        (Ect1, [Ect1, Ect1, Ect1, Ce].map(Some)),
        (Ce, [Some(Ce); 4]),
    ];
    let mut rows = Vec::new();
    for (inner, results) in figure {
        for (outer, result) in outers.into_iter().zip(results) {
            let frame = tunnel
                .with(|tunnel| tunnel.ecn = outer)
                .frame(&flow.tcp().with_ecn(inner));
            let row = row(format!("{inner:?} in {outer:?}"), hook.gets(frame));
            rows.push(match result.map(|ecn| flow.tcp().with_ecn(ecn).routed()) {
                Some(packet) => stripped(rig, hook, row, &rig.pa, &packet.bytes()),
                None => row.gets_dropped(Congested),
            });
        }
    }
    rows
}

pub fn senders(rig: &Rig, hook: Hook) -> Vec<Row> {
    let (birch, flow) = from_birch(rig);
    let stranger = birch.with(|tunnel| tunnel.outer.from.set_ip(STRANGER));
    let arrives =
        |description: &str, outer: Packet| row(description, hook.gets(birch.link.frame(&outer)));
    let claiming = |source| Flow::new(source, rig.pa.address).udp();
    let arp = arp_request(OTHER_MAC, BIRCH.pod(0), GATEWAY);
    let mut rows = Vec::from(
        [
            (
                "a stranger with a pod's source",
                stranger.packet(&flow.udp()),
            ),
            (
                "a stranger with its own source",
                stranger.packet(&claiming(STRANGER)),
            ),
            (
                "a stranger with a local source",
                stranger.packet(&claiming(rig.pb.address)),
            ),
            (
                "a stranger to the host",
                stranger.packet(&Flow::new(BIRCH.pod(2), GATEWAY).udp()),
            ),
            (
                "a stranger's first fragment",
                stranger.packet(&flow.udp()).first_fragment(),
            ),
            ("a stranger's ARP", stranger.packet_of(EtherType::ARP, &arp)),
            (
                "a stranger's empty frame",
                stranger.packet_of(EtherType::IPV4, &[]),
            ),
        ]
        .map(|(description, outer)| arrives(description, outer).gets_dropped(UnknownNode)),
    );
    for (kind, packet, _) in not_carried(flow) {
        let description = format!("a stranger, {kind}");
        rows.push(arrives(&description, stranger.packet(&packet)).gets_dropped(UnknownNode));
    }
    for source in [CEDAR.pod(2), rig.pb.address, VACANT] {
        let description = format!("birch claims {source}");
        rows.push(arrives(&description, birch.packet(&claiming(source))).gets_dropped(WrongNode));
    }
    let outsider = birch.packet(&claiming(STRANGER));
    rows.push(arrives("birch forwards for an outsider", outsider).gets_handed_on(NotFromPod));
    rows
}

pub fn hand_offs(rig: &Rig, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(rig);
    let to = |address| tunnel.frame(&Flow::new(BIRCH.pod(2), address).udp());
    let changed = |change: fn(&mut Tunnel)| tunnel.with(change).frame(&flow.udp());
    let framed = |outer: Packet| tunnel.link.frame(&outer);
    let (outer, whole) = (tunnel.packet(&flow.udp()), tunnel.frame(&flow.udp()));
    let mut udp_too_short = whole.clone();
    udp_too_short[TRANSPORT + 5] -= 1;
    let arp = arp_request(OTHER_MAC, BIRCH.pod(0), GATEWAY);
    let inner_kinds = not_carried(flow).into_iter();
    let inner_kinds =
        inner_kinds.map(|(kind, packet, reason)| (kind, tunnel.frame(&packet), reason));
    let others = [
        ("to the host", to(GATEWAY), NotToPod),
        ("to no pod", to(VACANT), NotToPod),
        ("to a third node's pod", to(CEDAR.pod(2)), NotToPod),
        ("to a limited pod", to(rig.limited.address), KernelPathPod),
        (
            "an outer fragment",
            framed(outer.first_fragment()),
            OuterFragment,
        ),
        (
            "ARP inside",
            framed(tunnel.packet_of(EtherType::ARP, &arp)),
            OtherProtocol,
        ),
        (
            "IPv6 inside",
            framed(tunnel.packet_of(EtherType::IPV6, &ipv6_datagram())),
            OtherProtocol,
        ),
        (
            "another tunnel MAC",
            changed(|tunnel| tunnel.inner_link.to = OTHER_MAC),
            WrongVtepMac,
        ),
        (
            "no VNI flag",
            changed(|tunnel| tunnel.vxlan[0] = 0),
            Malformed,
        ),
        (
            "a reserved VXLAN bit",
            changed(|tunnel| tunnel.vxlan[7] = 1),
            Malformed,
        ),
        (
            "a bad outer checksum",
            with_bad_checksum(whole.clone(), IP),
            Malformed,
        ),
        (
            "an outer length too long",
            framed(outer.with(|ip| ip.total_len += 1)),
            Malformed,
        ),
        ("a UDP length too short", udp_too_short, Malformed),
        ("a trailing byte", [&whole[..], &[0]].concat(), Malformed),
        (
            "a cut inner header",
            whole[..INNER_IP + 19].to_vec(),
            Malformed,
        ),
    ];
    (inner_kinds.chain(others))
        .map(|(kind, frame, reason)| row(kind, hook.gets(frame)).gets_handed_on(reason))
        .collect()
}

pub fn foreign(rig: &Rig, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(rig);
    let (link, host) = (tunnel.link, Flow::new(STRANGER, ALDER));
    let changed = |change: fn(&mut Tunnel)| tunnel.with(change).frame(&flow.udp());
    let outer = tunnel.packet(&flow.udp());
    let tagged = [&[0, 42, 0x08, 0][..], &outer.bytes()].concat();
    let mut frames = vec![
        ("TCP to the host", link.frame(&host.syn())),
        ("UDP to the host", link.frame(&host.udp())),
        ("a ping of the host", link.frame(&host.echo_request())),
        (
            "TCP to the tunnel's port",
            link.frame(&tunnel.outer.tcp_with(&outer.body)),
        ),
        (
            "ARP",
            link.frame_of(EtherType::ARP, &arp_request(OTHER_MAC, STRANGER, ALDER)),
        ),
        ("IPv6", link.frame_of(EtherType::IPV6, &ipv6_datagram())),
        (
            "a VLAN's tunnel",
            link.frame_of(EtherType::VLAN_TAGGED_FRAME, &tagged),
        ),
        (
            "another port",
            changed(|tunnel| tunnel.outer.to.set_port(4789)),
        ),
        ("another VNI", changed(|tunnel| tunnel.vxlan[6] = 2)),
        (
            "another VNI's high byte",
            changed(|tunnel| tunnel.vxlan[4] = 1),
        ),
        (
            "another address",
            changed(|tunnel| tunnel.outer.to.set_ip(STRANGER)),
        ),
        (
            "a later fragment that looks like a tunnel",
            link.frame(&outer.last_fragment()),
        ),
        (
            "a datagram too short for VXLAN",
            link.frame(&tunnel.outer.udp_with(&[0x08; 7])),
        ),
    ];
    if hook == Hook::Wire {
        frames.push(("another MAC", changed(|tunnel| tunnel.link.to = OTHER_MAC)));
    }
    let rows = frames
        .into_iter()
        .map(|(kind, frame)| row(kind, hook.gets(frame)));
    // XDP has no mark.
    let mark = if hook == Hook::Wire { 0x4000 } else { 0 };
    rows.map(|row| row.with_mark(mark).leaves_mark(mark))
        .collect()
}

pub fn signatures(rig: &Rig) -> Vec<Row> {
    let (tunnel, flow) = from_birch(rig);
    let (signed, packet) = (signed_link(rig), flow.udp());
    let in_tunnel = tunnel.with(|tunnel| tunnel.link = signed).frame(&packet);
    let mut rows = vec![
        // XDP has counted it and aged it.
        row(
            "a signed frame at TC",
            Hook::Wire.gets(signed.frame(&packet)),
        )
        .becomes(Verdict::Redirect, rig.pa.downlink().frame(&packet), None),
        row("a forged signature", Hook::Xdp.gets(signed.frame(&packet))).gets_dropped(UnknownNode),
        row("one on a tunnel packet", Hook::Xdp.gets(in_tunnel)).gets_dropped(UnknownNode),
    ];
    let outsider = Flow::new(STRANGER, rig.pa.address).udp();
    for octet in 0..6 {
        let mut link = signed;
        link.from[octet] ^= 0x10;
        for hook in [Hook::Xdp, Hook::Wire] {
            let description = format!("octet {octet} of the signature differs at {hook:?}");
            rows.push(row(description, hook.gets(link.frame(&outsider))));
        }
    }
    rows
}

/// Without XDP the signature is zero, and must open no door.
pub fn without_xdp(rig: &Rig) -> Vec<Row> {
    let link = Link {
        from: [0; 6],
        to: rig.nic_mac,
    };
    let frame = link.frame(&Flow::new(STRANGER, rig.pa.address).udp());
    vec![row("a source MAC of zero", Hook::Wire.gets(frame))]
}
