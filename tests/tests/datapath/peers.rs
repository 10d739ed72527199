//! alder's peers, which exist only in its tables.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use overlay_tests::{Family, NIC, NodeSpec};
use serde_json::{Value, json};

use crate::address;
use crate::frames::{Mac, mac_text};

/// Leaves IPv6's smallest MTU inside either tunnel.
pub const NARROW_MTU: usize = 1400;

/// How a peer is reached. Each way has one node over each underlay, with pods of both families.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    OnLink,
    Routed,
    /// The route has a locked MTU of [`NARROW_MTU`].
    Narrow,
    /// The same without the lock, which the kernel honours only for the host's own packets.
    NarrowUnlocked,
    /// No route leads to it.
    CutOff,
    /// The route leads through a device without Ethernet headers.
    BehindVpn,
    /// On the link, and it takes packets with no tunnel.
    Direct,
    /// Behind the router, and it runs flannel.
    Flannel,
}

/// Another node, and its pods of one family.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub way: Way,
    pub underlay: Family,
    pub pods: Family,
}

impl Peer {
    pub fn all(pods: Family) -> impl Iterator<Item = Self> {
        use Way::*;
        let ways = [
            OnLink,
            Routed,
            Narrow,
            NarrowUnlocked,
            CutOff,
            BehindVpn,
            Direct,
            Flannel,
        ];
        (Family::BOTH.into_iter()).flat_map(move |underlay| {
            ways.map(|way| Self {
                way,
                underlay,
                pods,
            })
        })
    }

    pub fn owner_of(pod: IpAddr) -> Option<Self> {
        Self::all(Family::of(pod)).find(|peer| peer.subnet().contains(pod))
    }

    fn number(self) -> u8 {
        self.underlay.pick(2, 18) + self.way as u8
    }

    pub fn address(self) -> IpAddr {
        match self.way {
            Way::Routed | Way::Flannel => address::routed(self.underlay, 10 + self.number()),
            _ => address::on_link(self.underlay, 10 + self.number()),
        }
    }

    pub fn subnet(self) -> IpNetwork {
        address::subnet(self.pods, self.number())
    }

    pub fn pod(self, host: u8) -> IpAddr {
        address::pod(self.pods, self.number(), host)
    }

    /// Whether direct routing serves these pods: a route needs a next hop of their family.
    pub fn is_direct(self) -> bool {
        self.way == Way::Direct && self.pods == self.underlay
    }

    pub fn vtep_mac(self) -> Mac {
        [0x02, 0x7e, 0, 0, 0, self.number()]
    }

    fn next_hop(self) -> IpAddr {
        match self.way {
            Way::Routed | Way::Flannel => address::router(self.underlay),
            _ => self.address(),
        }
    }

    pub fn next_hop_mac(self) -> Mac {
        let is_router = self.next_hop() != self.address();
        [
            0x02,
            0x4e,
            0,
            0,
            0,
            if is_router { 0 } else { self.number() },
        ]
    }

    pub fn to_json(self) -> Value {
        let spec = NodeSpec {
            name: format!("peer{}", self.number()),
            address: self.address(),
            second_address: None,
            pod_cidrs: Family::BOTH
                .map(|pods| Self { pods, ..self }.subnet())
                .into(),
        };
        let mut node = spec.to_json();
        let backend = json!({ "VNI": 1, "VtepMAC": mac_text(self.vtep_mac()) });
        let (data, address) = (self.underlay).pick(
            ("backend-data", "public-ip"),
            ("backend-v6-data", "public-ipv6"),
        );
        node["metadata"]["annotations"] = json!({
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
            format!("flannel.alpha.coreos.com/{data}"): backend.to_string(),
            format!("flannel.alpha.coreos.com/{address}"): self.address(),
            "overlay.internal/direct-routing": (self.way == Way::Direct).to_string(),
        });
        let reason = if self.way == Way::Flannel {
            "FlannelIsUp"
        } else {
            "OverlayIsUp"
        };
        let up = json!({ "type": "NetworkUnavailable", "status": "False", "reason": reason });
        node["status"]["conditions"] = json!([up]);
        node
    }

    /// The commands that make the way to it.
    fn wiring(self) -> String {
        let (address, next_hop) = (self.address(), self.next_hop());
        let route = match self.way {
            Way::OnLink | Way::Direct => format!("{address} dev {NIC}"),
            Way::Routed | Way::Flannel => format!("{address} via {next_hop}"),
            Way::Narrow => format!("{address} dev {NIC} mtu lock {NARROW_MTU}"),
            Way::NarrowUnlocked => format!("{address} dev {NIC} mtu {NARROW_MTU}"),
            Way::CutOff => format!("unreachable {address}"),
            Way::BehindVpn => format!("{address} dev vpn0"),
        };
        let mac = mac_text(self.next_hop_mac());
        format!("route add {route}\nneighbour replace {next_hop} dev {NIC} lladdr {mac}\n")
    }
}

/// The script that gives alder its ways to the peers.
pub fn wiring() -> String {
    let ways: String = Peer::all(Family::V4).map(Peer::wiring).collect();
    format!("echo 'tuntap add vpn0 mode tun\nlink set vpn0 up\n{ways}' | ip -batch -")
}
