//! What this node's network should be.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::config::Vni;
use super::mac::Mac;
use super::problem::Problem;
use super::subnet::Subnet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// `None` while this node cannot take part; `problems` says why, and nothing is applied.
    pub local: Option<Local>,
    /// The other nodes that can be reached, by name.
    pub peers: Vec<Peer>,
    pub problems: Vec<Problem>,
}

/// This node's part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Local {
    pub subnets: Vec<Subnet>,
    /// The ranges that the operator or the cluster declared. Empty if only the nodes' subnets are
    /// known.
    pub pod_networks: Vec<Subnet>,
    pub nic: Nic,
    pub vtep_mac: Mac,
    pub vni: Vni,
    pub port: u16,
    /// Of pods and the VXLAN device.
    pub mtu: u32,
    pub masquerade: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub index: u32,
    /// The outer source of tunnel packets.
    pub address: IpAddr,
    pub mtu: u32,
    pub is_ethernet: bool,
    /// Why this device.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub subnets: Vec<Subnet>,
    pub endpoint: IpAddr,
    pub vtep_mac: Mac,
    /// Whether the node published its tunnel end. If not, it is taken from its InternalIP and name.
    pub announced: bool,
}
