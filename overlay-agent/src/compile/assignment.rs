//! Which subnets each node has, by the chosen source.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use crate::model::cluster::{Cluster, Failure, Listing};
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::family::Family;
use crate::model::installation::Setting;
use crate::model::node::Node;
use crate::model::plan::Networks;
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;

pub const NO_POD_CIDR: &str = Code::NoPodCIDR.name();
pub const NO_CLAIM: &str = Code::NoSubnetClaim.name();

pub struct Assignment<'a> {
    pub source: SubnetSource,
    /// By node name. Unused for podCIDRs, which the Nodes hold themselves.
    held: BTreeMap<&'a str, Vec<Subnet>>,
}

impl<'a> Assignment<'a> {
    pub fn new(requested: Option<SubnetSource>, cluster: &'a Cluster) -> Result<Self, Problem> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        if matches!(requested, None | Some(SubnetSource::Calico)) {
            for (node, subnet) in calico_subnets(cluster) {
                held.entry(node).or_default().push(subnet);
            }
        }
        // Blocks of nodes that are all gone are what a removed Calico left behind.
        let calico_is_in_use = held.keys().any(|name| cluster.node(name).is_some());
        let source = requested.unwrap_or(match calico_is_in_use {
            true => SubnetSource::Calico,
            false => SubnetSource::Node,
        });
        match source {
            SubnetSource::Node => {}
            SubnetSource::Calico => {
                let fix = format!(
                    "install Calico's CRDs, or {}",
                    Setting::SubnetSource.fix("node")
                );
                require(cluster, &cluster.calico_blocks, "ipamblocks", &fix)?;
            }
            SubnetSource::Allocate => {
                let fix = "apply deploy/overlay.yaml, which has the CRD and the permissions";
                require(cluster, &cluster.claims, "subnetclaims", fix)?;
                for claim in cluster.claims.values().filter(|claim| claim.confirmed) {
                    if cluster
                        .node(&claim.node)
                        .is_some_and(|node| claim.belongs_to(node))
                    {
                        held.entry(&claim.node).or_default().push(claim.subnet);
                    }
                }
            }
        }
        Ok(Self { source, held })
    }

    /// Sorted, and none inside another. Only with Calico can there be none: a node gets its first
    /// block with its first address.
    pub fn of(&self, node: &Node) -> Result<Vec<Subnet>, Problem> {
        let name = &node.name;
        let mut subnets = match self.source {
            SubnetSource::Node => pod_cidrs(node)?,
            _ => self.held.get(name.as_str()).cloned().unwrap_or_default(),
        };
        // Calico's IPv6 pools are not followed.
        subnets
            .retain(|subnet| self.source != SubnetSource::Calico || subnet.family() == Family::V4);
        if let Some((subnet, range)) = subnets.iter().find_map(|&s| Some((s, reserved_range(s)?))) {
            let message = format!("node {name}'s subnet {subnet} overlaps the {range} range");
            return Err(Code::BadPodCIDR.error(message, replace_subnet(name)));
        }
        if subnets.is_empty() && self.source == SubnetSource::Allocate {
            return Err(no_claim(name, "a"));
        }
        subnets.sort_unstable();
        subnets.dedup_by(|later, earlier| earlier.covers(*later));
        Ok(subnets)
    }

    /// A running pod cannot gain an address family, so a new node waits for all of its
    /// first claims.
    pub fn await_every_family(&self, node: &Node, networks: &Networks) -> Result<(), Problem> {
        if self.source != SubnetSource::Allocate || node.runs_overlay {
            return Ok(());
        }
        let held = self.of(node)?;
        let mut families = networks.pods.iter().map(|range| range.family());
        let missing = families.find(|&family| Subnet::only(family, &held).is_empty());
        missing.map_or(Ok(()), |family| {
            Err(no_claim(&node.name, &format!("an {family}")))
        })
    }
}

fn no_claim(name: &str, which: &str) -> Problem {
    Code::NoSubnetClaim.error(
        format!("node {name} has not claimed {which} pod subnet yet"),
        format!("if this lasts, read the log and events of the agent on {name}"),
    )
}

