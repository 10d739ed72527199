//! What becomes of the frames that arrive on the NIC. Most tables hold for TC and XDP alike.

use std::fs;

use etherparse::EtherType;
use etherparse::IpEcn::{CongestionExperienced as Ce, Ect0, Ect1, NotEct};
use overlay_common::outcome::Outcome::*;
use overlay_tests::Family;

use crate::address;
use crate::frames::{
    Flow, INNER_IP, IP, Link, Packet, TRANSPORT, Tunnel, arp_request, ether_type, header_length,
    offset, with_bad_checksum, with_bad_version,
};
use crate::kinds::{carried, not_carried};
use crate::maps;
use crate::peers::{Peer, Way};
use crate::program::{Hook, Verdict};
use crate::rig::{Lane, LocalPod, Rig};
use crate::table::{Row, row};

const OTHER_MAC: [u8; 6] = [0x02, 0x0f, 0, 0, 0, 1];

/// The Ethernet header that XDP leaves for TC.
pub fn signed_link(rig: &Rig) -> Link {
    let from = maps::settings().xdp_signature.octets;
    Link {
        from,
        to: rig.nic.mac,
    }
}

/// Linux 6.3 let TC strip a header of another family than the packet inside.
fn tc_can_change_family() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("the kernel's release");
    let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
    numbers
        .map(|number| number.parse::<u32>().expect("a version"))
        .ge([6, 3])
}

/// `row`'s frame is stripped, and `packet` is left of it for `pod`.
pub fn stripped(lane: &Lane, hook: Hook, row: Row, pod: LocalPod, packet: &[u8]) -> Row {
    let (verdict, link, counter) = match hook {
        Hook::Xdp => (Verdict::Next, signed_link(lane), DecapXdp),
        _ if lane.pods == lane.underlay || tc_can_change_family() => {
            (Verdict::Redirect, pod.downlink(), Decap)
        }
        _ => return row.gets_handed_on(CannotResize),
    };
    row.becomes(
        verdict,
        link.frame_of(ether_type(lane.pods), packet),
        Some(counter),
    )
}

fn from_birch(lane: &Lane) -> (Tunnel, Flow) {
    (
        lane.tunnel_from(lane.birch),
        Flow::new(lane.birch.pod(2), lane.pa.address),
    )
}

pub fn deliveries(lane: &Lane, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(lane);
    let arrives = |description: &str, frame, pod, packet: &Packet| {
        let row = row(description, hook.gets(frame));
        stripped(lane, hook, row, pod, &packet.routed().bytes())
    };
    let kinds = carried(flow).into_iter().chain([("a SYN", flow.syn())]);
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| arrives(kind, tunnel.frame(&packet), lane.pa, &packet))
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
            lane.pa,
            &udp,
        ));
    }
    // Whichever way this node sends to a peer, it takes that peer's tunnel packets.
    let flannel = (lane.pods == lane.underlay).then_some(Way::Flannel);
    for way in [Way::Routed, Way::Direct].into_iter().chain(flannel) {
        let peer = lane.peer(way);
        let packet = Flow::new(peer.pod(9), lane.pb.address).tcp();
        let frame = lane.tunnel_from(peer).frame(&packet);
        rows.push(arrives(
            &format!("from {way:?} to another pod"),
            frame,
            lane.pb,
            &packet,
        ));
    }
    if lane.pods == Family::V4 {
        let damaged = with_bad_checksum(tunnel.frame(&udp), offset(lane.underlay, INNER_IP));
        let still_damaged = with_bad_checksum(udp.routed().bytes(), 0);
        let damaged = row("a bad inner checksum stays bad", hook.gets(damaged));
        rows.push(stripped(lane, hook, damaged, lane.pa, &still_damaged));
    }
    rows
}

/// Figure 4 of RFC 6040.
pub fn congestion(lane: &Lane, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(lane);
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
                Some(packet) => stripped(lane, hook, row, lane.pa, &packet.bytes()),
                None => row.gets_dropped(Congested),
            });
        }
    }
    rows
}

