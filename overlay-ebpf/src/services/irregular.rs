//! Packets of our flows that only the kernel path carries: fragments, packets with options, ICMP
//! errors, and whatever else comes to a pod from the host stack.

use overlay_common::services::{Event, Tuple, flag, narrow, widen};

use super::flows::{Entry, port_is_used};
use super::requests::{self, is_copied, keep_from_conntrack};
use super::rewrite::{self, End};
use super::{open, replies};
use crate::any_packet::{Packet, read};
use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::{kernel, marks, report};

/// True if the packet goes straight to a pod, and netfilter must move its flow to another port.
#[inline(never)]
pub fn from_pod<A: Family>(skb: &mut Skb, is_for_pod: bool) -> bool {
    let (packet, now) = (&mut Packet::<A>::default(), kernel::now());
    if !read(skb, packet) {
        return false;
    }
    let is_error = packet.quoted_transport != 0;
    let has_ports = !is_error && !packet.layout.is_later_fragment;
    if is_for_pod {
        return has_ports && requests::move_if_twin(skb, &packet.flow);
    }
    if packet.layout.is_later_fragment {
        if follow_first_fragment(skb, packet, End::Destination) {
            keep_from_conntrack(skb);
        }
        return false;
    }
    let entry = match is_error {
        true => find_quoted(packet),
        false => open::find_or_leave(skb, &packet.flow, packet.layout.transport as usize),
    };
    match entry {
        Some(entry) => {
            if has_ports {
                requests::follow(entry, &packet.flow, now);
            }
            if !is_copied(entry) {
                let new = entry.get().on_wire(&packet.flow.tuple);
                change(skb, packet, End::Destination, &new);
                report::count(Event::Sent.slot(), skb.length());
                keep_from_conntrack(skb);
            }
        }
        None if has_ports && port_is_used(packet.flow.source()) => {
            skb.set_mark(skb.mark() | marks::remap_port());
        }
        None => {}
    }
    false
}

#[inline(never)]
fn find_quoted<A: Family>(error: &Packet<A>) -> Option<&'static Entry> {
    A::nat_flow(&error.flow.tuple).filter(|entry| entry.state().load() & flag::KUBE_PROXY == 0)
}

/// Undoes our translation, if the packet has one. `is_untranslated` is true if netfilter is known
/// to have left it alone.
#[inline(never)]
pub fn from_stack<A: Family>(skb: &mut Skb, is_untranslated: bool) -> bool {
    let packet = &mut Packet::<A>::default();
    if !read(skb, packet) {
        return false;
    }
    if packet.layout.is_later_fragment {
        return follow_first_fragment(skb, packet, End::Source);
    }
    let Some(reply) = replies::find(&packet.flow) else {
        return false;
    };
    if reply.has_twin().get() != 0 && !is_untranslated {
        return false;
    }
    if packet.quoted_transport == 0 {
        replies::note(&packet.flow, reply, kernel::now());
    }
    let new = reply.get().for_pod(&packet.flow.tuple);
    change(skb, packet, End::Source, &new);
    report::count(Event::Replied.slot(), skb.length());
    true
}

/// A packet that cannot be rewritten keeps a wrong checksum or address, and its receiver drops it.
#[inline(never)]
fn change<A: Family>(skb: &mut Skb, packet: &Packet<A>, end: End, new: &Tuple<A>) {
    let (old, transport) = (packet.flow.tuple, packet.layout.transport as usize);
    if packet.quoted_transport != 0 {
        let places = [transport, packet.quoted_transport as usize];
        rewrite::error(skb, places, end, &old, new);
        return;
    }
    if packet.layout.has_more_fragments {
        maps::remember_datagram(&packet.datagram(), &widen(end.of(new)));
    }
    rewrite::packet(skb, transport, end, &old, new);
}

/// Gives a later fragment the address that its first got.
#[inline(never)]
fn follow_first_fragment<A: Family>(skb: &mut Skb, packet: &Packet<A>, end: End) -> bool {
    let datagram = packet.datagram();
    let Some(new) = maps::datagram_address(&datagram).map(|new| narrow::<A>(&new.get())) else {
        return false;
    };
    if !packet.layout.has_more_fragments {
        maps::forget_datagram(&datagram);
    }
    rewrite::fragment(skb, end, end.of(&packet.flow.tuple), new)
}
