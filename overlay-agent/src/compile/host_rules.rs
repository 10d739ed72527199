//! Gives the whole node to the kernel path while one of the host's own rules applies to packets
//! that the programs would carry. Sparing the other peers would cost every packet a check.

use super::marks::steering_marks;
use crate::model::code::Code;
use crate::model::desired::Desired;
use crate::model::family::Family;
use crate::model::host_rules::{HostRules, IpsecPolicy};
use crate::model::installation::use_kernel_path_here;
use crate::model::problem::Problem;
use crate::model::steering::{Marker, TunnelPacket};
use crate::model::subnet::Subnet;

const EFFECT: &str = "all pod traffic takes the slower kernel path";

/// Tunnel packets that may get a mark which some routing rule goes by.
pub struct Marked<'a> {
    /// `None` while there is no plan.
    pub packet: Option<TunnelPacket>,
    pub mark: u32,
    marker: &'a Marker,
}

/// Only the host's routes can tell which of these go elsewhere for it.
pub fn marked<'a>(desired: &Desired, rules: &'a HostRules) -> Vec<Marked<'a>> {
    let Some(steering) = rules
        .steering
        .as_ref()
        .ok()
        .filter(|found| !found.markers.is_empty())
    else {
        return Vec::new();
    };
    let marks = |family, packet| {
        let marks = steering_marks(steering, family, packet).into_iter();
        marks.map(move |(mark, marker)| Marked {
            packet,
            mark,
            marker,
        })
    };
    let Some(local) = &desired.local else {
        return Family::ALL
            .into_iter()
            .flat_map(|family| marks(family, None))
            .collect();
    };
    let mut found = Vec::new();
    for peer in &desired.peers {
        // Directly routed peers too: a host that steers a peer's address may steer its pods' as well.
        for family in local.pod_families() {
            let end = peer.end_for(family);
            let packet = local
                .tunnel_over(end.underlay())
                .map(|tunnel| TunnelPacket {
                    source: tunnel.nic.address,
                    destination: end.address,
                    port: local.port,
                });
            found.extend(marks(end.underlay(), packet));
        }
    }
    found
}

/// `rerouted` is one of [`marked`] that goes elsewhere, or may.
pub fn obey(desired: &mut Desired, rules: &HostRules, rerouted: Option<&Marked>) {
    if desired.local.is_some() && desired.features.is_empty() {
        return;
    }
    let steering = match &rules.steering {
        Ok(_) => rerouted.map(Marked::problem),
        Err(error) => Some(unreadable("routing rules and output chains", error)),
    };
    let Some(problem) = ipsec(desired, &rules.ipsec).or(steering) else {
        return;
    };
    // With neither a plan nor a problem the agent is starting, and will know in a moment.
    if desired.local.is_some() || !desired.problems.is_empty() {
        desired.problems.push(problem.clone());
    }
    desired.features.clear();
    desired.overruled_by = Some(problem);
}

impl Marked<'_> {
    fn problem(&self) -> Problem {
        let (chain, mark) = (&self.marker.name, self.mark);
        let to = (self.packet).map_or("other nodes".into(), |packet| {
            packet.destination.to_string()
        });
        Code::TunnelRerouted.warning(
            format!("{EFFECT}, because {chain} can give tunnel packets for {to} the mark {mark:#x}, by which `ip rule` routes them elsewhere, and eBPF would bypass that"),
            format!("to accept this, {}; if the chain is not meant for pod traffic, accept the tunnel's UDP port at its top", use_kernel_path_here()),
        )
    }
}

fn unreadable(what: &str, error: &str) -> Problem {
    Code::HostRulesUnreadable.warning(
        format!("{EFFECT}, because the agent cannot read the host's {what}: {error}"),
        "remove that cause; the fast path then returns by itself",
    )
}

fn ipsec(desired: &Desired, policies: &Result<Vec<IpsecPolicy>, String>) -> Option<Problem> {
    let (policy, effect) = match policies {
        Ok(policies) => covering(desired, policies)?,
        Err(error) => return Some(unreadable("IPsec policies", error)),
    };
    Some(Code::IPsecPolicyApplies.warning(
        format!("{EFFECT}, because the host's IPsec policy `{policy}` {effect}, and eBPF would bypass it"),
        format!("to accept this, {}; if the policy is not meant for pod traffic, narrow it (`ip xfrm policy` lists it)", use_kernel_path_here()),
    ))
}

/// Directions, marks and exceptions of higher priority are not weighed: a doubt costs only speed.
fn covering<'a>(
    desired: &Desired,
    policies: &'a [IpsecPolicy],
) -> Option<(&'a IpsecPolicy, &'static str)> {
    let first = policies.first()?;
    let Some(local) = &desired.local else {
        return Some((first, "may cover it"));
    };
    let peers = || desired.peers.iter();
    let own_ends = (local.tunnels.iter()).map(|tunnel| Subnet::single(tunnel.nic.address));
    let other_ends = peers().flat_map(|peer| &peer.ends);
    let tunnels = Pairs::between(own_ends, other_ends.map(|end| Subnet::single(end.address)));
    let own_pods = local.subnets.iter().copied();
    let other_pods = peers().flat_map(|peer| local.routed(peer));
    let pods = Pairs::between(own_pods.clone(), own_pods.chain(other_pods));
    policies.iter().find_map(|policy| {
        if policy.covers_udp_to(local.port) && tunnels.meet(policy) {
            return Some((policy, "covers the tunnel to another node"));
        }
        (pods.meet(policy)).then_some((policy, "covers traffic between pods"))
    })
}

/// The packets between two sets of addresses, either way. Each is sorted, as a host may have a
/// policy for each of thousands of clients.
struct Pairs([Vec<Subnet>; 2]);

impl Pairs {
    fn between(near: impl Iterator<Item = Subnet>, far: impl Iterator<Item = Subnet>) -> Self {
        Self([Subnet::union(near), Subnet::union(far)])
    }

    fn meet(&self, policy: &IpsecPolicy) -> bool {
        let overlaps = |ranges: &[Subnet], wanted: Subnet| {
            let place = ranges.partition_point(|range| range.last() < wanted.first());
            ranges
                .get(place)
                .is_some_and(|range| range.overlaps(wanted))
        };
        let [near, far] = &self.0;
        [(near, far), (far, near)]
            .into_iter()
            .any(|(from, to)| overlaps(from, policy.source) && overlaps(to, policy.destination))
    }
}
