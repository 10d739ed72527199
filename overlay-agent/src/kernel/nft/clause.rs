//! The parts of a rule, each in nft's words and as the expressions that the kernel runs. `+` joins
//! them into a rule. The numbers of attributes are those of the kernel's nf_tables.h.

mod fields;
pub(crate) mod keys;

use std::net::IpAddr;
use std::ops::{Add, RangeInclusive};

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Register,
    Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::DefaultNla;

pub(crate) use self::fields::{Field, may_come_from, may_go_to};
use crate::model::family::Family;
use crate::model::services::Protocol;
use crate::model::subnet::Subnet;

use Operator::{Equal, NotEqual};
use Register::{Reg1, Reg2, Reg3};

#[derive(Clone, Default)]
pub(crate) struct Clause {
    pub(super) words: String,
    steps: Vec<Step>,
}

#[derive(Clone, PartialEq)]
enum Step {
    /// A rule checks each of these two once, before it first reads that header.
    Family(Family),
    Protocol(u8),
    Run(Expressions),
}

impl Add for Clause {
    type Output = Self;

    fn add(mut self, next: Self) -> Self {
        self.words = format!("{} {}", self.words, next.words).trim().into();
        for step in next.steps {
            if matches!(step, Step::Run(_)) || !self.steps.contains(&step) {
                self.steps.push(step);
            }
        }
        self
    }
}

impl Clause {
    fn new(words: impl Into<String>, code: impl IntoIterator<Item = Expressions>) -> Self {
        Self {
            words: words.into(),
            steps: code.into_iter().map(Step::Run).collect(),
        }
    }

    fn needing(mut self, step: Option<Step>) -> Self {
        self.steps.splice(..0, step);
        self
    }

    /// A table that sees frames tells the families apart by their EtherType.
    pub(super) fn expressions(&self, sees_frames: bool) -> Vec<Expressions> {
        let check = |key, value: &[u8]| vec![meta(key), compare(Equal, value)];
        let code = |step: &Step| match *step {
            Step::Family(family) if sees_frames => check(
                MetaKey::EtherTypeProtocol,
                &family.pick(0x0800_u16, 0x86dd).to_be_bytes(),
            ),
            Step::Family(family) => check(MetaKey::Nfproto, &[family_number(family)]),
            Step::Protocol(protocol) => check(MetaKey::L4Proto, &[protocol]),
            Step::Run(ref expression) => vec![expression.clone()],
        };
        self.steps.iter().flat_map(code).collect()
    }
}

fn family_number(family: Family) -> u8 {
    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
}

fn data(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.into())
}

fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Reg1)])
}

fn compare(operator: Operator, value: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Reg1),
        Cmp::Op(operator),
        Cmp::Data(data(value)),
    ])
}

fn and(register: Register, mask: &[u8]) -> Expressions {
    and_xor(register, mask, &vec![0; mask.len()])
}

fn and_xor(register: Register, mask: &[u8], xor: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(register),
        Bitwise::DestinationRegister(register),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(data(mask)),
        Bitwise::Xor(data(xor)),
    ])
}

fn load(register: Register, value: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(register),
        Immediate::Data(value),
    ])
}

/// An expression that the crate has no type for, with attributes that are all numbers.
fn other(name: &str, attributes: &[(u16, u32)]) -> Expressions {
    let attribute = |&(kind, value): &(u16, u32)| DefaultNla::new(kind, value.to_be_bytes().into());
    Expressions::Other {
        expression_type: name.into(),
        attributes: attributes.iter().map(attribute).collect(),
    }
}

fn look_up(set: &str, flags: u32) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::SourceRegister(Reg1),
        Lookup::Set(set.into()),
        Lookup::Flags(flags),
    ])
}

pub(crate) fn source_is(address: IpAddr) -> Clause {
    Field::Source(Family::of(address)).is_in(Subnet::single(address))
}

pub(crate) fn destination_is(address: IpAddr) -> Clause {
    Field::Destination(Family::of(address)).is_in(Subnet::single(address))
}

pub(crate) fn family_is(family: Family) -> Clause {
    let words = format!("meta nfproto ip{}", family.suffix());
    Clause::new(words, []).needing(Some(Step::Family(family)))
}

