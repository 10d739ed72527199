//! Calico's IPAM objects and Node annotations.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::subnet::Subnet;

/// With a prefix length.
pub const ADDRESS: &str = "projectcalico.org/IPv4Address";
pub const TUNNEL_ADDRESS: &str = "projectcalico.org/IPv4VXLANTunnelAddr";
pub const TUNNEL_MAC: &str = "projectcalico.org/VXLANTunnelMACAddr";
pub(crate) const IPIP_TUNNEL_ADDRESS: &str = "projectcalico.org/IPv4IPIPTunnelAddr";

pub(crate) const IPIP_DEVICE: &str = "tunl0";
pub const DEVICE: &str = "vxlan.calico";
pub const PORT: u16 = 4789;
/// Any address of a block may be a pod's, so the gateway is outside them all.
pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 1, 1));

/// An IPAMBlock, or a confirmed BlockAffinity.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Block {
    pub subnet: Subnet,
    pub node: Option<String>,
    /// Addresses in use on other nodes, and which.
    pub borrowed: Vec<(IpAddr, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pool {
    pub subnet: Subnet,
    pub uses_ipip: bool,
    pub uses_vxlan: bool,
    /// No tunnel to nodes on the same link.
    pub cross_subnet: bool,
}
