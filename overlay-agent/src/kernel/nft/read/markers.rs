//! The chains of type `route`, which is also what iptables-nft makes of OUTPUT in the mangle table.

use std::ops::Bound;

use anyhow::Result;
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, Cmp, DataAttribute, ExpressionAttribute, Expressions, Hook, Immediate,
    Lookup, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register, SetAttribute, SetFlags,
    SetMessage, Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::{DefaultNla, NLA_TYPE_MASK, Nla, NlasIterator, parse_string};

use super::{FAMILIES, Table, chains, dump};
use crate::kernel::xtables;
use crate::model::family::Family;
use crate::model::steering::{ChainNames, Field, Marker, Rule, Span, Step};

/// Each with its priority.
pub fn markers() -> Result<Vec<(i32, Marker)>> {
    let mut found = Vec::new();
    for (word, family) in FAMILIES {
        let routes = |chain: &Vec<ChainAttribute>| {
            chain
                .contains(&ChainAttribute::Type("route".into()))
                .then_some(())?;
            let hook = find!(chain, ChainAttribute::Hook(hook) => hook)?;
            Some((
                find!(hook, Hook::Priority(priority) => *priority as i32)?,
                find!(chain, ChainAttribute::Table(table) => table.clone())?,
                find!(chain, ChainAttribute::Name(name) => name.clone())?,
            ))
        };
        for (priority, name, chain) in chains(family)?.iter().filter_map(routes) {
            let marker = Marker {
                name: format!("chain {chain} of nftables table {word} {name}"),
                family: (Family::ALL.into_iter()).find(|family| family.pick("ip", "ip6") == word),
                chains: Reader::read(&Table { family, name }, chain)?,
            };
            found.push((priority, marker));
        }
    }
    Ok(found)
}

struct Reader<'a> {
    table: &'a Table,
    names: ChainNames,
    /// The register that the last [`Step::Load`] stands for.
    loaded: Option<Register>,
}

