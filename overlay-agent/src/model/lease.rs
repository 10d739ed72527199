//! A pod's hold on an address, and what the plugin needs to give one out.

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::mac::Mac;
use super::opt_out::OptOuts;
use super::paths::PinDir;
use super::subnet::Subnet;
use crate::files::Stored;

pub const POD_DEVICE_PREFIX: &str = "ovl";
/// flannel's name for the CNI network. portmap names its rules after it, so keeping it lets DEL
/// clean up after pods that flannel started.
pub const NETWORK_NAME: &str = "cbr0";

/// How CNI names one interface of one sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub container_id: String,
    pub ifname: String,
}

/// Stored in a file that is named after the address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    #[serde(flatten)]
    pub attachment: Attachment,
    #[serde(default)]
    pub pod_namespace: String,
    #[serde(default)]
    pub pod_name: String,
    /// The bandwidth plugin shapes this pod, with qdiscs that a redirect would skip.
    #[serde(default)]
    pub bandwidth_limited: bool,
    /// The pod's network namespace, as the runtime named it.
    #[serde(default)]
    pub netns: PathBuf,
}

impl Lease {
    const SHAPED: &str = " shaped";

    /// The alias of the host's veth. It holds what must not be lost with the lease's file.
    pub fn alias(&self) -> String {
        const LONGEST_ID: usize = 200;
        let id: String = self
            .attachment
            .container_id
            .chars()
            .take(LONGEST_ID)
            .collect();
        let shaped = if self.bandwidth_limited {
            Self::SHAPED
        } else {
            ""
        };
        format!("{id}/{}{shaped}", self.attachment.ifname)
    }

    pub fn from_alias(alias: &str) -> Option<Self> {
        let (container_id, rest) = alias.split_once('/')?;
        Some(Self {
            attachment: Attachment {
                container_id: container_id.to_owned(),
                ifname: rest.trim_end_matches(Self::SHAPED).to_owned(),
            },
            bandwidth_limited: rest.ends_with(Self::SHAPED),
            ..Self::default()
        })
    }
}

impl Stored for Lease {
    const VERSION: u32 = 1;
}

/// The names that follow from a pod's address. Because the veth is named after the address, the
/// kernel itself refuses to give one address to two pods, whatever happens to the lease files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodAddress(pub IpAddr);

impl PodAddress {
    pub fn host_device(self) -> String {
        format!("{POD_DEVICE_PREFIX}{:08x}", u32::from_be_bytes(self.tail()))
    }

    pub fn from_host_device(name: &str) -> Option<Self> {
        let bits = u32::from_str_radix(name.strip_prefix(POD_DEVICE_PREFIX)?, 16).ok()?;
        Some(Self(bits.to_be_bytes().into())).filter(|address| address.host_device() == name)
    }

    pub fn pod_mac(self) -> Mac {
        self.mac(0x58)
    }

    pub fn host_mac(self) -> Mac {
        self.mac(0x59)
    }

    fn mac(self, side: u8) -> Mac {
        let [a, b, c, d] = self.tail();
        Mac([0x0a, side, a, b, c, d])
    }

    fn tail(self) -> [u8; 4] {
        match self.0 {
            IpAddr::V4(address) => address.octets(),
            IpAddr::V6(address) => (address.to_bits() as u32).to_be_bytes(),
        }
    }
}

/// The agent's instructions to the plugin, saved so that pods start while the agent is down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodSetup {
    /// After a reboot the tunnel is gone, and this file with it counts for nothing.
    pub boot_id: String,
    pub subnets: Vec<Subnet>,
    pub mtu: u32,
    pub pin_dir: PinDir,
    #[serde(default)]
    pub opt_outs: OptOuts,
    /// Whether a running agent will claim another subnet when these are full.
    #[serde(default)]
    pub can_grow: bool,
    /// Gives out the addresses in place of the subnets.
    #[serde(default)]
    pub delegate: Option<Delegate>,
}

/// Another CNI IPAM plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegate {
    pub plugin: String,
    /// The network configuration to pass it.
    pub config: serde_json::Value,
}

impl Stored for PodSetup {
    const VERSION: u32 = 1;
}
