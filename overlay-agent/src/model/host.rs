//! The host's devices and addresses.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::lease::POD_DEVICE_PREFIX;
use super::mac::Mac;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub devices: Vec<Device>,
    /// The device and source address of the route to `--iface-can-reach`.
    pub reach: Option<(u32, IpAddr)>,
}

impl Host {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub alias: Option<String>,
    pub mtu: u32,
    pub is_up: bool,
    pub is_ethernet: bool,
    pub mac: Option<Mac>,
    /// Primary addresses come first.
    pub addresses: Vec<IpNetwork>,
    /// For a veth, the host's number for the namespace of its other end.
    pub peer_netns_id: Option<u32>,
    pub vxlan: Option<VxlanSettings>,
}

impl Device {
    /// Whether a pod network made it, so that pod addresses on it are no conflict.
    pub fn belongs_to_a_pod_network(&self) -> bool {
        let prefixes = [POD_DEVICE_PREFIX, "flannel", "cni0"];
        prefixes.iter().any(|prefix| self.name.starts_with(prefix))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VxlanSettings {
    pub vni: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
    /// The device that it is tied to, if any.
    pub lower: Option<u32>,
    pub learning: bool,
}
