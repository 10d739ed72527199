//! The host's devices and addresses.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::family::is_link_local;
use super::footprint::Footprint;
use super::lease::POD_DEVICE_PREFIX;
use super::mac::Mac;
use super::subnet::Subnet;

/// The bridge of the pods that flannel started.
pub const FLANNEL_BRIDGE: &str = "cni0";
/// The alias of our VXLAN device, by which one with an earlier VNI is found.
pub const TUNNEL_ALIAS: &str = "overlay";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub devices: Vec<Device>,
    /// The device and source address of the route to `--iface-can-reach`.
    pub reach: Option<(u32, IpAddr)>,
    pub footprint: Footprint,
}

impl Host {
    /// The networks that the host is attached to, and by which device.
    pub fn underlay(&self) -> Vec<(Subnet, &str)> {
        let devices = self.devices.iter();
        (devices.filter(|device| !device.belongs_to_a_pod_network()))
            .flat_map(|d| d.addresses.iter().map(|&a| (a.into(), d.name.as_str())))
            .collect()
    }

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
    pub has_carrier: bool,
    pub is_ethernet: bool,
    pub mac: Option<Mac>,
    /// Primary addresses come first.
    pub addresses: Vec<IpNetwork>,
    /// For a veth, the host's number for the namespace of its other end.
    pub peer_netns_id: Option<u32>,
    pub vxlan: Option<VxlanSettings>,
}

impl Device {
    pub fn is_our_tunnel(&self) -> bool {
        self.vxlan.is_some() && self.alias.as_deref() == Some(TUNNEL_ALIAS)
    }

    /// Whether a pod network made it, so that pod addresses on it are no conflict.
    pub fn belongs_to_a_pod_network(&self) -> bool {
        let prefixes = [
            POD_DEVICE_PREFIX,
            FLANNEL_BRIDGE,
            "flannel",
            "cali",
            "vxlan.calico",
            "tunl0",
        ];
        self.is_our_tunnel()
            || self.is_gateway_of_one_pod()
            || prefixes.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// The ptp plugin gives the host's end of each veth the gateway's address, and no range.
    fn is_gateway_of_one_pod(&self) -> bool {
        let mut addresses = (self.addresses.iter()).filter(|held| !is_link_local(held.ip()));
        self.name.starts_with("veth")
            && self.peer_netns_id.is_some()
            && addresses.clone().next().is_some()
            && addresses.all(|&held| Subnet::from(held).host_bits() == 0)
    }
}

/// The host's route to a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnderlayRoute {
    /// Several for a multipath route.
    pub devices: Vec<u32>,
    pub mtu: Option<u32>,
    /// It leads through no router.
    pub is_on_link: bool,
}

/// By the peer's address. `None` is no route.
pub type Ways = std::collections::HashMap<IpAddr, Option<UnderlayRoute>>;

/// Its name in release 0.1.0.
pub use self::UnderlayRoute as Way;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VxlanSettings {
    pub vni: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
    /// The device that it is tied to, if any.
    pub lower: Option<u32>,
    pub learning: bool,
    /// Over IPv6: it takes packets with no UDP checksum, as the fast path sends them.
    pub takes_zero_checksums: bool,
}
