//! Enforces NetworkPolicy on the TCP and UDP between pod subnets. nftables has the same tables, and
//! judges the rest.
//!
//! Conntrack may see only part of a flow whose packets have the mark `untranslated`, so the rules
//! leave those to us. A pod's packet gets that mark only if we allow it, and one for a pod is judged
//! at its veth unless the rules say that they have done so.

mod permits;

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::ip::IpHeader;
use overlay_common::policy::{Refusal, is_paused};
use overlay_common::services::Tuple;
use overlay_common::wire::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, PROTOCOL_TCP, PROTOCOL_UDP};

pub use self::permits::Ruling;
use self::permits::{Side, is_permitted, judge};
use crate::any_packet::{self, Packet};
use crate::maps::Family;
use crate::maps::policy::{self as maps, may_be_isolated};
use crate::packet::Skb;
use crate::transport::Flow;
use crate::{features, kernel, marks, report};

#[inline(always)]
fn header<A: Family>(skb: &Skb) -> Option<&A::Header> {
    skb.bytes().at(Ethernet::LEN)
}

#[inline(always)]
fn has_ports<A: Family>(flow: &Flow<A>) -> bool {
    flow.protocol() == PROTOCOL_TCP || flow.protocol() == PROTOCOL_UDP
}

#[inline(always)]
pub fn is_isolated(address: impl Family) -> bool {
    may_be_isolated(address) && maps::isolated_pod(address).is_some()
}

/// While it lasts, flows must begin where nftables sees them whole.
#[inline(always)]
pub fn is_being_updated() -> bool {
    features::has_policy() && is_paused(maps::generation())
}

/// For a plain packet from a pod that the fast path could carry. It reports a refusal.
#[inline(never)]
pub fn judge_sent<A: Family>(skb: &Skb, is_for_this_node: bool) -> Ruling {
    let Some(ip) = header::<A>(skb) else {
        return Ruling::ForTheRules;
    };
    let mut ruling = Ruling::Allowed;
    let is_receiver_guarded = is_for_this_node && may_be_isolated(ip.destination());
    if may_be_isolated(ip.source()) {
        ruling = judge_plain::<A>(skb, Side::Sender);
    }
    if is_receiver_guarded && ruling == Ruling::Allowed {
        ruling = judge_plain::<A>(skb, Side::Receiver);
    }
    ruling
}

/// Whether only nftables can judge a packet from another node.
#[inline(always)]
pub fn needs_the_rules<A: Family>(flow: &Flow<A>) -> bool {
    may_be_isolated(flow.tuple.destination)
        && (!has_ports(flow) || is_being_updated())
        && has_no_permit(flow)
}

#[inline(never)]
fn has_no_permit<A: Family>(flow: &Flow<A>) -> bool {
    maps::isolated_pod(flow.tuple.destination).is_some()
        && (flow.opens_connection || !is_permitted(&flow.tuple.reversed()))
}

/// For such a packet once its tunnel headers are off. It reports a refusal.
#[inline(always)]
pub fn lets_in<A: Family>(skb: &Skb) -> bool {
    header::<A>(skb).is_some_and(|ip| !may_be_isolated(ip.destination()))
        || judge_plain::<A>(skb, Side::AdmittedReceiver) == Ruling::Allowed
}

#[inline(never)]
fn judge_plain<A: Family>(skb: &Skb, side: Side) -> Ruling {
    let flow = &mut Flow::<A>::default();
    if !read_plain(skb, flow) {
        return Ruling::ForTheRules;
    }
    side.turn(flow);
    let ruling = judge(skb, flow, side);
    if ruling == Ruling::Denied || ruling == Ruling::NoRoom {
        refuse(skb, flow, side, ruling);
    }
    ruling
}

#[inline(never)]
fn read_plain<A: Family>(skb: &Skb, flow: &mut Flow<A>) -> bool {
    Flow::of_frame(skb.bytes())
        .map(|read| *flow = read)
        .is_some()
}

/// For a pod's packet on its way to the host stack. False if it must be dropped.
#[inline(always)]
pub fn lets_hand_off<A: Family>(skb: &Skb) -> bool {
    skb.mark() & marks::untranslated() == 0
        || header::<A>(skb).is_some_and(|ip| !may_be_isolated(ip.source()))
        || vouch_for::<A>(skb)
}

