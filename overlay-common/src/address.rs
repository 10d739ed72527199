//! Addresses as byte arrays, so that `bpftool` prints them in order, but aligned so that eBPF moves
//! them by the word.

use core::fmt::Debug;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::ip::{IpHeader, Ipv4Header, Ipv6Header};

/// An address family. Code that is generic over it is compiled once for each.
pub trait Address: Copy + Debug + Default + Ord + Into<IpAddr> + 'static {
    type Header: IpHeader<Address = Self>;
    const IS_V6: bool;

    fn from_ip(address: IpAddr) -> Option<Self>;

    /// The one of a pair that is of this family.
    fn pick(v4: &Ipv4, v6: &Ipv6) -> Self;

    /// `==` on bytes compiles to a `memcmp` loop, which eBPF pays for by the byte.
    fn matches(&self, other: &Self) -> bool;

    /// Some total order that is cheaper than [`Ord`]'s.
    fn precedes(&self, other: &Self) -> bool;

    /// A digest, in which neighbours differ by one.
    fn number(&self) -> u32;

    /// As the kernel's unions of both families hold it.
    fn words(&self) -> [u32; 4];
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ipv4 {
    pub octets: [u8; 4],
}

impl Ipv4 {
    /// The address as it lies in memory.
    #[inline(always)]
    pub const fn raw(self) -> u32 {
        u32::from_ne_bytes(self.octets)
    }
}

impl Address for Ipv4 {
    type Header = Ipv4Header;
    const IS_V6: bool = false;

    fn from_ip(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(address) => Some(address.into()),
            IpAddr::V6(_) => None,
        }
    }

    #[inline(always)]
    fn pick(v4: &Ipv4, _: &Ipv6) -> Self {
        *v4
    }

    #[inline(always)]
    fn matches(&self, other: &Self) -> bool {
        self.raw() == other.raw()
    }

    #[inline(always)]
    fn precedes(&self, other: &Self) -> bool {
        self.raw() < other.raw()
    }

    #[inline(always)]
    fn number(&self) -> u32 {
        u32::from_be_bytes(self.octets)
    }

    #[inline(always)]
    fn words(&self) -> [u32; 4] {
        [self.raw(), 0, 0, 0]
    }
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ipv6 {
    pub octets: [u8; 16],
}

impl Address for Ipv6 {
    type Header = Ipv6Header;
    const IS_V6: bool = true;

    fn from_ip(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(_) => None,
            IpAddr::V6(address) => Some(address.into()),
        }
    }

    #[inline(always)]
    fn pick(_: &Ipv4, v6: &Ipv6) -> Self {
        *v6
    }

    #[inline(always)]
    fn matches(&self, other: &Self) -> bool {
        let (a, b) = (self.words(), other.words());
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }

    #[inline(always)]
    fn precedes(&self, other: &Self) -> bool {
        let halves =
            |[a, b, c, d]: [u32; 4]| ((d as u64) << 32 | c as u64, (b as u64) << 32 | a as u64);
        halves(self.words()) < halves(other.words())
    }

    #[inline(always)]
    fn number(&self) -> u32 {
        let [a, b, c, last] = self.words();
        // Pods on different nodes often differ only in the prefix.
        let prefix = u32::from_be(a ^ b ^ c).wrapping_mul(0x0001_0101);
        u32::from_be(last).wrapping_add(prefix)
    }

    #[inline(always)]
    fn words(&self) -> [u32; 4] {
        // SAFETY: both types are 16 bytes of integers.
        unsafe { core::mem::transmute(*self) }
    }
}

macro_rules! conversions {
    ($($ours:ty = $theirs:ty),+) => {$(
        impl From<$theirs> for $ours {
            fn from(address: $theirs) -> Self {
                let octets = address.octets();
                Self { octets }
            }
        }

        impl From<$ours> for $theirs {
            fn from(address: $ours) -> Self {
                address.octets.into()
            }
        }

        impl From<$ours> for IpAddr {
            fn from(address: $ours) -> Self {
                address.octets.into()
            }
        }
    )+};
}
conversions!(Ipv4 = Ipv4Addr, Ipv6 = Ipv6Addr);

#[repr(C, align(2))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mac {
    pub octets: [u8; 6],
}

impl Mac {
    /// As [`Address::matches`].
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

crate::map_types!(Ipv4 = 4, Ipv6 = 16, Mac = 6);
