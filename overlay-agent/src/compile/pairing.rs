//! Restricts each peer to the address families that it shares with this node, and reports the rest.

use super::ownership::duplicate_address;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::family::Family;
use crate::model::plan::{Local, Peer, Plan};
use crate::model::problem::Problem;
use crate::model::subnet::listed;

pub fn restrict_to_shared_families(plan: &mut Plan) {
    let Some(local) = &plan.local else {
        return;
    };
    plan.peers.retain_mut(|peer| {
        let outcome = pair(local, peer);
        let is_reachable = outcome.is_ok();
        let problem = outcome.unwrap_or_else(Some);
        plan.problems
            .extend(problem.map(|problem| problem.of_peer(&peer.name)));
        is_reachable
    });
}

/// Fails if nothing reaches the peer. Otherwise it may return a family that does not.
fn pair(local: &Local, peer: &mut Peer) -> Result<Option<Problem>, Problem> {
    let (name, theirs) = (&peer.name, peer.ends[0].underlay());
    peer.ends
        .retain(|end| local.tunnel_over(end.underlay()).is_some());
    if peer.ends.is_empty() {
        let ours = local.tunnel().underlay();
        return Err(Code::NoCommonUnderlay.error(format!("pods on node {name} are unreachable: its node address is {theirs} only, and this node's is {ours} only"),
            "give both nodes an InternalIP of the same IP family, with the kubelet's --node-ip",
        ));
    }
    let mut own = local.tunnels.iter().map(|tunnel| tunnel.nic.address);
    if let Some(address) = own.find(|&own| peer.ends.iter().any(|end| end.address == own)) {
        return Err(duplicate_address(format!(
            "node {name} has the same address as this node, {address}"
        )));
    }
    // flannel carries each family over that family alone.
    let is_carried =
        |family| !peer.runs_flannel || peer.ends.iter().any(|end| end.underlay() == family);
    let had_ipv6 = peer
        .subnets
        .iter()
        .any(|subnet| subnet.family() == Family::V6);
    peer.subnets.retain(|subnet| is_carried(subnet.family()));
    peer.tunnel_addresses.retain(|&address| {
        is_carried(Family::of(address)) && local.has_pods_in(Family::of(address))
    });

    let lacks = |family: &Family| !peer.subnets.iter().any(|subnet| subnet.family() == *family);
    let missing: Vec<Family> = local.pod_families().filter(lacks).collect();
    // A Calico node gets its first block with its first pod.
    if missing.is_empty() || local.subnet_source == SubnetSource::Calico {
        return Ok(None);
    }
    let missing = listed(missing);
    let (cause, fix) = match had_ipv6 && peer.runs_flannel {
        true => (
            format!("node {name} runs flannel, which needs an {missing} tunnel for {missing} pods"),
            format!(
                "give both nodes an {missing} InternalIP and enable {missing} in flannel, or run overlay on {name}"
            ),
        ),
        false => (
            format!("node {name} has no {missing} pod subnet"),
            format!(
                "drain and delete Node {name}, and restart its kubelet so that it registers again with a podCIDR of each IP family"
            ),
        ),
    };
    match local.pod_families().find(|family| !lacks(family)) {
        Some(other) => Ok(Some(Code::FamilyMissing.warning(
            format!("{cause}, so its pods are reachable over {other} only"),
            fix,
        ))),
        None => {
            Err(Code::FamilyMissing.error(format!("{cause}, so its pods cannot be reached"), fix))
        }
    }
}
