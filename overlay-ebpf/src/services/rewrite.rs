//! Changes a packet's addresses and ports. The kernel's helpers mend the checksums, as only they
//! know whether a NIC has yet to finish one.

use overlay_common::address::Address;
use overlay_common::checksum::{fold, halves};
use overlay_common::services::Tuple;
use overlay_common::wire::{Ethernet, Icmp, PROTOCOL_TCP};

use crate::maps::Family;
use crate::packet::{Checksum, Skb};

/// Which address of a packet changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

impl End {
    #[inline(always)]
    pub fn of<A: Copy>(self, tuple: &Tuple<A>) -> A {
        match self {
            Self::Source => tuple.source,
            Self::Destination => tuple.destination,
        }
    }

    #[inline(always)]
    fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }

    /// Its offset in the IP header.
    #[inline(always)]
    fn offset<A: Address>(self) -> usize {
        let source = if A::IS_V6 { 8 } else { 12 };
        source + usize::from(self == Self::Destination) * size_of::<A>()
    }
}

/// What replacing a word adds to a checksum's sum.
#[inline(always)]
fn difference(old: u32, new: u32) -> u32 {
    halves(!old) + halves(new)
}

/// Replaces an address in the IP header at `start`, and returns what that adds to a sum.
#[inline(always)]
fn set_address<A: Family>(skb: &mut Skb, start: usize, end: End, old: A, new: A) -> Option<u32> {
    const V4_CHECKSUM: usize = 10;
    let (before, after) = (old.words(), new.words());
    let mut sum = difference(before[0], after[0]);
    if A::IS_V6 {
        sum += difference(before[1], after[1])
            + difference(before[2], after[2])
            + difference(before[3], after[3]);
    }
    let sum = fold(sum).into();
    let is_set = skb.store(start + end.offset::<A>(), &new)
        && (A::IS_V6 || skb.mend_header_checksum(start + V4_CHECKSUM, sum));
    is_set.then_some(sum)
}

/// The same in the packet's own header, which `checksum` covers by its pseudo-header.
#[inline(always)]
fn set_covered_address<A: Family>(
    skb: &mut Skb,
    end: End,
    [old, new]: [A; 2],
    checksum: Checksum,
) -> Option<()> {
    let sum = set_address(skb, Ethernet::LEN, end, old, new)?;
    skb.mend_for_address(checksum, sum).then_some(())?;
    // The helper counts on an IPv4 header's checksum to make up for the address.
    if A::IS_V6 {
        skb.add_to_nic_checksum(sum);
    }
    Some(())
}

#[inline(always)]
fn set_ports(skb: &mut Skb, at: usize, [old, new]: [[u16; 2]; 2], checksum: Checksum) -> bool {
    let word = |[source, destination]: [u16; 2]| {
        (u32::from(source) << 16 | u32::from(destination)).to_be()
    };
    let (old, new) = (word(old), word(new));
    old == new
        || skb.store(at, &new) && skb.mend_for_content(checksum, fold(difference(old, new)).into())
}

/// `transport` is the offset of the TCP or UDP header.
#[inline(always)]
pub fn packet<A: Family>(
    skb: &mut Skb,
    transport: usize,
    end: End,
    old: &Tuple<A>,
    new: &Tuple<A>,
) -> bool {
    let checksum = match old.protocol as u8 {
        PROTOCOL_TCP => Checksum::of_tcp(transport),
        _ => Checksum::of_udp(transport),
    };
    let ports = |tuple: &Tuple<A>| [tuple.source_port, tuple.destination_port];
    set_covered_address(skb, end, [end.of(old), end.of(new)], checksum).is_some()
        && set_ports(skb, transport, [ports(old), ports(new)], checksum)
}

/// A fragment that has no transport header.
#[inline(always)]
pub fn fragment<A: Family>(skb: &mut Skb, end: End, old: A, new: A) -> bool {
    let sum = set_address(skb, Ethernet::LEN, end, old, new);
    if let Some(sum) = sum.filter(|_| A::IS_V6) {
        skb.add_to_nic_checksum(sum);
    }
    sum.is_some()
}

/// An ICMP error that travels as `old` does, and so quotes its reverse. The quoted transport
/// checksum stays, which RFC 5508 allows.
#[inline(always)]
pub fn error<A: Family>(
    skb: &mut Skb,
    [icmp, quoted_transport]: [usize; 2],
    end: End,
    old: &Tuple<A>,
    new: &Tuple<A>,
) -> Option<()> {
    let (checksum, [from, to]) = (Checksum::of_icmp(icmp), [end.of(old), end.of(new)]);
    // A router's own address stays.
    if (skb.copy_at::<A>(Ethernet::LEN + end.offset::<A>())?).matches(&from) {
        match A::IS_V6 {
            true => set_covered_address(skb, end, [from, to], checksum)?,
            false => _ = set_address(skb, Ethernet::LEN, end, from, to)?,
        }
    }
    let sum = set_address(skb, icmp + Icmp::LEN, end.other(), from, to)?;
    // A quoted IPv4 header's checksum has made up for its address.
    (!A::IS_V6 || skb.mend_for_content(checksum, sum)).then_some(())?;
    let ports = |tuple: &Tuple<A>| [tuple.destination_port, tuple.source_port];
    set_ports(skb, quoted_transport, [ports(old), ports(new)], checksum).then_some(())
}
