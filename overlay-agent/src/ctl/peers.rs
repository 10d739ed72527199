//! `overlayctl peers`: the other nodes, their subnets and their health.

use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;

use super::render::{View, or_dash, table};
use crate::kernel::wireguard;
use crate::model::health::Reach;
use crate::model::mac::Mac;
use crate::model::paths::StateDir;
use crate::model::subnet::{Subnet, listed};
use crate::model::transport::{SavedTransports, Transport};
use crate::model::wireguard::PublicKey;

#[derive(Serialize)]
pub struct Peers(Vec<Row>);

#[derive(Default, Serialize)]
struct Row {
    name: String,
    subnets: Vec<Subnet>,
    endpoint: Option<IpAddr>,
    vtep_mac: Option<Mac>,
    /// Its address in each family of the underlay. `endpoint` is the first.
    endpoints: Vec<IpAddr>,
    /// Whether some of its subnets are reached with no tunnel.
    direct: bool,
    transport: Option<Transport>,
    /// If both nodes have WireGuard.
    public_key: Option<PublicKey>,
    /// Only root can read it.
    handshake_seconds_ago: Option<u64>,
    /// `routed` or `skipped`.
    state: &'static str,
    health: Reach,
    round_trip_micros: Option<u32>,
    /// The largest packet that a pod can send there.
    mtu: Option<u32>,
    /// The largest tunnel packet that probes got through, if the path is narrower than the NIC.
    path_mtu: Option<u32>,
    /// Why it is skipped, or what else is wrong with it.
    problem: Option<String>,
}

impl Peers {
    pub fn read(state: &StateDir) -> Result<Self> {
        let (status, health) = (super::saved_status(state)?, super::saved_health(state));
        let local = status.local.as_ref();
        let problems = status.peer_problems();
        let saved = SavedTransports::read(state);
        let devices = saved.own.offer.map(|_| wireguard::peers_by_underlay());
        let routed = status.peers.iter().map(|peer| {
            let probed = health.of(&peer.name);
            let unreachable =
                local.and_then(|l| saved.problem(&probed, &peer.name, &status.node, l.port));
            let choice = saved.choice(&peer.name);
            let public_key = choice.offer.as_ref().map(|offer| offer.key);
            let known = devices
                .iter()
                .flatten()
                .filter_map(|peers| peers.get(&public_key?));
            let handshake = known.map(|peer| peer.last_handshake).min().flatten();
            let problem = problems
                .get(peer.name.as_str())
                .copied()
                .or(unreachable.as_ref());
            Row {
                name: peer.name.clone(),
                subnets: peer.subnets.clone(),
                endpoint: Some(peer.ends[0].address),
                vtep_mac: Some(peer.ends[0].mac),
                endpoints: peer.ends.iter().map(|end| end.address).collect(),
                direct: choice.summary(peer) == Transport::Direct,
                transport: Some(choice.summary(peer)),
                public_key,
                handshake_seconds_ago: handshake
                    .map(|at| at.elapsed().unwrap_or_default().as_secs()),
                state: "routed",
                health: probed.reach,
                round_trip_micros: probed.round_trip_micros,
                mtu: peer
                    .ends
                    .iter()
                    .filter_map(|end| end.mtu)
                    .min()
                    .or(local.map(|local| local.mtu)),
                path_mtu: probed.path_mtu,
                problem: problem.map(ToString::to_string),
            }
        });
        let skipped = status.skipped_peers().map(|(name, problem)| Row {
            name: name.to_owned(),
            state: "skipped",
            problem: Some(problem.to_string()),
            ..Row::default()
        });
        let mut rows: Vec<Row> = routed.chain(skipped).collect();
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self(rows))
    }
}

impl View for Peers {
    fn text(&self) -> String {
        let rows = self.0.iter().map(|row| {
            let round_trip = row
                .round_trip_micros
                .map(|us| format!("{:.2} ms", f64::from(us) / 1e3));
            [
                row.name.clone(),
                or_dash(listed(&row.subnets)),
                or_dash(listed(&row.endpoints)),
                or_dash(listed(row.vtep_mac)),
                or_dash(listed(row.mtu)),
                row.health.name().into(),
                or_dash(listed(round_trip)),
                match &row.problem {
                    Some(problem) => format!("{}: {problem}", row.state),
                    None if row.transport == Some(Transport::Wireguard) => {
                        "routed through WireGuard".to_owned()
                    }
                    None if row.public_key.is_some() => {
                        "routed in clear, until a WireGuard handshake".to_owned()
                    }
                    None if row.transport == Some(Transport::Ipip) => {
                        "routed through IPIP".to_owned()
                    }
                    None if row.direct => "routed directly".to_owned(),
                    None => row.state.to_owned(),
                },
            ]
        });
        table(
            &[
                "NODE",
                "SUBNETS",
                "ENDPOINT",
                "TUNNEL MAC",
                "MTU",
                "HEALTH",
                "RTT",
                "STATE",
            ],
            rows,
        )
    }
}