pub fn senders(lane: &Lane, hook: Hook) -> Vec<Row> {
    let &Lane {
        pods,
        underlay,
        pa,
        pb,
        ..
    } = lane;
    let (birch, flow) = from_birch(lane);
    let from = |address| birch.with(|tunnel| tunnel.outer.from.set_ip(address));
    let (stranger, nobody) = (
        from(address::stranger(underlay)),
        from(underlay.unspecified()),
    );
    let arrives =
        |description: &str, outer: Packet| row(description, hook.gets(birch.link.frame(&outer)));
    let claiming = |source| Flow::new(source, pa.address).udp();
    // Its address in this underlay's family is zero in the table.
    let elsewhere = Peer {
        underlay: underlay.pick(Family::V6, Family::V4),
        ..lane.birch
    };
    let mut unknown = vec![
        ("a pod's source", stranger.packet(&flow.udp())),
        (
            "its own source",
            stranger.packet(&claiming(address::stranger(pods))),
        ),
        ("a local source", stranger.packet(&claiming(pb.address))),
        (
            "to the host",
            stranger.packet(&Flow::new(flow.from.ip(), address::host(pods)).udp()),
        ),
        (
            "ARP",
            stranger.packet_of(EtherType::ARP, &arp_request(OTHER_MAC)),
        ),
        ("an empty frame", stranger.packet_of(ether_type(pods), &[])),
        (
            "no outer source",
            nobody.packet(&claiming(elsewhere.pod(2))),
        ),
    ];
    if underlay == Family::V4 {
        unknown.push((
            "an outer fragment",
            stranger.packet(&flow.udp()).first_fragment(),
        ));
    }
    let kinds = not_carried(flow).into_iter();
    unknown.extend(kinds.map(|(kind, packet, _)| (kind, stranger.packet(&packet))));
    let mut rows: Vec<_> = (unknown.into_iter())
        .map(|(kind, outer)| {
            arrives(&format!("a stranger, {kind}"), outer).gets_dropped(UnknownNode)
        })
        .collect();
    for source in [
        lane.cedar.pod(2),
        elsewhere.pod(2),
        pb.address,
        address::vacant(pods),
    ] {
        let description = format!("birch claims {source}");
        rows.push(arrives(&description, birch.packet(&claiming(source))).gets_dropped(WrongNode));
    }
    for source in [address::stranger(pods), address::link_local(pods, 7)] {
        let description = format!("birch forwards for {source}");
        rows.push(
            arrives(&description, birch.packet(&claiming(source))).gets_handed_on(NotFromPod),
        );
    }
    rows
}

pub fn hand_offs(lane: &Lane, hook: Hook) -> Vec<Row> {
    let &Lane { pods, underlay, .. } = lane;
    let (tunnel, flow) = from_birch(lane);
    let (udp, inner_ip) = (flow.udp(), offset(underlay, INNER_IP));
    let to = |address| tunnel.frame(&Flow::new(flow.from.ip(), address).udp());
    let changed = |change: fn(&mut Tunnel)| tunnel.with(change).frame(&udp);
    let framed = |outer: Packet| tunnel.link.frame(&outer);
    let (outer, whole) = (tunnel.packet(&udp), tunnel.frame(&udp));
    let mut udp_too_short = whole.clone();
    udp_too_short[offset(underlay, TRANSPORT) + 5] -= 1;
    let arp = tunnel.packet_of(EtherType::ARP, &arp_request(OTHER_MAC));
    let mut frames = vec![
        ("to the host", to(address::host(pods)), NotToPod),
        ("to no pod", to(address::vacant(pods)), NotToPod),
        ("to a third node's pod", to(lane.cedar.pod(2)), NotToPod),
        ("to a limited pod", to(lane.limited.address), KernelPathPod),
        ("ARP inside", framed(arp), OtherProtocol),
        (
            "another tunnel MAC",
            changed(|tunnel| tunnel.inner_link.to = OTHER_MAC),
            WrongVtepMac,
        ),
    ];
    let mut malformed = vec![
        ("no VNI flag", changed(|tunnel| tunnel.vxlan[0] = 0)),
        (
            "a reserved VXLAN bit",
            changed(|tunnel| tunnel.vxlan[7] = 1),
        ),
        (
            "an outer length too long",
            framed(outer.with_length_off_by(1)),
        ),
        ("a UDP length too short", udp_too_short),
        (
            "an inner length too short",
            tunnel.frame(&udp.with_length_off_by(-1)),
        ),
        (
            "another inner version",
            with_bad_version(whole.clone(), inner_ip),
        ),
        ("a trailing byte", [&whole[..], &[0]].concat()),
        (
            "a cut inner header",
            whole[..inner_ip + header_length(pods) - 1].to_vec(),
        ),
    ];
    if underlay == Family::V4 {
        frames.push((
            "an outer fragment",
            framed(outer.first_fragment()),
            OuterFragment,
        ));
        malformed.push(("a bad outer checksum", with_bad_checksum(whole, IP)));
    }
    frames.extend(
        malformed
            .into_iter()
            .map(|(kind, frame)| (kind, frame, Malformed)),
    );
    let kinds = not_carried(flow).into_iter();
    frames.extend(kinds.map(|(kind, packet, reason)| (kind, tunnel.frame(&packet), reason)));
    (frames.into_iter())
        .map(|(kind, frame, reason)| row(kind, hook.gets(frame)).gets_handed_on(reason))
        .collect()
}