pub(crate) fn protocol_is(protocol: Protocol) -> Clause {
    let words = format!("meta l4proto {protocol}").to_lowercase();
    Clause::new(words, []).needing(Some(Step::Protocol(protocol.number())))
}

pub(crate) fn protocol_is_not(protocol: Protocol) -> Clause {
    let code = [
        meta(MetaKey::L4Proto),
        compare(NotEqual, &[protocol.number()]),
    ];
    Clause::new(format!("meta l4proto != {protocol}").to_lowercase(), code)
}

pub(crate) fn is_ipip() -> Clause {
    Clause::new("meta l4proto 4", []).needing(Some(Step::Protocol(libc::IPPROTO_IPIP as u8)))
}

pub(crate) fn is_tcp() -> Clause {
    protocol_is(Protocol::Tcp)
}

pub(crate) fn is_udp() -> Clause {
    protocol_is(Protocol::Udp)
}

/// The port comes first, since the kernel reads that with no call.
pub(crate) fn to_udp_port(port: u16) -> Clause {
    Field::DestinationPort.is(port.into()) + is_udp()
}

pub(crate) fn from_udp_port(port: u16) -> Clause {
    Field::SourcePort.is(port.into()) + is_udp()
}

pub(crate) fn icmp_type_is_in(family: Family, types: RangeInclusive<u8>) -> Clause {
    let (name, protocol) = family.pick(
        ("icmp", libc::IPPROTO_ICMP),
        ("icmpv6", libc::IPPROTO_ICMPV6),
    );
    let (first, last) = types.into_inner();
    let code = [
        Field::Raw { offset: 0, bits: 8 }.load(Reg1),
        compare(Operator::GreatherThanEqual, &[first]),
        compare(Operator::LessThanEqual, &[last]),
    ];
    (Clause::new(format!("{name} type {first}-{last}"), code))
        .needing(Some(Step::Protocol(protocol as u8)))
        .needing(Some(Step::Family(family)))
}

pub(crate) fn comes_from_group(group: u32, mask: u32) -> Clause {
    device_group("iifgroup", MetaKey::Iifgroup, group, mask)
}

pub(crate) fn leaves_by_group(group: u32, mask: u32) -> Clause {
    device_group("oifgroup", MetaKey::Oifgroup, group, mask)
}

fn device_group(name: &str, key: MetaKey, group: u32, mask: u32) -> Clause {
    let code = [
        meta(key),
        and(Reg1, &mask.to_ne_bytes()),
        compare(Equal, &group.to_ne_bytes()),
    ];
    Clause::new(format!("meta {name} & {mask} == {group}"), code)
}

/// A name that ends in `*` stands for all that begin so.
fn device_name(words: &str, load: Expressions, operator: Operator, name: &str) -> Clause {
    let bytes = match name.strip_suffix('*') {
        Some(start) => start.into(),
        None => format!("{name:\0<width$}", width = libc::IFNAMSIZ),
    };
    let code = [load, compare(operator, bytes.as_bytes())];
    Clause::new(format!("{words} {name:?}"), code)
}

pub(crate) fn comes_from(device: &str) -> Clause {
    device_name("iifname", meta(MetaKey::Iifname), Equal, device)
}

pub(crate) fn does_not_come_from(device: &str) -> Clause {
    device_name("iifname !=", meta(MetaKey::Iifname), NotEqual, device)
}

pub(crate) fn leaves_by(device: &str) -> Clause {
    device_name("oifname", meta(MetaKey::Oifname), Equal, device)
}

mod fib {
    pub const INDEX: u32 = 1;
    pub const NAME: u32 = 2;
    pub const TYPE: u32 = 3;
    pub const OF_SOURCE: u32 = 1;
    pub const OF_DESTINATION: u32 = 2;
    pub const BY_INPUT_DEVICE: u32 = 8;
    pub const ONLY_WHETHER: u32 = 32;

    pub fn look_up(result: u32, flags: u32) -> super::Expressions {
        super::other("fib", &[(1, super::Reg1.into()), (2, result), (3, flags)])
    }
}

