//! Whole frames of flows to Services, with every checksum computed apart from the programs.

use std::net::{IpAddr, SocketAddr};

use etherparse::UdpHeader;
use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};
use overlay_common::outcome::Outcome::{self, *};
use overlay_common::services::{flag, gate};

use crate::address;
use crate::decap::{signed_link, stripped};
use crate::flows::{from_birch, stack_to_pod};
use crate::frames::{Flow, Packet, SERVER_PORT, header_length};
use crate::peers::Way;
use crate::program::{Hook, Verdict};
use crate::rig::Lane;
use crate::service_maps::{flag_flows, serve, set_gate};
use crate::table::{Row, row};

/// The frontends' ports, by where their backends are.
pub const REMOTE: u16 = 80;
const LOCAL: u16 = 81;
const DIRECT: u16 = 82;
const OWN: u16 = 83;
const SLOW: u16 = 84;
/// No other table sends from here, which would count as a direct flow's port.
const CLIENT_PORT: u16 = 47_000;
const UNTRACKED: u32 = MARK_REMAP_PORT | MARK_UNTRANSLATED;

fn frontend(lane: &Lane, port: u16) -> SocketAddr {
    SocketAddr::new(address::service(lane.pods), port)
}

fn backend(lane: &Lane, port: u16) -> IpAddr {
    match port {
        REMOTE => lane.birch.pod(2),
        LOCAL => lane.pb.address,
        DIRECT => lane.peer(Way::Direct).pod(2),
        OWN => lane.pa.address,
        _ => lane.limited.address,
    }
}

pub fn serve_all(lane: &Lane) {
    for port in [REMOTE, LOCAL, DIRECT, OWN, SLOW] {
        serve(
            frontend(lane, port),
            SocketAddr::new(backend(lane, port), SERVER_PORT),
        );
    }
}

/// A flow as pa has it, and as it is on the wire.
pub fn flows(lane: &Lane, port: u16) -> (Flow, Flow) {
    let on_wire = lane
        .pa
        .to(backend(lane, port))
        .with_client_port(CLIENT_PORT + port);
    let to = frontend(lane, port);
    (Flow { to, ..on_wire }, on_wire)
}

fn request(lane: &Lane, description: &str, sent: &Packet, translated: &Packet) -> Row {
    row(description, lane.pa.sends(sent))
        .gets_tunnelled(lane.tunnel_to(lane.birch), translated.routed())
}

fn reply(lane: &Lane, description: &str, arrived: &Packet, undone: &Packet) -> Row {
    let row = row(description, from_birch(lane, Hook::Wire, arrived));
    stripped(lane, Hook::Wire, row, lane.pa, &undone.routed().bytes())
}

/// The kernel path gets `left` in place of what pa sent.
fn handed_off(lane: &Lane, description: &str, sent: &Packet, left: &Packet, why: Outcome) -> Row {
    let frame = lane.pa.uplink.frame(left);
    row(description, lane.pa.sends(sent)).becomes(Verdict::Next, frame, Some(why))
}

fn left_alone(lane: &Lane, description: &str, sent: &Packet) -> Row {
    row(description, lane.pa.sends(sent)).gets_handed_on(NotToPod)
}

fn undone_at_the_veth(lane: &Lane, description: &str, arrived: &Packet, undone: &Packet) -> Row {
    let frame = lane.pa.downlink().frame(undone);
    row(description, stack_to_pod(lane.pa, arrived)).becomes(Verdict::Next, frame, None)
}

fn with_udp_checksum(mut packet: Packet, checksum: [u8; 2]) -> Packet {
    packet.body[UdpHeader::LEN - 2..UdpHeader::LEN].copy_from_slice(&checksum);
    packet
}

/// A payload with which the flow's checksum comes to zero, and so must be sent as all ones.
fn payload_for_a_sum_of_zero(flow: Flow) -> Vec<u8> {
    flow.udp_with(&[0, 0]).body[UdpHeader::LEN - 2..UdpHeader::LEN].into()
}

