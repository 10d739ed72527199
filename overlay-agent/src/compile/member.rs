//! Reads one Node by itself: its subnets and its end of the tunnel.

use std::net::IpAddr;

use super::assignment::{Assignment, reserved_range};
use crate::model::calico;
use crate::model::cluster::Cluster;
use crate::model::config::{Config, SubnetSource, Vni};
use crate::model::flannel::{self, BackendData};
use crate::model::footprint::Predecessor;
use crate::model::host::Host;
use crate::model::mac::Mac;
use crate::model::node::{self, Node};
use crate::model::plan::Peer;
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;

/// What both ends of a tunnel must agree on.
#[derive(Clone, Copy)]
pub struct Wire {
    pub source: SubnetSource,
    pub vni: Vni,
    pub port: u16,
}

impl Wire {
    pub fn resolve(
        config: &Config,
        predecessor: Option<Predecessor>,
        source: SubnetSource,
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
        }
    }
}

/// This node. Its annotations are ours to rewrite, so a bad one is no problem; a good MAC is kept.
pub fn local(
    node: &Node,
    assignment: &Assignment,
    endpoint: IpAddr,
    host: &Host,
) -> Result<Peer, Problem> {
    let subnets = assignment.of(node)?;
    if assignment.source == SubnetSource::Calico {
        let address = calico_tunnel_address(node).or(host.footprint.tunnel_address);
        let mac = calico_mac(node).unwrap_or_else(|_| Mac::for_calico_node(&node.name));
        return Ok(calico_member(node, subnets, endpoint, mac, address));
    }
    let kept_mac = (node.annotation(flannel::BACKEND_DATA))
        .filter(|_| node.has_flannel_annotations())
        .and_then(|json| BackendData::parse(json).ok()?.vtep_mac);
    let mac = kept_mac.unwrap_or_else(|| Mac::for_node(&node.name));
    Ok(member(node, subnets, endpoint, mac))
}

pub fn peer(
    node: &Node,
    assignment: &Assignment,
    wire: Wire,
    cluster: &Cluster,
) -> Result<Peer, Problem> {
    let name = &node.name;
    let runs_flannel = node.has_flannel_annotations() && !node.runs_overlay;
    let subnets = assignment.of(node).map_err(|problem| match wire.source {
        SubnetSource::Allocate if runs_flannel || node.is_windows => Problem::error(
            "FlannelPeerCannotReachClaims",
            format!("node {name} uses flannel, which routes by podCIDR alone and cannot reach allocated subnets"),
            format!("run overlay on {name}; for Windows, use podCIDRs, as `overlayctl plan` shows"),
        ),
        _ => problem,
    })?;
    check_port(node, wire)?;
    if wire.source == SubnetSource::Calico {
        check_calico_pools(node, &subnets, cluster)?;
        let endpoint = match node.annotation(calico::ADDRESS) {
            Some(cidr) => annotated_address(node, calico::ADDRESS, cidr.split('/').next())?,
            None => internal_ips(node)?[0],
        };
        let (mac, address) = (calico_mac(node)?, calico_tunnel_address(node));
        return Ok(calico_member(node, subnets, endpoint, mac, address));
    }
    let (endpoint, mac) = match node.has_flannel_annotations() {
        true => announcement(node, wire.vni)?,
        false if node.is_windows => return Err(not_ready(name)),
        // As its agent will announce it, so that a nodes file needs no annotations.
        false => (unannounced_endpoint(node)?, Mac::for_node(name)),
    };
    Ok(member(node, subnets, endpoint, mac))
}

fn member(node: &Node, subnets: Vec<Subnet>, endpoint: IpAddr, vtep_mac: Mac) -> Peer {
    let mtu = node.annotation(node::MTU).filter(|_| node.runs_overlay);
    let mtu = mtu.and_then(|text| text.parse().ok());
    Peer {
        name: node.name.clone(),
        // Windows has no address on its tunnel.
        tunnel_address: subnets
            .first()
            .filter(|_| !node.is_windows)
            .map(|s| s.first()),
        mtu: mtu.filter(|&mtu| mtu >= super::local::SMALLEST_MTU),
        kernel_path: false,
        subnets,
        endpoint,
        vtep_mac,
    }
}

fn calico_member(
    node: &Node,
    mut subnets: Vec<Subnet>,
    endpoint: IpAddr,
    vtep_mac: Mac,
    tunnel_address: Option<IpAddr>,
) -> Peer {
    let is_routed = |address: &IpAddr| subnets.iter().any(|subnet| subnet.contains(*address));
    let unrouted = tunnel_address.filter(|address| !is_routed(address));
    subnets.extend(unrouted.map(Subnet::single));
    Peer {
        tunnel_address,
        ..member(node, subnets, endpoint, vtep_mac)
    }
}

/// The node's usable InternalIPs: at least one.
pub fn internal_ips(node: &Node) -> Result<Vec<IpAddr>, Problem> {
    let usable: Vec<IpAddr> = node
        .internal_ips
        .iter()
        .filter_map(|text| unicast(text))
        .collect();
    if !usable.is_empty() {
        return Ok(usable);
    }
    let has = match node.internal_ips.as_slice() {
        [] => String::new(),
        others => format!(" (it has {others:?})"),
    };
    Err(Problem::error(
        "NoNodeAddress",
        format!("node {} has no usable IPv4 InternalIP{has}", node.name),
        "start its kubelet with --node-ip set to the address that other nodes reach it at",
    ))
}

