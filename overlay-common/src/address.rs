//! Addresses as byte arrays, so that `bpftool` prints them in order, but aligned so that eBPF moves
//! them by the word.

use core::net::Ipv4Addr;

#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ipv4 {
    pub octets: [u8; 4],
}

impl Ipv4 {
    /// The address as it lies in memory, for hashing and for kernel structures.
    #[inline(always)]
    pub const fn raw(self) -> u32 {
        u32::from_ne_bytes(self.octets)
    }

    /// The address as a number, in which neighbours differ by one.
    #[inline(always)]
    pub const fn number(self) -> u32 {
        u32::from_be_bytes(self.octets)
    }
}

impl From<Ipv4Addr> for Ipv4 {
    fn from(address: Ipv4Addr) -> Self {
        let octets = address.octets();
        Self { octets }
    }
}

impl From<Ipv4> for Ipv4Addr {
    fn from(address: Ipv4) -> Self {
        address.octets.into()
    }
}

#[repr(C, align(2))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mac {
    pub octets: [u8; 6],
}

impl Mac {
    /// `==` on six bytes compiles to a `memcmp` loop, which eBPF pays for by the byte.
    #[inline(always)]
    pub const fn matches(&self, other: &Self) -> bool {
        self.word(0) == other.word(0)
            && self.word(2) == other.word(2)
            && self.word(4) == other.word(4)
    }

    #[inline(always)]
    const fn word(&self, at: usize) -> u16 {
        u16::from_ne_bytes([self.octets[at], self.octets[at + 1]])
    }
}

crate::map_types!(Ipv4 = 4, Mac = 6);
