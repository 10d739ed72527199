//! Which packets were asked for.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;

use super::{Flow, Packet, Selection};
use crate::ctl::names::Names;
use crate::ctl::pods::Pod;

pub struct Ends {
    /// Empty selects all.
    addresses: BTreeSet<IpAddr>,
    port: Option<u16>,
}

impl Ends {
    /// One address of a local pod stands for all that it has.
    pub fn resolve(selection: &Selection, names: &Names) -> Result<Self> {
        let mut addresses = BTreeSet::new();
        for end in &selection.ends {
            for address in names.resolve(end)? {
                addresses.insert(address);
                addresses.extend(names.pods.find(address).iter().flat_map(|it| &it.addresses));
            }
        }
        let port = selection.port;
        Ok(Self { addresses, port })
    }

    pub fn local_pods<'a>(&self, names: &'a Names) -> impl Iterator<Item = &'a Pod> {
        names.pods.0.iter().filter(|pod| self.has_pod(pod))
    }

    /// The addresses that no pod of this node has.
    pub fn others(&self, names: &Names) -> Vec<IpAddr> {
        let all = self.addresses.iter().copied();
        all.filter(|&it| names.pods.find(it).is_none()).collect()
    }

    pub fn has_pod(&self, pod: &Pod) -> bool {
        pod.addresses.iter().any(|it| self.addresses.contains(it))
    }

    pub fn has_address_of(&self, packet: &Packet) -> bool {
        let inner = (packet.flow.iter()).flat_map(|flow| [flow.source, flow.destination]);
        self.addresses.is_empty()
            || (inner.chain(packet.sender)).any(|address| self.addresses.contains(&address))
    }

    pub fn has_port_of(&self, flow: Option<&Flow>) -> bool {
        let has_port = |flow: &Flow| [flow.source_port, flow.destination_port].contains(&self.port);
        self.port.is_none() || flow.is_some_and(has_port)
    }
}
