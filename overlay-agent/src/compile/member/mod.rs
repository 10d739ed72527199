//! Reads one Node by itself: its subnets and its tunnel endpoints.

mod from_calico;
mod from_flannel;

use std::net::IpAddr;

use self::from_calico::{calico_mac, calico_member, calico_tunnel_address, check_calico_pools};
use self::from_flannel::announced_ends;
use super::assignment::{Assignment, reserved_range};
use super::transports::Abilities;
use crate::model::calico;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, SubnetSource, Vni};
use crate::model::family::Family;
use crate::model::flannel::{self, BackendData};
use crate::model::footprint::Predecessor;
use crate::model::host::Host;
use crate::model::installation::{self, Setting};
use crate::model::limits;
use crate::model::mac::Mac;
use crate::model::node::{self, Node};
use crate::model::plan::{End, Peer};
use crate::model::problem::{Problem, Severity};
use crate::model::subnet::Subnet;
use crate::model::text::{command_word, is_clipped};

/// What both ends of a tunnel must agree on.
#[derive(Clone, Copy)]
pub struct Wire {
    pub source: SubnetSource,
    pub vni: Vni,
    pub port: u16,
    pub direct_routing: bool,
    pub advertise_external_ip: bool,
}

impl Wire {
    pub fn resolve(
        config: &Config,
        predecessor: Option<Predecessor>,
        source: SubnetSource,
        cluster: &Cluster,
    ) -> Self {
        let chosen = config.tunnel.or(predecessor.unwrap_or_default().tunnel);
        let (vni, port) = match source {
            SubnetSource::Calico => (Vni::CALICO, calico::PORT),
            _ => (Vni::FLANNEL, flannel::PORT),
        };
        Self {
            source,
            vni: chosen.vni.unwrap_or(vni),
            port: chosen.port.unwrap_or(port),
            direct_routing: config.direct_routing
                || match source {
                    SubnetSource::Calico => (cluster.calico_pools.values())
                        .any(|pool| pool.cross_subnet && pool.uses_vxlan),
                    _ => cluster
                        .declared
                        .as_ref()
                        .is_some_and(|declared| declared.direct_routing),
                },
            advertise_external_ip: config.advertise_external_ip,
        }
    }
}

/// This node. Its annotations are ours to rewrite, so a bad one is no problem; a good MAC is kept.
pub fn local(
    node: &Node,
    assignment: &Assignment,
    endpoints: &[IpAddr],
    host: &Host,
) -> Result<Peer, Problem> {
    let subnets = assignment.of(node)?;
    if assignment.source == SubnetSource::Calico {
        let address = calico_tunnel_address(node, host.footprint.tunnel_address);
        let mac = announced_mac(node, assignment.source, Family::V4)
            .unwrap_or_else(|| Mac::for_calico_node(&node.name));
        return Ok(calico_member(
            node,
            subnets,
            End::new(endpoints[0], mac),
            address,
        ));
    }
    let end = |&address: &IpAddr| {
        let kept_mac = announced_mac(node, assignment.source, Family::of(address));
        End::new(
            address,
            kept_mac.unwrap_or_else(|| Mac::for_node(&node.name)),
        )
    };
    let ends = needed_ends(endpoints.iter().map(end).collect(), &subnets);
    Ok(member(node, subnets, ends))
}

/// The usable tunnel MAC that the Node has, if any.
pub fn announced_mac(node: &Node, source: SubnetSource, underlay: Family) -> Option<Mac> {
    if source == SubnetSource::Calico {
        return calico_mac(node).ok();
    }
    let json = node.annotation(flannel::keys(underlay).backend_data);
    BackendData::parse(json.filter(|_| node.has_flannel_annotations())?)
        .ok()?
        .vtep_mac
}

/// An IPv6 endpoint costs every pod 20 bytes of MTU, so a node has one only if it has IPv6 pods or
/// no IPv4 endpoint.
fn needed_ends(mut ends: Vec<End>, subnets: &[Subnet]) -> Vec<End> {
    if !subnets.iter().any(|subnet| subnet.family() == Family::V6) {
        ends.truncate(1);
    }
    ends
}

/// It refuses a node that speaks no VXLAN.
pub fn peer(
    node: &Node,
    assignment: &Assignment,
    wire: Wire,
    cluster: &Cluster,
) -> Result<Peer, Problem> {
    peer_within(Abilities::default(), node, assignment, wire, cluster)
}

