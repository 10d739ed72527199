//! Direct routing: what passes between this node and one on its link, with no tunnel.

use etherparse::{IpEcn, TcpHeader};
use overlay_common::abi::MARK_UNTRANSLATED;
use overlay_common::outcome::Outcome::*;

use crate::address;
use crate::encap::tunnelled;
use crate::frames::{Flow, IP, Link, Packet, header_length, with_bad_version};
use crate::kinds::{carried, not_carried};
use crate::peers::Way;
use crate::program::{Hook, Input, Verdict};
use crate::rig::{Lane, POD_MTU};
use crate::table::{Row, row};

/// From `pa` to a pod of the direct peer.
fn outward(lane: &Lane) -> Flow {
    lane.pa.to(lane.peer(Way::Direct).pod(2))
}

fn to_peer(lane: &Lane) -> Link {
    lane.link_to(lane.peer(Way::Direct))
}

fn from_peer(lane: &Lane, packet: &Packet) -> Input {
    Hook::Wire.gets(to_peer(lane).reversed().frame(packet))
}

fn leaves(lane: &Lane, description: &str, packet: Packet) -> Row {
    let frame = to_peer(lane).frame(&packet.routed());
    row(description, lane.pa.sends(&packet)).becomes(Verdict::Redirect, frame, Some(DirectOut))
}

fn arrives(lane: &Lane, description: &str, packet: Packet) -> Row {
    let frame = lane.pa.downlink().frame(&packet.routed());
    row(description, from_peer(lane, &packet)).becomes(Verdict::Redirect, frame, Some(DirectIn))
}

pub fn departures(lane: &Lane) -> Vec<Row> {
    let flow = outward(lane);
    let kinds = carried(flow).into_iter();
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| leaves(lane, kind, packet))
        .collect();
    let (bulk, congested) = (flow.tcp_with(&[7; 3000]), IpEcn::CongestionExperienced);
    let fitting = POD_MTU - header_length(lane.pods) - TcpHeader::MIN_LEN;
    let too_big =
        |description, packet| row(description, lane.pa.sends(packet)).gets_handed_on(TooBig);
    rows.extend([
        leaves(lane, "DSCP and ECN stay", flow.tcp().with_ecn(congested)),
        leaves(lane, "segments that fit", bulk.clone()).with_gso_size(fitting),
        too_big("segments a byte over", &bulk).with_gso_size(fitting + 1),
        too_big("a byte over the peer's MTU", &flow.udp_of(POD_MTU + 1)),
    ]);
    rows
}

pub fn arrivals(lane: &Lane) -> Vec<Row> {
    let flow = outward(lane).reversed();
    let congested = flow.tcp().with_ecn(IpEcn::CongestionExperienced);
    let mut padded = flow.udp_with(&[]);
    padded.body.extend([0; 18]);
    let kinds = carried(flow).into_iter().chain([
        ("a SYN", flow.syn()),
        ("DSCP and ECN stay", congested),
        ("Ethernet's padding, which the pod trims", padded),
    ]);
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| arrives(lane, kind, packet))
        .collect();
    let limited = Flow::new(flow.from.ip(), lane.limited.address).udp();
    let kinds = not_carried(flow).into_iter();
    for (kind, packet, reason) in kinds.chain([("to a limited pod", limited, KernelPathPod)]) {
        rows.push(row(kind, from_peer(lane, &packet)).gets_handed_on(reason));
    }
    let frame = from_peer(lane, &flow.udp()).frame;
    let other_version = Hook::Wire.gets(with_bad_version(frame.clone(), IP));
    rows.extend([
        row("another IP version", other_version).gets_handed_on(Malformed),
        row("XDP leaves it to TC", Hook::Xdp.gets(frame)),
    ]);
    rows
}

pub fn senders(lane: &Lane) -> Vec<Row> {
    let &Lane { pods, pa, .. } = lane;
    let flow = outward(lane).reversed();
    let mut other_link = to_peer(lane).reversed();
    other_link.to = lane.second_nic.mac;
    let mut rows = Vec::new();
    for (kind, packet) in [
        ("whole", flow.udp()),
        ("a fragment", flow.udp().last_fragment()),
    ] {
        let input = Hook::SecondWire.gets(other_link.frame(&packet));
        rows.push(row(format!("by another link, {kind}"), input).gets_dropped(WrongNode));
    }
    // The host's firewall and routes judge these.
    let sources = [
        lane.birch.pod(2),
        lane.pb.address,
        address::unassigned(pods),
        address::stranger(pods),
    ];
    let destinations = [
        address::host(pods),
        address::vacant(pods),
        address::alder(pods),
        lane.birch.pod(2),
    ];
    let flows = (sources
        .map(|source| Flow::new(source, pa.address))
        .into_iter())
    .chain(destinations.map(|destination| Flow::new(flow.from.ip(), destination)));
    rows.extend(flows.map(|flow| row(format!("{flow:?}"), from_peer(lane, &flow.udp()))));
    rows
}

/// With no tunnel device on the way, the NIC is the exit of the stack.
pub fn translated_flows(lane: &Lane) -> Vec<Row> {
    let exit = |description, packet: Packet| {
        row(
            description,
            Hook::NicExit.gets(to_peer(lane).frame(&packet)),
        )
    };
    let [plain, service] = [1, 2].map(|port| outward(lane).with_client_port(port));
    vec![
        exit("an untranslated fragment", plain.udp().first_fragment()).with_mark(MARK_UNTRANSLATED),
        exit("a translated request", service.udp()),
        row("its reply", from_peer(lane, &service.reversed().udp())).gets_handed_on(Translated),
        row("the pod uses the same ports", lane.pa.sends(&service.udp()))
            .gets_handed_on(Translated),
        arrives(
            lane,
            "the fragment's flow stays fast",
            plain.reversed().udp(),
        ),
        leaves(lane, "both ways", plain.udp()),
    ]
}

/// For a peer that offers direct routing, where it cannot be had.
pub fn unavailable(lane: &Lane) -> Vec<Row> {
    let flow = outward(lane);
    vec![
        tunnelled(lane, "to the peer", flow.udp(), lane.peer(Way::Direct)),
        row(
            "a bare packet from it",
            from_peer(lane, &flow.reversed().udp()),
        ),
    ]
}
