//! Writes nftables over netlink. The `nft` program reads every table first, and some releases crash
//! on what others have stored there.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::{
    self, ChainAttribute, ChainMessage, DataAttribute, ExpressionAttribute, Expressions,
    HookNumber, ListAttribute, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute,
    SetDescription, SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage,
    SetFlags, SetMessage, TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{
    DefaultNla, NLA_F_NESTED, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkHeader,
    NetlinkMessage, NetlinkPayload,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::clause::Field;
use super::definition::{Chain, Definition, Hook, KeyType, Members, Set, Use};
use super::{SetKey, Table, object};
use crate::model::steering::octets;
use crate::model::subnet::{Subnet, number};

/// A message's list of elements must be under 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 512;

/// What a set holds once.
pub(crate) enum Member {
    Value(Vec<u8>),
    Range(Subnet),
    /// With what a map has for it.
    Mapped(Box<Member>, u32),
}

/// Changes to one table, which apply whole or not at all.
pub(crate) struct Transaction {
    table: Table,
    bytes: Vec<u8>,
    /// What each message does, by its sequence number.
    steps: Vec<String>,
}

impl Transaction {
    pub fn on(table: &str) -> Result<Self> {
        let mut transaction = Self {
            table: Table::named(table)?,
            bytes: Vec::new(),
            steps: Vec::new(),
        };
        let begin = NetfilterMessageInner::None(ControlMessage::BatchBegin);
        transaction.push(format!("change table {table}"), begin, 0);
        Ok(transaction)
    }

    fn push(&mut self, step: String, message: impl Into<NetfilterMessageInner>, flags: u16) {
        let message = message.into();
        let header = match message {
            NetfilterMessageInner::None(_) => NetfilterHeader::new(
                NetfilterProtoFamily::Unspec,
                0,
                libc::NFNL_SUBSYS_NFTABLES as u16,
            ),
            _ => NetfilterHeader::new(self.table.family, 0, 0),
        };
        let payload = NetlinkPayload::InnerMessage(NetfilterMessage::new(header, message));
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), payload);
        message.header.flags = NLM_F_REQUEST | flags;
        message.header.sequence_number = self.steps.len() as u32;
        message.finalize();
        let start = self.bytes.len();
        self.bytes.resize(start + message.buffer_len(), 0);
        message.serialize(&mut self.bytes[start..]);
        self.steps.push(step);
    }

    fn create(&mut self, what: String, message: NfTablesMessage) {
        self.push(format!("add {what}"), message, NLM_F_CREATE | NLM_F_APPEND);
    }

    fn table_message(&self) -> TableMessage {
        let attributes = vec![TableAttribute::Name(self.table.name.clone())];
        TableMessage { attributes }
    }

    fn add_table(&mut self) {
        let message = NfTablesMessage::NewTable(self.table_message());
        self.create(format!("the table {}", self.table.name), message);
    }

    /// It succeeds if there is none.
    pub fn delete_table(&mut self) {
        self.add_table();
        let message = NfTablesMessage::DeleteTable(self.table_message());
        self.push(format!("delete the table {}", self.table.name), message, 0);
    }

    pub fn replace_table(&mut self, definition: &Definition) {
        self.delete_table();
        self.add(definition);
    }

    /// Deletes these chains and sets. No other chain may name one.
    pub fn delete(&mut self, chains: &[String], sets: &[String]) {
        let table = self.table.name.clone();
        for name in chains {
            let attributes = vec![
                RuleAttribute::Table(table.clone()),
                RuleAttribute::Chain(name.clone()),
            ];
            let message = NfTablesMessage::DeleteRule(RuleMessage { attributes });
            self.push(format!("empty the chain {name}"), message, 0);
        }
        for name in sets {
            let attributes = vec![
                SetAttribute::Table(table.clone()),
                SetAttribute::Name(name.clone()),
            ];
            let message = NfTablesMessage::DeleteSet(SetMessage { attributes });
            self.push(format!("delete the set {name}"), message, 0);
        }
        for name in chains {
            let attributes = vec![
                ChainAttribute::Table(table.clone()),
                ChainAttribute::Name(name.clone()),
            ];
            let message = NfTablesMessage::DeleteChain(ChainMessage { attributes });
            self.push(format!("delete the chain {name}"), message, 0);
        }
    }

    /// Wakes the table if it is dormant. The kernel takes no new chain in the same transaction.
    pub fn wake_table(&mut self) {
        self.add_table_with(TableFlags::empty());
    }

    fn add_table_with(&mut self, flags: TableFlags) {
        let mut message = self.table_message();
        message.attributes.push(TableAttribute::Flags(flags));
        self.create(
            format!("the table {}", self.table.name),
            NfTablesMessage::NewTable(message),
        );
    }

    pub fn empty_set(&mut self, set: &str) {
        let mut message = self.elements(set, &[]);
        message.attributes.pop();
        self.push(
            format!("empty the set {set}"),
            NfTablesMessage::DeleteSetElement(message),
            0,
        );
    }

    /// The table, the sets and the counters may be there already.
    pub fn add(&mut self, definition: &Definition) {
        self.add_table();
        definition.sets.iter().for_each(|set| self.add_set(set));
        (definition.counters.iter()).for_each(|name| self.add_counter(name));
        // A rule may jump to a later chain.
        (definition.chains.iter()).for_each(|chain| self.add_chain(chain));
        (definition.chains.iter()).for_each(|chain| self.add_rules(chain));
    }

    fn add_set(&mut self, Set { name, members }: &Set) {
        let (key_type, length) = key_of(members);
        let flags = match members {
            Members::Ranges(..) => SetFlags::Interval,
            Members::Keys(_, Use::Map) => SetFlags::Map,
            Members::Keys(_, Use::MapOfRanges) => SetFlags::Map | SetFlags::Interval,
            Members::Keys(_, Use::Log(_)) => SetFlags::Timeout | SetFlags::Eval,
            _ => SetFlags::empty(),
        };
        let mut attributes = vec![
            SetAttribute::Table(self.table.name.clone()),
            SetAttribute::Name(name.clone()),
            SetAttribute::Flags(flags),
            SetAttribute::KeyType(key_type),
            SetAttribute::KeyLen(length),
            SetAttribute::Id(self.steps.len() as u32),
            SetAttribute::UserData(notes_for_nft(members)),
        ];
        if members.is_map() {
            let (_, number, length) = KeyType::Number.parts();
            attributes.extend([
                SetAttribute::DataType(number),
                SetAttribute::DataLen(length),
            ]);
        }
        if let &Members::Keys(_, Use::Log(size)) = members {
            attributes.push(SetAttribute::Description(vec![SetDescription::Size(size)]));
        }
        let message = NfTablesMessage::NewSet(SetMessage { attributes });
        self.create(format!("the set {name}"), message);
        if let Members::Ranges(_, ranges) = members {
            let ranges = Vec::from_iter(ranges.iter().copied().map(Member::Range));
            self.add_members(name, &ranges);
        }
    }

    fn add_counter(&mut self, name: &str) {
        let attributes = vec![
            DefaultNla::new(object::TABLE, format!("{}\0", self.table.name).into()),
            DefaultNla::new(object::NAME, format!("{name}\0").into()),
            DefaultNla::new(object::TYPE, object::COUNTER.to_be_bytes().into()),
            DefaultNla::new(object::DATA | NLA_F_NESTED, Vec::new()),
        ];
        let message = NfTablesMessage::NewObject(attributes);
        self.create(format!("the counter {name}"), message);
    }

    fn add_chain(&mut self, Chain { name, hook, .. }: &Chain) {
        let mut attributes = vec![
            ChainAttribute::Table(self.table.name.clone()),
            ChainAttribute::Name(name.clone()),
        ];
        if let Some((hook, priority)) = hook {
            let (kind, _, number) = hook.parts();
            let mut place = vec![
                nftables::Hook::Number(HookNumber::Other(number as u32)),
                nftables::Hook::Priority(*priority as u32),
            ];
            if let Hook::Ingress(device) = hook {
                place.push(nftables::Hook::NetDeviceName(device.clone()));
            }
            attributes.extend([
                ChainAttribute::Type(kind.into()),
                ChainAttribute::Hook(place),
            ]);
        }
        let message = NfTablesMessage::NewChain(ChainMessage { attributes });
        self.create(format!("the chain {name}"), message);
    }

    fn add_rules(&mut self, Chain { name, rules, .. }: &Chain) {
        let sees_frames = self.table.family == NetfilterProtoFamily::NetDev;
        for rule in rules {
            let expressions = rule.expressions(sees_frames).into_iter().map(listed);
            let attributes = vec![
                RuleAttribute::Table(self.table.name.clone()),
                RuleAttribute::Chain(name.clone()),
                RuleAttribute::Expressions(expressions.collect()),
            ];
            let message = NfTablesMessage::NewRule(RuleMessage { attributes });
            self.create(format!("the rule `{}`", rule.words), message);
        }
    }

    pub fn add_members(&mut self, set: &str, members: &[Member]) {
        for members in members.chunks(ELEMENTS_PER_MESSAGE) {
            let message = NfTablesMessage::NewSetElement(self.elements(set, members));
            self.create(format!("to the set {set}"), message);
        }
    }

    pub fn delete_members(&mut self, set: &str, members: &[Member]) {
        for members in members.chunks(ELEMENTS_PER_MESSAGE) {
            let message = NfTablesMessage::DeleteSetElement(self.elements(set, members));
            self.push(format!("delete from the set {set}"), message, 0);
        }
    }

    fn elements(&self, set: &str, members: &[Member]) -> SetElementMessage {
        let element = |key: SetKey| {
            let value = key
                .value
                .map(|it| DataAttribute::Value(it.to_ne_bytes().into()));
            let mut attributes = vec![SetElementAttribute::Key(DataAttribute::Value(key.bytes))];
            attributes.extend(value.map(SetElementAttribute::Data));
            if !key.starts_range {
                attributes.push(SetElementAttribute::Flags(SetElementFlags::IntervalEnd));
            }
            ListAttribute::Element(attributes)
        };
        let attributes = vec![
            SetElementList::Table(self.table.name.clone()),
            SetElementList::Set(set.into()),
            SetElementList::Elements(members.iter().flat_map(keys).map(element).collect()),
        ];
        SetElementMessage { attributes }
    }

    /// Adds the table as one that ends with the socket that commits this, and that no other can change.
    pub fn own_table(&mut self) {
        const OWNER: u32 = 2;
        self.add_table_with(TableFlags::from_bits_retain(OWNER));
    }

    pub fn commit(self) -> Result<()> {
        self.commit_on(&Self::socket()?)
    }

    pub fn socket() -> Result<Socket> {
        let mut socket = Socket::new(NETLINK_NETFILTER).context("cannot open nftables")?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.set_no_enobufs(true)?;
        Ok(socket)
    }

    pub fn commit_on(mut self, socket: &Socket) -> Result<()> {
        let end = NetfilterMessageInner::None(ControlMessage::BatchEnd);
        self.push(self.steps[0].clone(), end, 0);
        // The kernel takes a transaction in one piece. In a user namespace the usual limit stays.
        let _ = setsockopt(socket, sockopt::SndBufForce, &(self.bytes.len() + 4096));
        (socket.send(&self.bytes, 0)).with_context(|| format!("cannot {}", self.steps[0]))?;
        // The kernel has finished by now, and answers only if it refuses.
        let mut answer = Vec::with_capacity(4096);
        match socket.recv(&mut answer, libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            received => received?,
        };
        let answer = NetlinkMessage::<NetfilterMessage>::deserialize(&answer)?;
        let error = match answer.payload {
            NetlinkPayload::Error(error) => error.to_io(),
            _ => io::Error::from(ErrorKind::InvalidData),
        };
        let cause = match error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP) => "; the kernel may lack an nftables module",
            Some(libc::EPERM) => "; that needs NET_ADMIN, and a table that no other program owns",
            _ => "",
        };
        let step =
            (self.steps.get(answer.header.sequence_number as usize)).unwrap_or(&self.steps[0]);
        Err(error).context(format!("nftables refused to {step}{cause}"))
    }
}