pub fn through_the_tunnel(lane: &Lane) -> Vec<Row> {
    let (sent, wire) = flows(lane, REMOTE);
    let (back, answer) = (wire.reversed(), sent.reversed());
    let unchecked = |flow: Flow| with_udp_checksum(flow.udp(), [0; 2]);
    let zero = payload_for_a_sum_of_zero(wire);
    assert_eq!(wire.udp_with(&zero).body[6..8], [0xff; 2]);
    let by_xdp = row(
        "XDP strips a reply",
        from_birch(lane, Hook::Xdp, &back.tcp()),
    );
    let signed = Hook::Wire.gets(signed_link(lane).frame(&back.tcp()));
    vec![
        left_alone(lane, "only a SYN starts a TCP flow", &sent.tcp()).after(serve_all),
        request(lane, "a SYN", &sent.syn(), &wire.syn()),
        reply(lane, "its answer", &back.syn_ack(), &answer.syn_ack()),
        request(lane, "a segment", &sent.tcp(), &wire.tcp()),
        stripped(
            lane,
            Hook::Xdp,
            by_xdp,
            lane.pa,
            &back.tcp().routed().bytes(),
        ),
        row("and TC undoes it", signed).becomes(
            Verdict::Redirect,
            lane.pa.downlink().frame(&answer.tcp()),
            None,
        ),
        request(lane, "a datagram", &sent.udp(), &wire.udp()),
        reply(lane, "its answer", &back.udp(), &answer.udp()),
        request(
            lane,
            "no checksum stays none",
            &unchecked(sent),
            &unchecked(wire),
        ),
        reply(
            lane,
            "also on the way back",
            &unchecked(back),
            &unchecked(answer),
        ),
        request(
            lane,
            "a checksum never becomes none",
            &sent.udp_with(&zero),
            &wire.udp_with(&zero),
        ),
        left_alone(lane, "a ping is not translated", &sent.echo_request()),
    ]
}

pub fn on_this_node_and_link(lane: &Lane) -> Vec<Row> {
    let &Lane { pa, pb, .. } = lane;
    let ((sent, wire), (direct, on_link)) = (flows(lane, LOCAL), flows(lane, DIRECT));
    let link = lane.link_to(lane.peer(Way::Direct));
    let carried = |description, input, frame, outcome| {
        row(description, input).becomes(Verdict::Redirect, frame, Some(outcome))
    };
    let for_pa = |flow: Flow| pa.downlink().frame(&flow.reversed().udp().routed());
    let arrival = Hook::Wire.gets(link.reversed().frame(&on_link.reversed().udp()));
    vec![
        carried(
            "to a neighbour",
            pa.sends(&sent.udp()),
            pb.downlink().frame(&wire.udp().routed()),
            Local,
        )
        .after(serve_all),
        carried(
            "its answer",
            pb.sends(&wire.reversed().udp()),
            for_pa(sent),
            Local,
        ),
        carried(
            "with no tunnel",
            pa.sends(&direct.udp()),
            link.frame(&on_link.udp().routed()),
            DirectOut,
        ),
        carried("its answer", arrival, for_pa(direct), DirectIn),
        left_alone(
            lane,
            "the pod is its own backend",
            &flows(lane, OWN).0.udp(),
        ),
        left_alone(
            lane,
            "the backend is on the kernel path",
            &flows(lane, SLOW).0.syn(),
        ),
    ]
}

/// An error that travels as `flow` does. The datagram that it quotes has the checksum of `summed`'s.
fn refusal(flow: Flow, summed: Flow) -> Packet {
    let checksum = summed.reversed().udp().body[6..8]
        .try_into()
        .expect("two bytes");
    flow.port_unreachable_quoting(&with_udp_checksum(flow.reversed().udp(), checksum))
}

