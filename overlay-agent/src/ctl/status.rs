//! `overlayctl status`: this node, its problems, and its packet counters.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Serialize;

use super::counters::{self, Meaning};
use super::render::{View, problem_text, table};
use crate::kernel::hooks::{Hook, Role};
use crate::kernel::maps::Tables;
use crate::model::code::Code;
use crate::model::config::{Datapath, SubnetSource, Vni};
use crate::model::options::SavedSettings;
use crate::model::paths::{PinDir, StateDir};
use crate::model::plan::Local;
use crate::model::policy::mode::{Mode, SavedPolicy};
use crate::model::problem::{Problem, Severity};
use crate::model::services::ServiceMode;
use crate::model::subnet::{Subnet, listed};
use crate::model::transport::SavedTransports;
use crate::model::wireguard::{self, Encryption, PublicKey};
use crate::state::lock;

const PEER_PROBLEMS_SHOWN: usize = 10;

#[derive(Serialize)]
pub struct NodeStatus {
    node: String,
    pub ready: bool,
    agent_running: bool,
    agent_version: String,
    datapath: Option<Datapath>,
    /// `tcx` or `clsact`.
    attachment: Option<&'static str>,
    subnet_source: Option<SubnetSource>,
    subnets: Vec<Subnet>,
    pod_network: Vec<Subnet>,
    #[serde(flatten)]
    tunnel: Option<Tunnel>,
    services: ServiceMode,
    /// `None` while it is not decided.
    network_policy: Option<Mode>,
    encryption: Encryption,
    wireguard: Option<WireGuard>,
    peers: usize,
    /// Those that do not answer this node's probes through the tunnel.
    unreachable_peers: usize,
    /// The first few findings of the probes, errors first.
    peer_problems: Vec<Problem>,
    pods: usize,
    pod_capacity: u128,
    /// While the API does not answer: how long ago it last confirmed the table in use.
    table_age_seconds: Option<u64>,
    repairs: u64,
    problems: Vec<Problem>,
    counters: BTreeMap<&'static str, Counter>,
}

#[derive(Serialize)]
struct Tunnel {
    interface: String,
    interface_reason: String,
    /// The first of `endpoints`.
    endpoint: IpAddr,
    /// The outer source in each family of the underlay.
    endpoints: Vec<IpAddr>,
    /// Where peers send to. They differ from `endpoints` behind NAT.
    advertised: Vec<IpAddr>,
    direct_routing: bool,
    vni: Vni,
    port: u16,
    mtu: u32,
}

#[derive(Serialize)]
struct WireGuard {
    public_key: PublicKey,
    /// Over each underlay.
    listens_on: Vec<SocketAddr>,
    encrypted_peers: usize,
    /// What this node's entry in a nodes file needs.
    annotations: BTreeMap<String, String>,
}

impl WireGuard {
    fn of(local: &Local, saved: &SavedTransports) -> Option<Self> {
        let offer = saved.own.offer?;
        let mut annotations = local.annotations.clone();
        annotations.retain(|key, _| key == wireguard::OFFER || key == wireguard::MODE);
        let sockets = (local.tunnels.iter())
            .map(|tunnel| SocketAddr::new(tunnel.nic.address, offer.ports.over(tunnel.underlay())));
        Some(Self {
            public_key: offer.key,
            listens_on: sockets.collect(),
            encrypted_peers: saved.peers.values().filter(|it| it.is_encrypted()).count(),
            annotations,
        })
    }
}

#[derive(Serialize)]
pub(super) struct Counter {
    action: &'static str,
    pub packets: u64,
    pub bytes: u64,
}

impl NodeStatus {
    pub fn read(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let agent_running = lock::is_running(state);
        let (local, transports) = (status.local.as_ref(), SavedTransports::read(state));
        let mut peer_problems = transports.probe_problems(&status, &super::saved_health(state));
        let is_unreachable = |problem: &&Problem| problem.severity == Severity::Error;
        let unreachable_peers = peer_problems.iter().filter(is_unreachable).count();
        peer_problems.sort_by_key(|problem| problem.severity);
        peer_problems.truncate(PEER_PROBLEMS_SHOWN);
        Ok(Self {
            ready: agent_running && status.is_ready(),
            agent_running,
            datapath: status.datapath,
            attachment: Hook::pinned(&status.pin_dir)
                .unwrap_or_default()
                .iter()
                .find(|hook| hook.role == Role::Wire)
                .map(|hook| {
                    if hook.is_classic(&status.pin_dir) {
                        "clsact"
                    } else {
                        "tcx"
                    }
                }),
            subnet_source: local.map(|local| local.subnet_source),
            pod_network: local
                .map(|local| local.networks.pods.clone())
                .unwrap_or_default(),
            pod_capacity: local.map_or(0, |local| local.pod_capacity()),
            table_age_seconds: crate::state::age(&state.cluster())
                .filter(|_| {
                    status
                        .problems
                        .iter()
                        .any(|problem| problem.code == Code::ApiUnavailable.name())
                })
                .map(|age| age.as_secs()),
            repairs: status
                .last_repair
                .as_ref()
                .map_or(0, |repair| repair.number),
            subnets: local.map(|local| local.subnets.clone()).unwrap_or_default(),
            tunnel: local.map(|local| Tunnel {
                interface: local.tunnel().nic.name.clone(),
                interface_reason: local.tunnel().nic.reason.clone(),
                endpoint: local.tunnel().nic.address,
                endpoints: local
                    .tunnels
                    .iter()
                    .map(|tunnel| tunnel.nic.address)
                    .collect(),
                advertised: local
                    .tunnels
                    .iter()
                    .map(|tunnel| tunnel.public_address)
                    .collect(),
                direct_routing: local.direct_routing,
                vni: local.vni,
                port: local.port,
                mtu: local.mtu,
            }),
            services: SavedSettings::read(state).options.services,
            network_policy: SavedPolicy::read(state).and_then(|saved| saved.mode),
            encryption: transports.own.encryption,
            wireguard: local.and_then(|local| WireGuard::of(local, &transports)),
            peers: status.peers.len(),
            unreachable_peers,
            peer_problems,
            pods: super::pods::Pods::of(&status, state)?.0.len(),
            counters: counters(&status.pin_dir)?,
            node: status.node,
            agent_version: status.agent_version,
            problems: status.problems,
        })
    }