pub(super) fn peer_within(
    abilities: Abilities,
    node: &Node,
    assignment: &Assignment,
    wire: Wire,
    cluster: &Cluster,
) -> Result<Peer, Problem> {
    let takes_direct = match node.runs_overlay {
        true => node.annotation(node::DIRECT_ROUTING) == Some("true"),
        false => !node.is_windows,
    };
    Ok(Peer {
        allows_direct: wire.direct_routing && takes_direct,
        ..tunnelled_peer(abilities, node, assignment, wire, cluster)?
    })
}

fn tunnelled_peer(
    abilities: Abilities,
    node: &Node,
    assignment: &Assignment,
    wire: Wire,
    cluster: &Cluster,
) -> Result<Peer, Problem> {
    let name = &node.name;
    if wire.source == SubnetSource::Allocate && (node.runs_flannel() || node.is_windows) {
        return Err(cannot_reach_claims(name));
    }
    let subnets = assignment.of(node)?;
    check_port(node, wire)?;
    if wire.source == SubnetSource::Calico {
        check_calico_pools(node, &subnets, cluster, abilities)?;
        let endpoint = match node.annotation(calico::ADDRESS) {
            Some(cidr) => {
                annotated_address(node, calico::ADDRESS, cidr.split('/').next(), Family::V4)?
            }
            None => internal_ips(node)?[0],
        };
        let (mac, address) = (calico_mac(node)?, calico_tunnel_address(node, None));
        return Ok(calico_member(
            node,
            subnets,
            End::new(endpoint, mac),
            address,
        ));
    }
    let ends = match node.has_flannel_annotations() {
        true => announced_ends(node, wire.vni, abilities)?,
        false if node.is_windows => return Err(not_ready(name)),
        // As its agent will announce them, so that a nodes file needs no annotations.
        false => needed_ends(expected_ends(node, wire)?, &subnets),
    };
    Ok(member(node, subnets, ends))
}

pub fn cannot_reach_claims(name: &str) -> Problem {
    Code::FlannelPeerCannotReachClaims.error(format!(
            "node {name} uses flannel, which routes only to podCIDRs, so it cannot reach the subnets of --subnet-source allocate"
        ),
        format!("run overlay on {name}. If it runs Windows, set podCIDRs as `overlayctl plan` shows, and {}", Setting::SubnetSource.fix("node")),
    )
}

fn member(node: &Node, subnets: Vec<Subnet>, mut ends: Vec<End>) -> Peer {
    ends.shrink_to_fit();
    let mtu = node.annotation(node::MTU).filter(|_| node.runs_overlay);
    let mtu = mtu.and_then(|text| text.parse().ok());
    for end in &mut ends {
        end.mtu = mtu.filter(|&mtu| mtu >= Family::V4.smallest_mtu());
        // flannel's IPv6 device drops packets that have no UDP checksum.
        end.kernel_path = node.runs_flannel() && end.underlay() == Family::V6;
    }
    let first_of = |family| subnets.iter().find(|subnet| subnet.family() == family);
    Peer {
        name: node.name.clone(),
        // Windows has no address on its tunnel.
        tunnel_addresses: (Family::ALL.into_iter().filter(|_| !node.is_windows))
            .filter_map(|family| Some(first_of(family)?.first()))
            .collect(),
        runs_flannel: node.runs_flannel(),
        allows_direct: false,
        subnets,
        ends,
    }
}

/// The node's usable InternalIPs, IPv4 first: at least one.
pub fn internal_ips(node: &Node) -> Result<Vec<IpAddr>, Problem> {
    let mut usable: Vec<IpAddr> = node
        .internal_ips
        .iter()
        .filter_map(|text| unicast(text))
        .collect();
    usable.sort_by_key(IpAddr::is_ipv6);
    if !usable.is_empty() {
        return Ok(usable);
    }
    let has = match node.internal_ips.as_slice() {
        [] => String::new(),
        others => format!(" (it has {:?})", &others[..others.len().min(3)]),
    };
    Err(Code::NoNodeAddress.error(
        format!("node {} has no usable InternalIP{has}", node.name),
        "start its kubelet with --node-ip set to the address that other nodes reach it at",
    ))
}

fn unicast(text: &str) -> Option<IpAddr> {
    let address: IpAddr = text.trim().parse().ok()?;
    reserved_range(Subnet::single(address))
        .is_none()
        .then_some(address)
}

pub(super) fn bad_annotation(node: &Node, key: &str, why: &str) -> Problem {
    let name = &node.name;
    Code::BadAnnotation.error(
        format!("node {name}'s annotation {key} is invalid: {why}"),
        format!(
            "correct it, or remove it with `{}`",
            remove_annotation(name, key)
        ),
    )
}

pub(super) fn remove_annotation(node: &str, key: &str) -> String {
    format!(
        "kubectl annotate node {} {key}-",
        command_word(node, "NODE")
    )
}

