//! A whole table. It prints as the script that would give `nft` the same one.

use std::fmt;

use super::clause::{Clause, Field};
use crate::model::family::Family;
use crate::model::subnet::{Subnet, listed};

pub(crate) struct Definition {
    /// With its family, as in `inet overlay`.
    pub table: &'static str,
    pub sets: Vec<Set>,
    pub counters: Vec<&'static str>,
    pub chains: Vec<Chain>,
}

pub(crate) struct Set {
    pub name: String,
    pub members: Members,
}

pub(crate) enum Members {
    Addresses(Family),
    /// With those that it has from the start.
    Ranges(Family, Vec<Subnet>),
    /// The values of a [`Field::Raw`], each after a source address if there is a family.
    Raw(Option<Family>, Field),
    /// Keys made of these types.
    Keys(Vec<KeyType>, Use),
}

#[derive(Clone, Copy)]
pub(crate) enum KeyType {
    Address(Family),
    Protocol,
    Port,
    DeviceName,
    /// As a packet's priority holds it.
    Number,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Set,
    /// To a [`KeyType::Number`].
    Map,
    MapOfRanges,
    /// Packets add up to this many members, which expire.
    Log(u32),
}

impl KeyType {
    /// nft's name and number for it, and its length.
    pub(super) fn parts(self) -> (&'static str, u32, u32) {
        match self {
            Self::Address(family) => family.pick(("ipv4_addr", 7, 4), ("ipv6_addr", 8, 16)),
            Self::Protocol => ("inet_proto", 12, 1),
            Self::Port => ("inet_service", 13, 2),
            Self::DeviceName => ("ifname", 41, 16),
            Self::Number => ("classid", 23, 4),
        }
    }
}

pub(crate) struct Chain {
    pub name: String,
    /// With its priority.
    pub hook: Option<(Hook, i32)>,
    pub rules: Vec<Clause>,
}

pub(crate) enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    SourceNat,
    /// Of the device with this name.
    Ingress(String),
}

impl Chain {
    pub fn new(name: impl Into<String>, rules: Vec<Clause>) -> Self {
        let (name, hook) = (name.into(), None);
        Self { name, hook, rules }
    }

    pub fn at(self, hook: Hook, priority: i32) -> Self {
        let hook = Some((hook, priority));
        Self { hook, ..self }
    }
}

impl Hook {
    /// The chain's type, and the hook's name and number.
    pub(super) fn parts(&self) -> (&'static str, &'static str, i32) {
        match self {
            Self::Prerouting => ("filter", "prerouting", libc::NF_INET_PRE_ROUTING),
            Self::Input => ("filter", "input", libc::NF_INET_LOCAL_IN),
            Self::Forward => ("filter", "forward", libc::NF_INET_FORWARD),
            Self::Output => ("filter", "output", libc::NF_INET_LOCAL_OUT),
            Self::Postrouting => ("filter", "postrouting", libc::NF_INET_POST_ROUTING),
            Self::SourceNat => ("nat", "postrouting", libc::NF_INET_POST_ROUTING),
            Self::Ingress(_) => ("filter", "ingress", libc::NF_NETDEV_INGRESS),
        }
    }
}

impl Members {
    pub(super) fn is_map(&self) -> bool {
        matches!(self, Self::Keys(_, Use::Map | Use::MapOfRanges))
    }
}

impl fmt::Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Addresses(family) => write!(f, "type ip{}_addr;", family.suffix()),
            Self::Ranges(family, ranges) => {
                write!(f, "{} flags interval;", Self::Addresses(*family))?;
                match ranges.is_empty() {
                    true => Ok(()),
                    false => write!(f, " elements = {{ {} }};", listed(ranges)),
                }
            }
            Self::Keys(types, purpose) => {
                let types = Vec::from_iter(types.iter().map(|it| it.parts().0)).join(" . ");
                match purpose {
                    Use::Set => write!(f, "type {types};"),
                    Use::Map => write!(f, "type {types} : classid;"),
                    Use::MapOfRanges => write!(f, "type {types} : classid; flags interval;"),
                    Use::Log(size) => {
                        write!(f, "type {types}; size {size}; flags dynamic,timeout;")
                    }
                }
            }
            Self::Raw(None, field) => write!(f, "typeof {};", field.words()),
            Self::Raw(Some(family), field) => {
                let source = Field::Source(*family);
                write!(f, "typeof {} . {};", source.words(), field.words())
            }
        }
    }
}

impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "table {} {{", self.table)?;
        for Set { name, members } in &self.sets {
            let kind = if members.is_map() { "map" } else { "set" };
            writeln!(f, "    {kind} {name} {{ {members} }}")?;
        }
        for name in &self.counters {
            writeln!(f, "    counter {name} {{ }}")?;
        }
        for Chain { name, hook, rules } in &self.chains {
            writeln!(f, "    chain {name} {{")?;
            if let Some((hook, priority)) = hook {
                let (kind, name, _) = hook.parts();
                write!(f, "        type {kind} hook {name}")?;
                if let Hook::Ingress(device) = hook {
                    write!(f, " device {device:?}")?;
                }
                writeln!(f, " priority {priority};")?;
            }
            for rule in rules {
                writeln!(f, "        {}", rule.words)?;
            }
            writeln!(f, "    }}")?;
        }
        writeln!(f, "}}")
    }
}
