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
            writeln!(f, "    set {name} {{ {members} }}")?;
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