    fn facts(&self) -> Vec<[String; 2]> {
        let agent = match (self.agent_running, self.ready) {
            (true, true) => "ready",
            (true, false) => "not ready",
            (false, _) => "not running; showing its last known state",
        };
        let capacity = self.pod_capacity;
        let attachment = self.attachment.map(|how| format!("attached with {how}"));
        let mut facts = vec![
            ("Node", self.node.clone()),
            ("Agent", format!("{agent} ({})", self.agent_version)),
            (
                "Datapath",
                listed(
                    self.datapath
                        .map(|d| d.to_string())
                        .into_iter()
                        .chain(attachment),
                ),
            ),
            ("Pod network", listed(&self.pod_network)),
            ("Subnets", listed(&self.subnets)),
        ];
        if let Some(tunnel) = &self.tunnel {
            let Tunnel { vni, port, mtu, .. } = tunnel;
            let sockets = listed(
                tunnel
                    .endpoints
                    .iter()
                    .map(|&address| SocketAddr::new(address, *port)),
            );
            let behind_nat = tunnel
                .advertised
                .iter()
                .filter(|address| !tunnel.endpoints.contains(address));
            facts.extend([
                (
                    "Interface",
                    format!("{}, which {}", tunnel.interface, tunnel.interface_reason),
                ),
                (
                    "Tunnel",
                    match self.encryption.is_required() {
                        true => format!("WireGuard alone, pod MTU {mtu}"),
                        false => format!("{sockets}, VNI {vni}, pod MTU {mtu}"),
                    },
                ),
                ("Public address", listed(behind_nat)),
                (
                    "Direct routing",
                    listed(tunnel.direct_routing.then_some("to nodes on the same link")),
                ),
                ("Pods", format!("{} of {capacity}", self.pods)),
            ]);
        }
        if let Some(wireguard) = &self.wireguard {
            let (mode, encrypted, all) = (
                self.encryption.name(),
                wireguard.encrypted_peers,
                self.peers,
            );
            facts.extend([
                (
                    "Encryption",
                    format!("{mode}; {encrypted} of {all} peers are reached through WireGuard"),
                ),
                (
                    "WireGuard",
                    format!(
                        "{}, key {}",
                        listed(&wireguard.listens_on),
                        wireguard.public_key
                    ),
                ),
            ]);
        }
        facts.push(("NetworkPolicy", listed(self.network_policy)));
        let peers = match (self.peers, self.unreachable_peers) {
            (all, 0) => all.to_string(),
            (all, lost) => format!("{all}, with {lost} unreachable; `overlayctl peers` lists them"),
        };
        facts.push(("Peers", peers));
        facts.extend(self.table_age_seconds.map(|age| {
            (
                "Cluster data",
                format!("{age} s old; the API server is not answering"),
            )
        }));
        facts.extend((self.repairs > 0).then(|| ("Repairs", self.repairs.to_string())));
        facts.retain(|(_, value)| !value.is_empty());
        facts
            .into_iter()
            .map(|(name, value)| [name.to_owned(), value])
            .collect()
    }
}

/// All zero on the kernel path, where there are no maps.
pub(super) fn counters(pins: &PinDir) -> Result<BTreeMap<&'static str, Counter>> {
    // The programs are pinned after their maps and removed before them, so a load or a removal that
    // is under way counts as no maps.
    let program = pins.tables().join(Role::Pod.program());
    let is_loaded = program
        .try_exists()
        .context("cannot read the counters; run as root")?;
    let opened = is_loaded.then(|| Tables::open(pins));
    let tables = opened.filter(|_| program.exists()).transpose()?;
    let read = |outcome: Meaning| {
        let count = tables.as_ref().map(|tables| tables.count_in(outcome.slot));
        let count = count.transpose()?.unwrap_or_default();
        let counter = Counter {
            action: outcome.action.name(),
            packets: count.packets,
            bytes: count.bytes,
        };
        Ok((outcome.name, counter))
    };
    counters::all().map(read).collect()
}

impl View for NodeStatus {
    fn text(&self) -> String {
        let mut sections = vec![table(&[], self.facts())];
        sections.extend((self.problems.iter().chain(&self.peer_problems)).map(problem_text));
        let rows: Vec<_> = counters::all()
            .map(|outcome| (outcome, &self.counters[outcome.name]))
            .filter(|(_, counter)| counter.packets > 0)
            .map(
                |(
                    outcome,
                    Counter {
                        action,
                        packets,
                        bytes,
                    },
                )| {
                    let [packets, bytes] = [packets, bytes].map(u64::to_string);
                    [
                        action.to_string(),
                        outcome.name.into(),
                        packets,
                        bytes,
                        outcome.help.into(),
                    ]
                },
            )
            .collect();
        if !rows.is_empty() {
            sections.push(table(
                &["PATH", "COUNTER", "PACKETS", "BYTES", "MEANING"],
                rows,
            ));
        }
        sections.join("\n\n")
    }
}
