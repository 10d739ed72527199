//! Turns what is known into a plan. There is no I/O here and no way to fail: a bad Node becomes a
//! [`Problem`], and the others still converge.

pub mod diff;
mod member;
mod nic;
mod ownership;
pub mod ruleset;
pub mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use overlay_common::wire::OVERHEAD_V4;

use self::ownership::Owners;
use crate::model::config::Config;
use crate::model::host::Host;
use crate::model::node::{Cluster, Node};
use crate::model::plan::{Local, Nic, Peer, Plan};
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

/// IPv4 must carry this much in one piece (RFC 791).
const SMALLEST_MTU: u32 = 576;

pub fn compile(config: &Config, cluster: &Cluster, host: &Host) -> Plan {
    let mut plan = Plan {
        problems: cluster.problems.clone(),
        ..Plan::default()
    };
    let Some(nodes) = &cluster.nodes else {
        return plan;
    };
    let nic = own_node(config, nodes).and_then(|node| nic::choose(&config.nic, node, host));
    if let Err(problem) = &nic {
        plan.problems.push(problem.clone());
    }

    let mut owners = Owners::new(host);
    for node in by_seniority(nodes) {
        let is_local = node.name == config.node_name;
        let member = match (is_local, &nic) {
            (false, _) => member::peer(node, config.vni),
            (true, Ok(nic)) => member::local(node, nic.address),
            (true, Err(_)) => continue,
        };
        let mut report = |problem: Problem| {
            plan.problems.push(match is_local {
                true => problem,
                false => problem.of_peer(&node.name),
            });
        };
        let member = match member.and_then(|member| owners.admit(member, &mut report)) {
            Ok(member) => member,
            Err(problem) => {
                report(problem);
                continue;
            }
        };
        outside_pod_network(&member, &config.pod_networks)
            .into_iter()
            .for_each(&mut report);
        match (is_local, &nic) {
            (true, Ok(nic)) => plan.local = local(config, member, nic).map_err(report).ok(),
            _ => plan.peers.push(member),
        }
    }
    plan.peers.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    plan.problems.sort();
    plan
}

fn own_node<'a>(config: &Config, nodes: &'a BTreeMap<String, Node>) -> Result<&'a Node, Problem> {
    const SHOWN: usize = 5;
    nodes.get(&config.node_name).ok_or_else(|| {
        let others = match nodes.len() {
            0 => "there are no Nodes".to_owned(),
            1..=SHOWN => format!("the Nodes are {}", listed(nodes.keys())),
            all => format!("the {all} Nodes begin {}", listed(nodes.keys().take(SHOWN))),
        };
        Problem::error(
            "NodeNotFound",
            format!("no Node is named {:?}; {others}", config.node_name),
            "set --node-name to this node's name, or wait for its kubelet to register",
        )
    })
}

/// The order in which nodes win conflicts, the same on every node. A node that has announced itself
/// may have pods, so it keeps its subnet even against an older Node that is given the same one.
fn by_seniority(nodes: &BTreeMap<String, Node>) -> Vec<&Node> {
    let mut nodes: Vec<&Node> = nodes.values().collect();
    nodes.sort_by_cached_key(|node| (!member::is_announced(node), &node.created));
    nodes
}

fn outside_pod_network(member: &Peer, pod_networks: &[Subnet]) -> Option<Problem> {
    let is_inside = |subnet: Subnet| pod_networks.iter().any(|network| network.covers(subnet));
    let mut subnets = member.subnets.iter();
    let subnet = subnets.find(|&&subnet| !pod_networks.is_empty() && !is_inside(subnet))?;
    Some(Problem::warning(
        "OutsidePodNetwork",
        format!(
            "node {}'s subnet {subnet} is outside the pod network {}; it is routed, but kube-proxy \
             may masquerade its pods",
            member.name,
            listed(pod_networks)
        ),
        "add a range that holds it to --pod-network and to kube-proxy's clusterCIDR",
    ))
}

fn local(config: &Config, member: Peer, nic: &Nic) -> Result<Local, Problem> {
    let overhead = OVERHEAD_V4 as u32;
    // Loopback's MTU is larger than any IP packet.
    let mtu = nic.mtu.min(u16::MAX.into()).saturating_sub(overhead);
    if mtu < SMALLEST_MTU {
        return Err(Problem::error(
            "MtuTooSmall",
            format!("{}'s MTU of {} leaves {mtu} for pods", nic.name, nic.mtu),
            format!("raise it to at least {}", SMALLEST_MTU + overhead),
        ));
    }
    Ok(Local {
        subnets: member.subnets,
        pod_networks: Subnet::union(config.pod_networks.iter().copied()),
        nic: nic.clone(),
        vtep_mac: member.vtep_mac,
        vni: config.vni,
        port: config.port,
        mtu,
        masquerade: config.masquerade,
    })
}
