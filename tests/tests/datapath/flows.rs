//! What the programs remember of flows that netfilter may have translated.

use etherparse::{EtherType, IpNumber};
use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};
use overlay_common::outcome::Outcome::*;
use overlay_tests::Family;

use crate::address;
use crate::decap::stripped;
use crate::encap::{delivered, tunnelled};
use crate::frames::{Flow, Packet, arp_request};
use crate::maps;
use crate::program::{Hook, Input};
use crate::rig::{Lane, LocalPod};
use crate::table::{Row, row};

/// kube-proxy's mark, which we must leave alone.
const FOREIGN_MARK: u32 = 0x4000;

pub fn stack_to_tunnel(lane: &Lane, packet: &Packet) -> Input {
    let hook = Hook::Stack {
        ifindex: lane.tunnel_device(lane.underlay).ifindex,
    };
    hook.gets(lane.tunnel_to(lane.birch).inner_link.frame(packet))
}

pub fn stack_to_pod(pod: LocalPod, packet: &Packet) -> Input {
    Hook::Stack {
        ifindex: pod.ifindex,
    }
    .gets(pod.downlink().frame(packet))
}

pub fn from_birch(lane: &Lane, hook: Hook, packet: &Packet) -> Input {
    hook.gets(lane.tunnel_from(lane.birch).frame(packet))
}

/// A packet from birch takes the fast path to `pod`.
fn arrives_fast(lane: &Lane, description: &str, pod: LocalPod, packet: Packet) -> Row {
    let row = row(description, from_birch(lane, Hook::Wire, &packet));
    stripped(lane, Hook::Wire, row, pod, &packet.routed().bytes())
}

/// In the order of RFC 8200, section 4.1.
fn behind_every_extension(packet: &Packet) -> Packet {
    let inside_routing = packet.with_options().first_fragment();
    let routed = inside_routing.with_extension(IpNumber::IPV6_ROUTE_HEADER, 40);
    (routed.with_options()).with_extension(IpNumber::IPV6_HEADER_HOP_BY_HOP, 256)
}

pub fn recorded(lane: &Lane) -> Vec<Row> {
    let &Lane { pa, pb, .. } = lane;
    let out = pa.to(lane.birch.pod(2));
    let back = out.reversed();
    let mut rows = Vec::new();
    // Each case comes before the next protocol's record, and so shows that they do not share one.
    for (kind, request, reply) in [
        ("UDP", out.udp(), back.udp()),
        ("TCP", out.syn(), back.syn_ack()),
        ("echo", out.echo_request(), back.echo_reply()),
    ] {
        let step = |what, input| row(format!("{kind}: {what}"), input);
        rows.extend([
            arrives_fast(
                lane,
                &format!("{kind}: before any record"),
                pa,
                reply.clone(),
            ),
            step(
                "the request leaves the stack",
                stack_to_tunnel(lane, &request),
            ),
            step("the reply at XDP", from_birch(lane, Hook::Xdp, &reply)),
            step("the reply at TC", from_birch(lane, Hook::Wire, &reply))
                .gets_handed_on(Translated)
                .leaves_mark(0),
            step("the pod uses the same ports", pa.sends(&request)).gets_handed_on(Translated),
        ]);
    }
    type Bend = fn(&Packet) -> Packet;
    let mut shapes: Vec<(_, Bend)> = vec![
        ("with options", Packet::with_options),
        ("in fragments", Packet::first_fragment),
    ];
    if lane.pods == Family::V6 {
        shapes.push(("behind every extension header", behind_every_extension));
    }
    for ((shape, bend), port) in shapes.into_iter().zip(2..) {
        let flow = out.with_client_port(port);
        let reply = from_birch(lane, Hook::Wire, &flow.reversed().udp());
        rows.extend([
            row(
                format!("a request {shape}"),
                stack_to_tunnel(lane, &bend(&flow.udp())),
            ),
            row(format!("the plain reply to one {shape}"), reply).gets_handed_on(Translated),
        ]);
    }
    let other = out.with_client_port(1);
    let (local, inbound) = (pa.to(pb.address), Flow::new(lane.birch.pod(7), pb.address));
    rows.extend([
        arrives_fast(lane, "another port's flow", pa, other.reversed().udp()),
        row(
            "a request to a backend on this node",
            stack_to_pod(pb, &local.udp()),
        ),
        row("the backend's reply", pb.sends(&local.reversed().udp())).gets_handed_on(Translated),
        row(
            "a remote pod's request to a hostPort",
            stack_to_pod(pb, &inbound.udp()),
        ),
        row("the reply to it", pb.sends(&inbound.reversed().udp())).gets_handed_on(Translated),
    ]);
    rows
}

