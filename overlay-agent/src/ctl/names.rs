//! Turns addresses into the names that people know, and back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, bail};

use super::far_pods;
use super::pods::Pods;
use crate::model::paths::StateDir;
use crate::model::plan::Peer;
use crate::model::services::{AddressKind, Reason, ServiceList};
use crate::model::status::Status;
use crate::model::subnet::{Subnet, listed};
use crate::state::{Stored, lock};

pub struct Names {
    pub status: Status,
    pub pods: Pods,
    /// The first Service that has each address, as `NAMESPACE/NAME`.
    services: BTreeMap<IpAddr, String>,
    /// Those of each ClusterIP.
    ports: BTreeMap<IpAddr, BTreeSet<u16>>,
    /// Why some Services may be missing here, if so.
    paused: Option<Reason>,
    state: StateDir,
}

impl Names {
    pub fn read(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let pods = Pods::named(&status, state)?;
        let list = ServiceList::load(&state.services()).ok().flatten();
        let paused = list
            .as_ref()
            .map_or(Some(Reason::NotListed), |it| it.paused);
        let (mut services, mut ports) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for row in list.unwrap_or_default().frontends {
            let socket = row.frontend.address;
            services.entry(socket.ip()).or_insert(row.service);
            if row.kind == AddressKind::ClusterIP {
                ports.entry(socket.ip()).or_default().insert(socket.port());
            }
        }
        Ok(Self {
            state: state.clone(),
            status,
            pods,
            services,
            ports,
            paused,
        })
    }

    /// Why this node cannot tell which Services there are, if it cannot.
    pub fn why_services_are_unknown(&self) -> Option<Reason> {
        (self.paused).or_else(|| (!lock::is_running(&self.state)).then_some(Reason::AgentDown))
    }

    /// Fails if the address is known to be no Service's, although `is_in_range` says that it should
    /// be, or if it is a ClusterIP without that port.
    pub fn check_service(
        &self,
        address: IpAddr,
        port: Option<u16>,
        is_in_range: bool,
    ) -> Result<()> {
        match (
            self.services.get(&address),
            self.ports.get(&address).zip(port),
        ) {
            _ if self.why_services_are_unknown().is_some() => Ok(()),
            (None, _) if is_in_range => bail!(
                "{address} is in the Service range, but no Service has it; `kubectl get services -A` lists them"
            ),
            (Some(service), Some((ports, port))) if !ports.contains(&port) => {
                bail!(
                    "the Service {service} has no port {port}; it has {}",
                    listed(ports)
                )
            }
            _ => Ok(()),
        }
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

    /// An address, or each address of a pod on any node or of `svc/NAMESPACE/NAME`, IPv4 first.
    pub fn resolve(&self, text: &str) -> Result<Vec<IpAddr>> {
        if let Ok(address) = text.parse() {
            return Ok(vec![address]);
        }
        if let Some(wanted) = text.strip_prefix("svc/").filter(|rest| rest.contains('/')) {
            let named = self.services.iter().filter(|(_, name)| *name == wanted);
            let addresses = Vec::from_iter(named.map(|(&address, _)| address));
            return match (addresses.is_empty(), self.why_services_are_unknown()) {
                (false, _) => Ok(addresses),
                (true, None) => {
                    bail!("this node knows no Service {wanted:?}; `overlayctl services` lists them")
                }
                (true, Some(why)) => bail!(
                    "this node knows no Service {wanted:?}, and cannot tell whether there is one, as {why}; give its address"
                ),
            };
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
            [] => match text.split_once('/') {
                Some((namespace, name)) => far_pods::addresses_of(&self.state, namespace, name),
                None => bail!(
                    "{text:?} is neither an IP address nor a pod on this node; `overlayctl pods` lists those, and any other is NAMESPACE/NAME"
                ),
            },
            _ => bail!("several pods are named {text:?}; give NAMESPACE/NAME or the address"),
        }
    }
}