fn unicast(text: &str) -> Option<IpAddr> {
    let address: IpAddr = text.trim().parse().ok()?;
    let is_usable = address.is_ipv4() && reserved_range(Subnet::single(address)).is_none();
    is_usable.then_some(address)
}

fn bad_annotation(node: &Node, key: &str, why: &str) -> Problem {
    let name = &node.name;
    Problem::error(
        "BadAnnotation",
        format!("node {name}'s annotation {key} is unusable: {why}"),
        format!("correct it, or remove it with `kubectl annotate node {name} {key}-`"),
    )
}

fn annotated_address(node: &Node, key: &str, text: Option<&str>) -> Result<IpAddr, Problem> {
    let text = text.unwrap_or_default();
    let why = || format!("{text:?} is not a unicast IPv4 address");
    unicast(text).ok_or_else(|| bad_annotation(node, key, &why()))
}

/// An address that the operator may have set on the Node.
pub fn optional_address(node: &Node, key: &str) -> Result<Option<IpAddr>, Problem> {
    let text = node.annotation(key).filter(|text| !text.is_empty());
    text.map(|text| annotated_address(node, key, Some(text)))
        .transpose()
}

fn unannounced_endpoint(node: &Node) -> Result<IpAddr, Problem> {
    let overwrite = optional_address(node, flannel::PUBLIC_IP_OVERWRITE)?;
    match overwrite.or(optional_address(node, flannel::NODE_PUBLIC_IP)?) {
        Some(address) => Ok(address),
        None => Ok(internal_ips(node)?[0]),
    }
}

fn announcement(node: &Node, vni: Vni) -> Result<(IpAddr, Mac), Problem> {
    let name = &node.name;
    let text = |key| node.annotation(key).unwrap_or_default();
    let backend = text(flannel::BACKEND_TYPE);
    if backend != flannel::VXLAN {
        return Err(Problem::error(
            "BadAnnotation",
            format!(
                "node {name}'s {} is {backend:?}, not \"vxlan\"",
                flannel::BACKEND_TYPE
            ),
            format!("run overlay, or flannel with the vxlan backend, on {name}"),
        ));
    }
    let endpoint = annotated_address(
        node,
        flannel::PUBLIC_IP,
        node.annotation(flannel::PUBLIC_IP),
    )?;
    let data = BackendData::parse(text(flannel::BACKEND_DATA))
        .map_err(|why| bad_annotation(node, flannel::BACKEND_DATA, &why))?;
    if let Some(theirs) = data.vni.filter(|&theirs| theirs != u64::from(vni.get())) {
        return Err(mismatch(
            node,
            "VniMismatch",
            "VNI",
            theirs,
            vni.get().into(),
        ));
    }
    Ok((endpoint, data.vtep_mac.ok_or_else(|| not_ready(name))?))
}

fn not_ready(name: &str) -> Problem {
    Problem::error(
        "PeerNotReady",
        format!("node {name} has published no VtepMAC yet, so its network is not ready"),
        format!("wait; if it lasts, read flannel's log on {name}"),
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
            "PortMismatch",
            "port",
            theirs.into(),
            wire.port.into(),
        )),
        None => Ok(()),
    }
}

fn mismatch(node: &Node, code: &str, setting: &str, theirs: u64, ours: u64) -> Problem {
    let vni = node.annotation(flannel::BACKEND_DATA);
    let vni = vni
        .and_then(|json| BackendData::parse(json).ok()?.vni)
        .unwrap_or(4096);
    Problem::error(
        code,
        format!(
            "node {} uses {setting} {theirs}, and this node uses {ours}",
            node.name
        ),
        match node.is_windows {
            true => format!("Windows cannot change: give every agent --vni {vni} --port 4789"),
            false => format!("give every node the same --{}", setting.to_lowercase()),
        },
    )
}

fn calico_tunnel_address(node: &Node) -> Option<IpAddr> {
    node.annotation(calico::TUNNEL_ADDRESS).and_then(unicast)
}

fn calico_mac(node: &Node) -> Result<Mac, Problem> {
    let Some(text) = node
        .annotation(calico::TUNNEL_MAC)
        .filter(|text| !text.is_empty())
    else {
        return Ok(Mac::for_calico_node(&node.name));
    };
    let mac = text.parse().ok().filter(|mac: &Mac| mac.is_unicast());
    let why = || format!("{text:?} is not a unicast MAC address");
    mac.ok_or_else(|| bad_annotation(node, calico::TUNNEL_MAC, &why()))
}

/// A node that still runs Calico speaks VXLAN only for pools that ask for it.
fn check_calico_pools(node: &Node, subnets: &[Subnet], cluster: &Cluster) -> Result<(), Problem> {
    let runs_calico = node.annotation(calico::ADDRESS).is_some() && !node.runs_overlay;
    let mut pools = cluster
        .calico_pools
        .iter()
        .filter(|(_, p)| runs_calico && !p.uses_vxlan);
    let Some((name, pool)) = pools.find(|(_, p)| subnets.iter().any(|&s| p.subnet.covers(s)))
    else {
        return Ok(());
    };
    let mode = if pool.uses_ipip { "IPIP" } else { "no tunnel" };
    Err(Problem::error(
        "CalicoPeerWithoutVXLAN",
        format!(
            "node {} is unreachable: it runs Calico, and pool {name} uses {mode}",
            node.name
        ),
        format!(
            "kubectl patch ippool {name} --type=merge -p \
             '{{\"spec\":{{\"ipipMode\":\"Never\",\"vxlanMode\":\"Always\"}}}}', or run overlay there"
        ),
    ))
}
