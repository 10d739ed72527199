//! `--subnet-source allocate`: what this node should do next about its SubnetClaims.
//!
//! There is no leader. A node creates a claim, waits until its watch shows that claim, and confirms
//! it only if the watch shows no other claim that overlaps it. A watch delivers creations in order,
//! so of two overlapping claims the later one always sees the earlier, and withdraws. Every step is
//! one API write and depends only on what the API holds, so an agent may die at any point.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::assignment::reserved_ranges;
use super::capacity::{is_nearly_full, room, sizes_that_fit, spare_range};
use super::networks;
use crate::model::cluster::{Claim, Cluster};
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::installation::set_added_ranges;
use crate::model::node::Node;
use crate::model::plan::Networks;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, counted, listed};

/// The prefix lengths to choose from, best first. The first is the size that people expect.
fn block_sizes(family: Family) -> &'static [u8] {
    family.pick(&[24, 25, 26, 27, 28, 29], &[64, 80, 96, 112, 120, 122, 124])
}

/// How many nodes release the claims of deleted Nodes, in addition to the garbage collector.
const CLEANUP_NODES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Create(Subnet),
    Confirm(Claim),
    Withdraw(Claim),
    /// Delete it, if the API confirms that its Node is gone.
    Release(Claim),
    Wait(Option<Problem>),
}

pub struct Situation<'a> {
    pub node: &'a Node,
    pub cluster: &'a Cluster,
    pub networks: &'a Networks,
    pub block_prefix: Option<u8>,
    /// The networks that this host is attached to.
    pub underlay: &'a [Subnet],
    /// The addresses of this node's pods.
    pub pods: &'a [IpAddr],
}

/// Ranges that are taken, merged so that a lookup is a binary search.
pub struct Taken(Vec<Subnet>);

impl Taken {
    /// `ranges`, and the Service ranges and node addresses that no block may touch.
    pub fn new(
        cluster: &Cluster,
        networks: &Networks,
        ranges: impl Iterator<Item = Subnet>,
    ) -> Self {
        let addresses = cluster.nodes.values().flat_map(|node| &node.internal_ips);
        let addresses = addresses.filter_map(|text| text.trim().parse().ok().map(Subnet::single));
        Self(Subnet::union(
            ranges
                .chain(addresses)
                .chain(networks.services.clone())
                .chain(reserved_ranges().map(|(range, _)| range)),
        ))
    }

    /// The last taken range that overlaps `block`.
    fn last_overlap(&self, block: Subnet) -> Option<Subnet> {
        let after = self
            .0
            .partition_point(|taken| taken.first() <= block.last());
        self.0[..after]
            .last()
            .copied()
            .filter(|taken| taken.overlaps(block))
    }

    pub fn is_free(&self, block: Subnet) -> bool {
        self.last_overlap(block).is_none()
    }

    /// It steps over a taken range at once, since an IPv6 one may hold more blocks than can be counted.
    pub fn free_blocks<'a>(
        &'a self,
        pool: &'a [Subnet],
        prefix: u8,
    ) -> impl Iterator<Item = Subnet> + 'a {
        let blocks = pool.iter().flat_map(move |range| {
            let next = move |&block: &Subnet| {
                range.next_block(
                    prefix,
                    Some(self.last_overlap(block).unwrap_or(block).last()),
                )
            };
            std::iter::successors(range.next_block(prefix, None), next)
        });
        blocks.filter(|&block| self.is_free(block))
    }
}

/// The largest block size at which the pool holds 1.5 times `nodes`, and at least 8 blocks. The pool
/// is of one family.
pub fn fitting_prefix(pool: &[Subnet], nodes: usize) -> u8 {
    let wanted = (nodes + nodes.div_ceil(2)).max(8) as u128;
    let sizes = block_sizes(pool.first().map_or(Family::V4, |range| range.family()));
    let fitting = sizes.iter().find(|&&prefix| room(pool, prefix) >= wanted);
    *fitting.unwrap_or(&sizes[sizes.len() - 1])
}