pub fn not_recorded(lane: &Lane) -> Vec<Row> {
    let pa = lane.pa;
    let out = pa.to(lane.birch.pod(2));
    let (fragment, marked) = (out.udp().first_fragment(), FOREIGN_MARK | MARK_UNTRANSLATED);
    let exit = Hook::Stack {
        ifindex: pa.ifindex,
    };
    vec![
        row(
            "a fragment is marked as it is handed on",
            pa.sends(&fragment),
        )
        .with_mark(FOREIGN_MARK)
        .gets_handed_on(Fragment)
        .leaves_mark(marked),
        row(
            "and loses our marks as it leaves the stack",
            stack_to_tunnel(lane, &fragment),
        )
        .with_mark(marked | MARK_REMAP_PORT)
        .leaves_mark(FOREIGN_MARK),
        row(
            "a later fragment has no ports",
            stack_to_tunnel(lane, &out.udp().last_fragment()),
        ),
        row(
            "an ICMP error",
            stack_to_tunnel(lane, &out.port_unreachable()),
        ),
        row(
            "ARP",
            exit.gets(
                pa.downlink()
                    .frame_of(EtherType::ARP, &arp_request(pa.uplink.to)),
            ),
        ),
        tunnelled(lane, "the flow stays fast", out.udp(), lane.birch),
        arrives_fast(lane, "so does its reply", pa, out.reversed().udp()),
        arrives_fast(lane, "and so does echo", pa, out.reversed().echo_reply()),
    ]
}

pub fn dials(lane: &Lane) -> Vec<Row> {
    let (pa, pb, connection) = (lane.pa, lane.pb, lane.connection());
    let to_service = |port| pa.to(address::service(lane.pods)).with_client_port(port);
    let service_from = |description, packet: Packet, mark| {
        row(description, pa.sends(&packet))
            .gets_handed_on(NotToPod)
            .leaves_mark(mark)
    };
    // No other test sends from these.
    let (used, unused) = (777, 778);
    vec![
        row(
            "a SYN that no socket sent",
            pa.sends(&pa.to(lane.birch.pod(2)).syn()),
        )
        .gets_handed_on(UntrackedDial)
        .leaves_mark(0),
        delivered(lane, "a socket's SYN", connection.syn()),
        service_from(
            "its port dials a Service",
            to_service(connection.from.port()).syn(),
            MARK_REMAP_PORT,
        ),
        service_from("another port does", to_service(unused).syn(), 0),
        row(
            "a SYN is translated into its ports",
            stack_to_pod(pb, &connection.syn()),
        )
        .gets_dropped(PortClash),
        delivered(lane, "the connection goes on", connection.tcp()),
        delivered(
            lane,
            "direct UDP",
            pa.to(pb.address).with_client_port(used).udp(),
        ),
        service_from(
            "its port sends to a Service",
            to_service(used).udp(),
            MARK_REMAP_PORT,
        ),
        service_from("another UDP port does", to_service(unused).udp(), 0),
    ]
}

pub fn overflow(lane: &Lane) -> Vec<Row> {
    let &Lane { pa, pb, .. } = lane;
    let (out, bystander) = (
        pa.to(lane.birch.pod(2)),
        pb.to(lane.birch.pod(2)).reversed(),
    );
    let reply = out.reversed().udp();
    let from = |source| stack_to_pod(pb, &Flow::new(source, pb.address).udp());
    vec![
        row(
            "the host's flows need no room",
            from(address::host(lane.pods)),
        )
        .after(|lane| maps::fill_flows(lane.pods)),
        row("nor do an outsider's", from(address::stranger(lane.pods))),
        row("a pod's finds none", stack_to_tunnel(lane, &out.udp())).gets_handed_on(FlowMapFull),
        row("its reply at XDP", from_birch(lane, Hook::Xdp, &reply)),
        row("its reply at TC", from_birch(lane, Hook::Wire, &reply)).gets_handed_on(FlowsUnknown),
        row("all that the pod sends", pa.sends(&out.tcp())).gets_handed_on(FlowsUnknown),
        row("all that is sent to it", pb.sends(&pb.to(pa.address).udp()))
            .gets_handed_on(FlowsUnknown),
        arrives_fast(lane, "another pod stays fast", pb, bystander.udp()),
        tunnelled(lane, "after a sweep", out.tcp(), lane.birch).after(|lane| lane.forget_flows()),
    ]
}
