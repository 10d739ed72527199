//! What each node would get if overlay were installed, for `overlayctl plan`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use super::allocation::{Situation, Step, Taken, fitting_prefix};
use super::assignment::{Assignment, NO_CLAIM, NO_POD_CIDR, pod_cidrs};
use super::{capacity, member, networks};
use crate::model::cluster::{Claim, Cluster};
use crate::model::config::{Addressing, SubnetSource};
use crate::model::family::Family;
use crate::model::node::Node;
use crate::model::plan::Networks;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};
use crate::model::text::command_word;

#[derive(Serialize)]
pub struct Preview {
    pub subnet_source: SubnetSource,
    pub networks: Networks,
    pub nodes: Vec<NodePreview>,
    /// `None` if the pod network is not known.
    pub capacity: Option<Capacity>,
    pub overlaps: Vec<String>,
    pub problems: Vec<Problem>,
    /// `kubectl` commands that give each node without a podCIDR a free one inside the pod network.
    pub pod_cidr_commands: Vec<String>,
}

#[derive(Serialize)]
pub struct NodePreview {
    pub name: String,
    pub subnets: Vec<Subnet>,
    pub pods: u128,
    /// What it would get with `--subnet-source allocate`, where it gets nothing as things are.
    pub if_allocated: Option<Subnet>,
}

#[derive(Serialize)]
pub struct Capacity {
    pub prefix: u8,
    pub nodes: u128,
    pub pods_per_node: u128,
    pub pods: u128,
}

impl Preview {
    pub fn of(asked: &Addressing, cluster: &Cluster) -> Result<Self, Problem> {
        let mut problems = cluster.problems.clone();
        let networks = networks::resolve(asked, cluster, &mut problems);
        let mut allocated = Cluster {
            is_offline: false,
            ..cluster.clone()
        };
        let shortages: Vec<Problem> = (Family::ALL.into_iter())
            .filter_map(|family| simulate_allocation(asked, &mut allocated, &networks, family))
            .collect();
        let assignment = match asked.source {
            Some(SubnetSource::Allocate) => {
                problems.extend(shortages);
                Assignment::new(asked.source, &allocated)?
            }
            source => Assignment::new(source, cluster)?,
        };
        let mut nodes = Vec::new();
        let mut lacking = Vec::new();
        for node in cluster.nodes.values() {
            let subnets = assignment.of(node).unwrap_or_else(|problem| {
                match problem.code.as_str() {
                    NO_POD_CIDR => lacking.push(node),
                    NO_CLAIM if node.is_windows => {
                        problems.push(member::cannot_reach_claims(&node.name).of_peer(&node.name));
                    }
                    // The shortage has its own problem.
                    NO_CLAIM => {}
                    _ => problems.push(problem.of_peer(&node.name)),
                }
                Vec::new()
            });
            problems.extend(
                member::internal_ips(node)
                    .err()
                    .map(|p| p.of_peer(&node.name)),
            );
            problems.extend(member::oversized_fields(node).map(|p| p.of_peer(&node.name)));
            nodes.push(NodePreview {
                name: node.name.clone(),
                pods: Subnet::primary(&subnets)
                    .iter()
                    .map(|&s| assignment.source.pods_in(s))
                    .sum(),
                if_allocated: None,
                subnets,
            });
        }
        if let Some(Err(problem)) = lacking.first().map(|node| pod_cidrs(node)) {
            problems.push(capacity::explain(problem, &networks, cluster));
            let primary = Subnet::primary(&networks.pods);
            let claims = allocated
                .claims
                .values()
                .filter(|claim| primary.iter().any(|range| range.covers(claim.subnet)));
            let claims: BTreeMap<_, _> = claims.map(|claim| (&claim.node, claim.subnet)).collect();
            for node in &mut nodes {
                node.if_allocated = claims.get(&node.name).copied();
            }
        }
        Ok(Self {
            subnet_source: assignment.source,
            capacity: capacity(assignment.source, &nodes, cluster, &networks),
            overlaps: overlaps(&nodes, cluster, &networks),
            pod_cidr_commands: pod_cidr_commands(&lacking, cluster, &networks),
            networks,
            nodes,
            problems,
        })
    }
}

/// Gives every Linux node its first block of a family, and returns what stopped any.
fn simulate_allocation(
    asked: &Addressing,
    after: &mut Cluster,
    networks: &Networks,
    family: Family,
) -> Option<Problem> {
    let claims = after.claims.items.get_or_insert_default().values();
    let claims = claims.filter(|claim| claim.subnet.family() == family);
    let served: BTreeSet<String> = claims.map(|claim| claim.node.clone()).collect();
    let pool = Subnet::only(family, &networks.pods);
    if pool.is_empty() && (family == Family::V6 || !networks.pods.is_empty()) {
        return None;
    }
    let cluster = &after.clone();
    let waiting = cluster.nodes.values();
    let waiting: Vec<&Node> = waiting
        .filter(|n| !n.is_windows && !served.contains(&n.name))
        .collect();
    let step = |node, cluster: &Cluster| {
        let (block_prefix, underlay, pods) = (asked.block_prefix, &[][..], &[][..]);
        Situation {
            node,
            cluster,
            networks,
            block_prefix,
            underlay,
            pods,
        }
        .next_step_in(family)
    };
    // All waiting nodes pick the same size, and take the free blocks in the order of their names.
    if let Some(Step::Create(first)) = waiting.first().map(|node| step(node, after)) {
        let taken = Taken::new(cluster, networks, cluster.claims.values().map(|c| c.subnet));
        for (node, subnet) in waiting.iter().zip(taken.free_blocks(&pool, first.prefix())) {
            let claim = Claim {
                uid: Claim::name_for(subnet),
                node: node.name.clone(),
                node_uid: node.uid.clone(),
                subnet,
                confirmed: true,
            };
            after
                .claims
                .items
                .get_or_insert_default()
                .insert(claim.uid.clone(), claim);
        }
    }
    match waiting.last().map(|node| step(node, after)) {
        Some(Step::Wait(problem)) => problem,
        _ => None,
    }
}

