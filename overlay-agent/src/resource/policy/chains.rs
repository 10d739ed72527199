//! The nftables rules for policy. Their number does not depend on the policies, which are all in sets.
//!
//! Every packet is judged, a reply as its flow's first packet would be. So an entry in conntrack
//! grants nothing, and a change applies to live flows. The hooks come after a Service's translation,
//! by IPVS too, and before masquerade, so they see both true ends.

use std::time::Duration;

use overlay_common::policy::{NO_CLASS, Refusal};

use crate::kernel::nft::clause::Field::{self, Destination, DestinationPort, Source, SourcePort};
use crate::kernel::nft::clause::keys::{Key, Part, hold};
use crate::kernel::nft::clause::{
    Clause, accept, add_mark, clear_mark, comes_from, comes_from_group, count,
    destination_is_this_host, discard, family_is, goto, has_mark, has_nat, icmp_type_is_in,
    is_related, is_reply, is_tcp, is_udp, jump, lacks_mark, leaves_by, leaves_by_group,
    may_come_from, may_go_to, protocol_is, protocol_is_not, source_is_this_host,
};
use crate::kernel::nft::definition::{Chain, Definition, Hook, KeyType, Members, Set, Use};
use crate::model::family::Family;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::marks::Marks;
use crate::model::policy::Direction::{self, Egress, Ingress};
use crate::model::policy::mode::{CLOSED_GROUP, CLOSED_MASK, Mode};
use crate::model::policy::ports::PREFIX_LENGTHS;
use crate::model::services::Protocol;
use crate::model::subnet::Subnet;
use crate::resource::ruleset::{MANGLE, SRCNAT, TABLE, set};

pub const FIRST_CHAIN: &str = "policy_from_devices";
pub const AUDITED: &str = "policy_audited";
pub const DEVICES: &str = "policy_devices";
pub const OTHER_PROTOCOLS: &str = "policy_other_protocols";
/// The stems of sets that exist for each family.
pub const PODS: &str = "policy_pods";
pub const BY_EBPF: &str = "policy_by_ebpf";
pub const BLOCKS: &str = "policy_blocks";
pub const PEERS: &str = "policy_peers";
pub const DENIALS: &str = "policy_denials";
pub const PORTLESS_DENIALS: &str = "policy_denials_portless";
const MOST_DENIALS: u32 = 4096;

pub fn grants(direction: Direction, has_class: bool, family: Family) -> String {
    let kind = if has_class { "by_class" } else { "otherwise" };
    set(&format!("policy_{}_{kind}", direction.name()), family)
}

pub fn ports(bits: u8) -> String {
    format!("policy_ports_{bits}")
}

/// How long a denied flow is listed.
pub fn memory(mode: Mode) -> Duration {
    match mode {
        Mode::Audit => Duration::from_hours(24),
        _ => Duration::from_mins(10),
    }
}

/// `area` must hold every isolated pod.
pub fn definition(mode: Mode, marks: Marks, area: &[Subnet]) -> Definition {
    let mut chains = hooks(marks, area);
    for family in Family::ALL {
        chains.extend(choose_ends(family, marks));
        for is_reply in [false, true] {
            chains.extend(View { family, is_reply }.chains(mode));
        }
    }
    Definition {
        table: TABLE,
        sets: sets(),
        counters: vec![Refusal::Denied.name(), AUDITED],
        chains,
    }
}

pub fn sets() -> Vec<Set> {
    use KeyType::{Address, DeviceName, Number, Port, Protocol};
    let mut sets = Vec::new();
    let mut add = |name: String, types: &[KeyType], purpose| {
        let members = Members::Keys(types.into(), purpose);
        sets.push(Set { name, members });
    };
    add(DEVICES.into(), &[DeviceName], Use::Set);
    add(OTHER_PROTOCOLS.into(), &[Number], Use::Set);
    for bits in PREFIX_LENGTHS {
        add(ports(bits), &[Number, Protocol, Port], Use::Set);
    }
    for family in Family::ALL {
        let (address, log) = (Address(family), Use::Log(MOST_DENIALS));
        add(set(PODS, family), &[address], Use::Set);
        add(set(BY_EBPF, family), &[address], Use::Set);
        add(set(BLOCKS, family), &[address], Use::MapOfRanges);
        add(set(PEERS, family), &[address], Use::Map);
        add(
            set(DENIALS, family),
            &[address, address, Protocol, Port],
            log,
        );
        add(
            set(PORTLESS_DENIALS, family),
            &[address, address, Protocol],
            log,
        );
        for direction in Direction::BOTH {
            add(
                grants(direction, true, family),
                &[address, Number],
                Use::Map,
            );
            add(grants(direction, false, family), &[address], Use::Map);
        }
    }
    sets
}

