//! Reads one Node by itself: its subnets and its end of the tunnel.

use std::net::IpAddr;

use crate::model::config::Vni;
use crate::model::flannel::{self, BackendData};
use crate::model::mac::Mac;
use crate::model::node::Node;
use crate::model::plan::Peer;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

pub fn is_announced(node: &Node) -> bool {
    node.annotation(flannel::MANAGED) == Some("true")
}

/// This node. Its annotations are ours to rewrite, so a bad one is no problem; a good MAC is kept.
pub fn local(node: &Node, endpoint: IpAddr) -> Result<Peer, Problem> {
    let data = node.annotation(flannel::BACKEND_DATA);
    let kept_mac = data
        .filter(|_| is_announced(node))
        .and_then(|json| BackendData::parse(json).ok()?.vtep_mac);
    Ok(Peer {
        name: node.name.clone(),
        subnets: subnets(node)?,
        endpoint,
        vtep_mac: kept_mac.unwrap_or_else(|| Mac::for_node(&node.name)),
        announced: is_announced(node),
    })
}

pub fn peer(node: &Node, vni: Vni) -> Result<Peer, Problem> {
    let subnets = subnets(node)?;
    let announced = is_announced(node);
    let (endpoint, vtep_mac) = if announced {
        announcement(node, vni)?
    } else {
        (internal_ips(node)?[0], Mac::for_node(&node.name))
    };
    Ok(Peer {
        name: node.name.clone(),
        subnets,
        endpoint,
        vtep_mac,
        announced,
    })
}

/// The node's usable InternalIPs: at least one.
pub fn internal_ips(node: &Node) -> Result<Vec<IpAddr>, Problem> {
    let texts = node.internal_ips.iter();
    let usable: Vec<IpAddr> = texts.filter_map(|text| endpoint(text)).collect();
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

fn endpoint(text: &str) -> Option<IpAddr> {
    let address: IpAddr = text.trim().parse().ok()?;
    let is_usable = address.is_ipv4() && reserved_range(Subnet::single(address)).is_none();
    is_usable.then_some(address)
}

fn announcement(node: &Node, vni: Vni) -> Result<(IpAddr, Mac), Problem> {
    let name = &node.name;
    let text = |key| node.annotation(key).unwrap_or_default();
    let bad = |key: &str, why: String| {
        Problem::error(
            "BadAnnotation",
            format!("node {name}'s annotation {key} is unusable: {why}"),
            format!(
                "run overlay-agent, or flannel with the vxlan backend, on {name} to rewrite it"
            ),
        )
    };
    let backend = text(flannel::BACKEND_TYPE);
    if backend != flannel::VXLAN {
        let why = format!("{backend:?} is not \"vxlan\"");
        return Err(bad(flannel::BACKEND_TYPE, why));
    }
    let address = text(flannel::PUBLIC_IP);
    let endpoint = endpoint(address).ok_or_else(|| {
        let why = format!("{address:?} is not a unicast IPv4 address");
        bad(flannel::PUBLIC_IP, why)
    })?;
    let data = BackendData::parse(text(flannel::BACKEND_DATA))
        .map_err(|why| bad(flannel::BACKEND_DATA, why))?;
    if let Some(theirs) = data.vni.filter(|&theirs| theirs != u64::from(vni.get())) {
        return Err(Problem::error(
            "VniMismatch",
            format!("node {name} uses VNI {theirs}, and this node uses {vni}"),
            "give every node the same --vni",
        ));
    }
    let vtep_mac = data.vtep_mac.ok_or_else(|| {
        Problem::error(
            "PeerNotReady",
            format!("node {name} has published an empty VtepMAC, so its network is not up yet"),
            format!("wait; if it lasts, read flannel's log on {name}"),
        )
    })?;
    Ok((endpoint, vtep_mac))
}

fn subnets(node: &Node) -> Result<Vec<Subnet>, Problem> {
    let name = &node.name;
    if node.pod_cidrs.is_empty() {
        return Err(Problem::error(
            "NoPodCIDR",
            format!("node {name} has no spec.podCIDR, so it has no addresses for pods"),
            "run kube-controller-manager with --allocate-node-cidrs=true and a --cluster-cidr that \
             has room for every node; the agent starts by itself when the range arrives",
        ));
    }
    let bad = |why: String| {
        Problem::error(
            "BadPodCIDR",
            format!("node {name}'s podCIDR is unusable: {why}"),
            replace_pod_cidr(name),
        )
    };
    let mut subnets = Vec::new();
    for text in &node.pod_cidrs {
        let subnet: Subnet = text.parse().map_err(bad)?;
        if subnet.pod_capacity() == 0 {
            return Err(bad(format!("{subnet} has no room for a pod")));
        }
        if let Some(range) = reserved_range(subnet) {
            return Err(bad(format!("{subnet} overlaps the {range} range")));
        }
        subnets.push(subnet);
    }
    subnets.retain(|subnet| subnet.is_ipv4());
    if subnets.is_empty() {
        let all = listed(&node.pod_cidrs);
        return Err(bad(format!("{all} is IPv6, and overlay needs IPv4")));
    }
    subnets.sort_unstable();
    subnets.dedup_by(|later, earlier| earlier.covers(*later));
    Ok(subnets)
}

pub fn replace_pod_cidr(name: &str) -> String {
    format!(
        "a podCIDR cannot be edited: drain and delete Node {name}, and let it register again with \
         a free range"
    )
}

fn reserved_range(subnet: Subnet) -> Option<&'static str> {
    [
        ([0, 0, 0, 0], 8, "unspecified"),
        ([127, 0, 0, 0], 8, "loopback"),
        ([224, 0, 0, 0], 4, "multicast"),
        ([255, 255, 255, 255], 32, "broadcast"),
    ]
    .into_iter()
    .find_map(|(octets, prefix, name)| {
        let range = Subnet::around(octets.into(), prefix)?;
        range.overlaps(subnet).then_some(name)
    })
}
