//! Packet headers other than IP's. Multi-byte fields are in network order. They are words, where the
//! `network-types` crate has byte arrays, because eBPF would load and store those byte by byte.

use crate::address::{Address, Mac};
use crate::ip::IpHeader;

pub const ETHERTYPE_IPV4: u16 = 0x0800_u16.to_be();
pub const ETHERTYPE_IPV6: u16 = 0x86dd_u16.to_be();
pub const ETHERTYPE_ARP: u16 = 0x0806_u16.to_be();

pub const PROTOCOL_ICMP: u8 = 1;
pub const PROTOCOL_TCP: u8 = 6;
pub const PROTOCOL_UDP: u8 = 17;
pub const PROTOCOL_ICMPV6: u8 = 58;

/// What VXLAN over an underlay of this family adds to a packet.
#[inline(always)]
pub const fn overhead<Outer: Address>() -> usize {
    Outer::Header::LEN + Udp::LEN + Vxlan::LEN + Ethernet::LEN
}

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
    pub const fn carrying<A: Address>(source: Mac, destination: Mac) -> Self {
        Self {
            destination,
            source,
            ethertype: A::Header::ETHERTYPE,
        }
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
    pub const fn is_echo<A: Address>(&self) -> bool {
        matches!((A::IS_V6, self.kind), (false, 0 | 8) | (true, 128 | 129))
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
