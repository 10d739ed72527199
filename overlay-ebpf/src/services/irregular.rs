//! Packets of our flows that only the kernel path carries: fragments, packets with options, ICMP
//! errors, and whatever else comes to a pod from the host stack.

use overlay_common::ip::IpHeader;
use overlay_common::services::{Datagram, Event, Tuple, flag, narrow, widen};
use overlay_common::wire::{Ethernet, Icmp, PROTOCOL_TCP, PROTOCOL_UDP, Tcp};

use super::flows::{Entry, port_is_used};
use super::requests::{self, is_copied, keep_from_conntrack};
use super::rewrite::{self, End};
use super::{open, replies};
use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::transport::{Flow, Layout};
use crate::{kernel, marks, report};

/// A packet of a TCP or UDP flow, or an ICMP error about one.
#[derive(Default)]
struct Packet<A> {
    /// For an error, the reverse of the flow that it quotes. A later fragment has no ports.
    flow: Flow<A>,
    layout: Layout,
    /// For an error, the offset of the quoted transport header. Otherwise zero.
    quoted_transport: u32,
}

impl<A: Family> Packet<A> {
    #[inline(always)]
    fn datagram(&self) -> Datagram {
        Datagram {
            source: widen(self.flow.tuple.source),
            destination: widen(self.flow.tuple.destination),
            id: self.layout.id,
        }
    }
}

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

#[inline(always)]
fn read<A: Family>(skb: &mut Skb, packet: &mut Packet<A>) -> bool {
    if !read_at(skb, Ethernet::LEN, &mut packet.flow, &mut packet.layout) {
        return false;
    }
    let transport = packet.layout.transport as usize;
    match packet.flow.protocol() {
        _ if packet.layout.is_later_fragment => true,
        PROTOCOL_TCP => (skb.copy_at::<Tcp>(transport))
            .map(|tcp| packet.flow.read_flags(&tcp))
            .is_some(),
        PROTOCOL_UDP => true,
        protocol => protocol == A::Header::ICMP && read_error(skb, packet),
    }
}

#[inline(never)]
fn read_error<A: Family>(skb: &Skb, error: &mut Packet<A>) -> bool {
    // The first byte of an ICMP header is where a source port's would be.
    let kind = (error.flow.tuple.source_port >> 8) as u8;
    let is_error = matches!((A::IS_V6, kind), (false, 3 | 11 | 12) | (true, 1..=4));
    let (quoted, start) = (
        &mut Packet::<A>::default(),
        error.layout.transport as usize + Icmp::LEN,
    );
    let is_readable = is_error
        && read_at(skb, start, &mut quoted.flow, &mut quoted.layout)
        && !quoted.layout.is_later_fragment
        && (quoted.flow.tuple.source).matches(&error.flow.tuple.destination);
    // A router on the way may complain too, but a pod only of what it was sent.
    let is_entitled = (quoted.flow.tuple.destination).matches(&error.flow.tuple.source)
        || error.flow.tuple.destination.pod().is_some();
    error.flow.tuple = quoted.flow.tuple.reversed();
    error.quoted_transport = quoted.layout.transport;
    is_readable && is_entitled
}

/// Reads the packet whose IP header is at `start`, up to its ports.
#[inline(never)]
fn read_at<A: Family>(skb: &Skb, start: usize, flow: &mut Flow<A>, layout: &mut Layout) -> bool {
    let Some(ip) = skb.copy_at::<A::Header>(start) else {
        return false;
    };
    (flow.tuple.source, flow.tuple.destination) = (ip.source(), ip.destination());
    if !layout.read::<A>(skb, start) {
        return false;
    }
    flow.tuple.protocol = layout.protocol.into();
    if layout.is_later_fragment {
        return true;
    }
    let Some([a, b, c, d]) = skb.copy_at::<[u8; 4]>(layout.transport as usize) else {
        return false;
    };
    flow.tuple.source_port = u16::from_be_bytes([a, b]);
    flow.tuple.destination_port = u16::from_be_bytes([c, d]);
    true
}
