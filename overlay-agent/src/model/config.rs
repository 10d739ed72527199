//! What the operator asked for.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use overlay_common::abi::MAX_PODS;

use super::family::Family;
use super::paths::Paths;
use super::subnet::Subnet;

#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: String,
    pub addressing: Addressing,
    /// The CNI IPAM plugin that gives out addresses from Calico's blocks.
    pub ipam_plugin: String,
    pub nic: NicChoice,
    /// The addresses that peers send to, if they are not the NIC's; at most one of each family.
    pub public_ips: Vec<IpAddr>,
    /// Whether a Node's ExternalIP is the address that peers send to.
    pub advertise_external_ip: bool,
    /// Whether peers on the same link are reached with no tunnel.
    pub direct_routing: bool,
    /// `None` asks for the fastest that works.
    pub datapath: Option<Datapath>,
    pub tunnel: TunnelChoice,
    pub masquerade: Masquerade,
    /// Whether to add accept rules where iptables drops forwarded packets.
    pub forward_rules: bool,
    pub peer_probes: bool,
    pub paths: Paths,
}

impl Config {
    /// The defaults, for a program that only looks at a node or works on part of it.
    pub(crate) fn with_paths(node_name: String, paths: Paths) -> Self {
        Self {
            node_name,
            addressing: Addressing::default(),
            ipam_plugin: String::new(),
            nic: NicChoice::default(),
            public_ips: Vec::new(),
            advertise_external_ip: false,
            direct_routing: false,
            datapath: None,
            tunnel: TunnelChoice::default(),
            masquerade: Masquerade::RandomPorts,
            forward_rules: true,
            peer_probes: true,
            paths,
        }
    }
}

/// Where pods' addresses come from.
#[derive(Clone, Debug, Default)]
pub struct Addressing {
    /// `None` asks for Calico's blocks where they are in use, else podCIDRs.
    pub source: Option<SubnetSource>,
    pub pod_networks: Vec<Subnet>,
    pub service_networks: Vec<Subnet>,
    /// The size of allocated IPv4 blocks. `None` fits it to the pool.
    pub block_prefix: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SubnetSource {
    Node,
    Allocate,
    Calico,
}

impl SubnetSource {
    /// Where a subnet came from, for people.
    pub fn origin_of(self, subnet: Subnet) -> &'static str {
        match self {
            Self::Node => "podCIDR",
            Self::Allocate => "SubnetClaim",
            Self::Calico if subnet.host_bits() == 0 => "borrowed from a Calico block",
            Self::Calico => "Calico block",
        }
    }

    /// Calico gives out every address of a block. With IPv6 the map of pods is the limit.
    pub fn pods_in(self, subnet: Subnet) -> u128 {
        match self {
            _ if subnet.family() == Family::V6 => subnet.pod_capacity().min(MAX_PODS as u128),
            Self::Calico => subnet.room_for(32),
            _ => subnet.pod_capacity(),
        }
    }
}

impl fmt::Display for SubnetSource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "node",
            Self::Allocate => "allocate",
            Self::Calico => "calico",
        })
    }
}

/// Settings that are left open come from the network that ran before, else from the defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunnelChoice {
    pub vni: Option<Vni>,
    pub port: Option<u16>,
    /// Of the underlay.
    pub mtu: Option<u32>,
}

impl TunnelChoice {
    pub fn or(self, other: Self) -> Self {
        Self {
            vni: self.vni.or(other.vni),
            port: self.port.or(other.port),
            mtu: self.mtu.or(other.mtu),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Masquerade {
    Off,
    /// Keeps source ports where it can.
    SamePorts,
    RandomPorts,
}

/// Ways to name the NIC, tried in this order. With none, it is the one with the Node's InternalIP.
#[derive(Clone, Debug, Default)]
pub struct NicChoice {
    /// Device names, addresses or CIDRs.
    pub names: Vec<String>,
    pub patterns: Vec<Regex>,
    pub can_reach: Option<IpAddr>,
}

impl NicChoice {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.patterns.is_empty() && self.can_reach.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Datapath {
    Tc,
    Xdp,
    Kernel,
}

impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Tc => "tc",
            Self::Xdp => "xdp",
            Self::Kernel => "kernel",
        })
    }
}

/// A VXLAN network identifier (RFC 7348).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vni(u32);

impl Vni {
    pub const FLANNEL: Self = Self(1);
    pub const CALICO: Self = Self(4096);
    pub const MAX: u32 = (1 << 24) - 1;

    pub fn new(number: u64) -> Option<Self> {
        let number = u32::try_from(number).ok()?;
        (1..=Self::MAX).contains(&number).then_some(Self(number))
    }

    pub fn get(self) -> u32 {
        self.0
    }

    /// flannel's name for the device over that underlay, so that either can take over from the
    /// other. flannel cannot use a VNI that makes the name too long.
    pub fn device_name(self, underlay: Family) -> String {
        match (underlay, self.0) {
            (Family::V4, ..10_000_000) => format!("flannel.{self}"),
            (Family::V4, _) => format!("flannel{self}"),
            (Family::V6, ..10_000) => format!("flannel-v6.{self}"),
            (Family::V6, number) => format!("flannel6.{number:x}"),
        }
    }
}

impl FromStr for Vni {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let vni = text.trim().parse().ok().and_then(Self::new);
        vni.ok_or_else(|| {
            format!(
                "{text:?} is not a VNI; give a number from 1 to {}",
                Self::MAX
            )
        })
    }
}

impl fmt::Display for Vni {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
