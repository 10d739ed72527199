//! Reads nftables over netlink. `nft list` would first fetch every element of every set, and prints
//! differently from one version to the next.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions,
    GenAttribute, GenMessage, Hook, HookNumber, Immediate, InetHookNumber, ListAttribute, Lookup,
    NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetElementFlags, SetElementList,
    SetElementMessage, SetMessage, TableAttribute, TableMessage, Verdict, VerdictAttribute,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use overlay_common::tables::Count;
use rtnetlink::packet_core::{
    DefaultNla, NLA_HEADER_SIZE, Nla, NlasIterator, parse_string, parse_u32_be, parse_u64_be,
};

use super::object;
use crate::kernel::netfilter::{self, Answers};
use crate::model::family::Family;

/// Those that see routed packets, by nft's names.
const FAMILIES: [(&str, NetfilterProtoFamily); 3] = [
    ("ip", NetfilterProtoFamily::IPv4),
    ("ip6", NetfilterProtoFamily::IPv6),
    ("inet", NetfilterProtoFamily::Inet),
];
const DROP: u32 = libc::NF_DROP as u32;

/// The first attribute that matches the pattern, as `$value`.
macro_rules! find {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}

/// The attributes of each `NfTablesMessage::$answer` that the kernel lists for a request.
macro_rules! list {
    ($family:expr, $request:expr, $answer:ident) => {
        dump($family, $request, |answer| match answer {
            NfTablesMessage::$answer(found) => Some(found.attributes),
            _ => None,
        })
    };
}

// After the macros, which it uses.
pub(super) mod markers;

fn dump<T>(
    family: NetfilterProtoFamily,
    request: NfTablesMessage,
    read: impl Fn(NfTablesMessage) -> Option<T>,
) -> Result<Vec<T>> {
    let mut found = Vec::new();
    netfilter::request(family, request, Answers::Dump, |answer| {
        if let NetfilterMessageInner::NfTables(answer) = answer {
            found.extend(read(answer));
        }
    })
    .context("cannot read nftables")?;
    Ok(found)
}

fn chains(family: NetfilterProtoFamily) -> Result<Vec<Vec<ChainAttribute>>> {
    let attributes = Vec::new();
    list!(
        family,
        NfTablesMessage::GetChain(ChainMessage { attributes }),
        NewChain
    )
}

/// A value that changes with every change to any table. Reading it costs microseconds.
pub fn generation() -> Result<Vec<u8>> {
    let (attributes, mut id) = (Vec::new(), None);
    let request = NfTablesMessage::GetGen(GenMessage { attributes });
    netfilter::request(
        NetfilterProtoFamily::Inet,
        request,
        Answers::One,
        |answer| {
            if let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(answer)) = answer {
                id = find!(answer.attributes, &GenAttribute::Id(id) => id);
            }
        },
    )?;
    Ok(id
        .context("nftables has no generation")?
        .to_be_bytes()
        .into())
}

/// `table` is named with its family, as in `inet overlay`.
pub fn count_rules(table: &str) -> Result<usize> {
    Ok(Table::named(table)?.rules(None)?.len())
}

/// The packets and bytes of each named counter in a table.
pub fn counters(table: &str) -> Result<Vec<(String, Count)>> {
    let Table { family, name } = Table::named(table)?;
    let filter = vec![
        DefaultNla::new(object::TABLE, format!("{name}\0").into()),
        DefaultNla::new(object::TYPE, object::COUNTER.to_be_bytes().into()),
    ];
    dump(family, NfTablesMessage::GetObject(filter), |answer| {
        let NfTablesMessage::NewObject(attributes) = answer else {
            return None;
        };
        let value = |kind| {
            let attribute = attributes.iter().find(|found| found.kind() == kind)?;
            let mut value = vec![0; attribute.value_len()];
            attribute.emit_value(&mut value);
            Some(value)
        };
        let data = value(object::DATA)?;
        let number = |kind| parse_u64_be(attribute(&data, kind)?).ok();
        let (packets, bytes) =
            number(object::COUNTER_PACKETS).zip(number(object::COUNTER_BYTES))?;
        Some((
            parse_string(&value(object::NAME)?).ok()?,
            Count { packets, bytes },
        ))
    })
}

/// A base chain on the forward hook.
#[derive(Debug, PartialEq, Eq)]
pub struct ForwardChain {
    /// With its family, as in `ip filter`.
    pub table: String,
    pub name: String,
    pub drops_by_default: bool,
}

impl ForwardChain {
    /// `None` if it sees both.
    pub fn family(&self) -> Option<Family> {
        Family::ALL
            .into_iter()
            .find(|family| self.table.starts_with(family.pick("ip ", "ip6 ")))
    }
}

