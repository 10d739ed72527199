//! Decides which peers are reached through WireGuard, and which ranges nothing else may carry.

use std::collections::{BTreeMap, BTreeSet};

use super::member::{bad_annotation, internal_ips};
use super::transports::Chosen;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::family::Family;
use crate::model::flannel;
use crate::model::host::Host;
use crate::model::installation::Setting;
use crate::model::node::Node;
use crate::model::plan::{Local, Peer, Plan};
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;
use crate::model::transport::{Choice, Transport};
use crate::model::wireguard::{self, Announcement, Encryption, Offer, Ports, PublicKey};

/// What is known of WireGuard on this host.
#[derive(Clone, Default)]
pub struct Keys {
    pub encryption: Encryption,
    /// `None` with encryption off, or until this node's Node is known.
    pub own: Option<PublicKey>,
    pub port: Option<u16>,
    /// The peers that have completed a handshake on every device. That proves keys and ports.
    pub proven: BTreeSet<PublicKey>,
    /// The nodes that were reached through WireGuard before. They stay so.
    pub encrypted: BTreeSet<String>,
}

/// The key and ports that a Node announces.
pub fn offer_of(node: &Node, cluster: &Cluster) -> Option<Offer> {
    let announcement = Announcement::of(node, cluster.is_offline);
    announcement.offer(Ports::from(wireguard::PORT)).ok()?
}

pub(super) fn apply(
    plan: &mut Plan,
    chosen: &mut Chosen,
    own: &Node,
    keys: &Keys,
    cluster: &Cluster,
    host: &Host,
) {
    let (mode, announced) = (keys.encryption, offer_of(own, cluster));
    if !mode.is_required() && own.runs_flannel() && announced.is_some() {
        plan.local = None;
        return plan.problems.push(Code::EncryptionRequired.error(
            "flannel encrypts this node's pod traffic, and overlay would send it in clear",
            Setting::Encryption.fix("wireguard"),
        ));
    }
    // Without its key the node is left as it is. The host is read again in a moment.
    plan.local
        .take_if(|_| mode != Encryption::Off && keys.own.is_none());
    let Some(local) = &mut plan.local else {
        return;
    };
    let ports = (keys
        .port
        .map(Ports::from)
        .or(announced.map(|offer| offer.ports)))
    .unwrap_or(Ports::from(wireguard::PORT));
    let offer = keys.own.map(|key| Offer { key, ports });
    let has_device = |underlay| host.device(wireguard::device_name(underlay)).is_some();
    let transports = &mut chosen.own;
    (transports.encryption, transports.offer) = (mode, offer);
    transports.is_key_announced = offer.is_some() && announced.map(|it| it.key) == keys.own;
    transports.is_leaving_wireguard =
        offer.is_none() && announced.is_some() && Family::ALL.into_iter().any(has_device);
    transports.holds_ports = local.tunnels.iter().all(|tunnel| {
        let device = host.device(wireguard::device_name(tunnel.underlay()));
        offer.is_some() && device.is_some_and(|device| device.is_up)
    });
    transports.has_ipip &= !mode.is_required();
    if let Some(offer) = offer {
        announce(local, mode, offer);
    }
    if mode.is_required() {
        transports.closed = closed_networks(local, cluster, host, &mut plan.problems);
        // Some may be outside the pod network.
        (transports.closed).extend(plan.peers.iter().flat_map(|peer| local.routed(peer)));
    }

    let owners = key_owners(keys, own, cluster);
    plan.peers.retain_mut(|peer| {
        let Some(node) = cluster.node(&peer.name) else {
            return true;
        };
        let theirs = Announcement::of(node, cluster.is_offline);
        let is_required = mode.is_required() || theirs.mode.is_required();
        let found = match mode {
            Encryption::Off => Ok(None),
            _ => usable_offer(node, &theirs, ports, &owners),
        };
        let problem = match found {
            Ok(Some(offer)) => {
                let choice = chosen.peers.entry(peer.name.clone()).or_default();
                let is_proven =
                    keys.proven.contains(&offer.key) || keys.encrypted.contains(&peer.name);
                choice.offer = Some(Box::new(offer));
                if is_required || is_proven {
                    encrypt(peer, choice);
                }
                return true;
            }
            Ok(None) if !is_required => return true,
            Ok(None) => mismatch(&peer.name, mode),
            Err(problem) => problem,
        };
        plan.problems.push(problem.of_peer(&peer.name));
        let is_refused = is_required || keys.encrypted.contains(&peer.name);
        if is_refused {
            transports.closed.extend(local.routed(peer));
        }
        !is_refused
    });
    transports.closed = Subnet::union(std::mem::take(&mut transports.closed));
    plan.problems.sort();
}