fn listed(expression: Expressions) -> ListAttribute<ExpressionAttribute> {
    let name = match &expression {
        Expressions::Bitwise(_) => "bitwise",
        Expressions::Cmp(_) => "cmp",
        Expressions::Immediate(_) => "immediate",
        Expressions::Lookup(_) => "lookup",
        Expressions::Meta(_) => "meta",
        Expressions::Payload(_) => "payload",
        Expressions::Other {
            expression_type, ..
        } => expression_type,
        _ => unreachable!("no clause has another kind"),
    };
    ListAttribute::Element(vec![
        ExpressionAttribute::Name(name.into()),
        ExpressionAttribute::Data(expression),
    ])
}

/// A range that takes in the last address has no end.
pub(crate) fn keys(member: &Member) -> Vec<SetKey> {
    let key = |bytes, starts_range| SetKey {
        bytes,
        starts_range,
        value: None,
        expires_in: None,
    };
    match member {
        Member::Mapped(member, value) => {
            let mut keys = keys(member);
            keys[0].value = Some(*value);
            keys
        }
        Member::Value(bytes) => vec![key(bytes.clone(), true)],
        Member::Range(range) => {
            let first = octets(range.first());
            let has_end = range.last() != Subnet::everything(range.family()).last();
            let past = || (number(range.last()) + 1).to_be_bytes()[16 - first.len()..].into();
            let end = has_end.then(|| key(past(), false));
            [key(first, true)].into_iter().chain(end).collect()
        }
    }
}

