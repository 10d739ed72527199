//! Turns addresses into the names that people know, and back.

use std::net::IpAddr;

use anyhow::{Result, bail};

use super::pods::Pods;
use crate::model::paths::StateDir;
use crate::model::plan::Peer;
use crate::model::status::Status;
use crate::model::subnet::Subnet;

pub struct Names {
    pub status: Status,
    pub pods: Pods,
}

impl Names {
    pub fn read(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let pods = Pods::of(&status, state)?;
        Ok(Self { status, pods })
    }

    /// The peer with the longest prefix that holds `address`.
    pub fn owner(&self, address: IpAddr) -> Option<(&Peer, Subnet)> {
        let all = self
            .status
            .peers
            .iter()
            .flat_map(|peer| peer.subnets.iter().map(move |&s| (peer, s)));
        all.filter(|(_, subnet)| subnet.contains(address))
            .max_by_key(|(_, subnet)| subnet.prefix())
    }

    /// Only this node's pods are known by name.
    pub fn describe(&self, address: IpAddr) -> Option<String> {
        if let Some(pod) = self.pods.find(address) {
            return Some(pod.label()).filter(|label| !label.is_empty());
        }
        if self.is_this_node(address) {
            return Some(format!("node {}", self.status.node));
        }
        let mut peers = self.status.peers.iter();
        match peers.find(|peer| {
            peer.ends.iter().any(|end| end.address == address)
                || peer.tunnel_addresses.contains(&address)
        }) {
            Some(peer) => Some(format!("node {}", peer.name)),
            None => self
                .owner(address)
                .map(|(peer, _)| format!("pod on {}", peer.name)),
        }
    }

    pub fn is_this_node(&self, address: IpAddr) -> bool {
        self.status.local.as_ref().is_some_and(|local| {
            let mut outer = local
                .tunnels
                .iter()
                .flat_map(|tunnel| [tunnel.nic.address, tunnel.public_address]);
            outer.any(|own| own == address)
                || local.tunnel_addresses.contains(&address)
                || local.gateway_of(address) == Some(address)
        })
    }

    /// An address, or each address of a pod, IPv4 first.
    pub fn resolve(&self, text: &str) -> Result<Vec<IpAddr>> {
        if let Ok(address) = text.parse() {
            return Ok(vec![address]);
        }
        let is_named = |label: String| {
            label == text || label.split_once('/').is_some_and(|(_, name)| name == text)
        };
        let matching: Vec<_> = self
            .pods
            .0
            .iter()
            .filter(|pod| is_named(pod.label()))
            .collect();
        match matching[..] {
            [pod] => Ok(pod.addresses.clone()),
            [] => bail!(
                "{text:?} is neither an IP address nor a pod on this node; `overlayctl pods` lists the pods"
            ),
            _ => bail!("several pods are named {text:?}; give NAMESPACE/NAME or the address"),
        }
    }
}