/// Values that were too long to keep, on a Node that is routed without them.
pub(super) fn oversized_fields(node: &Node) -> impl Iterator<Item = Problem> {
    let annotations = node.annotations.oversized().map(|key| Problem {
        severity: Severity::Warning,
        ..bad_annotation(
            node,
            key,
            &format!("it is longer than the limit of {}", limits::ANNOTATION),
        )
    });
    let mut others =
        (node.internal_ips.iter().chain(&node.external_ips)).chain([&node.uid, &node.created]);
    let other = others.find(|value| is_clipped(value)).map(|value| {
        Code::BadNode.warning(
            format!(
                "part of node {}'s addresses or metadata is too long, and is ignored: {value}",
                node.name
            ),
            "correct its status.addresses, metadata.uid or metadata.creationTimestamp",
        )
    });
    annotations.chain(other)
}

fn annotated_address(
    node: &Node,
    key: &str,
    text: Option<&str>,
    family: Family,
) -> Result<IpAddr, Problem> {
    let text = text.unwrap_or_default();
    let why = || format!("{text:?} is not a unicast {family} address");
    let address = unicast(text).filter(|&address| family.has(address));
    address.ok_or_else(|| bad_annotation(node, key, &why()))
}

/// An address that the operator may have set on the Node.
pub fn optional_address(node: &Node, key: &str, family: Family) -> Result<Option<IpAddr>, Problem> {
    let text = node.annotation(key).filter(|text| !text.is_empty());
    text.map(|text| annotated_address(node, key, Some(text), family))
        .transpose()
}

/// The address that the Node tells peers to send to, if it is not the NIC's own.
pub fn advertised_address(
    node: &Node,
    family: Family,
    wire: Wire,
) -> Result<Option<IpAddr>, Problem> {
    let keys = flannel::keys(family);
    let mut external = node.external_ips.iter().filter_map(|text| unicast(text));
    let external = external.find(|&address| wire.advertise_external_ip && family.has(address));
    Ok(optional_address(node, keys.overwrite, family)?
        .or(optional_address(node, keys.node_public_ip, family)?)
        .or(external))
}

fn expected_ends(node: &Node, wire: Wire) -> Result<Vec<End>, Problem> {
    let (internal, mac) = (internal_ips(node), Mac::for_node(&node.name));
    let mut ends = Vec::new();
    for family in Family::ALL {
        let own = internal
            .iter()
            .flatten()
            .copied()
            .find(|&address| family.has(address));
        let address = advertised_address(node, family, wire)?.or(own);
        ends.extend(address.map(|address| End::new(address, mac)));
    }
    match internal {
        Err(problem) if ends.is_empty() => Err(problem),
        _ => Ok(ends),
    }
}

fn not_ready(name: &str) -> Problem {
    Code::PeerNotReady.error(format!("the pod network on node {name} is not ready: its backend-data annotation has no VtepMAC yet"),
        format!("wait for flannel to start on {name}; if this lasts, read its log there"),
    )
}

/// flannel on Linux publishes no port; a probe finds that mismatch.
fn check_port(node: &Node, wire: Wire) -> Result<(), Problem> {
    const WINDOWS_PORT: u16 = 4789;
    let published = node.annotation(node::PORT).filter(|_| node.runs_overlay);
    let theirs = match node.is_windows {
        true => Some(WINDOWS_PORT),
        false => published.and_then(|text| text.parse().ok()),
    };
    match theirs.filter(|&theirs| theirs != wire.port) {
        Some(theirs) => Err(mismatch(
            node,
            Code::PortMismatch,
            theirs.into(),
            wire.port.into(),
        )),
        None => Ok(()),
    }
}

fn mismatch(node: &Node, code: Code, theirs: u64, ours: u64) -> Problem {
    let vni = node.annotation(flannel::keys(Family::V4).backend_data);
    let vni = vni
        .and_then(|json| BackendData::parse(json).ok()?.vni)
        .unwrap_or(4096);
    let (setting, flag) = match code {
        Code::VniMismatch => ("VNI", Setting::Vni),
        _ => ("port", Setting::Port),
    };
    code.error(
        format!(
            "node {} uses {setting} {theirs} for VXLAN, and this node uses {ours}, so their pods cannot reach each other",
            node.name
        ),
        match node.is_windows {
            true => format!(
                "Windows nodes cannot change these settings, so {}",
                installation::fix(&[(Setting::Vni, &vni.to_string()), (Setting::Port, "4789")])
            ),
            false => format!(
                "all nodes need the same {setting}; unless a rollout is changing it now, {}",
                // flannel's is the one that the cluster already runs on.
                flag.fix(if node.runs_overlay { ours } else { theirs })
            ),
        },
    )
}
