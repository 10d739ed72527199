//! overlay's nftables table. Rules match on devices and hashed sets, so that their number and cost
//! do not grow with the cluster.

mod checks;
mod encryption;
mod sets;
mod translation;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};

pub use self::encryption::UNENCRYPTED;
pub use self::sets::Element;
use self::sets::Size;
use crate::kernel::nft::clause::{Clause, Field, to_udp_port};
use crate::kernel::nft::definition::{Definition, Members, Set};
use crate::model::config::Masquerade;
use crate::model::family::Family;
use crate::model::marks::Marks;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::Subnet;
use crate::model::transport::Transports;

pub const TABLE: &str = "inet overlay";

/// The priorities that nft has these names for.
pub const RAW: i32 = -300;
pub const MANGLE: i32 = -150;
const FILTER: i32 = 0;
pub const SRCNAT: i32 = 100;
/// A rule for each of more ranges would cost a packet as much as a set does.
pub(super) const MOST_RANGES_COMPARED: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruleset {
    /// The table, with the sets of `elements` empty.
    pub definition: String,
    pub elements: BTreeMap<Element, ()>,
}

/// What the rules depend on, apart from the peers.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub local: &'a Local,
    pub transports: &'a Transports,
    pub marks: Marks,
    pub non_masquerade: &'a [Subnet],
}

impl Ruleset {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        let inputs = Inputs {
            local,
            transports: &Transports::default(),
            marks: Marks::default(),
            non_masquerade: &[],
        };
        inputs.ruleset(peers)
    }

    /// The number of rules in a definition, which has one a line.
    pub(crate) fn rules_in(definition: &str) -> usize {
        let chains = definition.split("chain ").skip(1);
        let lines = chains
            .flat_map(|chain| chain.lines().skip(1))
            .map(str::trim);
        lines
            .filter(|line| line.len() > 1 && !line.starts_with('#') && !line.starts_with("type "))
            .count()
    }
}

impl Inputs<'_> {
    pub fn ruleset(self, peers: &[impl Borrow<Peer>]) -> Ruleset {
        let (definition, elements) = self.table(peers);
        Ruleset {
            definition: definition.to_string(),
            elements,
        }
    }

    pub fn table(self, peers: &[impl Borrow<Peer>]) -> (Definition, BTreeMap<Element, ()>) {
        let local = self.local;
        let mut elements: Vec<Element> =
            local.subnets.iter().map(|&s| Element::Subnet(s)).collect();
        let mut sizes: BTreeSet<Size> = local.subnets.iter().map(|&s| Size::of(s)).collect();
        let mut direct = Vec::new();
        for peer in peers.iter().map(Borrow::<Peer>::borrow) {
            elements.extend(peer.ends.iter().map(|end| Element::Node(end.address)));
            for subnet in local.routed(peer) {
                sizes.insert(Size::of(subnet));
                let owner = peer.end_for(subnet.family()).address;
                elements.extend([Element::Subnet(subnet), Element::Owner(subnet, owner)]);
                direct.extend(peer.link_for(subnet.family()).map(|_| subnet));
            }
        }
        // An interval set takes no range inside another.
        direct.sort_unstable();
        direct.dedup_by(|later, earlier| earlier.covers(*later));
        elements.extend(direct.into_iter().map(Element::Direct));
        let chains = [
            checks::of_sources(self, &sizes, is_within_pod_network(local, peers)),
            checks::of_senders(self, &sizes),
            encryption::chains(self),
            translation::chains(self),
        ];
        let definition = Definition {
            table: TABLE,
            sets: self.sets(&sizes),
            counters: checks::COUNTERS
                .into_iter()
                .chain(encryption::counter(self))
                .collect(),
            chains: chains.into_iter().flatten().collect(),
        };
        let elements = elements.into_iter().map(|element| (element, ()));
        (definition, elements.collect())
    }

    fn tunnel_devices(self) -> Vec<String> {
        self.transports.devices(self.local)
    }

    /// The set of destinations that are spared masquerade, if there are any.
    fn spared(self, family: Family) -> Option<String> {
        let has_any = (self.non_masquerade.iter()).any(|range| range.family() == family);
        (has_any && self.local.masquerade != Masquerade::Off).then(|| set("non_masquerade", family))
    }

    fn sets(self, sizes: &BTreeSet<Size>) -> Vec<Set> {
        let (local, mut sets) = (self.local, Vec::new());
        let mut add = |name, members| sets.push(Set { name, members });
        for family in local.pod_families() {
            let ranges =
                |all: &[Subnet]| Members::Ranges(family, Subnet::union(Subnet::only(family, all)));
            add(set("own_subnets", family), ranges(&local.subnets));
            add(set("pod_networks", family), ranges(&local.networks.pods));
            add(set("direct", family), ranges(&[]));
            if !self.transports.closed.is_empty() {
                add(set("closed", family), ranges(&self.transports.closed));
            }
            if let Some(name) = self.spared(family) {
                add(name, ranges(self.non_masquerade));
            }
        }
        for size in sizes {
            add(size.subnets(), Members::Raw(None, size.inner_source()));
        }
        for underlay in underlays(local) {
            add(set("nodes", underlay), Members::Addresses(underlay));
            for size in sizes {
                let members = Members::Raw(Some(underlay), size.inner_source());
                add(size.owners(underlay), members);
            }
        }
        sets
    }
}

/// Whether the declared pod network is a few ranges, which hold every node's subnets.
pub(super) fn is_within_pod_network(local: &Local, peers: &[impl Borrow<Peer>]) -> bool {
    let routed = peers.iter().flat_map(|peer| local.routed(peer.borrow()));
    let mut subnets = local.subnets.iter().copied().chain(routed);
    let ranges = &local.networks.pods;
    ranges.len() <= MOST_RANGES_COMPARED
        && subnets.all(|subnet| ranges.iter().any(|range| range.covers(subnet)))
}

pub fn set(stem: &str, family: Family) -> String {
    format!("{stem}_{}", family.suffix())
}

fn underlays(local: &Local) -> impl Iterator<Item = Family> {
    local.tunnels.iter().map(|tunnel| tunnel.underlay())
}

fn to_tunnel_port(local: &Local) -> Clause {
    to_udp_port(local.port)
}

fn is_tunnel_packet(local: &Local) -> Clause {
    const VNI: Field = Field::Raw {
        offset: 96,
        bits: 24,
    };
    to_tunnel_port(local) + VNI.is(local.vni.get())
}