impl Situation<'_> {
    /// A node has blocks in each family that has a pool.
    pub fn next_step(&self) -> Step {
        let own = self
            .cluster
            .claims
            .values()
            .filter(|claim| claim.belongs_to(self.node));
        let ranges = self
            .networks
            .pods
            .iter()
            .copied()
            .chain(own.map(|claim| claim.subnet));
        let mut families: BTreeSet<Family> = ranges.map(Subnet::family).collect();
        if families.is_empty() {
            families.insert(Family::V4);
        }
        let steps = families.into_iter().map(|family| self.next_step_in(family));
        let priority = |step: &Step| match step {
            Step::Wait(None) => 2,
            Step::Wait(Some(_)) => 1,
            _ => 0,
        };
        steps.min_by_key(priority).unwrap_or(Step::Wait(None))
    }

    fn claims(&self, family: Family) -> impl Iterator<Item = &Claim> + Clone {
        self.cluster
            .claims
            .values()
            .filter(move |claim| claim.subnet.family() == family)
    }

    pub fn next_step_in(&self, family: Family) -> Step {
        let claims = self.claims(family);
        let own = claims.clone().filter(|claim| claim.belongs_to(self.node));
        let (held, pending): (Vec<&Claim>, Vec<&Claim>) = own.partition(|claim| claim.confirmed);
        let capacity: u128 = held
            .iter()
            .map(|claim| claim.subnet.pod_capacity())
            .fold(0, u128::saturating_add);
        let is_held = |pod: &&IpAddr| held.iter().any(|claim| claim.subnet.contains(**pod));
        let needs_block = self.pods.iter().filter(is_held).count() as u128 >= capacity;

        if let Some(&claim) = pending.first() {
            let mut others = claims.filter(|other| other.uid != claim.uid);
            return match needs_block && !others.any(|other| other.subnet.overlaps(claim.subnet)) {
                true => Step::Confirm(claim.clone()),
                false => Step::Withdraw(claim.clone()),
            };
        }
        let owner = |claim: &Claim| {
            self.cluster
                .node(&claim.node)
                .filter(|n| claim.belongs_to(n))
        };
        let mut cleanup_nodes = self
            .linux_nodes()
            .filter(|node| node.runs_overlay)
            .take(CLEANUP_NODES);
        if let Some(orphan) = claims.clone().find(|claim| owner(claim).is_none())
            && (needs_block || cleanup_nodes.any(|node| node.name == self.node.name))
        {
            return Step::Release(orphan.clone());
        }
        let pool = Subnet::only(family, &self.networks.pods);
        if pool.is_empty() {
            return Step::Wait(
                needs_block.then(|| no_pool(held.is_empty(), &self.add_a_pool(family))),
            );
        }
        self.step_for_pool(&pool, needs_block, held.is_empty())
    }

    fn linux_nodes(&self) -> impl Iterator<Item = &Node> {
        self.cluster.nodes.values().filter(|node| !node.is_windows)
    }

    fn step_for_pool(&self, pool: &[Subnet], needs_block: bool, is_first: bool) -> Step {
        let family = pool[0].family();
        let claims = self.claims(family);
        let ranges = claims.clone().map(|claim| claim.subnet);
        let taken = Taken::new(
            self.cluster,
            self.networks,
            ranges.chain(self.underlay.to_vec()),
        );
        let served: BTreeSet<&str> = claims.clone().map(|claim| claim.node.as_str()).collect();
        let waiting: Vec<&Node> = self
            .linux_nodes()
            .filter(|n| !served.contains(&*n.name))
            .collect();
        let nodes = self.linux_nodes().count();
        let chosen = self.block_prefix.filter(|_| family == Family::V4);
        let preferred = chosen.unwrap_or_else(|| fitting_prefix(pool, nodes));
        let free = |prefix| taken.free_blocks(pool, prefix);

        if !needs_block {
            let newest = self.linux_nodes().max_by_key(|node| &node.created);
            let used = claims.count();
            let left = || free(preferred).take(used + 2).count() as u128;
            let warns = newest == Some(self.node) && is_nearly_full(left(), used as u128 + left());
            return Step::Wait(warns.then(|| {
                let message = format!(
                    "the pod network is nearly full: {}",
                    self.usage_text(pool, preferred)
                );
                Code::PodNetworkNearlyFull.warning(message, self.add_a_pool(family))
            }));
        }
        // Waiting nodes each try another block, and a second block never takes a node's only one.
        let place = waiting.iter().position(|node| node.name == self.node.name);
        let place = place.unwrap_or(waiting.len());
        let smaller = block_sizes(family)
            .iter()
            .copied()
            .filter(|&size| chosen.is_none() && size > preferred);
        let sizes = [preferred].into_iter().chain(smaller);
        let choice = sizes.clone().find_map(|prefix| {
            let enough = free(prefix)
                .nth(waiting.len().saturating_sub(1).max(place))
                .is_some();
            let around_a_pod = (self
                .pods
                .iter()
                .filter_map(|&pod| Subnet::around(pod, prefix)))
            .find(|&block| taken.is_free(block) && pool.iter().any(|range| range.covers(block)));
            around_a_pod
                .or_else(|| free(prefix).nth(place))
                .filter(|_| enough)
        });
        let fallback = || free(sizes.last()?).next().filter(|_| is_first);
        match choice.or_else(fallback) {
            Some(block) => Step::Create(block),
            None => {
                let message = format!(
                    "the pod network is full: {}; {}",
                    self.usage_text(pool, preferred),
                    sizes_that_fit(pool, nodes as u128)
                );
                Step::Wait(Some(shortage(
                    is_first,
                    Code::PodNetworkFull,
                    message,
                    &self.add_a_pool(family),
                )))
            }
        }
    }

    fn add_a_pool(&self, family: Family) -> String {
        let spare = spare_range(family, self.cluster, self.networks, self.underlay);
        let earlier = networks::added(self.cluster).flatten();
        let list = String::from_iter(earlier.map(|range| format!("{range},"))) + &spare;
        format!(
            "add a range that your network does not use, such as {spare}: {}",
            set_added_ranges(&list)
        )
    }

    fn usage_text(&self, pool: &[Subnet], prefix: u8) -> String {
        format!(
            "{} in /{prefix} blocks has room for {}; the cluster has {}, with {} claimed",
            listed(pool),
            counted(room(pool, prefix), "node"),
            self.linux_nodes().count(),
            counted(self.claims(pool[0].family()).count() as u128, "block"),
        )
    }
}

fn no_pool(is_first: bool, fix: &str) -> Problem {
    let message =
        "cannot allocate a pod subnet: no pod network was found in the cluster's configuration";
    shortage(is_first, Code::NoPodNetwork, message.into(), fix)
}

/// A node that has a block goes on serving its pods.
fn shortage(is_first: bool, code: Code, message: String, fix: &str) -> Problem {
    match is_first {
        true => code.error(message, fix),
        false => code.warning(message, fix),
    }
}
