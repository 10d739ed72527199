//! Address ranges.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::family::Family;

const LINK_LOCAL_GATEWAY: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// A CIDR with no host bits. Ranges sort by their first address, wider ones first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Subnet {
    first: IpAddr,
    prefix: u8,
}

impl Subnet {
    pub fn everything(family: Family) -> Self {
        let first = family.unspecified();
        Self { first, prefix: 0 }
    }

    /// The range of that size around `address`; `None` if the prefix is too long for the family.
    pub fn around(address: IpAddr, prefix: u8) -> Option<Self> {
        IpNetwork::new(address, prefix).ok().map(Self::from)
    }

    pub(crate) fn link_local() -> Self {
        "fe80::/10".parse().expect("it is a subnet")
    }

    pub fn single(address: IpAddr) -> Self {
        IpNetwork::from(address).into()
    }

    /// In a node's subnet, the address of its tunnel device.
    pub fn first(self) -> IpAddr {
        self.first
    }

    pub fn last(self) -> IpAddr {
        self.nth(self.last_index())
    }

    /// In a node's subnet, the pods' gateway.
    pub fn gateway(self) -> IpAddr {
        self.family().pick(self.nth(1), LINK_LOCAL_GATEWAY.into())
    }

    pub fn gateway_among(subnets: &[Self], pod: IpAddr) -> Option<IpAddr> {
        let subnet = subnets.iter().find(|subnet| subnet.contains(pod));
        subnet.map(|subnet| subnet.gateway())
    }

    pub fn prefix(self) -> u8 {
        self.prefix
    }

    pub fn family(self) -> Family {
        Family::of(self.first)
    }

    /// Those of one family.
    pub fn only(family: Family, subnets: &[Self]) -> Vec<Self> {
        subnets
            .iter()
            .copied()
            .filter(|subnet| subnet.family() == family)
            .collect()
    }

    /// Those that pods' first addresses come from: the IPv4 ones, if there are any.
    pub fn primary(subnets: &[Self]) -> Vec<Self> {
        let family = subnets.iter().map(|subnet| subnet.family()).min();
        family
            .map(|family| Self::only(family, subnets))
            .unwrap_or_default()
    }

    pub fn host_bits(self) -> u8 {
        self.family().bits() - self.prefix
    }

    /// Whether its addresses can end in any IPv4 address.
    pub fn has_room_for_ipv4(self) -> bool {
        self.host_bits() >= Family::V4.bits()
    }

    /// How many pods have an address: all but the first two and the last.
    pub fn pod_capacity(self) -> u128 {
        self.last_index().saturating_sub(2)
    }

    /// How many ranges with this prefix fit inside.
    pub fn room_for(self, prefix: u8) -> u128 {
        let bits = prefix.checked_sub(self.prefix);
        bits.map_or(0, |bits| {
            1_u128.checked_shl(bits.into()).unwrap_or(u128::MAX)
        })
    }

    /// The first range with this prefix inside, or the first that begins after `address`.
    pub fn next_block(self, prefix: u8, after: Option<IpAddr>) -> Option<Self> {
        let index = match after {
            None => 0,
            Some(address) => self
                .index_of(Self::around(address, prefix)?.last())?
                .checked_add(1)?,
        };
        Self::around(self.nth(index), prefix)
            .filter(|_| prefix >= self.prefix && index <= self.last_index())
    }

    /// The address at `index`, which wraps around inside the range.
    pub fn nth(self, index: u128) -> IpAddr {
        let bits = number(self.first) | index & self.last_index();
        match self.first {
            IpAddr::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
        }
    }

    pub fn index_of(self, address: IpAddr) -> Option<u128> {
        self.contains(address)
            .then(|| number(address) & self.last_index())
    }

    pub fn contains(self, address: IpAddr) -> bool {
        (self.first..=self.last()).contains(&address)
    }

    pub fn covers(self, other: Self) -> bool {
        self.prefix <= other.prefix && self.contains(other.first)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// The fewest ranges that hold exactly the addresses of `subnets`.
    pub fn union(subnets: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut sorted: Vec<Self> = subnets.into_iter().collect();
        sorted.sort_unstable();
        let mut merged: Vec<Self> = Vec::new();
        for mut subnet in sorted {
            if merged.last().is_some_and(|last| last.covers(subnet)) {
                continue;
            }
            while let Some(parent) = subnet.parent()
                && merged
                    .pop_if(|last| last.parent() == Some(parent))
                    .is_some()
            {
                subnet = parent;
            }
            merged.push(subnet);
        }
        merged
    }

    fn parent(self) -> Option<Self> {
        Self::around(self.first, self.prefix.checked_sub(1)?)
    }

    fn last_index(self) -> u128 {
        let shift = 128 - u32::from(self.host_bits());
        u128::MAX.checked_shr(shift).unwrap_or(0)
    }
}

pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl From<IpNetwork> for Subnet {
    fn from(network: IpNetwork) -> Self {
        Self {
            first: network.network(),
            prefix: network.prefix(),
        }
    }
}

impl FromStr for Subnet {
    type Err = String;

    /// Spaces and host bits are ignored, as Kubernetes ignores host bits.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (address, prefix) = text.split_once('/')?;
            Self::around(address.trim().parse().ok()?, prefix.trim().parse().ok()?)
        };
        parse().ok_or_else(|| format!("{text:?} is not a CIDR like 10.244.1.0/24"))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.first, self.prefix)
    }
}

impl From<Subnet> for String {
    fn from(subnet: Subnet) -> Self {
        subnet.to_string()
    }
}

impl TryFrom<String> for Subnet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Items separated by commas, for messages.
pub fn listed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

/// "1 node", "2 nodes".
pub fn counted(number: u128, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn host_bits_and_spaces_are_forgiven() {
        let subnet: Subnet = " 10.71.1.7 / 24\t".parse().unwrap();
        assert_eq!(subnet.to_string(), "10.71.1.0/24");
        assert_eq!(subnet.gateway().to_string(), "10.71.1.1");
        assert_eq!(subnet.last().to_string(), "10.71.1.255");
        assert_eq!(subnet.pod_capacity(), 253);
        for bad in ["10.71.1.0", "10.71.1.0/33", "10.71.1/24", "/", "::/129"] {
            assert!(bad.parse::<Subnet>().unwrap_err().contains(bad));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_parses_prints_back_to_itself(text in "[0-9a-f.:/ ]{0,20}|([0-9]{1,2}\\.){3}[0-9]/[0-9]{1,2}") {
            if let Ok(subnet) = text.parse::<Subnet>() {
                prop_assert_eq!(subnet.to_string().parse(), Ok(subnet));
                prop_assert!(subnet.contains(subnet.last()));
            }
        }

        #[test]
        fn a_union_holds_the_same_addresses(ranges in prop::collection::vec((any::<u8>(), 25..=32u8), 0..40)) {
            let address = |host| IpAddr::from([10, 0, 0, host]);
            let subnets: Vec<_> = ranges.iter().filter_map(|&(host, prefix)| Subnet::around(address(host), prefix)).collect();
            let union = Subnet::union(subnets.clone());
            for host in 0..=255 {
                let holders = |list: &[Subnet]| list.iter().filter(|s| s.contains(address(host))).count();
                prop_assert_eq!(holders(&union), holders(&subnets).min(1));
            }
            prop_assert!(union.windows(2).all(|pair| pair[0].parent() != pair[1].parent()));
        }
    }
}
