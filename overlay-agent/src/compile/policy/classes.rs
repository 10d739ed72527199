//! Sorts addresses into classes: those that no rule of this node can tell apart share one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use overlay_common::policy::NO_CLASS;

use super::Numbers;
use super::plan::Plan;
use crate::model::family::Family;
use crate::model::policy::labels::Labels;
use crate::model::policy::rows::{Changes, Row, Rows};
use crate::model::policy::{Holder, Peer};
use crate::model::services::Port;
use crate::model::subnet::Subnet;

/// All that the rules can see of an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traits {
    /// The numbers of the peers that match it, in order.
    pub peers: Vec<u32>,
    pub named_ports: Vec<Port>,
}

#[derive(Default)]
pub struct Classes {
    peers: Numbers<Peer>,
    /// The selectors that can match a pod of each namespace, as far as they were needed.
    selectors: HashMap<Box<str>, Vec<(Peer, u32)>>,
    /// The ranges in which the same blocks match, by their first address. Others match none.
    ranges: BTreeMap<IpAddr, (Subnet, Vec<u32>)>,
    /// A pod may be listed twice, and one that is gone may still have another's address.
    remote: BTreeMap<IpAddr, Vec<Arc<Holder>>>,
    /// By their leases, which outrank anything that the API says.
    local: BTreeMap<IpAddr, Option<Arc<Holder>>>,
    outdated: BTreeSet<Subnet>,
    numbers: Numbers<Traits>,
    /// How many rows have each class.
    users: HashMap<u32, usize>,
}

impl Classes {
    /// Returns whether addresses must be told apart in other ways than before.
    pub fn adopt(&mut self, plan: &Plan, before: &Plan) -> bool {
        let (blocks, selectors): (Vec<_>, Vec<_>) = (plan.peers)
            .symmetric_difference(&before.peers)
            .partition(|peer| matches!(peer, Peer::Block { .. }));
        let has_other_peers = !blocks.is_empty() || !selectors.is_empty();
        let has_other_ports = plan.port_names != before.port_names;
        if has_other_peers {
            self.peers
                .by_value
                .retain(|peer, _| plan.peers.contains(peer));
            plan.peers.iter().for_each(|peer| _ = self.peers.of(peer));
        }
        if !blocks.is_empty() {
            self.cut_ranges();
        }
        if has_other_ports || !selectors.is_empty() || plan.namespaces != before.namespaces {
            self.outdate_namespaces(|holder| {
                let labels = plan.labels_of(&holder.namespace);
                has_other_ports
                    || labels != before.labels_of(&holder.namespace)
                    || selectors.iter().any(|peer| is_near(peer, holder, &labels))
            });
        }
        let subjects = plan.subjects.iter().map(|(subject, _)| subject);
        let local = subjects.flat_map(|it| {
            it.addresses
                .iter()
                .map(|&address| (address, it.pod.clone()))
        });
        let before = std::mem::replace(&mut self.local, local.collect());
        (self.outdated).extend(
            before
                .keys()
                .chain(self.local.keys())
                .map(|&it| Subnet::single(it)),
        );
        has_other_peers || has_other_ports
    }

    fn cut_ranges(&mut self) {
        let old = std::mem::replace(&mut self.ranges, ranges(&self.peers.by_value));
        for (these, others) in [(&old, &self.ranges), (&self.ranges, &old)] {
            let changed = these.iter().filter(|(at, it)| others.get(at) != Some(it));
            for (_, &(range, _)) in changed {
                let inside = self.remote.range(range.first()..=range.last());
                let inside = inside.map(|(&address, _)| Subnet::single(address));
                self.outdated.extend(inside.chain([range]));
            }
        }
    }

    /// `has_changed` is asked about one holder in each namespace.
    fn outdate_namespaces(&mut self, has_changed: impl Fn(&Holder) -> bool) {
        self.selectors.clear();
        let mut answers = HashMap::new();
        for (&address, holders) in &self.remote {
            for holder in holders {
                if *(answers.entry(&holder.namespace)).or_insert_with(|| has_changed(holder)) {
                    self.outdated.insert(Subnet::single(address));
                }
            }
        }
    }

    pub fn replace_peer(&mut self, old: Option<Arc<Holder>>, new: Option<Arc<Holder>>) {
        for holder in old.iter().chain(&new).filter(|_| old != new) {
            (self.outdated).extend(holder.addresses.iter().map(|&it| Subnet::single(it)));
        }
        for (&address, new) in new
            .iter()
            .flat_map(|it| it.addresses.iter().map(move |at| (at, it)))
        {
            (self
                .remote
                .entry(address)
                .or_insert_with(|| Vec::with_capacity(1)))
            .push(new.clone());
        }
        for (address, old) in old
            .iter()
            .flat_map(|it| it.addresses.iter().map(move |at| (at, it)))
        {
            let holders = self.remote.entry(*address).or_default();
            holders.retain(|holder| !Arc::ptr_eq(holder, old));
            if holders.is_empty() {
                self.remote.remove(address);
            }
        }
    }

    /// Returns whether a class has come or gone.
    pub fn compile(&mut self, plan: &Plan, rows: &mut Rows, changes: &mut Changes) -> bool {
        let last_number = self.numbers.last;
        for range in std::mem::take(&mut self.outdated) {
            let class = self
                .traits_of(range, plan)
                .map(|traits| self.numbers.of(&traits));
            let old = rows.get(&Row::Class(range)).copied();
            if old != class {
                old.inspect(|old| *self.users.entry(*old).or_default() -= 1);
                class.inspect(|new| *self.users.entry(*new).or_default() += 1);
                changes.set(rows, Row::Class(range), class);
            }
        }
        let count = self.users.len();
        self.users.retain(|_, users| *users > 0);
        if self.users.len() != count {
            (self.numbers.by_value).retain(|_, class| self.users.contains_key(class));
        }
        self.users.len() != count || self.numbers.last != last_number
    }