/// Takes the mark off a packet that we do not allow: it may be of a flow that only conntrack knows.
#[inline(never)]
fn vouch_for<A: Family>(skb: &Skb) -> bool {
    let packet = &mut Packet::<A>::default();
    let Some(pod) = header::<A>(skb).map(IpHeader::source) else {
        return false;
    };
    let ruling = judge_any(skb, packet, pod, Side::Sender);
    // The rules will see the whole datagram, with the mark of its first fragment.
    if ruling == Ruling::Allowed || packet.layout.is_later_fragment {
        return true;
    }
    // Both marks mean that we have translated it, and that conntrack must never see it.
    if skb.mark() & marks::remap_port() != 0 || ruling == Ruling::NoRoom {
        refuse(skb, &mut packet.flow, Side::Sender, ruling);
        return false;
    }
    skb.set_mark(skb.mark() & !marks::untranslated());
    true
}

/// For a packet that leaves the host stack. It reports a refusal.
#[inline(always)]
pub fn lets_out_of_stack(skb: &mut Skb) -> bool {
    // The rules put this mark alone on what they have judged. Without it they may have been flushed.
    let marks = skb.mark() & (marks::remap_port() | marks::untranslated());
    match skb.ethertype() {
        _ if !features::has_policy() => true,
        _ if marks == marks::remap_port() || skb.is_from_this_host() => true,
        ETHERTYPE_IPV4 if features::has_pods::<Ipv4>() => lets_reach_pod::<Ipv4>(skb),
        ETHERTYPE_IPV6 if features::has_pods::<Ipv6>() => lets_reach_pod::<Ipv6>(skb),
        _ => true,
    }
}

#[inline(always)]
fn lets_reach_pod<A: Family>(skb: &mut Skb) -> bool {
    skb.pull(Ethernet::LEN + A::Header::LEN);
    header::<A>(skb).is_some_and(|ip| !may_be_isolated(ip.destination())) || receives::<A>(skb)
}

#[inline(never)]
fn receives<A: Family>(skb: &Skb) -> bool {
    let packet = &mut Packet::<A>::default();
    let Some(pod) = header::<A>(skb).map(IpHeader::destination) else {
        return false;
    };
    let ruling = judge_any(skb, packet, pod, Side::Receiver);
    let is_allowed = follow_first_fragment(packet, pod, ruling == Ruling::Allowed);
    if !is_allowed {
        refuse(skb, &mut packet.flow, Side::Receiver, ruling);
    }
    is_allowed
}

/// The stack has put each datagram together and cut it again, so its first fragment comes first.
#[inline(never)]
fn follow_first_fragment<A: Family>(packet: &Packet<A>, pod: A, is_allowed: bool) -> bool {
    if packet.layout.is_later_fragment {
        return maps::is_datagram_allowed(&packet.datagram()) || !is_isolated(pod);
    }
    if packet.layout.has_more_fragments {
        maps::allow_datagram(&packet.datagram(), is_allowed);
    }
    is_allowed
}

#[inline(always)]
fn judge_any<A: Family>(skb: &Skb, packet: &mut Packet<A>, pod: A, side: Side) -> Ruling {
    if maps::isolated_pod(pod).is_none() {
        return Ruling::Allowed;
    }
    let is_read = any_packet::read(skb, packet);
    side.turn(&mut packet.flow);
    if !is_read || packet.layout.is_later_fragment {
        return Ruling::ForTheRules;
    }
    match packet.quoted_transport {
        0 => judge(skb, &packet.flow, side),
        _ => judge_error(&packet.flow.tuple, &pod),
    }
}

/// An ICMP error passes if it is about an allowed flow of this very pod.
#[inline(never)]
fn judge_error<A: Family>(key: &Tuple<A>, pod: &A) -> Ruling {
    match key.source.matches(pod) && is_permitted(key) {
        true => Ruling::Allowed,
        false => Ruling::ForTheRules,
    }
}

#[inline(never)]
fn refuse<A: Family>(skb: &Skb, flow: &mut Flow<A>, side: Side, ruling: Ruling) {
    side.turn(flow);
    let refusal = match ruling {
        Ruling::NoRoom => Refusal::NoRoom,
        _ => Refusal::Denied,
    };
    // The rest of a connection that was cut would fill the list with its client's ports.
    if ruling == Ruling::Denied && (flow.opens_connection || flow.protocol() == PROTOCOL_UDP) {
        let mut key = flow.tuple.widened();
        key.source_port = 0;
        maps::note_denial(&key, kernel::now());
    }
    report::refusal(skb, refusal);
}
