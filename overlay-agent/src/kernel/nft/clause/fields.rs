//! The clauses that read a packet's headers.

use std::fmt::Display;

use netlink_packet_netfilter::nftables::Operator::{self, Equal, LessThan, NotEqual};
use netlink_packet_netfilter::nftables::Register::{self, Reg1, Reg2};
use netlink_packet_netfilter::nftables::{Expressions, Payload};

use super::{Clause, Step, and, compare, look_up};
use crate::model::family::Family;
use crate::model::subnet::{Subnet, number};

/// A part of a packet's headers.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Source(Family),
    Destination(Family),
    SourcePort,
    DestinationPort,
    /// Whole bytes, counted in bits from the start of the transport header.
    Raw {
        offset: u32,
        bits: u32,
    },
    /// The source address, with the type of a [`Self::Raw`].
    RawSource(Family),
    /// 32 bits, this many from the start of the IP header.
    Word(u32),
}

impl Field {
    pub(in crate::kernel::nft) fn words(self) -> String {
        match self {
            Self::Source(family) => format!("{} saddr", family.pick("ip", "ip6")),
            Self::Destination(family) => format!("{} daddr", family.pick("ip", "ip6")),
            Self::SourcePort => "th sport".into(),
            Self::DestinationPort => "th dport".into(),
            Self::Word(offset) => format!("@nh,{offset},32"),
            Self::Raw { offset, bits } => format!("@th,{offset},{bits}"),
            Self::RawSource(family) => family.pick("@nh,96,32", "@nh,64,128").into(),
        }
    }

    pub(in crate::kernel::nft) fn length(self) -> u32 {
        match self {
            Self::Source(family) | Self::Destination(family) | Self::RawSource(family) => {
                family.pick(4, 16)
            }
            Self::SourcePort | Self::DestinationPort => 2,
            Self::Word(_) => 4,
            Self::Raw { bits, .. } => bits / 8,
        }
    }

    pub(super) fn bytes(self, value: u128) -> Vec<u8> {
        value.to_be_bytes()[16 - self.length() as usize..].into()
    }

    pub(super) fn load(self, register: Register) -> Expressions {
        use libc::{NFT_PAYLOAD_NETWORK_HEADER as IP, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT};
        let (header, offset) = match self {
            Self::Source(family) | Self::RawSource(family) => (IP, family.pick(12, 8)),
            Self::Destination(family) => (IP, family.pick(16, 24)),
            Self::SourcePort => (TRANSPORT, 0),
            Self::DestinationPort => (TRANSPORT, 2),
            Self::Word(offset) => (IP, offset / 8),
            Self::Raw { offset, .. } => (TRANSPORT, offset / 8),
        };
        Expressions::Payload(vec![
            Payload::DestinationRegister(register),
            Payload::Base(header as u32),
            Payload::Offset(offset),
            Payload::Len(self.length()),
        ])
    }

    fn then(self, words: impl Display, code: impl IntoIterator<Item = Expressions>) -> Clause {
        let code = [self.load(Reg1)].into_iter().chain(code);
        Clause::new(format!("{} {words}", self.words()), code).needing(match self {
            Self::Source(family) | Self::Destination(family) => Some(Step::Family(family)),
            _ => None,
        })
    }

    pub fn is(self, value: u32) -> Clause {
        self.then(value, [compare(Equal, &self.bytes(value.into()))])
    }

    pub fn is_not(self, value: u32) -> Clause {
        let check = compare(NotEqual, &self.bytes(value.into()));
        self.then(format!("!= {value}"), [check])
    }

    pub fn is_below(self, value: u32) -> Clause {
        let check = compare(LessThan, &self.bytes(value.into()));
        self.then(format!("< {value}"), [check])
    }

    pub fn has_none_of(self, bits: u32) -> Clause {
        let code = [
            and(Reg1, &self.bytes(bits.into())),
            compare(Equal, &self.bytes(0)),
        ];
        self.then(format!("& {bits:#x} == 0x0"), code)
    }

