//! The cluster's pod and Service ranges.

use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::Addressing;
use crate::model::installation::{self, Setting};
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
    for entry in added(cluster) {
        match entry {
            Ok(range) => {
                pods.push(range);
                origins.push(CONFIG_MAP);
            }
            Err(why) => problems.push(Code::BadPodNetwork.warning(format!("a range in {CONFIG_MAP} is ignored: {why}"),
                "correct its pod-network key with `kubectl -n overlay-system edit configmap overlay`",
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
    problems.extend(service_range_overlap(&networks));
    networks
}

/// The entries of the ConfigMap that adds ranges to the pod network.
pub(super) fn added(cluster: &Cluster) -> impl Iterator<Item = Result<Subnet, String>> {
    let lists = cluster.added_networks.values();
    let entries = lists.flat_map(|list| list.split([',', ' ', '\n', '\r', '\t']));
    entries.filter(|text| !text.is_empty()).map(str::parse)
}

/// Clusters run like this for years, so it is only a warning until a node's subnet collides.
fn service_range_overlap(networks: &Networks) -> Option<Problem> {
    let (pods, services) = networks.pods.iter().find_map(|pods| {
        let services = networks
            .services
            .iter()
            .find(|range| range.overlaps(*pods))?;
        Some((pods, services))
    })?;
    Some(Code::ServiceRangeInPodNetwork.warning(format!("the Service range {services} overlaps the pod network {pods}"),
        format!("do not give any node a podCIDR inside {services}; the subnet source allocate avoids that range by itself"),
    ))
}

pub fn outside(member: &Peer, networks: &Networks) -> Option<Problem> {
    let ranges = &networks.pods;
    let is_inside = |subnet: Subnet| ranges.iter().any(|range| range.covers(subnet));
    let is_declared = |subnet: Subnet| ranges.iter().any(|range| range.family() == subnet.family());
    let mut subnets = member.subnets.iter();
    let subnet = subnets.find(|&&subnet| is_declared(subnet) && !is_inside(subnet))?;
    Some(Code::OutsidePodNetwork.warning(format!(
            "node {}'s subnet {subnet} is outside the pod network {}; its pods are reachable, but kube-proxy may masquerade their traffic",
            member.name,
            listed(ranges)
        ),
        format!(
            "add a range that contains it to kube-proxy's clusterCIDR and to the pod network: {}",
            Setting::PodNetwork.fix(installation::ranges(&[ranges, &[*subnet][..]].concat()))
        ),
    ))
}
