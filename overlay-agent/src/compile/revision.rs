//! Finds the few peers that a change of Nodes touches, so that a large cluster is not compiled whole
//! for each. Those Nodes go through the same [`super::compile`]. If any of them could matter to
//! another, there is no revision.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::member::internal_ips;
use super::underlay::PathMtus;
use crate::model::cluster::Cluster;
use crate::model::node::Node;
use crate::model::plan::Peer;
use crate::model::subnet::Subnet;

/// Each is checked against every other peer.
const MOST_CHANGES: usize = 16;

/// What a plan was compiled from, in a few bytes for each Node.
#[derive(Default)]
pub struct Fingerprints {
    nodes: HashSet<u64>,
    rest: u64,
}

fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl Fingerprints {
    pub fn of(cluster: &Cluster, measured: &PathMtus) -> Self {
        Self {
            nodes: cluster.nodes.values().map(fingerprint).collect(),
            rest: fingerprint((cluster.with_only([]), measured)),
        }
    }
}

pub struct Revision {
    /// This node, and those that are new or changed.
    pub excerpt: Cluster,
    /// The peers that changed or left, as they were.
    pub outdated: Vec<Peer>,
    /// Those of the whole cluster now.
    pub fingerprints: Fingerprints,
}

impl Revision {
    /// `peers` were compiled from `before`, with no problem between any two nodes.
    pub fn find(
        own: &str,
        peers: &[Peer],
        before: &Fingerprints,
        cluster: &Cluster,
        measured: &PathMtus,
    ) -> Option<Self> {
        Self::find_among(own, peers, before, cluster, measured)
    }

    pub(super) fn find_among(
        own: &str,
        peers: &[impl Borrow<Peer>],
        before: &Fingerprints,
        cluster: &Cluster,
        measured: &PathMtus,
    ) -> Option<Self> {
        let rest = fingerprint((cluster.with_only([]), measured));
        let (mut nodes, mut changed) = (HashSet::with_capacity(before.nodes.len()), Vec::new());
        for node in cluster.nodes.values() {
            let print = fingerprint(node);
            nodes.insert(print);
            changed.extend((!before.nodes.contains(&print)).then_some(node));
        }
        let is_changed = |name: &str| changed.iter().any(|node| node.name == name);
        if rest != before.rest || changed.len() > MOST_CHANGES || is_changed(own) {
            return None;
        }
        // Both are sorted by name, so one walk finds the peers that left.
        let mut names = cluster.nodes.iter().map(|(name, _)| name).peekable();
        let outdated = peers.iter().map(Borrow::borrow).filter(|peer: &&Peer| {
            while names.next_if(|name| **name < peer.name).is_some() {}
            is_changed(&peer.name) || names.next_if(|name| **name == peer.name).is_none()
        });
        let outdated: Vec<Peer> = outdated.take(MOST_CHANGES + 1).cloned().collect();
        changed.push(cluster.node(own)?);
        (outdated.len() <= MOST_CHANGES).then(|| Self {
            excerpt: cluster.with_only(changed),
            outdated,
            fingerprints: Fingerprints { nodes, rest },
        })
    }

    /// Replaces the outdated peers by `fresh`, which were compiled from the excerpt. False if one
    /// of those has anything in common with a node outside it.
    pub fn merge(&self, fresh: &[Peer], peers: &mut Vec<Peer>, cluster: &Cluster) -> bool {
        self.merge_into(fresh, peers, cluster)
    }

    pub(super) fn merge_into<P: Borrow<Peer> + From<Peer>>(
        &self,
        fresh: &[Peer],
        peers: &mut Vec<P>,
        cluster: &Cluster,
    ) -> bool {
        peers.retain(|peer| {
            !self
                .outdated
                .iter()
                .any(|outdated| outdated.name == peer.borrow().name)
        });
        let addresses = |node: &Node| internal_ips(node).unwrap_or_default();
        let own_addresses = Vec::from_iter(self.excerpt.nodes.values().flat_map(addresses));
        let holds =
            |peer: &Peer, address| peer.subnets.iter().any(|subnet| subnet.contains(address));
        let is_apart = peers.iter().map(Borrow::borrow).all(|other| {
            fresh
                .iter()
                .all(|peer| !touches(peer, other) && !touches(other, peer))
                && !own_addresses.iter().any(|&address| holds(other, address))
        }) && (cluster.nodes.values().flat_map(addresses))
            .all(|address| !fresh.iter().any(|peer| holds(peer, address)));
        for peer in fresh {
            peers.insert(
                peers.partition_point(|other| other.borrow().name < peer.name),
                peer.clone().into(),
            );
        }
        is_apart
    }
}

fn touches(peer: &Peer, other: &Peer) -> bool {
    let covers = |range: Subnet| peer.subnets.iter().any(|subnet| subnet.covers(range));
    other.subnets.iter().copied().any(covers)
        || other.ends.iter().any(|theirs| {
            covers(Subnet::single(theirs.address))
                || peer
                    .ends
                    .iter()
                    .any(|end| end.address == theirs.address || end.mac == theirs.mac)
        })
}
