//! Packet headers. Multi-byte fields are in network order. They are words, where the
//! `network-types` crate has byte arrays, because eBPF would load and store those byte by byte.

use crate::address::{Ipv4, Mac};
use crate::checksum;

pub const ETHERTYPE_IPV4: u16 = 0x0800_u16.to_be();
pub const ETHERTYPE_IPV6: u16 = 0x86dd_u16.to_be();
pub const ETHERTYPE_ARP: u16 = 0x0806_u16.to_be();

pub const PROTOCOL_ICMP: u8 = 1;
pub const PROTOCOL_TCP: u8 = 6;
pub const PROTOCOL_UDP: u8 = 17;

/// What VXLAN over IPv4 adds to a packet.
pub const OVERHEAD_V4: usize = Ipv4Header::LEN + Udp::LEN + Vxlan::LEN + Ethernet::LEN;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ethernet {
    pub destination: Mac,
    pub source: Mac,
    pub ethertype: u16,
}

impl Ethernet {
    pub const LEN: usize = size_of::<Self>();

    #[inline(always)]
    pub const fn ipv4(source: Mac, destination: Mac) -> Self {
        Self {
            destination,
            source,
            ethertype: ETHERTYPE_IPV4,
        }
    }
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
    pub const LEN: usize = size_of::<Self>();
    /// `version_and_length` of a header without options.
    pub const PLAIN: u8 = 0x45;

    #[inline(always)]
    pub const fn header_length(&self) -> usize {
        (self.version_and_length & 0x0f) as usize * 4
    }

    #[inline(always)]
    pub const fn length(&self) -> u32 {
        u16::from_be(self.total_length) as u32
    }

    #[inline(always)]
    pub const fn is_fragment(&self) -> bool {
        self.fragment & 0x3fff_u16.to_be() != 0
    }

    /// Whether the transport header is in this packet: it is whole, or a first fragment.
    #[inline(always)]
    pub const fn has_transport_header(&self) -> bool {
        self.fragment & 0x1fff_u16.to_be() == 0
    }

    #[inline(always)]
    pub const fn checksum_is_valid(&self) -> bool {
        self.sum() == 0xffff
    }

    #[inline(always)]
    pub const fn with_checksum(mut self) -> Self {
        self.checksum = 0;
        self.checksum = !self.sum();
        self
    }

    /// What a router does to a packet that it forwards. The TTL must be above 1.
    #[inline(always)]
    pub const fn decrement_ttl(&mut self) {
        let old = self.ttl_word();
        self.ttl = self.ttl.wrapping_sub(1);
        self.checksum = checksum::replace(self.checksum, old, self.ttl_word());
    }

    #[inline(always)]
    pub const fn set_tos(&mut self, tos: u8) {
        if tos != self.tos {
            let old = self.tos_word();
            self.tos = tos;
            self.checksum = checksum::replace(self.checksum, old, self.tos_word());
        }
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

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Udp {
    pub source: u16,
    pub destination: u16,
    pub length: u16,
    pub checksum: u16,
}

impl Udp {
    pub const LEN: usize = size_of::<Self>();
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tcp {
    pub source: u16,
    pub destination: u16,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub offset: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

impl Tcp {
    pub const LEN: usize = size_of::<Self>();
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;

    #[inline(always)]
    pub const fn opens_connection(&self) -> bool {
        self.flags & (Self::SYN | Self::ACK) == Self::SYN
    }

    #[inline(always)]
    pub const fn header_length(&self) -> u32 {
        (self.offset >> 4) as u32 * 4
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub rest: u32,
}

impl Icmp {
    pub const LEN: usize = size_of::<Self>();

    #[inline(always)]
    pub const fn is_echo(&self) -> bool {
        matches!(self.kind, 0 | 8)
    }
}

/// RFC 7348, section 5.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Vxlan {
    flags: u32,
    vni: u32,
}

impl Vxlan {
    pub const LEN: usize = size_of::<Self>();

    #[inline(always)]
    pub const fn new(vni: u32) -> Self {
        Self {
            flags: 0x0800_0000_u32.to_be(),
            vni: (vni << 8).to_be(),
        }
    }

    #[inline(always)]
    pub const fn vni(&self) -> u32 {
        u32::from_be(self.vni) >> 8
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
    }
}