/// nft's number for the type of a set's keys, and their length.
fn key_of(members: &Members) -> (u32, u32) {
    const INTEGER: u32 = 4;
    const BITS_PER_TYPE: u32 = 6;
    let numbers = |(_, number, length)| (number, length);
    let address = |family| numbers(KeyType::Address(family).parts());
    match *members {
        Members::Keys(ref types, _) => {
            let all = types.iter().map(|it| numbers(it.parts()));
            let join = |(first, length): (u32, u32), (next, more): (u32, u32)| {
                (
                    first << BITS_PER_TYPE | next,
                    length.next_multiple_of(4) + more.next_multiple_of(4),
                )
            };
            all.reduce(join).unwrap_or_default()
        }
        Members::Addresses(family) | Members::Ranges(family, _) => address(family),
        Members::Raw(None, field) => (INTEGER, field.length()),
        Members::Raw(Some(family), field) => {
            let (key_type, length) = address(family);
            (key_type << BITS_PER_TYPE | INTEGER, length + field.length())
        }
    }
}

/// What lets `nft list` print a set so that `nft -f` reads it back. The kernel only stores it. It is
/// what nft 1.0.6 writes, which later releases read and which crashes no earlier one.
fn notes_for_nft(members: &Members) -> Vec<u8> {
    const BYTE_ORDER: u8 = 0;
    const BIG_ENDIAN: u32 = 2;
    const TYPE_OF: u8 = 3;
    const PAYLOAD: u32 = 7;
    const CONCATENATION: u32 = 13;
    const TRANSPORT_HEADER: u32 = 3;
    let note = |kind: u8, value: &[u8]| [&[kind, value.len() as u8], value].concat();
    let numbers = |numbers: &[u32]| {
        let notes = (0..).zip(numbers);
        Vec::from_iter(notes.flat_map(|(kind, number)| note(kind, &number.to_ne_bytes())))
    };
    let expression = |kind, parts: Vec<u8>| [numbers(&[kind]), note(1, &parts)].concat();
    let order = |order: u32| note(BYTE_ORDER, &order.to_ne_bytes());
    if let Members::Keys(types, _) = members {
        const HOST_ENDIAN: u32 = 1;
        const VALUE_BYTE_ORDER: u8 = 1;
        let of_key = order(match types[..] {
            [KeyType::Address(_)] => BIG_ENDIAN,
            [_] => HOST_ENDIAN,
            _ => 0,
        });
        let of_value = members
            .is_map()
            .then(|| note(VALUE_BYTE_ORDER, &HOST_ENDIAN.to_ne_bytes()));
        return [of_key, of_value.unwrap_or_default()].concat();
    }
    let &Members::Raw(family, Field::Raw { offset, bits }) = members else {
        return order(BIG_ENDIAN);
    };
    let raw = expression(PAYLOAD, numbers(&[0, 0, TRANSPORT_HEADER, offset, bits]));
    let Some(family) = family else {
        return [order(BIG_ENDIAN), note(TYPE_OF, &raw)].concat();
    };
    // nft's numbers for the header, and for the source address in it.
    let source = expression(PAYLOAD, numbers(&family.pick([12, 11], [13, 8])));
    let both = expression(CONCATENATION, [note(0, &source), note(1, &raw)].concat());
    [order(0), note(TYPE_OF, &both)].concat()
}
