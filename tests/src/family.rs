//! IPv4 and IPv6, and which of them a node has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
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

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    /// nftables' word for it, which is also how its iptables commands begin.
    pub fn netfilter_name(self) -> &'static str {
        self.pick("ip", "ip6")
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// Holds every node's pod range.
    pub fn pod_network(self) -> &'static str {
        self.pick(crate::POD_NETWORK, "fd71::/48")
    }

    /// The kernel's tunnel device over this underlay.
    pub fn vxlan_device(self) -> &'static str {
        self.pick(crate::VXLAN_DEVICE, "flannel-v6.1")
    }

    pub fn wireguard_device(self) -> &'static str {
        self.pick("flannel-wg", "flannel-wg-v6")
    }

    /// What a tunnel over this underlay adds to a packet.
    pub fn vxlan_overhead(self) -> usize {
        self.pick(50, 70)
    }
}

/// The families of a node's addresses and of its pod ranges, in the order of its Node object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stack {
    pub underlay: &'static [Family],
    pub pods: &'static [Family],
}

impl Stack {
    pub const IPV4: Self = Self::of(&[Family::V4]);
    pub const IPV6: Self = Self::of(&[Family::V6]);
    pub const DUAL: Self = Self::of(&Family::BOTH);

    const fn of(families: &'static [Family]) -> Self {
        Self {
            underlay: families,
            pods: families,
        }
    }

    /// The same pods on another underlay.
    pub const fn over(self, underlay: &'static [Family]) -> Self {
        Self { underlay, ..self }
    }
}
