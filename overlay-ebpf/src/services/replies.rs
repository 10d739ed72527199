//! What a backend sends in a flow that we translate.

use overlay_common::ip::IpHeader;
use overlay_common::services::{Event, Reply, flag, gate};
use overlay_common::wire::Ethernet;

use super::flows::{self, port_is_used};
use super::rewrite::{self, End};
use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::{Flow, RST};
use crate::{report, stack_flows};

#[inline(always)]
pub fn find<A: Family>(flow: &Flow<A>) -> Option<&'static Shared<Reply>> {
    port_is_used(flow.destination()).then(|| A::nat_reply(&flow.tuple))?
}

/// Notes a packet for a local pod, and returns its entry if the fast path must [`undo`] a translation.
#[inline(always)]
pub fn follow<A: Family>(flow: &Flow<A>, now: u64) -> Option<&'static Shared<Reply>> {
    let reply = find(flow)?;
    // XDP admits a packet some time before TC undoes it, so an entry must be idle before it goes.
    let is_for_conntrack = note(flow, reply, now) || maps::gate(gate::DRAINING) != 0;
    (!(is_for_conntrack && stack_flows::contains(flow))).then_some(reply)
}

/// True if the packet ends a connection whose copy no agent would delete.
#[inline(always)]
pub(super) fn note<A: Family>(flow: &Flow<A>, reply: &Shared<Reply>, now: u64) -> bool {
    if reply.seen().load() != now {
        reply.seen().set(now);
    }
    flow.closes != 0 && note_close(flow, reply) && now >= maps::gate(gate::OPEN_UNTIL)
}

/// Returns whether the flow has a copy.
#[inline(never)]
fn note_close<A: Family>(flow: &Flow<A>, reply: &Shared<Reply>) -> bool {
    let key = reply.get().for_pod(&flow.tuple).reversed();
    A::nat_flow(&key).is_some_and(|entry| {
        let known = entry.state().load();
        let set = match flow.closes & RST {
            0 => flag::BACKEND_FIN,
            _ => flag::RESET,
        };
        flows::change_flags(entry, known, set, 0);
        known & flag::COPIED != 0
    })
}

/// Makes a plain packet, with no tunnel headers, come from the frontend.
#[inline(never)]
pub fn undo<A: Family>(skb: &mut Skb, reply: &Shared<Reply>) -> bool {
    let Some(flow) = Flow::<A>::of_frame(skb.bytes()) else {
        return false;
    };
    let old = flow.tuple;
    report::count(Event::Replied.slot(), skb.length());
    let transport = Ethernet::LEN + A::Header::LEN;
    rewrite::packet(
        skb,
        transport,
        End::Source,
        &old,
        &reply.get().for_pod(&old),
    )
}

/// For a packet that XDP has admitted. False if it cannot be delivered.
#[inline(always)]
pub fn undo_if_ours<A: Family>(skb: &mut Skb) -> bool {
    match Flow::<A>::of_frame(skb.bytes()).and_then(|flow| find(&flow)) {
        Some(reply) => undo::<A>(skb, reply),
        None => true,
    }
}
