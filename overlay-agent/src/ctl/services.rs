//! `overlayctl services`: each frontend, its backends, and who translates it for this node's pods.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use serde::Serialize;

use super::render::{View, or_dash, table};
use crate::kernel::service_maps::{self, FrontendMaps, Gate, frontend_of};
use crate::model::paths::{PinDir, StateDir};
use crate::model::services::{AddressKind, Frontend, Protocol, Reason, ServiceList};
use crate::model::subnet::listed;
use crate::state::{Stored, lock};

const BACKENDS_SHOWN: usize = 3;

#[derive(Serialize)]
pub struct Services {
    /// Why kube-proxy gets every new flow, if it does.
    reason: Option<Reason>,
    explanation: Option<String>,
    pub(super) frontends: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    /// As `NAMESPACE/NAME`.
    pub service: String,
    pub address: IpAddr,
    pub port: u16,
    protocol: Protocol,
    kind: AddressKind,
    /// Those that a new flow may get.
    backends: Vec<SocketAddr>,
    /// `ebpf` or `kube-proxy`.
    translated_by: &'static str,
    pub reason: Option<Reason>,
    explanation: Option<String>,
}

/// What the programs do with each frontend that they have.
type InMaps = BTreeMap<Frontend, (Vec<SocketAddr>, Option<Reason>)>;

impl Services {
    pub fn read(state: &StateDir) -> Result<Self> {
        let pins = super::saved_status(state)?.pin_dir;
        let list = ServiceList::load(&state.services())?.unwrap_or_default();
        let has_maps = service_maps::are_complete(&pins);
        let paused = match has_maps {
            true if Gate::open(&pins)?.is_open()? => None,
            _ if list.paused.is_some() => list.paused,
            true if lock::is_running(state) => Some(Reason::NotListed),
            true => Some(Reason::AgentDown),
            false => Some(Reason::NoFastPath),
        };
        let in_maps = (has_maps.then(|| read_maps(&pins)).transpose()?).unwrap_or_default();
        let rows = list.frontends.into_iter().map(|row| {
            let (backends, reason) = match (in_maps.get(&row.frontend), row.reason) {
                (Some((backends, unseeded)), _) => (backends.clone(), paused.or(*unseeded)),
                (None, reason) => (row.backends, reason.or(paused).or(Some(Reason::NotListed))),
            };
            Row {
                service: row.service,
                address: row.frontend.address.ip(),
                port: row.frontend.address.port(),
                protocol: row.frontend.protocol,
                kind: row.kind,
                backends,
                translated_by: reason.map_or("ebpf", |_| "kube-proxy"),
                reason,
                explanation: reason.as_ref().map(Reason::to_string),
            }
        });
        let mut frontends = Vec::from_iter(rows);
        frontends.sort_by(|a, b| a.service.cmp(&b.service));
        Ok(Self {
            reason: paused,
            explanation: paused.as_ref().map(Reason::to_string),
            frontends,
        })
    }

    /// Only the Services with this name, as `NAME` or `NAMESPACE/NAME`, or with this address.
    pub fn only(mut self, wanted: &str) -> Result<Self> {
        let address = wanted.parse::<IpAddr>().ok();
        self.frontends.retain(|row| {
            let name = row.service.split_once('/').map(|(_, name)| name);
            row.service == wanted || name == Some(wanted) || address == Some(row.address)
        });
        anyhow::ensure!(
            !self.frontends.is_empty() || self.reason.is_some(),
            "no Service with a ClusterIP has the name or address {wanted:?}; `overlayctl services` lists them"
        );
        Ok(self)
    }
}

fn read_maps(pins: &PinDir) -> Result<InMaps> {
    /// A list may be replaced between the two readings.
    const TRIES: usize = 5;
    let (gate, maps) = (Gate::open(pins)?, FrontendMaps::open(pins)?);
    let mut found = InMaps::new();
    for _ in 0..TRIES {
        let (rows, mut lists, mut is_whole) = (maps.rows()?, maps.lists()?, true);
        for (frontend, row) in
            (rows.into_iter()).filter_map(|(key, row)| Some((frontend_of(key)?, row)))
        {
            let list = (lists.remove(&row.list)).filter(|list| list.len() as u64 == row.count);
            if let Some(list) = list {
                let unseeded = (!gate.is_seeded_after(row.since)?).then_some(Reason::Unseeded);
                let backends = list.into_iter().map(|(_, backend)| backend).collect();
                found.insert(frontend, (backends, unseeded));
            }
            is_whole &= found.contains_key(&frontend);
        }
        if is_whole {
            break;
        }
    }
    Ok(found)
}

impl Row {
    pub fn frontend(&self) -> Frontend {
        Frontend {
            address: SocketAddr::new(self.address, self.port),
            protocol: self.protocol,
        }
    }

    pub fn some_backends(&self) -> String {
        let shown = or_dash(listed(self.backends.iter().take(BACKENDS_SHOWN)));
        match self.backends.len().saturating_sub(BACKENDS_SHOWN) {
            0 => shown,
            more => format!("{shown} and {more} more"),
        }
    }
}

impl View for Services {
    fn text(&self) -> String {
        let rows = self.frontends.iter().map(|row| {
            [
                row.service.clone(),
                row.frontend().to_string(),
                format!("{:?}", row.kind),
                row.some_backends(),
                match row.reason {
                    None => "eBPF".into(),
                    reason if reason == self.reason => "kube-proxy".into(),
                    Some(reason) => format!("kube-proxy: {reason}"),
                },
            ]
        });
        let header = ["SERVICE", "FRONTEND", "KIND", "BACKENDS", "TRANSLATED BY"];
        let paused =
            (self.reason).map(|why| format!("kube-proxy translates every new flow: {why}."));
        let rows = (paused.is_none() || !self.frontends.is_empty()).then(|| table(&header, rows));
        Vec::from_iter(paused.into_iter().chain(rows)).join("\n\n")
    }
}
