//! What this node's network should be.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::calico;
use super::config::{Datapath, Masquerade, SubnetSource, Vni};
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
    pub nic: Nic,
    /// The Ethernet devices that tunnel packets arrive on.
    pub uplinks: BTreeMap<u32, String>,
    /// Where peers send to: the NIC's address, unless there is NAT in front of it.
    pub public_address: IpAddr,
    pub tunnel: Tunnel,
    /// Of pods and the VXLAN device.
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
    pub fn pod_capacity(&self) -> u128 {
        self.subnets
            .iter()
            .map(|&subnet| self.subnet_source.pods_in(subnet))
            .sum()
    }

    /// The gateway of a pod on this node; `None` if the address is not this node's to use.
    pub fn gateway_of(&self, pod: IpAddr) -> Option<IpAddr> {
        match self.subnet_source {
            // The API may not show the pod's block yet.
            SubnetSource::Calico => Some(calico::GATEWAY),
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

/// The VXLAN device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub device: String,
    pub vni: Vni,
    pub port: u16,
    pub mac: Mac,
    /// The source of the host's packets to remote pods, which brings replies back through the
    /// tunnel.
    pub address: IpAddr,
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
    pub endpoint: IpAddr,
    pub vtep_mac: Mac,
    /// The address of its VXLAN device, if it has one yet.
    pub tunnel_address: Option<IpAddr>,
    /// The largest inner packet that reaches it, where that is known.
    pub mtu: Option<u32>,
    /// The route to it leaves by a device that the fast path cannot send through.
    pub kernel_path: bool,
}