    pub fn is_in(self, range: Subnet) -> Clause {
        self.in_range("", Equal, range)
    }

    pub fn is_not_in(self, range: Subnet) -> Clause {
        self.in_range("!= ", NotEqual, range)
    }

    fn in_range(self, not: &str, operator: Operator, range: Subnet) -> Clause {
        let (first, last) = (number(range.first()), number(range.last()));
        let mask = (first != last).then(|| and(Reg1, &self.bytes(!(first ^ last))));
        let check = compare(operator, &self.bytes(first));
        self.then(format!("{not}{range}"), mask.into_iter().chain([check]))
    }

    pub fn is_in_set(self, set: &str) -> Clause {
        self.then(format!("@{set}"), [look_up(set, 0)])
    }

    pub fn is_not_in_set(self, set: &str) -> Clause {
        let inverted = libc::NFT_LOOKUP_F_INV as u32;
        self.then(format!("!= @{set}"), [look_up(set, inverted)])
    }

    pub fn masked_is_in_set(self, mask: u128, set: &str) -> Clause {
        let code = [and(Reg1, &self.bytes(mask)), look_up(set, 0)];
        self.then(format!("& {mask:#x} @{set}"), code)
    }

    pub fn masked_is_not_in_set(self, mask: u128, set: &str) -> Clause {
        let inverted = libc::NFT_LOOKUP_F_INV as u32;
        let code = [and(Reg1, &self.bytes(mask)), look_up(set, inverted)];
        self.then(format!("& {mask:#x} != @{set}"), code)
    }

    /// Whether the set has this field followed by `next`, masked.
    pub fn with_masked_is_in_set(self, next: Self, mask: u128, set: &str) -> Clause {
        let after = match self.length() {
            4 => Register::Reg32_01,
            _ => Reg2,
        };
        let code = [
            next.load(after),
            and(after, &next.bytes(mask)),
            look_up(set, 0),
        ];
        self.then(format!(". {} & {mask:#x} @{set}", next.words()), code)
    }
}

/// True of every packet from `range`, and of few others. See [`may_hold`].
pub(crate) fn may_come_from(range: Subnet) -> Clause {
    may_hold(range.family().pick(96, 64), range)
}

pub(crate) fn may_go_to(range: Subnet) -> Clause {
    may_hold(range.family().pick(128, 192), range)
}

/// Compares the last word of the prefix with the address at `offset`, whatever the packet's family.
/// The kernel does that with no call, at a tenth of the cost of a set.
fn may_hold(offset: u32, range: Subnet) -> Clause {
    let skipped = u32::from(range.prefix().saturating_sub(1)) / 32 * 32;
    let word =
        |address| (number(address) >> (u32::from(range.family().bits()) - skipped - 32)) as u32;
    let (first, mask) = (
        word(range.first()),
        !(word(range.first()) ^ word(range.last())),
    );
    let code = [
        and(Reg1, &mask.to_be_bytes()),
        compare(Equal, &first.to_be_bytes()),
    ];
    Field::Word(offset + skipped).then(format!("& {mask:#x} == {first:#x}"), code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_told_by_the_last_word_of_its_prefix() {
        for (range, from, to, test) in [
            ("10.71.0.0/16", 96, 128, "0xffff0000 == 0xa470000"),
            ("10.71.1.2/32", 96, 128, "0xffffffff == 0xa470102"),
            ("0.0.0.0/0", 96, 128, "0x0 == 0x0"),
            ("fd71::/32", 64, 192, "0xffffffff == 0xfd710000"),
            ("fd71:0:5::/48", 96, 224, "0xffff0000 == 0x50000"),
            ("fd71::7:0/112", 160, 288, "0xffff0000 == 0x70000"),
        ] {
            let range = range.parse().unwrap();
            assert_eq!(
                may_come_from(range).words,
                format!("@nh,{from},32 & {test}")
            );
            assert_eq!(may_go_to(range).words, format!("@nh,{to},32 & {test}"));
        }
    }
}
