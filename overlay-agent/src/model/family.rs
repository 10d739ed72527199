//! IPv4 or IPv6. The pods' family and the underlay's are independent.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::wire::overhead;

use super::subnet::Subnet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub fn has(self, address: IpAddr) -> bool {
        Self::of(address) == self
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn bits(self) -> u8 {
        self.pick(32, 128)
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub(crate) fn multicast(self) -> Subnet {
        (self.pick("224.0.0.0/4", "ff00::/8").parse()).expect("it is a subnet")
    }

    /// What a tunnel over this family adds to a packet.
    pub fn overhead(self) -> u32 {
        self.pick(overhead::<Ipv4>(), overhead::<Ipv6>()) as u32
    }

    /// Every path must carry this much (RFC 791, RFC 8200).
    pub fn smallest_mtu(self) -> u32 {
        self.pick(576, 1280)
    }

    /// Ends the names of maps and sets.
    pub fn suffix(self) -> &'static str {
        self.pick("v4", "v6")
    }
}

/// IPv6 only. Every device has such an address, and none is routed.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "IP{}", self.suffix())
    }
}