fn capacity(
    source: SubnetSource,
    nodes: &[NodePreview],
    cluster: &Cluster,
    networks: &Networks,
) -> Option<Capacity> {
    /// More than any cluster has, and few enough to count.
    const MAX_BLOCKS_COUNTED: usize = 1 << 20;
    let subnets = nodes.iter().flat_map(|node| &node.subnets);
    let pool = Subnet::primary(&networks.pods);
    let family = pool.first()?.family();
    let usual = subnets
        .filter(|s| s.host_bits() > 0 && s.family() == family)
        .map(|s| s.prefix())
        .max();
    let prefix = usual.unwrap_or_else(|| fitting_prefix(&pool, nodes.len()));
    let block = Subnet::around(pool[0].first(), prefix)?;
    let taken = Taken::new(cluster, networks, [].into_iter());
    let nodes = taken
        .free_blocks(&pool, prefix)
        .take(MAX_BLOCKS_COUNTED)
        .count() as u128;
    let pods_per_node = source.pods_in(block);
    Some(Capacity {
        prefix,
        nodes,
        pods_per_node,
        pods: nodes * pods_per_node,
    })
}

/// Every range that lies inside another, with each range that holds it.
fn overlaps(nodes: &[NodePreview], cluster: &Cluster, networks: &Networks) -> Vec<String> {
    /// So many nodes on one range would give millions of pairs.
    const MAX_NAMED: usize = 10;
    let mut ranges: Vec<(Subnet, bool, String)> = Vec::new();
    for NodePreview { name, subnets, .. } in nodes {
        let owned = subnets.iter().filter(|subnet| subnet.host_bits() > 0);
        ranges.extend(owned.map(|&subnet| (subnet, true, format!("{subnet} of node {name}"))));
    }
    for node in cluster.nodes.values() {
        for address in member::internal_ips(node).into_iter().flatten() {
            let label = format!("the address {address} of node {}", node.name);
            ranges.push((Subnet::single(address), false, label));
        }
    }
    ranges.extend(
        networks
            .services
            .iter()
            .map(|&s| (s, false, format!("the Service range {s}"))),
    );
    ranges.sort();
    let mut holders: Vec<&(Subnet, bool, String)> = Vec::new();
    let mut found = Vec::new();
    for entry @ (range, is_for_pods, label) in &ranges {
        while holders
            .pop_if(|(holder, ..)| !holder.covers(*range))
            .is_some()
        {}
        let clashes = holders
            .iter()
            .filter(|(_, holds_pods, _)| *holds_pods || *is_for_pods);
        let others = listed(clashes.take(MAX_NAMED).map(|(.., label)| label));
        if !others.is_empty() {
            found.push(format!("{label} overlaps {others}"));
        }
        holders.push(entry);
    }
    found
}

/// None unless every node can have one: a podCIDR cannot be taken back.
fn pod_cidr_commands(lacking: &[&Node], cluster: &Cluster, networks: &Networks) -> Vec<String> {
    let given: Vec<Subnet> = cluster
        .nodes
        .values()
        .flat_map(pod_cidrs)
        .flatten()
        .collect();
    let taken = Taken::new(cluster, networks, given.iter().copied());
    let pools = Family::ALL.map(|family| Subnet::only(family, &networks.pods));
    let mut free: Vec<_> = (pools.iter().filter(|pool| !pool.is_empty()))
        .map(|pool| {
            let usual = Subnet::only(pool[0].family(), &given)
                .into_iter()
                .map(Subnet::prefix)
                .max();
            taken.free_blocks(
                pool,
                usual.unwrap_or_else(|| fitting_prefix(pool, lacking.len())),
            )
        })
        .collect();
    let is_plain = |node: &&&Node| !command_word(&node.name, "").is_empty();
    // A name from a file could hold anything, and these lines get pasted into a shell.
    let commands: Vec<String> = (lacking.iter().filter(is_plain))
        .map_while(|node| {
            let subnets: Vec<Subnet> =
                free.iter_mut().map(Iterator::next).collect::<Option<_>>()?;
            let patch = json!({"spec": {"podCIDR": subnets.first()?, "podCIDRs": subnets}});
            Some(format!("kubectl patch node {} -p '{patch}'", node.name))
        })
        .collect();
    if commands.len() == lacking.len() {
        commands
    } else {
        Vec::new()
    }
}