impl Reader<'_> {
    fn read(table: &Table, base_chain: String) -> Result<Vec<Vec<Rule>>> {
        let mut reader = Reader {
            table,
            names: ChainNames(vec![base_chain]),
            loaded: None,
        };
        let mut chains = Vec::new();
        while let Some(name) = reader.names.0.get(chains.len()) {
            let rules = table.rules(Some(name))?;
            chains.push(
                rules
                    .iter()
                    .map(|rule| reader.rule(rule))
                    .collect::<Result<_>>()?,
            );
        }
        Ok(chains)
    }

    fn rule(&mut self, rule: &super::Rule) -> Result<Rule> {
        self.loaded = None;
        let mut steps = Vec::new();
        for expression in rule.expressions() {
            let data = find!(expression, ExpressionAttribute::Data(data) => data);
            let known = match data {
                Some(Expressions::Lookup(all)) => self.lookup(all)?,
                Some(other) => self.expression(other),
                None => Some(Vec::new()),
            };
            steps.extend(known.unwrap_or_else(|| {
                self.loaded = None;
                vec![Step::Load(Field::Unknown), Step::Maybe]
            }));
        }
        Ok(steps)
    }

    fn load(&mut self, register: Register, field: Field) -> Option<Rule> {
        self.loaded = Some(register);
        Some(vec![Step::Load(field)])
    }

    /// `None` unless the register is the one that was loaded last.
    fn using(&self, register: Register, step: Step) -> Option<Rule> {
        (self.loaded == Some(register)).then(|| vec![step])
    }

    /// `None` for what may or may not match, and may write any register.
    fn expression(&mut self, expression: &Expressions) -> Option<Rule> {
        match expression {
            Expressions::Meta(all) => self.meta(all),
            Expressions::Payload(all) => {
                let start = find!(all, Payload::Offset(offset) => *offset as usize)?;
                let bytes = start..start + find!(all, Payload::Len(length) => *length as usize)?;
                let field = match find!(all, Payload::Base(base) => *base as i32)? {
                    libc::NFT_PAYLOAD_NETWORK_HEADER => Field::Network(bytes),
                    libc::NFT_PAYLOAD_TRANSPORT_HEADER => Field::Transport(bytes),
                    _ => return None,
                };
                self.load(find!(all, Payload::DestinationRegister(to) => *to)?, field)
            }
            Expressions::Bitwise(all) => {
                let and = find!(all, Bitwise::Mask(DataAttribute::Value(and)) => and.clone())?;
                let xor = find!(all, Bitwise::Xor(DataAttribute::Value(xor)) => xor.clone())?;
                let from = find!(all, Bitwise::SourceRegister(from) => *from)?;
                let steps = self.using(from, Step::Mask { and, xor })?;
                self.loaded = find!(all, Bitwise::DestinationRegister(to) => *to);
                Some(steps)
            }
            Expressions::Cmp(all) => {
                let value = find!(all, Cmp::Data(DataAttribute::Value(value)) => value.clone())?;
                let (least, most) = (vec![0; value.len()], vec![u8::MAX; value.len()]);
                let test = match find!(all, Cmp::Op(operator) => operator)? {
                    Operator::Equal => Step::between(value.clone(), value, false),
                    Operator::NotEqual => Step::between(value.clone(), value, true),
                    Operator::LessThan => Step::between(value, most, true),
                    Operator::LessThanEqual => Step::between(least, value, false),
                    Operator::GreaterThan => Step::between(least, value, true),
                    Operator::GreatherThanEqual => Step::between(value, most, false),
                    _ => return None,
                };
                self.using(find!(all, Cmp::SourceRegister(from) => *from)?, test)
            }
            Expressions::Immediate(all) => match find!(all, Immediate::Data(data) => data)? {
                DataAttribute::Verdict(verdict) => self.verdict(verdict),
                DataAttribute::Value(value) => {
                    let to = find!(all, Immediate::DestinationRegister(to) => *to)?;
                    self.load(to, Field::Value(value.clone()))
                }
                _ => None,
            },
            Expressions::Other {
                expression_type,
                attributes,
            } => self.untyped(expression_type, attributes),
            _ => None,
        }
    }

    fn meta(&mut self, all: &[Meta]) -> Option<Rule> {
        let key = find!(all, Meta::Key(key) => *key)?;
        if let Some(from) = find!(all, Meta::SourceRegister(from) => *from) {
            let set = || {
                self.using(from, Step::SetMark)
                    .unwrap_or_else(Step::set_unknown_mark)
            };
            return Some(if key == MetaKey::Mark {
                set()
            } else {
                Vec::new()
            });
        }
        let field = match key {
            MetaKey::Mark => Field::Mark,
            MetaKey::Nfproto => Field::Family,
            MetaKey::L4Proto => Field::Protocol,
            MetaKey::SocketUserId | MetaKey::SocketGroupId | MetaKey::Cgroup => {
                return Some(vec![Step::Never]);
            }
            _ => return None,
        };
        self.load(find!(all, Meta::DestinationRegister(to) => *to)?, field)
    }

    fn verdict(&mut self, all: &[VerdictAttribute]) -> Option<Rule> {
        let jump = find!(all, VerdictAttribute::Chain(name) => self.names.jump_to(name));
        Some(match find!(all, VerdictAttribute::Code(code) => *code)? {
            Verdict::Jump => vec![jump?],
            Verdict::Goto => vec![jump?, Step::Return],
            Verdict::Return => vec![Step::Return],
            Verdict::Continue | Verdict::Break => Vec::new(),
            _ => vec![Step::Finish],
        })
    }

    /// Those that the crate has no types for. Their attributes are numbered as in the kernel's
    /// nf_tables.h and nf_tables_compat.h.
    fn untyped(&self, name: &str, attributes: &[DefaultNla]) -> Option<Rule> {
        const CT_STATE: u32 = 0;
        let bytes = |kind| {
            let found = attributes
                .iter()
                .find(|found| found.kind() & NLA_TYPE_MASK == kind)?;
            let mut value = vec![0; found.value_len()];
            found.emit_value(&mut value);
            Some(value)
        };
        let number = |kind| Some(u32::from_be_bytes(bytes(kind)?.try_into().ok()?));
        let nested = |kind| {
            Some(
                NlasIterator::new(&bytes(kind)?[..])
                    .next()?
                    .ok()?
                    .value()
                    .to_vec(),
            )
        };
        match name {
            "counter" | "log" => Some(Vec::new()),
            "socket" => Some(vec![Step::Never]),
            // It reads something other than the state.
            "ct" => (number(1).is_some() && number(2)? != CT_STATE).then(|| vec![Step::Never]),
            "range" => self.using(
                number(1)?.into(),
                Step::between(nested(3)?, nested(4)?, number(2)? != 0),
            ),
            "match" | "target" => xtables::extension(&parse_string(&bytes(1)?).ok()?, &bytes(3)?),
            _ => None,
        }
    }

    fn lookup(&mut self, all: &[Lookup]) -> Result<Option<Rule>> {
        match find!(all, Lookup::DestinationRegister(to) => *to) {
            // A verdict map leads to chains that we do not read.
            Some(Register::Verdict) => return Ok(Some(Step::set_unknown_mark())),
            Some(_) => return Ok(None),
            None => {}
        }
        let from = find!(all, Lookup::SourceRegister(from) => *from);
        let Some((from, set)) = from.zip(find!(all, Lookup::Set(set) => set)) else {
            return Ok(None);
        };
        let is_negated = all.contains(&Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32));
        Ok((self.spans(set)?)
            .and_then(|spans| self.using(from, Step::Within { spans, is_negated })))
    }

    /// `None` for a set that changes with no transaction, and so with no sign.
    fn spans(&self, set: &str) -> Result<Option<Vec<Span>>> {
        let attributes = vec![SetAttribute::Table(self.table.name.clone())];
        let request = NfTablesMessage::GetSet(SetMessage { attributes });
        let sets = list!(self.table.family, request, NewSet)?;
        let own = sets
            .iter()
            .find(|found| found.contains(&SetAttribute::Name(set.into())));
        let flags = own.and_then(|own| find!(own, SetAttribute::Flags(flags) => *flags));
        let has = |wanted| flags.is_some_and(|flags| flags.intersects(wanted));
        if has(SetFlags::Eval | SetFlags::Timeout) {
            return Ok(None);
        }
        let keys = self.table.set_keys(set)?;
        let starts = keys.iter().enumerate().filter(|(_, key)| key.starts_range);
        let spans = starts.map(|(index, key)| {
            let end = match (has(SetFlags::Interval), keys.get(index + 1)) {
                (false, _) => Bound::Included(key.bytes.clone()),
                (true, Some(next)) => Bound::Excluded(next.bytes.clone()),
                (true, None) => Bound::Unbounded,
            };
            (key.bytes.clone(), end)
        });
        Ok(Some(spans.collect()))
    }
}