fn each_family<const N: usize>(rules: impl Fn(Family) -> [Clause; N]) -> Vec<Clause> {
    Family::ALL.map(rules).concat()
}

/// Neighbour discovery, and the reports of multicast listeners.
fn is_link_upkeep() -> Clause {
    icmp_type_is_in(Family::V6, 130..=143)
}

/// The host's own packets pass the first chain on each hook, so those look nothing up.
fn hooks(marks: Marks, area: &[Subnet]) -> Vec<Chain> {
    let deny =
        || each_family(|family| [family_is(family) + goto(&View::request(family).name("deny"))]);
    let from_pods = vec![
        comes_from_group(CLOSED_GROUP, CLOSED_MASK) + goto("policy_nothing_out"),
        Key::of(&[Part::InputDevice]).found_in(DEVICES) + goto("policy_own_source"),
    ];
    // A pod could otherwise reach its node from a link-local address.
    let mut own_source =
        each_family(|family| [Source(family).is_in_set(&set(PODS, family)) + accept()]);
    own_source.push(goto("policy_nothing_out"));
    let on_link =
        [Family::V6.multicast(), Subnet::link_local()].map(|it| Destination(Family::V6).is_in(it));
    let to_node = on_link.into_iter().chain([destination_is_this_host()]);
    let mut nothing_out = Vec::from_iter(to_node.map(|to| is_link_upkeep() + to + accept()));
    nothing_out.push(is_reply() + destination_is_this_host() + accept());
    nothing_out.extend(deny());

    let mut onward = vec![leaves_by_group(CLOSED_GROUP, CLOSED_MASK) + goto("policy_nothing_in")];
    let mut to_host = Vec::new();
    for &range in area {
        let family = range.family();
        let [from, to] = [
            (may_come_from(range), Source(family)),
            (may_go_to(range), Destination(family)),
        ]
        .map(|(may, end)| may + end.is_in_set(&set(PODS, family)));
        to_host.push(from.clone() + goto(&set("policy_to_host", family)));
        onward.extend([from, to].map(|end| end + goto(&set("policy_onward", family))));
    }
    let nothing_in = [vec![source_is_this_host() + accept()], deny()].concat();

    // A first packet that has just been given another source is about to lose its mark.
    let is_translated = || has_mark(marks.untranslated) + has_nat();
    let mut vouch = each_family(|family| {
        let to_ebpf = Destination(family).is_in_set(&set(BY_EBPF, family));
        [is_translated() + to_ebpf + jump(&set("policy_receiver", family))]
    });
    // Tells the program at the pod's veth that these rules were there.
    let pods = format!("{POD_DEVICE_PREFIX}*");
    let sign = || leaves_by(&pods) + add_mark(marks.remap_port);
    vouch.extend([
        is_translated() + clear_mark(marks.untranslated),
        lacks_mark(marks.untranslated) + sign(),
    ]);
    let sort_marked = vec![
        has_mark(marks.untranslated) + goto("policy_vouch_marked"),
        sign(),
    ];
    vec![
        Chain::new(
            FIRST_CHAIN,
            vec![comes_from(&pods) + goto("policy_from_pods")],
        )
        .at(Hook::Prerouting, MANGLE - 5),
        Chain::new("policy_from_pods", from_pods),
        Chain::new("policy_own_source", own_source),
        Chain::new("policy_nothing_out", nothing_out),
        // Before the chains that may set a packet's priority.
        Chain::new("policy_onward", onward).at(Hook::Postrouting, MANGLE - 5),
        Chain::new("policy_nothing_in", nothing_in),
        // After IPVS has taken its packets.
        Chain::new("policy_to_host", to_host).at(Hook::Input, SRCNAT + 10),
        Chain::new("policy_vouch", sort_marked).at(Hook::Postrouting, SRCNAT + 15),
        Chain::new("policy_vouch_marked", vouch),
    ]
}