    /// `None` if the range needs no row.
    fn traits_of(&mut self, range: Subnet, plan: &Plan) -> Option<Traits> {
        let address = range.first();
        let holder = match self.local.get(&address) {
            _ if range.host_bits() > 0 => None,
            Some(local) => local.clone(),
            None => (self.remote.get(&address).into_iter().flatten())
                .max_by_key(|holder| holder.precedence)
                .cloned(),
        };
        let mut traits = Traits::default();
        if let Some(holder) = holder {
            traits.peers = self.matching(&holder, address, plan);
            let is_asked = |port: &&Port| plan.port_names.contains(&*port.name);
            traits.named_ports = holder
                .named_ports
                .iter()
                .filter(is_asked)
                .cloned()
                .collect();
        }
        let around = self.range_around(address);
        let has_row = traits != Traits::default() || around.is_some_and(|(it, _)| *it == range);
        traits
            .peers
            .extend(around.iter().flat_map(|(_, blocks)| blocks));
        traits.peers.sort_unstable();
        has_row.then_some(traits)
    }

    fn range_around(&self, address: IpAddr) -> Option<&(Subnet, Vec<u32>)> {
        let before = self.ranges.range(..=address).next_back().map(|(_, it)| it);
        before.filter(|(range, _)| range.contains(address))
    }

    fn matching(&mut self, holder: &Holder, address: IpAddr, plan: &Plan) -> Vec<u32> {
        let labels = plan.labels_of(&holder.namespace);
        if !self.selectors.contains_key(&holder.namespace) {
            let all = self.peers.by_value.iter();
            let near = all.filter(|(peer, _)| is_near(peer, holder, &labels));
            let near = near.map(|(peer, &number)| (peer.clone(), number)).collect();
            self.selectors.insert(holder.namespace.clone(), near);
        }
        let near = self.selectors[&holder.namespace].iter();
        let matching = near.filter(|(peer, _)| peer.matches(address, Some((holder, &labels))));
        matching.map(|&(_, number)| number).collect()
    }

    pub fn number_of(&self, peer: &Peer) -> Option<u32> {
        self.peers.by_value.get(peer).copied()
    }

    /// Those of a pod near `address` that no selector names, as most pods are.
    pub fn typical(&self, address: IpAddr) -> Traits {
        let pod = Holder {
            namespace: "-".into(),
            ..Holder::default()
        };
        let all = self.peers.by_value.iter();
        let matching = all.filter(|(peer, _)| peer.matches(address, Some((&pod, &pod.labels))));
        Traits {
            peers: matching.map(|(_, &number)| number).collect(),
            named_ports: Vec::new(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = (u32, &Traits)> {
        static NONE: Traits = Traits {
            peers: Vec::new(),
            named_ports: Vec::new(),
        };
        let all = self.numbers.by_value.iter();
        all.map(|(traits, &class)| (class, traits))
            .chain([(NO_CLASS, &NONE)])
    }
}

/// Whether the peer is a selector that can match anything in the holder's namespace.
fn is_near(peer: &Peer, holder: &Holder, namespace: &Labels) -> bool {
    match peer {
        Peer::Pods(pods) => pods.namespaces.include(&holder.namespace, namespace),
        Peer::Nodes(_) => holder.is_node(),
        Peer::Block { .. } => false,
    }
}

/// Cuts the blocks into ranges that do not overlap, since a map of nftables takes no others.
fn ranges(peers: &HashMap<Peer, u32>) -> BTreeMap<IpAddr, (Subnet, Vec<u32>)> {
    /// A block's own range, or one of its exceptions.
    type Edge = (Subnet, u32, bool);
    type Ranges = BTreeMap<IpAddr, (Subnet, Vec<u32>)>;
    // `edges` are inside `range`, and in order.
    fn cut(range: Subnet, edges: &[Edge], around: &[Edge], found: &mut Ranges) {
        let (own, inner) = edges.split_at(edges.partition_point(|edge| edge.0 == range));
        let around = [around, own].concat();
        if inner.is_empty() {
            let exceptions = around.iter().filter(|&&(.., is_except)| is_except);
            let excepted = BTreeSet::from_iter(exceptions.map(|&(_, block, _)| block));
            let blocks = around.iter().map(|&(_, block, _)| block);
            let blocks = Vec::from_iter(blocks.filter(|block| !excepted.contains(block)));
            found.extend((!blocks.is_empty()).then_some((range.first(), (range, blocks))));
            return;
        }
        let half = |address| Subnet::around(address, range.prefix() + 1);
        for half in [range.first(), range.last()].into_iter().filter_map(half) {
            let inside = Vec::from_iter(inner.iter().copied().filter(|edge| half.covers(edge.0)));
            cut(half, &inside, &around, found);
        }
    }
    let mut edges = Vec::new();
    for (peer, &number) in peers {
        if let Peer::Block { cidr, except } = peer {
            edges.push((*cidr, number, false));
            edges.extend(except.iter().map(|&range| (range, number, true)));
        }
    }
    edges.sort_unstable();
    let mut found = Ranges::new();
    let (v4, v6) = edges.split_at(edges.partition_point(|edge| edge.0.family() == Family::V4));
    cut(Subnet::everything(Family::V4), v4, &[], &mut found);
    cut(Subnet::everything(Family::V6), v6, &[], &mut found);
    found
}