/// Those that see routed packets.
pub fn forward_chains() -> Result<Vec<ForwardChain>> {
    const FORWARD: Hook = Hook::Number(HookNumber::Inet(InetHookNumber::Forward));
    let mut found = Vec::new();
    for (word, family) in FAMILIES {
        found.extend(chains(family)?.iter().filter_map(|chain| {
            find!(chain, ChainAttribute::Hook(hook) => hook.contains(&FORWARD))?.then_some(())?;
            Some(ForwardChain {
                table: find!(chain, ChainAttribute::Table(table) => format!("{word} {table}"))?,
                name: find!(chain, ChainAttribute::Name(name) => name.clone())?,
                drops_by_default: chain.contains(&ChainAttribute::Policy(DROP)),
            })
        }));
    }
    Ok(found)
}

pub(crate) struct Table {
    pub(super) family: NetfilterProtoFamily,
    pub(super) name: String,
}

/// All of a table but its sets, as the kernel holds it. It is only good for comparing.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Layout {
    is_dormant: bool,
    chains: Vec<Vec<ChainAttribute>>,
    pub rules: Vec<Rule>,
}

/// A member of a set. A set of ranges has one for the start of each, and one just past its end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SetKey {
    pub bytes: Vec<u8>,
    pub starts_range: bool,
    /// What a map has for it.
    pub value: Option<u32>,
    pub expires_in: Option<Duration>,
}

impl Layout {
    pub fn is_dormant(&self) -> bool {
        self.is_dormant
    }

    pub fn chain_names(&self) -> Vec<String> {
        self.chains
            .iter()
            .map(|chain| name_of(chain).into())
            .collect()
    }

    /// With only the chains that have such a name.
    pub fn with_chains(mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        self.chains.retain(|chain| is_wanted(name_of(chain)));
        self.rules.retain(|rule| is_wanted(rule.chain()));
        self
    }
}

fn name_of(chain: &[ChainAttribute]) -> &str {
    find!(chain, ChainAttribute::Name(name) => name.as_str()).unwrap_or_default()
}

impl Table {
    pub fn named(table: &str) -> Result<Self> {
        let (word, name) = table.split_once(' ').unwrap_or(("inet", table));
        let mut families = (FAMILIES.into_iter()).chain([("netdev", NetfilterProtoFamily::NetDev)]);
        let Some((_, family)) = families.find(|(known, _)| *known == word) else {
            bail!("cannot read table {table}; its family must be ip, ip6, inet or netdev");
        };
        let name = name.to_owned();
        Ok(Self { family, name })
    }

    /// The names, with their families, of all that see routed packets.
    pub fn all() -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (word, family) in FAMILIES {
            let attributes = Vec::new();
            let request = NfTablesMessage::GetTable(TableMessage { attributes });
            names.extend(list!(family, request, NewTable)?.iter().filter_map(
                |table| find!(table, TableAttribute::Name(name) => format!("{word} {name}")),
            ));
        }
        Ok(names)
    }

    /// `None` if there is no such table.
    pub fn layout(&self) -> Result<Option<Layout>> {
        let attributes = Vec::new();
        let request = NfTablesMessage::GetTable(TableMessage { attributes });
        let (tables, name) = (list!(self.family, request, NewTable)?, &self.name);
        let own = TableAttribute::Name(name.clone());
        let Some(table) = tables.iter().find(|table| table.contains(&own)) else {
            return Ok(None);
        };
        let mut chains = chains(self.family)?;
        chains.retain(|chain| chain.contains(&ChainAttribute::Table(name.clone())));
        Ok(Some(Layout {
            is_dormant: find!(table, TableAttribute::Flags(flags) => !flags.is_empty())
                == Some(true),
            chains,
            rules: self.rules(None)?,
        }))
    }

    /// Those of one chain, or of all.
    pub fn rules(&self, chain: Option<&str>) -> Result<Vec<Rule>> {
        let mut attributes = vec![RuleAttribute::Table(self.name.clone())];
        attributes.extend(chain.map(|chain| RuleAttribute::Chain(chain.into())));
        let request = NfTablesMessage::GetRule(RuleMessage { attributes });
        let rules = list!(self.family, request, NewRule)?;
        Ok(rules.into_iter().map(Rule).collect())
    }

    pub fn has_chain(&self, name: &str) -> Result<bool> {
        let own = ChainAttribute::Table(self.name.clone());
        Ok((chains(self.family)?.iter())
            .any(|chain| chain.contains(&own) && name_of(chain) == name))
    }

    pub fn set_names(&self) -> Result<Vec<String>> {
        let attributes = vec![SetAttribute::Table(self.name.clone())];
        let request = NfTablesMessage::GetSet(SetMessage { attributes });
        let sets = list!(self.family, request, NewSet)?.into_iter();
        let names = sets.filter_map(|set| find!(set, SetAttribute::Name(name) => name.clone()));
        Ok(names.collect())
    }

    /// In ascending order.
    pub fn set_keys(&self, set: &str) -> Result<Vec<SetKey>> {
        let attributes = vec![
            SetElementList::Table(self.name.clone()),
            SetElementList::Set(set.into()),
        ];
        // The crate takes quadratic time to decode a page of elements: seconds for 5,000 Nodes.
        // These are from `nft_set_elem_list_attributes` and its kin in the kernel's nf_tables.h.
        const LIST_ELEMENTS: u16 = 3;
        const ELEM_KEY: u16 = 1;
        const ELEM_DATA: u16 = 2;
        const ELEM_FLAGS: u16 = 3;
        const ELEM_EXPIRATION: u16 = 5;
        const DATA_VALUE: u16 = 1;
        let key = |element: &[u8]| {
            let flags = attribute(element, ELEM_FLAGS).and_then(|flags| parse_u32_be(flags).ok());
            let value = attribute(element, ELEM_DATA).and_then(|data| attribute(data, DATA_VALUE));
            let left = attribute(element, ELEM_EXPIRATION).and_then(|it| parse_u64_be(it).ok());
            Some(SetKey {
                value: value
                    .and_then(|bytes| bytes.try_into().ok())
                    .map(u32::from_ne_bytes),
                expires_in: left.map(Duration::from_millis),
                bytes: attribute(attribute(element, ELEM_KEY)?, DATA_VALUE)?.into(),
                starts_range: flags.unwrap_or(0) & SetElementFlags::IntervalEnd.bits() == 0,
            })
        };
        let mut keys = Vec::new();
        let request = NfTablesMessage::GetSetElement(SetElementMessage { attributes });
        netfilter::request_undecoded(self.family, request.into(), Answers::Dump, &mut |page| {
            let page = page.get(netfilter::HEADERS..).unwrap_or_default();
            let elements = NlasIterator::new(attribute(page, LIST_ELEMENTS).unwrap_or_default());
            keys.extend(
                elements
                    .flatten()
                    .filter_map(|element| key(element.value())),
            );
            Ok(())
        })
        .context("cannot read nftables")?;
        keys.sort_unstable();
        Ok(keys)
    }
}

