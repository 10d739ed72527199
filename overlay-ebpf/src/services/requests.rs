//! What a pod sends in a flow that we translate.

use overlay_common::ip::IpHeader;
use overlay_common::services::{Event, flag, gate};
use overlay_common::wire::{Ethernet, PROTOCOL_TCP};

use super::flows::{self, Entry, port_is_used};
use super::rewrite::{self, End};
use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::transport::{FIN, Flow, RST};
use crate::{kernel, marks, report, stack_flows};

/// A SYN may belong to a new connection, which is for [`super::open`] to judge first.
#[inline(always)]
pub fn find<A: Family>(flow: &Flow<A>, is_opened: bool) -> Option<&'static Entry> {
    if flow.opens_connection && !is_opened || !port_is_used(flow.source()) {
        return None;
    }
    A::nat_flow(&flow.tuple).filter(|entry| entry.state().load() & flag::KUBE_PROXY == 0)
}

/// Notes a packet. False if conntrack must see it as it is: with no agent, only kube-proxy moves a
/// UDP flow off a backend that is gone, and only its last packets end a connection's copy.
#[inline(always)]
pub fn follow<A: Family>(entry: &Entry, flow: &Flow<A>, now: u64) -> bool {
    if entry.seen().load() != now {
        entry.seen().set(now);
    }
    let known = entry.state().load();
    let is_unattended = || known & flag::COPIED != 0 && now >= maps::gate(gate::OPEN_UNTIL);
    let (mut set, mut clear) = (0, 0);
    let stays = if flow.protocol() == PROTOCOL_TCP {
        match flow.closes {
            closes if closes & RST != 0 => set = flag::RESET,
            _ if flow.opens_connection => {}
            // A pod that goes on has ignored any reset.
            FIN => (set, clear) = (flag::ESTABLISHED | flag::POD_FIN, flag::RESET),
            _ => (set, clear) = (flag::ESTABLISHED, flag::RESET),
        }
        (known | set) & (flag::POD_FIN | flag::BACKEND_FIN | flag::RESET) == 0 || !is_unattended()
    } else {
        if is_unattended() {
            set = flag::FOLLOWS_COPY;
        }
        (known | set) & flag::FOLLOWS_COPY == 0
    };
    if known & !clear | set != known {
        flows::change_flags(entry, known, set, clear);
    }
    stays
}

/// Sends a plain packet to its backend, and makes `flow` say so.
#[inline(always)]
pub fn translate<A: Family>(skb: &mut Skb, flow: &mut Flow<A>, entry: &Entry) -> bool {
    let new = entry.get().on_wire(&flow.tuple);
    report::count(Event::Sent.slot(), skb.length());
    let transport = Ethernet::LEN + A::Header::LEN;
    let is_done = rewrite::packet(skb, transport, End::Destination, &flow.tuple, &new);
    flow.tuple = new;
    is_done
}

/// Readies a plain packet that was translated for the kernel path after all.
#[inline(never)]
pub fn hand_off<A: Family>(skb: &mut Skb) {
    let Some(on_wire) = Flow::<A>::of_frame(skb.bytes()).map(|flow| flow.tuple) else {
        return;
    };
    let reply_key = on_wire.reversed();
    if let Some(reply) = A::nat_reply(&reply_key) {
        let key = reply.get().for_pod(&reply_key).reversed();
        if A::nat_flow(&key).is_some_and(is_copied) {
            let transport = Ethernet::LEN + A::Header::LEN;
            rewrite::packet(skb, transport, End::Destination, &on_wire, &key);
            return;
        }
    }
    keep_from_conntrack(skb);
}

#[inline(always)]
pub(super) fn is_copied(entry: &Entry) -> bool {
    entry.state().load() & flag::COPIED != 0
}

/// An entry for the translated packet would clash with the flow's copy.
#[inline(always)]
pub(super) fn keep_from_conntrack(skb: &Skb) {
    skb.set_mark(skb.mark() | marks::remap_port() | marks::untranslated());
}

/// Whether a packet that goes straight to a pod looks like one of ours on the wire.
#[inline(always)]
pub fn is_twin<A: Family>(flow: &Flow<A>) -> bool {
    A::nat_reply(&flow.tuple.reversed()).is_some()
}

/// Has netfilter move such a packet's flow to another port. False if there is no need after all.
#[inline(never)]
pub fn move_if_twin<A: Family>(skb: &Skb, flow: &Flow<A>) -> bool {
    if !mark_as_twin(flow) {
        return false;
    }
    keep_on_kernel_path(flow);
    skb.set_mark(skb.mark() | marks::remap_port());
    true
}

#[inline(never)]
fn mark_as_twin<A: Family>(flow: &Flow<A>) -> bool {
    let key = flow.tuple.reversed();
    !(flow.opens_connection && flows::remove_if_closed(&key))
        && A::nat_reply(&key).is_some_and(|reply| {
            reply.has_twin().set(1);
            true
        })
}

/// Also after our flow has ended. A full map moves the whole pod there.
#[inline(never)]
fn keep_on_kernel_path<A: Family>(flow: &Flow<A>) {
    let _ = stack_flows::record(flow, kernel::now());
}
