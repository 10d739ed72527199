//! What this node's network should be.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::calico;
use super::config::{Datapath, Masquerade, SubnetSource, Vni};
use super::family::Family;
use super::footprint::Predecessor;
use super::mac::Mac;
use super::opt_out::OptOuts;
use super::problem::Problem;
use super::subnet::Subnet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// `None` while this node cannot take part; `problems` says why, and nothing is applied.
    pub local: Option<Local>,
    /// The other nodes that can be reached, by name.
    pub peers: Vec<Peer>,
    pub problems: Vec<Problem>,
    /// All that is missing is an address for the tunnel device, from the IPAM plugin.
    pub needs_tunnel_address: bool,
}

/// This node's part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Local {
    pub subnet_source: SubnetSource,
    pub subnets: Vec<Subnet>,
    pub networks: Networks,
    pub vni: Vni,
    pub port: u16,
    /// One for each family of the underlay, IPv4 first. Never empty.
    pub tunnels: Vec<Tunnel>,
    /// The sources of the host's packets to remote pods, which bring replies back through the
    /// tunnel. Every tunnel device has them all.
    pub tunnel_addresses: Vec<IpAddr>,
    pub direct_routing: bool,
    /// The Ethernet devices that tunnel packets arrive on.
    pub uplinks: BTreeMap<u32, String>,
    /// Of pods and the VXLAN devices.
    pub mtu: u32,
    /// `None` asks for the fastest that works.
    pub datapath: Option<Datapath>,
    pub masquerade: Masquerade,
    pub opt_outs: OptOuts,
    pub predecessor: Option<Predecessor>,
    /// What to publish on the Node.
    pub annotations: BTreeMap<String, String>,
}

impl Local {
    /// The first, for where only one can be shown.
    pub fn tunnel(&self) -> &Tunnel {
        &self.tunnels[0]
    }

    pub fn tunnel_over(&self, underlay: Family) -> Option<&Tunnel> {
        self.tunnels
            .iter()
            .find(|tunnel| tunnel.underlay() == underlay)
    }

    pub fn tunnel_devices(&self) -> Vec<String> {
        self.tunnels
            .iter()
            .map(|tunnel| tunnel.device.clone())
            .collect()
    }

    pub fn tunnel_address(&self, family: Family) -> Option<IpAddr> {
        self.tunnel_addresses
            .iter()
            .copied()
            .find(|&address| family.has(address))
    }

    pub fn has_pods_in(&self, family: Family) -> bool {
        self.tunnel_address(family).is_some()
    }

    pub fn pod_families(&self) -> impl Iterator<Item = Family> + Clone {
        Family::ALL
            .into_iter()
            .filter(|&family| self.has_pods_in(family))
    }

    pub fn uses_ipv6(&self) -> bool {
        self.has_pods_in(Family::V6) || self.tunnel_over(Family::V6).is_some()
    }

    /// Those of a peer's subnets that this node's pods can use.
    pub fn routed(&self, peer: &Peer) -> impl Iterator<Item = Subnet> {
        peer.subnets
            .iter()
            .copied()
            .filter(|subnet| self.has_pods_in(subnet.family()))
    }

    pub fn pod_capacity(&self) -> u128 {
        let capacity = |family| {
            let subnets = Subnet::only(family, &self.subnets).into_iter();
            subnets
                .map(|subnet| self.subnet_source.pods_in(subnet))
                .sum()
        };
        self.pod_families().map(capacity).min().unwrap_or(0)
    }

    /// The gateway of a pod on this node; `None` if the address is not this node's to use.
    pub fn gateway_of(&self, pod: IpAddr) -> Option<IpAddr> {
        match self.subnet_source {
            // The API may not show the pod's block yet.
            SubnetSource::Calico => Some(calico::GATEWAY).filter(|_| pod.is_ipv4()),
            _ => Subnet::gateway_among(&self.subnets, pod),
        }
    }
}

/// The cluster's ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Networks {
    /// Empty if only the nodes' subnets are known.
    pub pods: Vec<Subnet>,
    /// Where `pods` came from.
    pub origin: String,
    pub services: Vec<Subnet>,
}

/// A VXLAN device, and the underlay that it uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub device: String,
    pub mac: Mac,
    pub nic: Nic,
    /// Where peers send to: the NIC's address, unless there is NAT in front of it.
    pub public_address: IpAddr,
}

impl Tunnel {
    pub fn underlay(&self) -> Family {
        Family::of(self.nic.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub index: u32,
    /// The outer source of tunnel packets.
    pub address: IpAddr,
    pub prefix: u8,
    pub mtu: u32,
    /// Why this device.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    /// A single address is one that the node borrowed from another's Calico block.
    pub subnets: Vec<Subnet>,
    /// Those over an underlay that both nodes have, IPv4 first. Never empty.
    pub ends: Vec<End>,
    /// The addresses of its VXLAN devices, if it has any yet.
    pub tunnel_addresses: Vec<IpAddr>,
    pub runs_flannel: bool,
    /// Whether both nodes accept direct routing on a shared link.
    pub allows_direct: bool,
}

impl Peer {
    /// The end that carries pods of a family: the one of that family, else the other. The peer
    /// chooses the same, and so does flannel.
    pub fn end_for(&self, family: Family) -> &End {
        let same = self.ends.iter().find(|end| family.has(end.address));
        same.unwrap_or(&self.ends[0])
    }

    /// The device by which pods of a family are reached with no tunnel.
    pub fn link_for(&self, family: Family) -> Option<u32> {
        let end = self.end_for(family);
        end.link.filter(|_| family.has(end.address))
    }
}

/// A node's end of the tunnel over one underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub address: IpAddr,
    pub mac: Mac,
    /// The largest inner packet that reaches it, where that is known.
    pub mtu: Option<u32>,
    /// Only the kernel's VXLAN device can send to it.
    pub kernel_path: bool,
    /// With direct routing, the device on the link that it is on.
    pub link: Option<u32>,
}

impl End {
    pub fn new(address: IpAddr, mac: Mac) -> Self {
        Self {
            address,
            mac,
            mtu: None,
            kernel_path: false,
            link: None,
        }
    }

    pub fn underlay(&self) -> Family {
        Family::of(self.address)
    }
}