fn encrypt(peer: &mut Peer, choice: &mut Choice) {
    choice.tunnel = Transport::Wireguard;
    peer.allows_direct = false;
}

/// A node that takes nothing else says so in flannel's words too. Nodes of flannel's wireguard backend
/// then talk to it, and all others leave it alone.
fn announce(local: &mut Local, mode: Encryption, offer: Offer) {
    let mut set = |key: &str, value: String| local.annotations.insert(key.into(), value);
    set(wireguard::OFFER, offer.annotation());
    set(wireguard::MODE, mode.name().into());
    if mode.is_required() && local.subnet_source != SubnetSource::Calico {
        set(flannel::BACKEND_TYPE, wireguard::BACKEND.into());
        for underlay in local.tunnels.iter().map(|tunnel| tunnel.underlay()) {
            set(
                flannel::keys(underlay).backend_data,
                offer.backend_data(underlay),
            );
        }
    }
}

/// Each key's oldest Node. WireGuard knows a peer by its key alone, as when a disk was cloned.
fn key_owners<'a>(
    keys: &Keys,
    own: &'a Node,
    cluster: &'a Cluster,
) -> BTreeMap<PublicKey, &'a str> {
    let mut nodes = Vec::from_iter(cluster.nodes.values().filter(|_| keys.own.is_some()));
    nodes.sort_by_key(|node| &node.created);
    let announced = nodes.into_iter().rev();
    let announced =
        announced.filter_map(|node| Some((offer_of(node, cluster)?.key, node.name.as_str())));
    announced
        .chain(keys.own.map(|key| (key, own.name.as_str())))
        .collect()
}

fn usable_offer(
    node: &Node,
    announcement: &Announcement,
    ports: Ports,
    owners: &BTreeMap<PublicKey, &str>,
) -> Result<Option<Offer>, Problem> {
    let offer =
        (announcement.offer(ports)).map_err(|(key, why)| bad_annotation(node, key, &why))?;
    let name = &node.name;
    match offer.and_then(|offer| owners.get(&offer.key)) {
        Some(owner) if owner != name => Err(Code::DuplicateKey.error(
            format!("nodes {owner} and {name} have the same WireGuard key"),
            "run `overlayctl rotate-key` on both",
        )),
        _ => Ok(offer),
    }
}

fn mismatch(name: &str, own: Encryption) -> Problem {
    let (message, fix) = match own {
        Encryption::Off => (
            "takes pod traffic only through WireGuard, and this node has --encryption off",
            Setting::Encryption.fix("migrate"),
        ),
        _ => (
            "announces no WireGuard key, and no pod traffic goes to it in clear",
            format!(
                "wait for the agent on {name} to start; if it runs without encryption, {}",
                Setting::Encryption.fix(own.name())
            ),
        ),
    };
    Code::EncryptionMismatch.error(format!("node {name} {message}"), fix)
}

/// The pod network covers nodes that this agent has not heard of. A range that holds anything but pods
/// is left open, since closing it could take the host off the network.
fn closed_networks(
    local: &Local,
    cluster: &Cluster,
    host: &Host,
    problems: &mut Vec<Problem>,
) -> Vec<Subnet> {
    let addresses = cluster.nodes.values().flat_map(internal_ips).flatten();
    let others = Vec::from_iter(
        (addresses.map(Subnet::single))
            .chain(host.underlay().into_iter().map(|(network, _)| network))
            .chain(local.networks.services.iter().copied()),
    );
    let mut warn = |cause: String| {
        let fix = Setting::PodNetwork.fix("RANGES");
        let fix = format!("with RANGES that hold all pods and nothing else, {fix}");
        let effect = "a packet for a node that this agent does not know yet would leave in clear";
        problems
            .push(Code::EncryptionIncomplete.warning(format!("{effect}, because {cause}"), fix));
    };
    let mut closed = Vec::new();
    for family in local.pod_families() {
        let ranges = Subnet::only(family, &local.networks.pods);
        if ranges.is_empty() {
            warn(format!("the cluster names no {family} pod network"));
        }
        for range in ranges {
            match others.iter().find(|other| other.overlaps(range)) {
                Some(other) => warn(format!(
                    "the pod network {range} also holds {other}, which is not for pods"
                )),
                None => closed.push(range),
            }
        }
    }
    closed
}
