//! Chooses what carries pods' packets to each peer, and what this node announces so that flannel's
//! and Calico's nodes go on talking to it. [`super::encryption`] may then put WireGuard in its place.

use std::collections::BTreeMap;

use super::encryption::{self, Keys};
use super::member::Wire;
use crate::model::calico::{self, Pool};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::family::Family;
use crate::model::flannel;
use crate::model::host::Host;
use crate::model::installation::Setting;
use crate::model::node::{self, Node};
use crate::model::plan::{Local, Plan};
use crate::model::subnet::{Subnet, listed};
use crate::model::transport::{Choice, Transport, Transports};
use crate::model::wireguard::{self, Encryption};

/// What this node can talk to, beside VXLAN.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub knows_all_transports: bool,
    pub is_host_gw: bool,
    has_cross_subnet_ipip: bool,
    encryption: Encryption,
}

impl Abilities {
    pub fn of(own: &str, encryption: Encryption, cluster: &Cluster) -> Self {
        let own = cluster.node(own);
        // A cluster that moved before overlay could speak IPIP keeps its tunnels.
        let expects_direct =
            || (cluster.nodes.values()).any(|node| node.runs_calico() || announces_direct(node));
        let is_cross_subnet = |pool: &Pool| pool.uses_ipip && pool.cross_subnet;
        Self {
            knows_all_transports: true,
            is_host_gw: is_host_gw(own, cluster),
            has_cross_subnet_ipip: cluster.calico_pools.values().any(is_cross_subnet)
                && expects_direct(),
            encryption,
        }
    }

    pub fn adjust(self, mut wire: Wire) -> Wire {
        wire.direct_routing |= match wire.source {
            SubnetSource::Calico => self.has_cross_subnet_ipip,
            _ => self.is_host_gw,
        };
        wire.direct_routing &= !self.encryption.is_required();
        wire
    }

    /// The most that any of this node's tunnels adds to a packet.
    pub fn overhead(self, underlay: Family) -> u32 {
        match self.encryption {
            Encryption::Off => underlay.overhead(),
            _ => wireguard::OVERHEAD,
        }
    }
}

fn announces_direct(node: &Node) -> bool {
    node.runs_overlay && node.annotation(node::DIRECT_ROUTING).is_some()
}

/// A node keeps the backend that it has announced. A new one follows most of the others.
fn is_host_gw(own: Option<&Node>, cluster: &Cluster) -> bool {
    if let Some(backend) = own.and_then(Node::flannel_backend) {
        return backend == flannel::HOST_GW;
    }
    let backends = cluster.nodes.values().filter_map(Node::flannel_backend);
    2 * backends
        .clone()
        .filter(|&it| it == flannel::HOST_GW)
        .count()
        > backends.count()
}

/// The pool of a node that still runs Calico, if that has no VXLAN.
pub(super) fn pool_without_vxlan<'a>(
    node: &Node,
    subnets: &[Subnet],
    cluster: &'a Cluster,
) -> Option<(&'a String, &'a Pool)> {
    let mut pools =
        (cluster.calico_pools.iter()).filter(|(_, pool)| node.runs_calico() && !pool.uses_vxlan);
    pools.find(|(_, pool)| subnets.iter().any(|&subnet| pool.subnet.covers(subnet)))
}

#[derive(Default)]
pub struct Chosen {
    pub own: Transports,
    /// By name, but for those that are the default.
    pub peers: BTreeMap<String, Choice>,
}

/// Takes the peers that nothing may carry to out of the plan.
pub fn choose(
    plan: &mut Plan,
    own: &str,
    abilities: Abilities,
    keys: &Keys,
    cluster: &Cluster,
    host: &Host,
) -> Chosen {
    let (Some(local), Some(own)) = (&mut plan.local, cluster.node(own)) else {
        return Chosen::default();
    };
    let mut chosen = Chosen::default();
    let uses_calico = local.subnet_source == SubnetSource::Calico;
    for peer in &mut plan.peers {
        let Some(node) = cluster.node(&peer.name).filter(|node| !node.runs_overlay) else {
            continue;
        };
        let tunnel = if uses_calico && pool_without_vxlan(node, &peer.subnets, cluster).is_some() {
            chosen.own.has_ipip = true;
            Transport::Ipip
        } else if !uses_calico && node.flannel_backend() == Some(flannel::HOST_GW) {
            // It has no device that would answer a probe.
            peer.tunnel_addresses.clear();
            Transport::Direct
        } else {
            continue;
        };
        chosen.peers.insert(
            peer.name.clone(),
            Choice {
                tunnel,
                offer: None,
            },
        );
    }
    if uses_calico {
        // Peers send IPIP until they see that this node has moved.
        chosen.own.has_ipip |= host.device(calico::IPIP_DEVICE).is_some()
            && pool_without_vxlan(own, &local.subnets, cluster)
                .is_some_and(|(_, pool)| pool.uses_ipip);
        keep_ipip_address(local, own);
    } else if abilities.is_host_gw {
        chosen.own.is_host_gw = true;
        (local.annotations).insert(flannel::BACKEND_TYPE.into(), flannel::HOST_GW.into());
    }
    encryption::apply(plan, &mut chosen, own, keys, cluster, host);
    chosen
}

/// If the IPIP device's address were announced as VXLAN's too, Calico would release it on a move back.
fn keep_ipip_address(local: &mut Local, own: &Node) {
    if own.annotation(calico::IPIP_TUNNEL_ADDRESS) == Some(&listed(&local.tunnel_addresses)) {
        local.annotations.remove(calico::TUNNEL_ADDRESS);
    }
}

/// Takes out the peers that have no tunnel and turn out to be on another link.
pub fn drop_unlinked(plan: &mut Plan, chosen: &Chosen) {
    let Some(local) = &plan.local else {
        return;
    };
    plan.peers.retain(|peer| {
        let needs_link = (chosen.peers.get(&peer.name)).is_some_and(|it| it.tunnel == Transport::Direct);
        let is_unlinked = needs_link && local.routed(peer).any(|it| peer.link_for(it.family()).is_none());
        if is_unlinked {
            let (name, nic) = (&peer.name, &local.tunnel().nic.name);
            let problem = Code::NoRouteToPeer.error(
                format!("node {name} runs flannel's host-gw backend, which has no tunnel, but is not on the link of {nic}"),
                format!("run overlay on {name}; or with the NAME of the interface that flannel used, {}", Setting::Iface.fix("NAME")),
            );
            plan.problems.push(problem.of_peer(name));
        }
        !is_unlinked
    });
}
