//! The IPv4 and IPv6 headers behind one interface. Multi-byte fields are in network order.

use crate::address::{Address, Ipv4, Ipv6};
use crate::checksum;
use crate::outcome::Outcome;
use crate::wire::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, PROTOCOL_ICMP, PROTOCOL_ICMPV6, PROTOCOL_UDP};

const OUTER_TTL: u8 = 64;

pub trait IpHeader: Copy + 'static {
    type Address: Address;
    const LEN: usize = size_of::<Self>();
    const ETHERTYPE: u16;
    const ICMP: u8;

    /// The header of a tunnel packet, which is `length` bytes with it.
    fn outer(ends: [Self::Address; 2], tos: u8, length: u16, id: u16) -> Self;

    fn source(&self) -> Self::Address;
    fn destination(&self) -> Self::Address;
    fn protocol(&self) -> u8;
    /// Of the packet, with this header.
    fn length(&self) -> u32;
    fn ttl(&self) -> u8;
    fn tos(&self) -> u8;
    fn is_fragment(&self) -> bool;
    /// Whether the header of [`Self::protocol`] comes right after these [`Self::LEN`] bytes.
    fn has_transport_next(&self) -> bool;
    /// Succeeds for a whole packet with no options or extension headers.
    fn check_plain(&self) -> Result<(), Outcome>;
    fn checksum_is_valid(&self) -> bool;

    /// What a router does to a packet that it forwards. The TTL must be above 1.
    fn decrement_ttl(&mut self);
    fn set_tos(&mut self, tos: u8);
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ipv4Header {
    pub version_and_length: u8,
    pub tos: u8,
    pub total_length: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: Ipv4,
    pub destination: Ipv4,
}

impl Ipv4Header {
    /// `version_and_length` of a header without options.
    const PLAIN: u8 = 0x45;

    #[inline(always)]
    pub const fn header_length(&self) -> usize {
        (self.version_and_length & 0x0f) as usize * 4
    }

    #[inline(always)]
    pub const fn is_later_fragment(&self) -> bool {
        self.fragment & 0x1fff_u16.to_be() != 0
    }

    #[inline(always)]
    const fn with_checksum(mut self) -> Self {
        self.checksum = 0;
        self.checksum = !self.sum();
        self
    }

    #[inline(always)]
    const fn tos_word(&self) -> u16 {
        u16::from_ne_bytes([self.version_and_length, self.tos])
    }

    #[inline(always)]
    const fn ttl_word(&self) -> u16 {
        u16::from_ne_bytes([self.ttl, self.protocol])
    }

    #[inline(always)]
    const fn sum(&self) -> u16 {
        checksum::fold(
            self.tos_word() as u32
                + self.total_length as u32
                + self.id as u32
                + self.fragment as u32
                + self.ttl_word() as u32
                + self.checksum as u32
                + checksum::halves(self.source.raw())
                + checksum::halves(self.destination.raw()),
        )
    }
}

impl IpHeader for Ipv4Header {
    type Address = Ipv4;
    const ETHERTYPE: u16 = ETHERTYPE_IPV4;
    const ICMP: u8 = PROTOCOL_ICMP;

    #[inline(always)]
    fn outer([source, destination]: [Ipv4; 2], tos: u8, length: u16, id: u16) -> Self {
        Self {
            version_and_length: Self::PLAIN,
            tos,
            total_length: length.to_be(),
            id: id.to_be(),
            // As on flannel, a narrow hop may fragment: that works even where ICMP is filtered.
            fragment: 0,
            ttl: OUTER_TTL,
            protocol: PROTOCOL_UDP,
            checksum: 0,
            source,
            destination,
        }
        .with_checksum()
    }

