//! Reads which flow a packet belongs to where that takes more than its first headers: with options,
//! in fragments, or as an ICMP error.

use overlay_common::ip::IpHeader;
use overlay_common::services::{Datagram, widen};
use overlay_common::wire::{Ethernet, Icmp, PROTOCOL_TCP, PROTOCOL_UDP, Tcp};

use crate::maps::Family;
use crate::packet::Skb;
use crate::transport::{Flow, Layout};

/// A packet of a TCP or UDP flow, or an ICMP error about one.
#[derive(Default)]
pub struct Packet<A> {
    /// For an error, the reverse of the flow that it quotes. A later fragment has no ports.
    pub flow: Flow<A>,
    pub layout: Layout,
    /// For an error, the offset of the quoted transport header. Otherwise zero.
    pub quoted_transport: u32,
}

impl<A: Family> Packet<A> {
    #[inline(always)]
    pub fn datagram(&self) -> Datagram {
        Datagram {
            source: widen(self.flow.tuple.source),
            destination: widen(self.flow.tuple.destination),
            id: self.layout.id,
        }
    }
}

/// False if it is neither TCP, UDP, a later fragment nor an error.
#[inline(always)]
pub fn read<A: Family>(skb: &Skb, packet: &mut Packet<A>) -> bool {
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
