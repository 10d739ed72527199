//! The members of the table's sets, which are all that changes with the Nodes.

use std::net::IpAddr;

use crate::kernel::nft::clause::Field;
use crate::kernel::nft::{Member, SetKey};
use crate::model::family::Family;
use crate::model::steering::{address_from as address, octets};
use crate::model::subnet::{Subnet, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Node(IpAddr),
    /// Some node has this subnet.
    Subnet(Subnet),
    /// The node at this address has it.
    Owner(Subnet, IpAddr),
    /// It is reached with no tunnel.
    Direct(Subnet),
}

impl Element {
    /// The set's name, and the element in nft's syntax.
    pub fn written(self) -> (String, String) {
        let key = |subnet: Subnet| format!("{:#x}", number(subnet.first()));
        let text = match self {
            Self::Node(address) => address.to_string(),
            Self::Subnet(subnet) => key(subnet),
            Self::Owner(subnet, node) => format!("{node} . {}", key(subnet)),
            Self::Direct(subnet) => subnet.to_string(),
        };
        (self.set(), text)
    }

    pub(crate) fn set(self) -> String {
        match self {
            Self::Node(address) => super::set("nodes", Family::of(address)),
            Self::Subnet(subnet) => Size::of(subnet).subnets(),
            Self::Owner(subnet, node) => Size::of(subnet).owners(Family::of(node)),
            Self::Direct(subnet) => super::set("direct", subnet.family()),
        }
    }

    pub(crate) fn member(self) -> Member {
        match self {
            Self::Node(address) => Member::Value(octets(address)),
            Self::Subnet(subnet) => Member::Value(octets(subnet.first())),
            Self::Owner(subnet, node) => Member::Value([node, subnet.first()].map(octets).concat()),
            Self::Direct(subnet) => Member::Range(subnet),
        }
    }

    /// Whether a set's members are elements, and not part of the definition.
    pub(crate) fn belongs_in(set: &str) -> bool {
        ["nodes_", "subnets_", "owners_", "direct_"]
            .iter()
            .any(|stem| set.starts_with(stem))
    }

    /// The reverse of [`Self::member`]. `None` if a key is of no form that it gives.
    pub(crate) fn read(set: &str, keys: &[SetKey]) -> Option<Vec<Self>> {
        let subnet = |bytes: &[u8], prefix: &str| {
            let first = address(bytes)?;
            Subnet::around(first, prefix.parse().ok()?).filter(|subnet| subnet.first() == first)
        };
        let words = Vec::from_iter(set.split('_'));
        let element = |SetKey { bytes, .. }: &SetKey| match words[..] {
            ["nodes", _] => address(bytes).map(Self::Node),
            ["subnets", _, prefix] => subnet(bytes, prefix).map(Self::Subnet),
            ["owners", _, prefix, "over", underlay] => {
                let (node, first) =
                    bytes.split_at_checked(if underlay == "v4" { 4 } else { 16 })?;
                Some(Self::Owner(subnet(first, prefix)?, address(node)?))
            }
            _ => None,
        };
        // Where two ranges touch, the first's end sorts before the second's start.
        let range = |pair: &[SetKey]| {
            let (first, end) = (address(&pair[0].bytes)?, address(&pair[1].bytes)?);
            let size = Some(number(end) - number(first)).filter(|size| size.is_power_of_two())?;
            let prefix = Family::of(first).bits() - size.ilog2() as u8;
            Subnet::around(first, prefix)
                .filter(|subnet| subnet.first() == first)
                .map(Self::Direct)
        };
        match words[0] {
            "direct" => keys
                .windows(2)
                .filter(|pair| pair[0].starts_range)
                .map(range)
                .collect(),
            _ => keys.iter().map(element).collect(),
        }
    }
}

/// Subnets of one family and prefix length share hashed sets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Size(pub Family, u8);

impl Size {
    pub fn of(subnet: Subnet) -> Self {
        Self(subnet.family(), subnet.prefix())
    }

    pub fn subnets(self) -> String {
        format!("subnets_{}_{}", self.0.suffix(), self.1)
    }

    pub fn owners(self, underlay: Family) -> String {
        format!(
            "owners_{}_{}_over_{}",
            self.0.suffix(),
            self.1,
            underlay.suffix()
        )
    }

    pub fn inner_source(self) -> Field {
        let (offset, bits) = self.0.pick((336, 32), (304, 128));
        Field::Raw { offset, bits }
    }

    pub fn mask(self) -> u128 {
        let Self(family, prefix) = self;
        let all = number(Subnet::everything(family).last());
        all & !all.checked_shr(prefix.into()).unwrap_or(0)
    }
}