pub fn foreign(lane: &Lane, hook: Hook) -> Vec<Row> {
    let (tunnel, flow) = from_birch(lane);
    let underlay = lane.underlay;
    let (link, host) = (
        tunnel.link,
        Flow::new(address::stranger(underlay), address::alder(underlay)),
    );
    let changed = |change: &dyn Fn(&mut Tunnel)| tunnel.with(change).frame(&flow.udp());
    let outer = tunnel.packet(&flow.udp());
    let tag = [[0, 42], ether_type(underlay).0.to_be_bytes()];
    let tagged = [tag.as_flattened(), &outer.bytes()].concat();
    let mut packets = vec![
        ("TCP to the host", host.syn()),
        ("UDP to the host", host.udp()),
        ("a ping of the host", host.echo_request()),
        (
            "TCP to the tunnel's port",
            tunnel.outer.tcp_with(&outer.body),
        ),
        (
            "a datagram too short for VXLAN",
            tunnel.outer.udp_with(&[0x08; 7]),
        ),
        // The host's firewall judges these, once the kernel has found their UDP header.
        ("outer options", outer.with_options()),
        (
            "a later fragment that looks like a tunnel",
            outer.last_fragment(),
        ),
    ];
    if underlay == Family::V6 {
        packets.push(("a first fragment", outer.first_fragment()));
        packets.push(("neighbour discovery", host.neighbour_solicitation()));
    }
    let mut frames = vec![
        (
            "ARP",
            link.frame_of(EtherType::ARP, &arp_request(OTHER_MAC)),
        ),
        (
            "a VLAN's tunnel",
            link.frame_of(EtherType::VLAN_TAGGED_FRAME, &tagged),
        ),
        (
            "another IP version",
            with_bad_version(link.frame(&outer), IP),
        ),
        (
            "another port",
            changed(&|tunnel| tunnel.outer.to.set_port(4789)),
        ),
        ("another VNI", changed(&|tunnel| tunnel.vxlan[6] = 2)),
        (
            "another VNI's high byte",
            changed(&|tunnel| tunnel.vxlan[4] = 1),
        ),
        (
            "another address",
            changed(&|tunnel| tunnel.outer.to.set_ip(address::stranger(underlay))),
        ),
    ];
    frames.extend(
        packets
            .iter()
            .map(|(kind, packet)| (*kind, link.frame(packet))),
    );
    if hook == Hook::Wire {
        frames.push(("another MAC", changed(&|tunnel| tunnel.link.to = OTHER_MAC)));
    }
    let rows = frames
        .into_iter()
        .map(|(kind, frame)| row(kind, hook.gets(frame)));
    // XDP has no mark.
    let mark = if hook == Hook::Wire { 0x4000 } else { 0 };
    rows.map(|row| row.with_mark(mark).leaves_mark(mark))
        .collect()
}

pub fn signatures(lane: &Lane) -> Vec<Row> {
    let (tunnel, flow) = from_birch(lane);
    let (signed, packet) = (signed_link(lane), flow.udp());
    let in_tunnel = tunnel.with(|tunnel| tunnel.link = signed).frame(&packet);
    let mut rows = vec![
        // XDP has counted it and aged it.
        row(
            "a signed frame at TC",
            Hook::Wire.gets(signed.frame(&packet)),
        )
        .becomes(Verdict::Redirect, lane.pa.downlink().frame(&packet), None),
        row("a forged signature", Hook::Xdp.gets(signed.frame(&packet))).gets_dropped(UnknownNode),
        row("one on a tunnel packet", Hook::Xdp.gets(in_tunnel)).gets_dropped(UnknownNode),
    ];
    let outsider = Flow::new(address::stranger(lane.pods), lane.pa.address).udp();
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
pub fn without_xdp(lane: &Lane) -> Vec<Row> {
    let link = Link {
        from: [0; 6],
        to: lane.nic.mac,
    };
    let frame = link.frame(&Flow::new(address::stranger(lane.pods), lane.pa.address).udp());
    vec![row("a source MAC of zero", Hook::Wire.gets(frame))]
}
