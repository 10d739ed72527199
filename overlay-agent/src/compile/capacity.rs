//! podCIDR usage: why a node got none, and when the next node will get none.

use super::allocation::Taken;
use super::assignment::{NO_POD_CIDR, pod_cidrs};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::installation::{self, Setting};
use crate::model::plan::Networks;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, counted, listed};

/// The podCIDRs that have been given out, measured against the pod network.
struct Usage {
    pool: Vec<Subnet>,
    prefix: u8,
    room: u128,
    given: u128,
    registered: u128,
}

impl Usage {
    /// `None` if no node has a podCIDR.
    fn of(networks: &Networks, cluster: &Cluster) -> Option<Self> {
        let nodes = cluster.nodes.values();
        let given: Vec<Subnet> = nodes.clone().flat_map(pod_cidrs).flatten().collect();
        let given = Subnet::primary(&given);
        let prefix = given.iter().map(|subnet| subnet.prefix()).max()?;
        let mut pool = Subnet::only(given[0].family(), &networks.pods);
        if pool.is_empty() {
            pool = Subnet::union(given.clone());
        }
        Some(Self {
            room: room(&pool, prefix),
            given: given.len() as u128,
            registered: nodes.count() as u128,
            pool,
            prefix,
        })
    }

    fn text(&self) -> String {
        let (pool, room) = (listed(&self.pool), counted(self.room, "node"));
        let Self {
            prefix, registered, ..
        } = self;
        format!("{pool} in /{prefix} subnets has room for {room}; the cluster has {registered}")
    }
}

pub fn room(pool: &[Subnet], prefix: u8) -> u128 {
    pool.iter()
        .map(|range| range.room_for(prefix))
        .fold(0, u128::saturating_add)
}

/// The sizes that would give each of `nodes` a subnet, for a message.
pub fn sizes_that_fit(pool: &[Subnet], nodes: u128) -> String {
    let bits = pool.first().map_or(32, |range| range.family().bits());
    let fitting = (1..=bits - 2)
        .filter(|&prefix| room(pool, prefix) >= nodes)
        .take(2);
    let sizes: Vec<String> = fitting
        .map(|prefix| {
            let pods = (1_u128 << (bits - prefix)) - 3;
            format!("/{prefix} ({} nodes of {pods} pods)", room(pool, prefix))
        })
        .collect();
    match sizes.is_empty() {
        true => "the range is too small for that many nodes at any subnet size".to_owned(),
        false => format!("a subnet size of {} would fit", sizes.join(" or ")),
    }
}

/// A private range for a fix to suggest, which overlaps nothing that this node knows of.
pub fn spare_range(
    family: Family,
    cluster: &Cluster,
    networks: &Networks,
    underlay: &[Subnet],
) -> String {
    let (pools, prefix) = family.pick(
        ("10.244.0.0/14 10.128.0.0/9 100.64.0.0/10", 16),
        ("fd00:10:244::/48", 56),
    );
    let pools = Vec::from_iter(pools.split(' ').filter_map(|pool| pool.parse().ok()));
    let used = (cluster.nodes.values().flat_map(pod_cidrs).flatten())
        .chain(cluster.claims.values().map(|claim| claim.subnet))
        .chain(networks.pods.iter().chain(underlay).copied());
    let taken = Taken::new(cluster, networks, used);
    let spare = taken.free_blocks(&pools, prefix).next();
    spare.map_or("RANGE".into(), |range| range.to_string())
}

/// Gives "no podCIDR" its cause. Other problems pass unchanged.
pub fn explain(mut problem: Problem, networks: &Networks, cluster: &Cluster) -> Problem {
    if problem.code != NO_POD_CIDR {
        return problem;
    }
    let registered = cluster.nodes.values().count();
    let cause = match Usage::of(networks, cluster) {
        None => format!(
            "0 of {registered} nodes have one, so kube-controller-manager is not assigning podCIDRs (its --allocate-node-cidrs is off)"
        ),
        Some(usage) if usage.given < usage.room => format!(
            "{} of {registered} nodes have one and the pod network is not full, so kube-controller-manager is down or is not assigning podCIDRs (check its --allocate-node-cidrs)",
            usage.given
        ),
        Some(usage) => format!(
            "the pod network {}: {}; {}",
            match networks.pods.is_empty() {
                true => "seems too small, judging by the other nodes' podCIDRs",
                false => "is too small",
            },
            usage.text(),
            sizes_that_fit(&usage.pool, usage.registered),
        ),
    };
    let allocate = (Setting::SubnetSource, "allocate");
    let fix = match networks.pods.is_empty() {
        true => {
            let range = spare_range(Family::V4, cluster, networks, &[]);
            let fix = installation::fix(&[allocate, (Setting::PodNetwork, &range)]);
            format!("{fix}, with another range if your network uses {range}")
        }
        false => installation::fix(&[allocate]),
    };
    problem.message = format!("{}: {cause}", problem.message);
    problem.fix = format!(
        "to let overlay allocate subnets, {fix}. Or set podCIDRs, and the agent continues by itself; run `overlayctl plan` first, because a podCIDR cannot be changed once it is set"
    );
    problem
}

/// Only the newest node warns, so that the cluster gets one event and not one from each node.
pub fn nearly_full(own_name: &str, networks: &Networks, cluster: &Cluster) -> Option<Problem> {
    let newest = cluster.nodes.values().max_by_key(|node| &node.created)?;
    if newest.name != own_name || newest.pod_cidrs.is_empty() || networks.pods.is_empty() {
        return None;
    }
    let usage = Usage::of(networks, cluster)?;
    is_nearly_full(usage.room.saturating_sub(usage.given), usage.room).then(|| {
        Code::PodNetworkNearlyFull.warning(format!("the pod network is nearly full: {}", usage.text()),
            format!(
                "before adding nodes, let overlay allocate subnets, so that you can add ranges: {}. Traffic between nodes stops until every agent has restarted",
                Setting::SubnetSource.fix("allocate")
            ),
        )
    })
}

pub fn is_nearly_full(free: u128, all: u128) -> bool {
    free <= (all / 10).max(1)
}
