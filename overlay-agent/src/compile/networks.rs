//! The cluster's pod and Service ranges.

use crate::model::cluster::Cluster;
use crate::model::config::Addressing;
use crate::model::plan::{Networks, Peer};
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

pub fn resolve(asked: &Addressing, cluster: &Cluster, problems: &mut Vec<Problem>) -> Networks {
    let declared = cluster.declared.clone().unwrap_or_default();
    let calico_pools: Vec<Subnet> = cluster.calico_pools.values().map(|p| p.subnet).collect();
    let (mut pods, mut origins) = [
        (asked.pod_networks.clone(), "--pod-network"),
        (calico_pools, "Calico's IPPools"),
        (declared.pod_networks, &declared.origin),
    ]
    .into_iter()
    .find(|(ranges, _)| !ranges.is_empty())
    .map(|(ranges, origin)| (ranges, vec![origin]))
    .unwrap_or_default();

    const CONFIG_MAP: &str = "ConfigMap overlay-system/overlay";
    let added = cluster.added_networks.values();
    for text in added.flat_map(|list| list.split([',', ' ', '\n', '\r', '\t'])) {
        match text.parse() {
            Ok(range) => {
                pods.push(range);
                origins.push(CONFIG_MAP);
            }
            Err(_) if text.is_empty() => {}
            Err(why) => problems.push(Problem::warning(
                "BadPodNetwork",
                format!("a range in {CONFIG_MAP} is ignored: {why}"),
                "correct its pod-network key",
            )),
        }
    }
    origins.dedup();
    let services = asked
        .service_networks
        .iter()
        .copied()
        .chain(declared.service_networks);
    let networks = Networks {
        pods: Subnet::union(pods),
        origin: match origins.is_empty() {
            true => "the nodes' subnets".to_owned(),
            false => origins.join(" and "),
        },
        services: Subnet::union(services),
    };
    problems.extend(nesting(&networks));
    networks
}

/// Clusters run like this for years, so it is only a warning until a node's subnet collides.
fn nesting(networks: &Networks) -> Option<Problem> {
    let (pods, services) = networks.pods.iter().find_map(|pods| {
        let services = networks
            .services
            .iter()
            .find(|range| range.overlaps(*pods))?;
        Some((pods, services))
    })?;
    Some(Problem::warning(
        "ServiceRangeInPodNetwork",
        format!("the Service range {services} overlaps the pod network {pods}"),
        format!("give no node a subnet inside {services}; overlay's allocator skips it"),
    ))
}

pub fn outside(member: &Peer, networks: &Networks) -> Option<Problem> {
    let ranges = &networks.pods;
    let is_inside = |subnet: Subnet| ranges.iter().any(|range| range.covers(subnet));
    let is_declared = |subnet: Subnet| ranges.iter().any(|range| range.family() == subnet.family());
    let mut subnets = member.subnets.iter();
    let subnet = subnets.find(|&&subnet| is_declared(subnet) && !is_inside(subnet))?;
    Some(Problem::warning(
        "OutsidePodNetwork",
        format!(
            "node {}'s subnet {subnet} is outside the pod network {}; it is routed, but kube-proxy \
             may masquerade its pods",
            member.name,
            listed(ranges)
        ),
        "add a range that holds it to --pod-network and to kube-proxy's clusterCIDR",
    ))
}