/// No route to the source leads back through the device that the packet came by.
pub(crate) fn has_no_way_back() -> Clause {
    let flags = fib::OF_SOURCE | fib::BY_INPUT_DEVICE | fib::ONLY_WHETHER;
    let code = [fib::look_up(fib::INDEX, flags), compare(Equal, &[0; 4])];
    Clause::new("fib saddr . iif oif missing", code)
}

pub(crate) fn source_is_behind(device: &str) -> Clause {
    let look_up = fib::look_up(fib::NAME, fib::OF_SOURCE);
    device_name("fib saddr oifname", look_up, Equal, device)
}

pub(crate) fn destination_is_behind(device: &str) -> Clause {
    let look_up = fib::look_up(fib::NAME, fib::OF_DESTINATION);
    device_name("fib daddr oifname", look_up, Equal, device)
}

fn is_local(words: &str, end: u32) -> Clause {
    let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
    let code = [fib::look_up(fib::TYPE, end), compare(Equal, &local)];
    Clause::new(format!("fib {words} type local"), code)
}

pub(crate) fn source_is_this_host() -> Clause {
    is_local("saddr", fib::OF_SOURCE)
}

pub(crate) fn destination_is_this_host() -> Clause {
    is_local("daddr", fib::OF_DESTINATION)
}

fn has_any_bit(words: impl Into<String>, load: Expressions, bits: u32) -> Clause {
    let (mask, none) = (bits.to_ne_bytes(), [0; 4]);
    Clause::new(words, [load, and(Reg1, &mask), compare(NotEqual, &none)])
}

fn has_no_bit(words: impl Into<String>, load: Expressions, bits: u32) -> Clause {
    let (mask, none) = (bits.to_ne_bytes(), [0; 4]);
    Clause::new(words, [load, and(Reg1, &mask), compare(Equal, &none)])
}

pub(crate) fn has_mark(bits: u32) -> Clause {
    let words = format!("meta mark & {bits} != 0");
    has_any_bit(words, meta(MetaKey::Mark), bits)
}

pub(crate) fn lacks_mark(bits: u32) -> Clause {
    let words = format!("meta mark & {bits} == 0");
    has_no_bit(words, meta(MetaKey::Mark), bits)
}

fn set_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(Reg1)])
}

pub(crate) fn add_mark(bits: u32) -> Clause {
    let or = and_xor(Reg1, &(!bits).to_ne_bytes(), &bits.to_ne_bytes());
    let code = [meta(MetaKey::Mark), or, set_meta(MetaKey::Mark)];
    Clause::new(format!("meta mark set meta mark | {bits}"), code)
}

pub(crate) fn clear_mark(bits: u32) -> Clause {
    let code = [
        meta(MetaKey::Mark),
        and(Reg1, &(!bits).to_ne_bytes()),
        set_meta(MetaKey::Mark),
    ];
    Clause::new(format!("meta mark set meta mark & {}", !bits), code)
}

fn conntrack(key: i32) -> Expressions {
    other("ct", &[(1, Reg1.into()), (2, key as u32)])
}

pub(crate) fn is_invalid() -> Clause {
    const INVALID: u32 = 1;
    has_any_bit("ct state invalid", conntrack(libc::NFT_CT_STATE), INVALID)
}

pub(crate) fn is_new() -> Clause {
    const NEW: u32 = 8;
    has_any_bit("ct state new", conntrack(libc::NFT_CT_STATE), NEW)
}

/// An ICMP error about a tracked connection, or one that a helper expects.
pub(crate) fn is_related() -> Clause {
    const RELATED: u32 = 4;
    has_any_bit("ct state related", conntrack(libc::NFT_CT_STATE), RELATED)
}

pub(crate) fn is_reply() -> Clause {
    let code = [conntrack(libc::NFT_CT_DIRECTION), compare(Equal, &[1])];
    Clause::new("ct direction reply", code)
}

const SOURCE_NAT: u32 = 0x10;
const DESTINATION_NAT: u32 = 0x20;

pub(crate) fn has_dnat() -> Clause {
    let status = conntrack(libc::NFT_CT_STATUS);
    has_any_bit("ct status dnat", status, DESTINATION_NAT)
}

pub(crate) fn lacks_dnat() -> Clause {
    let status = conntrack(libc::NFT_CT_STATUS);
    has_no_bit("ct status & dnat == 0", status, DESTINATION_NAT)
}

