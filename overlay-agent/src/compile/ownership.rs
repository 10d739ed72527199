//! Checks each node for conflicts with the host's own networks and the nodes admitted before it.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use super::assignment::replace_subnet;
use super::member::{internal_ips, remove_annotation};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::flannel;
use crate::model::host::Host;
use crate::model::mac::Mac;
use crate::model::plan::{End, Networks, Peer};
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;

pub fn duplicate_address(message: String) -> Problem {
    let fix = "delete the Node that no longer exists, or give each its own address with the kubelet's --node-ip";
    Code::DuplicateNodeAddress.warning(message, fix)
}

pub struct Owners<'a> {
    /// The networks that this host is attached to, and by which device.
    underlay: Vec<(Subnet, &'a str)>,
    services: &'a [Subnet],
    /// Disjoint, and keyed by first address. Borrowed addresses, which nest, are left out.
    subnets: BTreeMap<IpAddr, (Subnet, Rc<str>)>,
    endpoints: BTreeMap<IpAddr, Rc<str>>,
    /// Those outside the pod network. No subnet may hold one, whichever node is older.
    internal_ips: BTreeMap<IpAddr, &'a str>,
    /// Without a declared pod network, the address may be what is wrong. Then only a node that has
    /// no pods yet is refused, which a nodes file cannot tell.
    is_declared: bool,
    macs: HashMap<(Family, Mac), Rc<str>>,
}

impl<'a> Owners<'a> {
    pub fn new(host: &'a Host, networks: &'a Networks, cluster: &'a Cluster) -> Self {
        let pods = &networks.pods;
        let addresses = cluster.nodes.values().flat_map(|node| {
            let addresses = internal_ips(node).into_iter().flatten();
            addresses.map(|address| (address, node.name.as_str()))
        });
        let is_declared = !pods.is_empty();
        let is_outside = |address| {
            (is_declared || !cluster.is_offline)
                && !pods.iter().any(|range| range.contains(address))
        };
        Self {
            underlay: host.underlay(),
            services: &networks.services,
            is_declared,
            internal_ips: addresses
                .filter(|&(address, _)| is_outside(address))
                .collect(),
            subnets: BTreeMap::new(),
            endpoints: BTreeMap::new(),
            macs: HashMap::new(),
        }
    }

    /// Admits the node whole, or not at all.
    pub fn admit(
        &mut self,
        node: Peer,
        may_have_pods: bool,
        mut warn: impl FnMut(Problem),
    ) -> Result<Peer, Problem> {
        for &subnet in &node.subnets {
            self.check_subnet(&node, subnet, self.is_declared || !may_have_pods)?;
        }
        for end in &node.ends {
            self.check_tunnel_end(&node.name, end)?;
        }
        let name: Rc<str> = node.name.as_str().into();
        for end in &node.ends {
            self.macs.insert((end.underlay(), end.mac), name.clone());
            // A replaced machine often comes back under a new name while its old Node lingers.
            if let Some(other) = self.endpoints.insert(end.address, name.clone()) {
                warn(duplicate_address(format!(
                    "nodes {other} and {name} both have the address {}",
                    end.address
                )));
            }
        }
        for &subnet in node.subnets.iter().filter(|subnet| subnet.host_bits() > 0) {
            self.subnets.insert(subnet.first(), (subnet, name.clone()));
        }
        Ok(node)
    }

    fn owner_of(&self, wanted: Subnet) -> Option<&(Subnet, Rc<str>)> {
        let (_, nearest) = self.subnets.range(..=wanted.last()).next_back()?;
        nearest.0.overlaps(wanted).then_some(nearest)
    }

    fn check_subnet(
        &self,
        node: &Peer,
        subnet: Subnet,
        checks_internal_ips: bool,
    ) -> Result<(), Problem> {
        let name = &node.name;
        let refuse = |code: Code, conflict: String| {
            let message = format!("node {name}'s subnet {subnet} {conflict}");
            Err(code.error(message, replace_subnet(name)))
        };
        let mut underlay = self.underlay.iter();
        if let Some((network, device)) = underlay.find(|(network, _)| network.overlaps(subnet)) {
            let conflict = format!(
                "overlaps this host's network {network} on {device}; a route to it would disconnect this host"
            );
            return refuse(Code::SubnetOverlapsHost, conflict);
        }
        if let Some(range) = self.services.iter().find(|range| range.overlaps(subnet)) {
            return refuse(
                Code::SubnetOverlapsServices,
                format!("overlaps the Service range {range}"),
            );
        }
        if let Some((theirs, owner)) = self.owner_of(subnet).filter(|_| subnet.host_bits() > 0) {
            return refuse(
                Code::SubnetOverlap,
                format!("overlaps {theirs} of node {owner}"),
            );
        }
        let range = subnet.first()..=subnet.last();
        let own = node.ends.iter().map(|end| (&end.address, name.as_str()));
        let mut inside = (own.filter(|(address, _)| range.contains(*address)))
            .chain(
                self.endpoints
                    .range(range.clone())
                    .map(|(address, owner)| (address, &**owner)),
            )
            .chain(
                self.internal_ips
                    .range(range.clone())
                    .filter(|_| checks_internal_ips)
                    .map(|(address, owner)| (address, *owner)),
            );
        match inside.next() {
            Some((address, owner)) => {
                let conflict = format!("contains {address}, the address of node {owner}");
                refuse(Code::SubnetOverlapsHost, conflict)
            }
            None => Ok(()),
        }
    }

    fn check_tunnel_end(&self, name: &str, end: &End) -> Result<(), Problem> {
        let (endpoint, vtep_mac) = (&end.address, &end.mac);
        if let Some((subnet, owner)) = self.owner_of(Subnet::single(*endpoint)) {
            return Err(Code::NodeAddressInPodNetwork.error(format!("node {name}'s address {endpoint} is inside the pod subnet {subnet} of node {owner}"),
                format!("give {name} an address outside the pod network"),
            ));
        }
        match self.macs.get(&(end.underlay(), *vtep_mac)) {
            Some(owner) => Err(Code::DuplicateVtepMAC.error(
                format!("nodes {owner} and {name} both have the tunnel MAC {vtep_mac}"),
                remove_annotation(name, flannel::keys(end.underlay()).backend_data),
            )),
            None => Ok(()),
        }
    }
}