    #[inline(always)]
    fn source(&self) -> Ipv4 {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> Ipv4 {
        self.destination
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        self.protocol
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u16::from_be(self.total_length).into()
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        self.ttl
    }

    #[inline(always)]
    fn tos(&self) -> u8 {
        self.tos
    }

    #[inline(always)]
    fn is_fragment(&self) -> bool {
        self.fragment & 0x3fff_u16.to_be() != 0
    }

    #[inline(always)]
    fn has_transport_next(&self) -> bool {
        self.version_and_length == Self::PLAIN && !self.is_later_fragment()
    }

    #[inline(always)]
    fn check_plain(&self) -> Result<(), Outcome> {
        match self.version_and_length {
            Self::PLAIN if self.is_fragment() => Err(Outcome::Fragment),
            Self::PLAIN => Ok(()),
            0x46..=0x4f => Err(Outcome::IpOptions),
            _ => Err(Outcome::Malformed),
        }
    }

    #[inline(always)]
    fn checksum_is_valid(&self) -> bool {
        self.sum() == 0xffff
    }

    #[inline(always)]
    fn decrement_ttl(&mut self) {
        let old = self.ttl_word();
        self.ttl = self.ttl.wrapping_sub(1);
        self.checksum = checksum::replace(self.checksum, old, self.ttl_word());
    }

    #[inline(always)]
    fn set_tos(&mut self, tos: u8) {
        if tos != self.tos {
            let old = self.tos_word();
            self.tos = tos;
            self.checksum = checksum::replace(self.checksum, old, self.tos_word());
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ipv6Header {
    /// The version, the traffic class, and the start of the flow label.
    pub start: u16,
    pub rest_of_label: u16,
    pub payload_length: u16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: Ipv6,
    pub destination: Ipv6,
}

impl Ipv6Header {
    pub const FRAGMENT: u8 = 44;

    /// Hop-by-hop options, routing, or destination options: those that count their length in eights.
    #[inline(always)]
    pub const fn is_option_header(next_header: u8) -> bool {
        matches!(next_header, 0 | 43 | 60)
    }

    #[inline(always)]
    const fn has_version_6(&self) -> bool {
        u16::from_be(self.start) >> 12 == 6
    }
}

impl IpHeader for Ipv6Header {
    type Address = Ipv6;
    const ETHERTYPE: u16 = ETHERTYPE_IPV6;
    const ICMP: u8 = PROTOCOL_ICMPV6;

    #[inline(always)]
    fn outer([source, destination]: [Ipv6; 2], tos: u8, length: u16, _id: u16) -> Self {
        Self {
            start: (0x6000 | u16::from(tos) << 4).to_be(),
            rest_of_label: 0,
            payload_length: length.wrapping_sub(Self::LEN as u16).to_be(),
            next_header: PROTOCOL_UDP,
            hop_limit: OUTER_TTL,
            source,
            destination,
        }
    }

    #[inline(always)]
    fn source(&self) -> Ipv6 {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> Ipv6 {
        self.destination
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        self.next_header
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u32::from(u16::from_be(self.payload_length)) + Self::LEN as u32
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        self.hop_limit
    }

    #[inline(always)]
    fn tos(&self) -> u8 {
        (u16::from_be(self.start) >> 4) as u8
    }

    #[inline(always)]
    fn is_fragment(&self) -> bool {
        self.next_header == Self::FRAGMENT
    }

    #[inline(always)]
    fn has_transport_next(&self) -> bool {
        self.check_plain().is_ok()
    }

    #[inline(always)]
    fn check_plain(&self) -> Result<(), Outcome> {
        match self.next_header {
            _ if !self.has_version_6() => Err(Outcome::Malformed),
            Self::FRAGMENT => Err(Outcome::Fragment),
            next if Self::is_option_header(next) => Err(Outcome::IpOptions),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn checksum_is_valid(&self) -> bool {
        true
    }

    #[inline(always)]
    fn decrement_ttl(&mut self) {
        self.hop_limit = self.hop_limit.wrapping_sub(1);
    }

    #[inline(always)]
    fn set_tos(&mut self, tos: u8) {
        self.start = self.start & 0xf00f_u16.to_be() | (u16::from(tos) << 4).to_be();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// RFC 1071 over the header's bytes, sharing nothing with the code under test.
    fn reference_sum(header: Ipv4Header) -> u32 {
        // SAFETY: the header is 20 bytes of integers with no padding.
        let bytes: [u8; 20] = unsafe { core::mem::transmute(header) };
        let words = bytes.chunks(2);
        let sum: u32 = words.map(|w| u32::from(w[0]) << 8 | u32::from(w[1])).sum();
        sum % 0xffff
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

        #[test]
        fn checksums_stay_valid_through_a_hop(bytes: [u8; 20], tos: u8) {
            // SAFETY: any 20 bytes are a value of this type.
            let mut header = unsafe { core::mem::transmute::<[u8; 20], Ipv4Header>(bytes) };
            header = header.with_checksum();
            prop_assert_eq!(reference_sum(header), 0);
            header.decrement_ttl();
            header.set_tos(tos);
            prop_assert_eq!(reference_sum(header), 0);
            prop_assert!(header.checksum_is_valid());
            header.id ^= 1;
            header.decrement_ttl();
            prop_assert!(!header.checksum_is_valid());
        }

        #[test]
        fn the_traffic_class_changes_nothing_beside_it(start: [u8; 2], tos: u8) {
            let mut header = Ipv6Header::outer(Default::default(), 0, 40, 0);
            header.start = u16::from_ne_bytes(start);
            header.set_tos(tos);
            prop_assert_eq!(header.tos(), tos);
            let expected = [start[0] & 0xf0 | tos >> 4, tos << 4 | start[1] & 0x0f];
            prop_assert_eq!(header.start.to_ne_bytes(), expected);
        }
    }
}