pub(crate) fn has_nat() -> Clause {
    let status = conntrack(libc::NFT_CT_STATUS);
    has_any_bit("ct status snat,dnat", status, SOURCE_NAT | DESTINATION_NAT)
}

pub(crate) fn notrack() -> Clause {
    Clause::new("notrack", [other("notrack", &[])])
}

const PORTS_GIVEN: u32 = 0x02;
const FULLY_RANDOM: u32 = 0x10;

fn load_ports(ports: &RangeInclusive<u16>) -> [Expressions; 2] {
    [(Reg2, ports.start()), (Reg3, ports.end())]
        .map(|(register, port)| load(register, data(&port.to_be_bytes())))
}

pub(crate) fn masquerade(ports: Option<RangeInclusive<u16>>, is_random: bool) -> Clause {
    let (random, flags) = match is_random {
        true => (" fully-random", FULLY_RANDOM),
        false => ("", 0),
    };
    let Some(ports) = ports else {
        return Clause::new(
            format!("masquerade{random}"),
            [other("masq", &[(1, flags)])],
        );
    };
    let attributes = [(1, flags | PORTS_GIVEN), (2, Reg2.into()), (3, Reg3.into())];
    Clause::new(
        format!("masquerade to :{}-{}{random}", ports.start(), ports.end()),
        (load_ports(&ports).into_iter()).chain([other("masq", &attributes)]),
    )
}

/// Keeps the source address, and picks another port at random.
pub(crate) fn move_source_port(family: Family, ports: RangeInclusive<u16>) -> Clause {
    let (source, ip) = (Field::Source(family), family.pick("ip", "ip6"));
    let attributes = [
        (1, libc::NFT_NAT_SNAT as u32),
        (2, family_number(family).into()),
        (3, Reg1.into()),
        (5, Reg2.into()),
        (6, Reg3.into()),
        (7, PORTS_GIVEN | FULLY_RANDOM),
    ];
    let [first, last] = load_ports(&ports);
    let words = format!(
        "snat {ip} to {ip} saddr : {}-{} fully-random",
        ports.start(),
        ports.end()
    );
    let code = [source.load(Reg1), first, last, other("nat", &attributes)];
    Clause::new(words, code).needing(Some(Step::Family(family)))
}

/// Sends a copy of the frame out of a device.
pub(crate) fn copy_to(index: u32) -> Clause {
    let device = load(Reg1, data(&index.to_ne_bytes()));
    let code = [device, other("dup", &[(2, Reg1.into())])];
    Clause::new(format!("dup to {index}"), code)
}

pub(crate) fn device_is_not(index: u32) -> Clause {
    let code = [meta(MetaKey::Iif), compare(NotEqual, &index.to_ne_bytes())];
    Clause::new(format!("iif != {index}"), code)
}

pub(crate) fn count(counter: &str) -> Clause {
    let reference = Expressions::Other {
        expression_type: "objref".into(),
        attributes: vec![
            DefaultNla::new(1, super::object::COUNTER.to_be_bytes().into()),
            DefaultNla::new(2, format!("{counter}\0").into()),
        ],
    };
    Clause::new(format!("counter name {counter}"), [reference])
}

fn verdict(words: &str, code: Verdict, chain: Option<&str>) -> Clause {
    let mut attributes = vec![VerdictAttribute::Code(code)];
    attributes.extend(chain.map(|chain| VerdictAttribute::Chain(chain.into())));
    let code = [load(Register::Verdict, DataAttribute::Verdict(attributes))];
    Clause::new(words, code) + Clause::new(chain.unwrap_or_default(), [])
}

pub(crate) fn accept() -> Clause {
    verdict("accept", Verdict::Other(libc::NF_ACCEPT as u32), None)
}

pub(crate) fn discard() -> Clause {
    verdict("drop", Verdict::Other(libc::NF_DROP as u32), None)
}

pub(crate) fn jump(chain: &str) -> Clause {
    verdict("jump", Verdict::Jump, Some(chain))
}

pub(crate) fn goto(chain: &str) -> Clause {
    verdict("goto", Verdict::Goto, Some(chain))
}
