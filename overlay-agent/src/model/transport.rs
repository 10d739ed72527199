//! How each other node is reached, and the devices that this takes. The plan's own structs cannot
//! grow, so this stands beside them.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::calico;
use super::family::Family;
use super::health::{Health, PeerHealth};
use super::plan::{Local, Peer};
use super::problem::Problem;
use super::status::Status;
use super::subnet::{Subnet, listed};
use super::wireguard::{self, Encryption, Offer};

/// What carries pods' packets to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Vxlan,
    Direct,
    Ipip,
    Wireguard,
}

impl Transport {
    pub const ALL: [Self; 4] = [Self::Vxlan, Self::Direct, Self::Ipip, Self::Wireguard];

    pub fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "vxlan",
            Self::Direct => "direct",
            Self::Ipip => "ipip",
            Self::Wireguard => "wireguard",
        }
    }
}

/// What compile chose for one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// Where the peer has no link in common with this node. [`Transport::Direct`] if it has no tunnel.
    pub tunnel: Transport,
    /// If both nodes have WireGuard, whether they use it yet or not.
    pub offer: Option<Box<Offer>>,
}

impl Choice {
    pub fn is_encrypted(&self) -> bool {
        self.tunnel == Transport::Wireguard
    }

    pub fn transport(&self, peer: &Peer, family: Family) -> Transport {
        peer.link_for(family)
            .map_or(self.tunnel, |_| Transport::Direct)
    }

    /// One for the whole peer: direct if any of its subnets is reached so.
    pub fn summary(&self, peer: &Peer) -> Transport {
        let is_direct = |subnet: &Subnet| peer.link_for(subnet.family()).is_some();
        match peer.subnets.iter().any(is_direct) {
            true => Transport::Direct,
            false => self.tunnel,
        }
    }
}

/// A peer, with the way to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub peer: Peer,
    pub choice: Choice,
}

impl Remote {
    pub fn transport(&self, family: Family) -> Transport {
        self.choice.transport(&self.peer, family)
    }

    /// For callers that know only VXLAN and direct routing.
    pub fn all_plain(peers: &[Peer]) -> Vec<Arc<Self>> {
        peers.iter().cloned().map(Arc::from).collect()
    }
}

impl Deref for Remote {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}

impl Borrow<Peer> for Arc<Remote> {
    fn borrow(&self) -> &Peer {
        &self.peer
    }
}

impl From<Peer> for Arc<Remote> {
    fn from(peer: Peer) -> Self {
        let choice = Choice::default();
        Self::new(Remote { peer, choice })
    }
}

/// This node's part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Transports {
    pub encryption: Encryption,
    /// Unless that is off.
    pub offer: Option<Offer>,
    /// Whether this node's Node has that key. Until then, a device keeps the one that peers know.
    pub is_key_announced: bool,
    /// The devices are up, so their ports are no other program's.
    pub holds_ports: bool,
    /// Encryption is off, but peers may not know yet. The devices stay as they are.
    pub is_leaving_wireguard: bool,
    /// Some node still runs Calico with an IPIP pool.
    pub has_ipip: bool,
    /// The cluster came from flannel's host-gw backend.
    pub is_host_gw: bool,
    /// Ranges that no packet may leave for, or come from, but by WireGuard.
    pub closed: Vec<Subnet>,
}

impl Transports {
    pub fn has_vxlan(&self) -> bool {
        !self.encryption.is_required()
    }

    pub fn vxlan_devices(&self, local: &Local) -> Vec<String> {
        match self.has_vxlan() {
            true => local.tunnel_devices(),
            false => Vec::new(),
        }
    }

    pub fn wireguard_devices(&self, local: &Local) -> Vec<(Family, &'static str)> {
        let tunnels = local.tunnels.iter().map(|tunnel| tunnel.underlay());
        tunnels
            .filter(|_| self.offer.is_some() || self.is_leaving_wireguard)
            .map(|underlay| (underlay, wireguard::device_name(underlay)))
            .collect()
    }

    /// Those whose packets have no Ethernet header.
    pub fn ip_devices(&self, local: &Local) -> Vec<String> {
        let wireguard = self
            .wireguard_devices(local)
            .into_iter()
            .map(|(_, name)| name);
        let ipip = self.has_ipip.then_some(calico::IPIP_DEVICE);
        wireguard.chain(ipip).map(String::from).collect()
    }

    /// Every tunnel device.
    pub fn devices(&self, local: &Local) -> Vec<String> {
        [self.vxlan_devices(local), self.ip_devices(local)].concat()
    }
}

/// The indexes of the devices that have no Ethernet header, where they exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpDevices {
    /// By underlay.
    pub wireguard: [Option<u32>; 2],
    pub ipip: Option<u32>,
}

/// What `overlayctl`, the probes and the next agent need to know beside the status.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedTransports {
    pub own: Transports,
    /// Those that are not the default.
    pub peers: BTreeMap<String, Choice>,
}

impl SavedTransports {
    pub fn choice(&self, peer: &str) -> &Choice {
        static PLAIN: Choice = Choice {
            tunnel: Transport::Vxlan,
            offer: None,
        };
        self.peers.get(peer).unwrap_or(&PLAIN)
    }

    /// What the probes found, in the order of the peers' names. An error means no pod there is reached.
    pub fn probe_problems(&self, status: &Status, health: &Health) -> Vec<Problem> {
        let problem = |name: &str| {
            let port = status.local.as_ref()?.port;
            self.problem(&health.of(name), name, &status.node, port)
        };
        (status.peers.iter().filter_map(|peer| problem(&peer.name))).collect()
    }

    /// As [`PeerHealth::problem`], in the words of the peer's transport. `port` is VXLAN's.
    pub fn problem(
        &self,
        health: &PeerHealth,
        name: &str,
        own: &str,
        port: u16,
    ) -> Option<Problem> {
        const FIREWALLS: &str = "in the firewalls and security groups on and between both nodes";
        let choice = self.choice(name);
        match (choice.tunnel, choice.offer.as_deref(), self.own.offer) {
            (Transport::Wireguard, Some(theirs), Some(ours)) => {
                let underlay = health.endpoint.map_or(Family::V4, Family::of);
                let mut ports = Vec::from([theirs, &ours].map(|offer| offer.ports.over(underlay)));
                ports.dedup();
                let what = format!("WireGuard's UDP {}", listed(&ports));
                let fix = format!(
                    "allow UDP port {} {FIREWALLS}; `overlayctl doctor` tells whether a key is wrong instead",
                    listed(&ports)
                );
                health.problem_of(name, own, &what, &fix)
            }
            (Transport::Ipip, ..) => {
                let fix = format!(
                    "allow IP protocol 4 {FIREWALLS}, and check that {name} has a route to this node's blocks; `overlayctl plan` shows how Calico gets one without BGP"
                );
                health.problem_of(name, own, "IPIP", &fix)
            }
            _ => health.problem(name, own, port),
        }
    }
}