pub fn by_the_kernel_path(lane: &Lane) -> Vec<Row> {
    let (sent, wire) = flows(lane, REMOTE);
    let (back, answer) = (wire.reversed(), sent.reversed());
    // A later fragment has no ports, so only its address changes.
    let rest = |flow: Flow| {
        let mut packet = flow.udp();
        packet.body.fill(0x5a);
        packet.last_fragment()
    };
    type Kind = fn(Flow) -> Packet;
    let kinds: [(&str, Kind, Outcome); 4] = [
        ("the last hop", |flow| flow.udp().with_ttl(1), TtlExpired),
        ("options", |flow| flow.udp().with_options(), NotToPod),
        (
            "a first fragment",
            |flow| flow.udp().first_fragment(),
            NotToPod,
        ),
        ("a last fragment", rest, NotToPod),
    ];
    let mut rows =
        vec![request(lane, "the flow begins", &sent.udp(), &wire.udp()).after(serve_all)];
    for (what, make, why) in kinds {
        rows.push(handed_off(lane, what, &make(sent), &make(wire), why).leaves_mark(UNTRACKED));
        rows.push(undone_at_the_veth(lane, what, &make(back), &make(answer)));
    }
    let too_big = |flow: Flow| flow.udp_of(header_length(lane.pods) + 1460);
    rows.extend([
        left_alone(lane, "a fragment whose first did not pass", &rest(sent)),
        handed_off(lane, "too big", &too_big(sent), &too_big(wire), TooBig).leaves_mark(UNTRACKED),
        handed_off(
            lane,
            "pa's error",
            &refusal(sent, sent),
            &refusal(wire, sent),
            NotToPod,
        )
        .leaves_mark(UNTRACKED),
        undone_at_the_veth(
            lane,
            "the backend's error",
            &refusal(back, back),
            &refusal(answer, back),
        ),
        (row(
            "a direct flow that looks the same",
            lane.pa.sends(&wire.udp()),
        ))
        .gets_handed_on(Translated)
        .leaves_mark(MARK_REMAP_PORT),
        row(
            "netfilter's answer to that one",
            stack_to_pod(lane.pa, &back.udp()),
        ),
        undone_at_the_veth(lane, "and ours", &back.udp(), &answer.udp())
            .with_mark(MARK_UNTRANSLATED),
        reply(
            lane,
            "which still takes the fast path",
            &back.udp(),
            &answer.udp(),
        ),
    ]);
    for (at, (what, make, why)) in kinds.into_iter().enumerate() {
        let row = row(
            format!("{what}, with a copy in conntrack"),
            lane.pa.sends(&make(sent)),
        )
        .gets_handed_on(why);
        rows.push(if at == 0 {
            row.after(|_| flag_flows(flag::COPIED))
        } else {
            row
        });
    }
    rows
}

pub fn owners(lane: &Lane) -> Vec<Row> {
    let (sent, wire) = flows(lane, REMOTE);
    let moved = Flow {
        to: SocketAddr::new(lane.birch.pod(3), SERVER_PORT),
        ..wire
    };
    let move_backend = |lane: &Lane| {
        serve(
            frontend(lane, REMOTE),
            SocketAddr::new(lane.birch.pod(3), SERVER_PORT),
        )
    };
    let from = |port| sent.with_client_port(CLIENT_PORT + port);
    vec![
        request(lane, "a SYN", &sent.syn(), &wire.syn()).after(serve_all),
        request(
            lane,
            "its repeat keeps the backend",
            &sent.syn(),
            &wire.syn(),
        )
        .after(move_backend),
        request(lane, "so does the connection", &sent.tcp(), &wire.tcp()),
        request(
            lane,
            "a new SYN chooses again",
            &sent.syn_numbered(5),
            &moved.syn_numbered(5),
        ),
        left_alone(lane, "kube-proxy's flows are unknown", &from(1).syn())
            .after(|_| set_gate(gate::SEEDED_AT, 0)),
        left_alone(lane, "so is UDP's", &from(1).udp()),
        left_alone(lane, "the repeat stays with kube-proxy", &from(1).syn()).after(serve_all),
        left_alone(lane, "and the next datagram", &from(1).udp()),
        left_alone(lane, "the heartbeat has ended", &from(2).udp())
            .after(|_| set_gate(gate::OPEN_UNTIL, 0)),
        request(lane, "a flow goes on without it", &sent.tcp(), &moved.tcp()),
    ]
}
