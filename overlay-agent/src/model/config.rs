//! What the operator asked for.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::paths::Paths;
use super::subnet::Subnet;

#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: String,
    pub pod_networks: Vec<Subnet>,
    pub nic: NicChoice,
    /// `None` asks for the fastest that works.
    pub datapath: Option<Datapath>,
    pub vni: Vni,
    pub port: u16,
    pub masquerade: bool,
    pub paths: Paths,
}

/// Ways to name the NIC, tried in this order. With none, it is the one with the Node's InternalIP.
#[derive(Clone, Debug, Default)]
pub struct NicChoice {
    /// Device names, addresses or CIDRs.
    pub names: Vec<String>,
    pub patterns: Vec<Regex>,
    pub can_reach: Option<IpAddr>,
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
    pub const DEFAULT: Self = Self(1);
    const MAX: u32 = (1 << 24) - 1;

    pub fn get(self) -> u32 {
        self.0
    }

    /// flannel's name for the device, so that either can take over from the other. flannel cannot
    /// use an eight-digit VNI, whose name would be too long.
    pub fn device_name(self) -> String {
        match self.0 {
            ..10_000_000 => format!("flannel.{self}"),
            _ => format!("flannel{self}"),
        }
    }
}

impl FromStr for Vni {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(number @ 1..=Self::MAX) => Ok(Self(number)),
            _ => Err(format!(
                "{text:?} is not a VNI; give a number from 1 to {}",
                Self::MAX
            )),
        }
    }
}

impl fmt::Display for Vni {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
