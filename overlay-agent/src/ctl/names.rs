//! Turns addresses into the names that people know, and back.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};

use super::pods::Pods;
use crate::model::paths::StateDir;
use crate::model::plan::Peer;
use crate::model::services::ServiceList;
use crate::model::status::Status;
use crate::model::subnet::Subnet;
use crate::state::Stored;

pub struct Names {
    pub status: Status,
    pub pods: Pods,
    /// The first Service that has each address, as `NAMESPACE/NAME`.
    services: BTreeMap<IpAddr, String>,
}

impl Names {
    pub fn read(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let pods = Pods::of(&status, state)?;
        let list = ServiceList::load(&state.services()).ok().flatten();
        let frontends = list.unwrap_or_default().frontends.into_iter().rev();
        let services = (frontends.map(|row| (row.frontend.address.ip(), row.service))).collect();
        Ok(Self {
            status,
            pods,
            services,
        })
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
            None => (self
                .owner(address)
                .map(|(peer, _)| format!("pod on {}", peer.name)))
            .or_else(|| Some(format!("Service {}", self.services.get(&address)?))),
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

    /// An address, or each address of a pod or of `svc/NAMESPACE/NAME`, IPv4 first.
    pub fn resolve(&self, text: &str) -> Result<Vec<IpAddr>> {
        if let Ok(address) = text.parse() {
            return Ok(vec![address]);
        }
        if let Some(wanted) = text.strip_prefix("svc/").filter(|rest| rest.contains('/')) {
            let named = self.services.iter().filter(|(_, name)| *name == wanted);
            let addresses = Vec::from_iter(named.map(|(&address, _)| address));
            ensure!(
                !addresses.is_empty(),
                "this node knows no Service {wanted:?}; `overlayctl services` lists them"
            );
            return Ok(addresses);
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