fn require<T>(
    cluster: &Cluster,
    listing: &Listing<T>,
    kind: &str,
    fix: &str,
) -> Result<(), Problem> {
    let (why, fix) = match (&listing.items, &listing.failure) {
        _ if cluster.is_offline => (
            "a nodes file does not contain them",
            "pass --kubeconfig instead of --nodes-file",
        ),
        (None, Some(Failure::Forbidden(why))) => (why.as_str(), fix),
        (None, _) => ("their CRD is not installed", fix),
        _ => return Ok(()),
    };
    let message = format!("the chosen --subnet-source needs to read {kind}, but {why}");
    Err(Code::SubnetSourceUnavailable.error(message, fix))
}

/// Calico routes by blocks. An affinity counts only while its block does not exist yet.
fn calico_subnets(cluster: &Cluster) -> impl Iterator<Item = (&str, Subnet)> {
    let all = cluster
        .calico_affinities
        .values()
        .chain(cluster.calico_blocks.values());
    let blocks: BTreeMap<_, _> = all.map(|block| (block.subnet, block)).collect();
    blocks.into_values().flat_map(|block| {
        let borrowed = block.borrowed.iter();
        let borrowed = borrowed.map(|(address, node)| (node.as_str(), Subnet::single(*address)));
        (block.node.iter().map(|node| (node.as_str(), block.subnet))).chain(borrowed)
    })
}

pub fn pod_cidrs(node: &Node) -> Result<Vec<Subnet>, Problem> {
    let name = &node.name;
    if node.pod_cidrs.is_empty() {
        let message = format!("node {name} has no spec.podCIDR");
        let fix = format!(
            "run `overlayctl plan`, or read the agent's log on {name}, for the cause and the fix"
        );
        return Err(Code::NoPodCIDR.error(message, fix));
    }
    let bad = |why: String| {
        let message = format!("node {name}'s podCIDR is invalid: {why}");
        Code::BadPodCIDR.error(message, replace_subnet(name))
    };
    let mut subnets = Vec::with_capacity(node.pod_cidrs.len());
    for text in &node.pod_cidrs {
        let subnet: Subnet = text.parse().map_err(bad)?;
        if subnet.pod_capacity() == 0 {
            return Err(bad(format!("{subnet} is too small for even one pod")));
        }
        subnets.push(subnet);
    }
    Ok(subnets)
}

pub fn replace_subnet(name: &str) -> String {
    format!(
        "drain and delete Node {name}, and restart its kubelet so that it registers again with a free subnet; a Node's subnet cannot be edited"
    )
}

pub fn reserved_range(subnet: Subnet) -> Option<&'static str> {
    static RANGES: LazyLock<Vec<(IpAddr, IpAddr, &str)>> = LazyLock::new(|| {
        Vec::from_iter(reserved_ranges().map(|(range, name)| (range.first(), range.last(), name)))
    });
    let (first, last) = (subnet.first(), subnet.last());
    RANGES
        .iter()
        .find_map(|&(from, to, name)| (from <= last && first <= to).then_some(name))
}

pub fn reserved_ranges() -> impl Iterator<Item = (Subnet, &'static str)> {
    let v4 = |octets: [u8; 4]| IpAddr::from(octets);
    let v6 = |first, sixth| IpAddr::from([first, 0, 0, 0, 0, sixth, 0, 0_u16]);
    [
        (v4([0, 0, 0, 0]), 8, "unspecified"),
        (v4([127, 0, 0, 0]), 8, "loopback"),
        (v4([224, 0, 0, 0]), 4, "multicast"),
        (v4([255, 255, 255, 255]), 32, "broadcast"),
        (v6(0, 0), 96, "unspecified and loopback"),
        (v6(0, 0xffff), 96, "IPv4-mapped"),
        (v6(0xfe80, 0), 10, "link-local"),
        (v6(0xff00, 0), 8, "multicast"),
    ]
    .into_iter()
    .filter_map(|(first, prefix, name)| Some((Subnet::around(first, prefix)?, name)))
}