/// The value of the first attribute of that kind.
fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes)
        .flatten()
        .find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(NLA_HEADER_SIZE..length)
}

fn members<T>(list: &[ListAttribute<T>]) -> impl Iterator<Item = &Vec<T>> {
    list.iter().filter_map(|member| match member {
        ListAttribute::Element(attributes) => Some(attributes),
        _ => None,
    })
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Rule(Vec<RuleAttribute>);

impl Rule {
    fn expressions(&self) -> impl Iterator<Item = &Vec<ExpressionAttribute>> {
        let list = find!(self.0, RuleAttribute::Expressions(list) => list);
        list.into_iter().flat_map(|list| members(list))
    }

    pub fn chain(&self) -> &str {
        find!(self.0, RuleAttribute::Chain(name) => name.as_str()).unwrap_or_default()
    }

    pub fn ends_like(&self, other: &Self) -> bool {
        self.expressions().last() == other.expressions().last()
    }

    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        let last = self.expressions().last()?;
        let all = find!(last, ExpressionAttribute::Data(Expressions::Immediate(all)) => all)?;
        let verdict = find!(all, Immediate::Data(DataAttribute::Verdict(verdict)) => verdict)?;
        find!(verdict, VerdictAttribute::Chain(name) => name.as_str())
    }

    /// Whether it drops or rejects, with no condition.
    pub fn refuses_everything(&self) -> bool {
        let is = |expression: &[ExpressionAttribute], name: &str| {
            expression.contains(&ExpressionAttribute::Name(name.into()))
        };
        let drop = Immediate::Data(DataAttribute::Verdict(vec![VerdictAttribute::Code(
            Verdict::Other(DROP),
        )]));
        let first = (self.expressions()).find(|found| !is(found, "counter") && !is(found, "log"));
        first.is_some_and(|first| {
            let verdict =
                find!(first, ExpressionAttribute::Data(Expressions::Immediate(all)) => all);
            is(first, "reject") || verdict.is_some_and(|all| all.contains(&drop))
        })
    }

    /// Whether it compares something with a value that begins with `prefix`, alone or in a set.
    pub fn mentions(&self, prefix: &str, table: &Table) -> bool {
        let matches = |value: &[u8]| value.starts_with(prefix.as_bytes());
        let in_set = |set| (table.set_keys(set).iter().flatten()).any(|key| matches(&key.bytes));
        self.expressions()
            .flatten()
            .any(|attribute| match attribute {
                ExpressionAttribute::Data(Expressions::Cmp(all)) => {
                    find!(all, Cmp::Data(DataAttribute::Value(value)) => matches(value))
                        == Some(true)
                }
                ExpressionAttribute::Data(Expressions::Lookup(all)) => {
                    find!(all, Lookup::Set(set) => in_set(set)) == Some(true)
                }
                _ => false,
            })
    }
}
