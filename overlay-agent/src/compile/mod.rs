//! Turns the cluster and the host into a plan. There is no I/O here and no way to fail: a bad Node becomes a
//! [`Problem`], and the others still converge.

pub mod allocation;
mod api_problems;
pub mod assignment;
mod capacity;
pub(crate) mod changes;
pub(crate) mod desired;
pub(crate) mod encryption;
pub(crate) mod host_rules;
mod local;
mod marks;
pub mod member;
pub mod networks;
mod nic;
pub(crate) mod other_policies;
mod ownership;
mod pairing;
pub(crate) mod policy;
pub mod preview;
pub mod revision;
pub(crate) mod service_table;
pub(crate) mod services;
#[cfg(test)]
mod tests;
pub(crate) mod transports;
pub mod underlay;

use self::assignment::Assignment;
use self::local::LocalInputs;
use self::member::Wire;
use self::ownership::Owners;
use self::transports::Abilities;
#[cfg(feature = "node")]
pub use crate::compat::compile::{diff, ruleset, tables};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, SubnetSource};
use crate::model::host::Host;
use crate::model::node::Node;
use crate::model::plan::Plan;
use crate::model::problem::Problem;
use crate::model::subnet::listed;

/// For VXLAN and direct routing alone, which is all that a [`Plan`] can describe.
pub fn compile(config: &Config, cluster: &Cluster, host: &Host) -> Plan {
    compile_within(Abilities::default(), config, cluster, host)
}

fn compile_within(abilities: Abilities, config: &Config, cluster: &Cluster, host: &Host) -> Plan {
    let mut plan = Plan {
        problems: cluster.problems.clone(),
        ..Plan::default()
    };
    plan.problems.extend(api_problems::find(cluster));
    if !cluster.is_complete() {
        return plan;
    }
    let assignment = match Assignment::new(config.addressing.source, cluster) {
        Ok(assignment) => assignment,
        Err(problem) => {
            plan.problems.push(problem);
            return plan;
        }
    };
    let networks = networks::resolve(&config.addressing, cluster, &mut plan.problems);
    let source = assignment.source;
    let own = cluster.node(&config.node_name);
    let predecessor = local::predecessor(host, own, source);
    let wire = abilities.adjust(Wire::resolve(config, predecessor, source, cluster));
    let inputs = own
        .ok_or_else(|| node_not_found(&config.node_name, cluster))
        .and_then(|node| LocalInputs::new(config, node, host, wire, abilities, predecessor));
    plan.problems.extend(inputs.as_ref().err().cloned());

    let mut owners = Owners::new(host, &networks, cluster);
    for node in in_conflict_order(cluster) {
        let is_local = node.name == config.node_name;
        let member = match (is_local, &inputs) {
            (false, _) => member::peer_within(abilities, node, &assignment, wire, cluster),
            (true, Ok(inputs)) => assignment
                .await_every_family(node, &networks)
                .and_then(|()| member::local(node, &assignment, &inputs.public_addresses(), host)),
            (true, Err(_)) => continue,
        };
        let mut report = |problem: Problem| {
            plan.problems.push(match is_local {
                true => capacity::explain(problem, &networks, cluster),
                false => problem.of_peer(&node.name),
            });
        };
        let member = match member
            .and_then(|member| owners.admit(member, node.has_announced(), &mut report))
        {
            Ok(member) => member,
            Err(problem) => {
                report(problem);
                continue;
            }
        };
        networks::outside(&member, &networks)
            .into_iter()
            .chain(member::oversized_fields(node))
            .for_each(&mut report);
        match (is_local, &inputs) {
            (true, Ok(_)) if member.tunnel_addresses.is_empty() => plan.needs_tunnel_address = true,
            (true, Ok(inputs)) => {
                let local = inputs.finish(member, networks.clone(), cluster);
                plan.local = local.map_err(report).ok();
            }
            _ => plan.peers.push(member),
        }
    }
    if source == SubnetSource::Node {
        plan.problems
            .extend(capacity::nearly_full(&config.node_name, &networks, cluster));
    }
    pairing::restrict_to_shared_families(&mut plan);
    plan.peers.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    plan.problems.sort();
    plan
}

fn node_not_found(name: &str, cluster: &Cluster) -> Problem {
    const SHOWN: usize = 5;
    let names = cluster.nodes.iter().map(|(name, _)| name);
    let others = match names.clone().count() {
        0 => "the cluster has no Nodes".to_owned(),
        1..=SHOWN => format!("the Nodes are {}", listed(names)),
        _ => format!("the first Nodes are {}", listed(names.take(SHOWN))),
    };
    Code::NodeNotFound.error(
        format!("no Node is named {name:?}; {others}"),
        "set --node-name to this node's name in `kubectl get nodes`, or wait for its kubelet to register",
    )
}

/// The order in which nodes win conflicts, the same on every node. A node that has announced itself
/// may have pods, so it keeps its subnet even against an older Node that is given the same one.
fn in_conflict_order(cluster: &Cluster) -> Vec<&Node> {
    let mut nodes: Vec<&Node> = cluster.nodes.values().collect();
    nodes.sort_by_cached_key(|n| (!n.has_announced(), &n.created));
    nodes
}
