//! A pod's address lease, and what the plugin needs to allocate one.

use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::host::Device;
use super::mac::Mac;
use super::opt_out::OptOuts;
use super::paths::PinDir;
use super::subnet::Subnet;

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

/// Stored in a file that is named after the pod's [`PodAddress`].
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Ipv6Addr>,
}

impl Lease {
    const SHAPED: &str = "shaped";

    /// Each of the pod's addresses.
    pub fn addresses(&self, first: PodAddress) -> impl Iterator<Item = IpAddr> + Clone + use<> {
        let second = self.ipv6.map(IpAddr::V6).filter(|&ipv6| ipv6 != first.0);
        [first.0].into_iter().chain(second)
    }

    /// The alias of the host's veth. It holds what must not be lost with the lease's file.
    pub fn alias(&self) -> String {
        const LONGEST_ID: usize = 180;
        let id: String = self
            .attachment
            .container_id
            .chars()
            .take(LONGEST_ID)
            .collect();
        let mut words = vec![format!("{id}/{}", self.attachment.ifname)];
        words.extend(self.bandwidth_limited.then(|| Self::SHAPED.into()));
        words.extend(self.ipv6.map(|address| address.to_string()));
        words.join(" ")
    }

    pub fn from_alias(alias: &str) -> Option<Self> {
        let (container_id, rest) = alias.split_once('/')?;
        let mut words = rest.split(' ');
        Some(Self {
            attachment: Attachment {
                container_id: container_id.to_owned(),
                ifname: words.next()?.to_owned(),
            },
            bandwidth_limited: words.clone().any(|word| word == Self::SHAPED),
            ipv6: words.find_map(|word| word.parse().ok()),
            ..Self::default()
        })
    }
}

/// A pod's IPv4 address, or its only one. Because the veth is named after it, the
/// kernel itself refuses to give one address to two pods, whatever happens to the lease files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodAddress(pub IpAddr);

impl PodAddress {
    pub fn host_device(self) -> String {
        match self.0 {
            IpAddr::V4(address) => format!("{POD_DEVICE_PREFIX}{:08x}", address.to_bits()),
            // As much as a name has room for.
            IpAddr::V6(address) => {
                format!("{POD_DEVICE_PREFIX}{:012x}", address.to_bits() % (1 << 48))
            }
        }
    }

    /// The pod whose veth this is. Only the alias has the whole of an IPv6 address.
    pub fn of_host_device(device: &Device) -> Option<Self> {
        let digits = device.name.strip_prefix(POD_DEVICE_PREFIX)?;
        let address = match digits.len() {
            8 => u32::from_str_radix(digits, 16).ok()?.to_be_bytes().into(),
            _ => Lease::from_alias(device.alias.as_ref()?)?.ipv6?.into(),
        };
        Some(Self(address)).filter(|address| address.host_device() == device.name)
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
    /// After a reboot the tunnel is gone, so a file from another boot is ignored.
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