/// Decides which of a packet's ends are for these rules to judge, and not for the programs.
fn choose_ends(family: Family, marks: Marks) -> Vec<Chain> {
    let [onward, marked, sender, receiver, judged, to_host] = [
        "onward", "marked", "sender", "receiver", "judged", "to_host",
    ]
    .map(|stem| set(&format!("policy_{stem}"), family));
    let (request, reply) = (
        View::request(family),
        View {
            family,
            is_reply: true,
        },
    );
    let (by_ebpf, is_marked) = (set(BY_EBPF, family), || has_mark(marks.untranslated));
    let errors = family.pick(vec![3..=3, 11..=12], vec![1..=4]).into_iter();
    let known_to_ebpf = [is_tcp(), is_udp()]
        .into_iter()
        .chain(errors.map(|it| icmp_type_is_in(family, it)));

    let mut rules = vec![
        is_related() + goto(&judged),
        source_is_this_host() + goto(&judged),
        is_marked() + has_nat() + clear_mark(marks.untranslated),
    ];
    rules.extend(known_to_ebpf.map(|kind| is_marked() + kind + goto(&marked)));
    rules.extend([jump(&sender), jump(&receiver), goto(&judged)]);
    let for_host = [is_reply(), is_related()]
        .into_iter()
        .chain((family == Family::V6).then(is_link_upkeep));
    let for_host = for_host
        .map(|it| it + accept())
        .chain([goto(&request.name("egress"))]);
    let either = |of_reply: Direction, of_request: Direction| {
        vec![
            is_reply() + goto(&reply.name(of_reply.name())),
            goto(&request.name(of_request.name())),
        ]
    };
    let unless_by_ebpf = |end: Field, chain: &str| end.is_not_in_set(&by_ebpf) + jump(chain);
    vec![
        Chain::new(onward, rules),
        Chain::new(
            marked,
            vec![
                unless_by_ebpf(Source(family), &sender),
                unless_by_ebpf(Destination(family), &receiver),
            ],
        ),
        Chain::new(sender, either(Ingress, Egress)),
        Chain::new(receiver, either(Egress, Ingress)),
        Chain::new(
            judged,
            vec![Destination(family).is_in_set(&by_ebpf) + clear_mark(marks.untranslated)],
        ),
        Chain::new(to_host, for_host.collect()),
    ]
}

/// How to find a flow's client, server and port in a packet.
#[derive(Clone, Copy)]
struct View {
    family: Family,
    is_reply: bool,
}

impl View {
    fn request(family: Family) -> Self {
        let is_reply = false;
        Self { family, is_reply }
    }

    fn name(self, stem: &str) -> String {
        let of = if self.is_reply { "reply" } else { "request" };
        set(&format!("policy_{of}_{stem}"), self.family)
    }

    fn chains(self, mode: Mode) -> Vec<Chain> {
        let family = self.family;
        let (client, server, port) = match self.is_reply {
            false => (Source(family), Destination(family), DestinationPort),
            true => (Destination(family), Source(family), SourcePort),
        };
        let (client, server) = (Part::Field(client), Part::Field(server));
        let (check_port, allow) = (|| goto(&self.name("ports")), || goto(&self.name("allow")));
        let judge = |direction: Direction, pod, peer| {
            let rules = vec![
                hold(NO_CLASS as u16),
                Key::of(&[peer]).map(&set(BLOCKS, family)),
                Key::of(&[peer]).map(&set(PEERS, family)),
                Key::of(&[pod, Part::Held]).map(&grants(direction, true, family)) + check_port(),
                Key::of(&[pod]).map(&grants(direction, false, family)) + check_port(),
                hold(0),
            ];
            Chain::new(self.name(direction.name()), rules)
        };
        let has_no_ports = || {
            Protocol::ALL
                .map(protocol_is_not)
                .into_iter()
                .fold(Clause::default(), |a, b| a + b)
        };

        let mut by_port = Vec::from(PREFIX_LENGTHS.map(|bits| {
            Key::of(&[Part::Held, Part::Protocol, Part::Prefix(port, bits)]).found_in(&ports(bits))
                + allow()
        }));
        by_port.extend([
            has_no_ports() + Key::of(&[Part::Held]).found_in(OTHER_PROTOCOLS) + allow(),
            hold(0) + goto(&self.name("deny")),
        ]);
        let flow = [client, server, Part::Protocol, Part::Field(port)];
        let note = |parts, stem| Key::of(parts).note_in(&set(stem, family), memory(mode));
        let mut deny = Vec::from(Protocol::ALL.map(|it| protocol_is(it) + note(&flow, DENIALS)));
        deny.extend([
            has_no_ports() + note(&flow[..3], PORTLESS_DENIALS),
            match mode {
                Mode::Audit => count(AUDITED),
                _ => count(Refusal::Denied.name()) + discard(),
            },
        ]);
        vec![
            judge(Egress, client, server),
            judge(Ingress, server, client),
            Chain::new(self.name("ports"), by_port),
            Chain::new(self.name("allow"), vec![hold(0)]),
            Chain::new(self.name("deny"), deny),
        ]
    }
}
