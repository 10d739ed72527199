//! Netfilter chains that mark the host's own packets, and the routing rules that go by marks. A
//! chain is kept in the shape of nftables' bytecode: each rule loads, compares and then acts.

use std::net::IpAddr;
use std::ops::{Bound, Range, RangeInclusive};

use super::family::Family;
use super::subnet::Subnet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steering {
    pub rules: Vec<MarkRule>,
    /// In the order in which a packet meets them. Only those that set marks.
    pub markers: Vec<Marker>,
}

/// `ip rule ... fwmark VALUE/MASK`, negated or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkRule {
    pub family: Family,
    pub value: u32,
    pub mask: u32,
}

/// An output chain after which the kernel routes a packet again if its mark has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    pub name: String,
    /// `None` if it sees both.
    pub family: Option<Family>,
    /// That chain, and then those that it leads to.
    pub chains: Vec<Vec<Rule>>,
}

impl Marker {
    pub fn sets_marks(&self) -> bool {
        (self.chains.iter().flatten().flatten()).any(|step| *step == Step::SetMark)
    }
}

pub type Rule = Vec<Step>;
/// From a first value to a last, compared as bytes.
pub type Span = (Vec<u8>, Bound<Vec<u8>>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Load(Field),
    /// Changes what was loaded.
    Mask {
        and: Vec<u8>,
        xor: Vec<u8>,
    },
    /// The rule ends here unless what was loaded is in one of these, which are sorted.
    Within {
        spans: Vec<Span>,
        is_negated: bool,
    },
    /// A condition that cannot be judged.
    Maybe,
    /// A condition on a socket or a tracked connection. A pod's tunnel packet has neither.
    Never,
    /// To what was loaded.
    SetMark,
    /// By its place in [`Marker::chains`].
    Jump(usize),
    Return,
    /// Accepts or drops.
    Finish,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    /// Bytes of the IP header.
    Network(Range<usize>),
    /// Bytes of the UDP header.
    Transport(Range<usize>),
    Family,
    Protocol,
    Mark,
    Value(Vec<u8>),
    Unknown,
}

pub const DESTINATION_PORT: Range<usize> = 2..4;

/// Where an IP header has the source and the destination.
pub fn address_places(family: Family) -> [Range<usize>; 2] {
    family.pick([12..16, 16..20], [8..24, 24..40])
}

pub fn address_from(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// What iptables' matches and targets come to.
impl Step {
    pub fn between(first: impl Into<Vec<u8>>, last: impl Into<Vec<u8>>, is_negated: bool) -> Self {
        let spans = vec![(first.into(), Bound::Included(last.into()))];
        Self::Within { spans, is_negated }
    }

    pub fn address_in(place: Range<usize>, subnet: Subnet, is_negated: bool) -> Rule {
        let test = Self::between(octets(subnet.first()), octets(subnet.last()), is_negated);
        vec![Self::Load(Field::Network(place)), test]
    }

    pub fn port_in(ports: RangeInclusive<u16>, is_negated: bool) -> Rule {
        let test = Self::between(
            ports.start().to_be_bytes(),
            ports.end().to_be_bytes(),
            is_negated,
        );
        vec![Self::Load(Field::Transport(DESTINATION_PORT)), test]
    }

    pub fn mark_is(value: u32, mask: u32, is_negated: bool) -> Rule {
        let test = Self::between(value.to_ne_bytes(), value.to_ne_bytes(), is_negated);
        Self::with_mark(mask, 0, test)
    }

    pub fn set_xmark(value: u32, mask: u32) -> Rule {
        Self::with_mark(!mask, value, Self::SetMark)
    }

    pub fn set_unknown_mark() -> Rule {
        vec![Self::Load(Field::Unknown), Self::SetMark]
    }

    fn with_mark(and: u32, xor: u32, then: Self) -> Rule {
        let [and, xor] = [and, xor].map(|bits| bits.to_ne_bytes().into());
        vec![Self::Load(Field::Mark), Self::Mask { and, xor }, then]
    }
}

/// The outer headers of the packets to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunnelPacket {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub port: u16,
}

/// The chains that a rule names, numbered as they are met. The first is the base chain.
pub struct ChainNames(pub Vec<String>);

impl ChainNames {
    pub fn jump_to(&mut self, name: &str) -> Step {
        let place = self.0.iter().position(|known| known == name);
        Step::Jump(place.unwrap_or_else(|| {
            self.0.push(name.to_owned());
            self.0.len() - 1
        }))
    }
}
