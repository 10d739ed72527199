//! What the programs remember of flows that netfilter may have translated.

use etherparse::EtherType;
use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};
use overlay_common::outcome::Outcome::*;

use crate::decap::stripped;
use crate::encap::{delivered, tunnelled};
use crate::frames::{Flow, Packet, ipv6_datagram};
use crate::maps;
use crate::program::{Hook, Input};
use crate::rig::{BIRCH, GATEWAY, LocalPod, Rig, SERVICE, STRANGER};
use crate::table::{Row, row};

/// kube-proxy's mark, which we must leave alone.
const FOREIGN_MARK: u32 = 0x4000;

pub fn stack_to_tunnel(rig: &Rig, packet: &Packet) -> Input {
    let hook = Hook::Stack {
        ifindex: rig.tunnel_ifindex,
    };
    hook.gets(rig.tunnel_to(BIRCH).inner_link.frame(packet))
}

fn stack_to_pod(pod: &LocalPod, packet: &Packet) -> Input {
    Hook::Stack {
        ifindex: pod.ifindex,
    }
    .gets(pod.downlink().frame(packet))
}

fn from_birch(rig: &Rig, hook: Hook, packet: &Packet) -> Input {
    hook.gets(rig.tunnel_from(BIRCH).frame(packet))
}

/// A packet from birch takes the fast path to `pod`.
fn arrives_fast(rig: &Rig, description: &str, pod: &LocalPod, packet: Packet) -> Row {
    let row = row(description, from_birch(rig, Hook::Wire, &packet));
    stripped(rig, Hook::Wire, row, pod, &packet.routed().bytes())
}

pub fn recorded(rig: &Rig) -> Vec<Row> {
    let Rig { pa, pb, .. } = rig;
    let out = pa.to(BIRCH.pod(2));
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
                rig,
                &format!("{kind}: before any record"),
                pa,
                reply.clone(),
            ),
            step(
                "the request leaves the stack",
                stack_to_tunnel(rig, &request),
            ),
            step("the reply at XDP", from_birch(rig, Hook::Xdp, &reply)),
            step("the reply at TC", from_birch(rig, Hook::Wire, &reply))
                .gets_handed_on(Translated)
                .leaves_mark(0),
            step("the pod uses the same ports", pa.sends(&request)).gets_handed_on(Translated),
        ]);
    }
    let [options, fragment, other] = [1, 2, 3].map(|port| out.with_client_port(port));
    let reply_to = |flow: Flow| from_birch(rig, Hook::Wire, &flow.reversed().udp());
    let (local, inbound) = (pa.to(pb.address), Flow::new(BIRCH.pod(7), pb.address));
    rows.extend([
        arrives_fast(rig, "another port's flow", pa, other.reversed().udp()),
        row(
            "a request with options",
            stack_to_tunnel(rig, &options.udp().with_options()),
        ),
        row("its plain reply", reply_to(options)).gets_handed_on(Translated),
        row(
            "a request in fragments",
            stack_to_tunnel(rig, &fragment.udp().first_fragment()),
        ),
        row("its whole reply", reply_to(fragment)).gets_handed_on(Translated),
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

pub fn not_recorded(rig: &Rig) -> Vec<Row> {
    let pa = &rig.pa;
    let out = pa.to(BIRCH.pod(2));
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
            stack_to_tunnel(rig, &fragment),
        )
        .with_mark(marked | MARK_REMAP_PORT)
        .leaves_mark(FOREIGN_MARK),
        row(
            "a later fragment has no ports",
            stack_to_tunnel(rig, &out.udp().last_fragment()),
        ),
        row(
            "an ICMP error",
            stack_to_tunnel(rig, &out.port_unreachable()),
        ),
        row(
            "IPv6",
            exit.gets(pa.downlink().frame_of(EtherType::IPV6, &ipv6_datagram())),
        ),
        tunnelled(rig, "the flow stays fast", out.udp(), BIRCH),
        arrives_fast(rig, "so does its reply", pa, out.reversed().udp()),
        arrives_fast(rig, "and so does echo", pa, out.reversed().echo_reply()),
    ]
}

pub fn dials(rig: &Rig) -> Vec<Row> {
    let Rig {
        pa, pb, connection, ..
    } = rig;
    let to_service = |port| pa.to(SERVICE).with_client_port(port);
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
            pa.sends(&pa.to(BIRCH.pod(2)).syn()),
        )
        .gets_handed_on(UntrackedDial)
        .leaves_mark(0),
        delivered(rig, "a socket's SYN", connection.syn()),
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
        delivered(rig, "the connection goes on", connection.tcp()),
        delivered(
            rig,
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

pub fn overflow(rig: &Rig) -> Vec<Row> {
    let Rig { pa, pb, .. } = rig;
    let (out, bystander) = (pa.to(BIRCH.pod(2)), pb.to(BIRCH.pod(2)).reversed());
    let reply = out.reversed().udp();
    let from = |source| stack_to_pod(pb, &Flow::new(source, pb.address).udp());
    vec![
        row("the host's flows need no room", from(GATEWAY)).after(|_| maps::fill_flows()),
        row("nor do an outsider's", from(STRANGER)),
        row("a pod's finds none", stack_to_tunnel(rig, &out.udp())).gets_handed_on(FlowMapFull),
        row("its reply at XDP", from_birch(rig, Hook::Xdp, &reply)),
        row("its reply at TC", from_birch(rig, Hook::Wire, &reply)).gets_handed_on(FlowsUnknown),
        row("all that the pod sends", pa.sends(&out.tcp())).gets_handed_on(FlowsUnknown),
        row("all that is sent to it", pb.sends(&pb.to(pa.address).udp()))
            .gets_handed_on(FlowsUnknown),
        arrives_fast(rig, "another pod stays fast", pb, bystander.udp()),
        tunnelled(rig, "after a sweep", out.tcp(), BIRCH).after(Rig::forget_flows),
    ]
}
