//! Finds out why WireGuard does not reach a peer. It answers no packet that it cannot authenticate, so
//! a blocked port and a wrong key look alike until one listens for the peer's own attempts.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::Finding;
use crate::kernel::handshake_tap::{HandshakeTap, Message};
use crate::kernel::wireguard::{self, Peer};
use crate::model::code::Code;
use crate::model::health::{Health, Reach};
use crate::model::plan::Local;
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::model::transport::SavedTransports;
use crate::model::wireguard::{OFFER, PublicKey};

/// A peer that has something to send tries again every 5 s.
const LISTEN_FOR: Duration = Duration::from_secs(7);
const TURNS: u32 = 70;

/// What came from a peer that completed no handshake.
#[derive(Clone, Copy)]
struct Heard {
    initiation: bool,
    response: bool,
    /// WireGuard accepted some packet of it.
    is_authentic: bool,
    had_handshake: bool,
}

pub fn unannounced_key(status: &Status, saved: &SavedTransports) -> Option<Finding> {
    let key = saved.own.offer.filter(|_| !saved.own.is_key_announced)?.key;
    let problem = Code::WrongKey.error(
        format!("Node {} does not announce this node's WireGuard key, {key}", status.node),
        "check that the agent reaches the API server and may patch nodes/status; in a nodes file, add the annotations that `overlayctl status --output json` shows",
    );
    Some(problem.shown_by(format!(
        "its annotation {OFFER} is missing or has another key"
    )))
}

pub async fn examine(
    status: &Status,
    local: &Local,
    saved: &SavedTransports,
    health: &Health,
) -> Result<Vec<Finding>> {
    let Some(own) = saved.own.offer else {
        return Ok(Vec::new());
    };
    let before = wireguard::peers_by_underlay();
    let mut suspects = Vec::new();
    for peer in &status.peers {
        let (choice, reach) = (saved.choice(&peer.name), health.of(&peer.name).reach);
        for (end, offer) in peer
            .ends
            .iter()
            .filter_map(|end| Some((end, choice.offer.as_deref()?)))
        {
            let held = before[end.underlay() as usize].get(&offer.key);
            let has_tried = |held: &&Peer| held.last_handshake.is_none() && held.sent_bytes > 0;
            let is_blocked = choice.is_encrypted() && reach > Reach::HostDown;
            let held =
                held.filter(|held| reach != Reach::HostDown && (is_blocked || has_tried(held)));
            suspects.extend(held.map(|held| (peer, end, offer, held)));
        }
    }
    if suspects.is_empty() {
        return Ok(Vec::new());
    }
    let underlays = local.tunnels.iter().map(|tunnel| tunnel.underlay());
    let taps = underlays.map(|underlay| HandshakeTap::open(underlay, own.ports.over(underlay)));
    let (taps, mut arrived) = (taps.collect::<Result<Vec<_>, _>>()?, BTreeSet::new());
    for _ in 0..TURNS {
        tokio::time::sleep(LISTEN_FOR / TURNS).await;
        arrived.extend(taps.iter().flat_map(HandshakeTap::drain));
    }
    let after = wireguard::peers_by_underlay();
    let mut findings = Vec::<Finding>::new();
    for (peer, end, offer, held) in suspects {
        let now = after[end.underlay() as usize].get(&offer.key);
        let Some(now) = now.filter(|now| now.last_handshake == held.last_handshake) else {
            continue;
        };
        let heard = Heard {
            initiation: arrived.contains(&(end.address, Message::Initiation)),
            response: arrived.contains(&(end.address, Message::Response)),
            is_authentic: now.received_bytes > held.received_bytes,
            had_handshake: held.last_handshake.is_some(),
        };
        let ports = [own, *offer].map(|offer| offer.ports.over(end.underlay()));
        findings.extend(
            heard
                .verdict(&peer.name, offer.key, ports)
                .map(|(problem, evidence)| {
                    let severity = match saved.choice(&peer.name).is_encrypted() {
                        true => Severity::Error,
                        false => Severity::Warning,
                    };
                    Problem {
                        severity,
                        ..problem.of_peer(&peer.name)
                    }
                    .shown_by(evidence)
                }),
        );
    }
    findings.dedup_by(|later, earlier| later.problem == earlier.problem);
    Ok(findings)
}

impl Heard {
    /// `None` where the keys have worked, so that the probes' finding of a blocked port stands.
    fn verdict(
        self,
        name: &str,
        key: PublicKey,
        [ours, theirs]: [u16; 2],
    ) -> Option<(Problem, &'static str)> {
        let open_ports = format!(
            "allow UDP to port {theirs} on {name} and to port {ours} here, in the firewalls and security groups on and between both nodes"
        );
        let same_preshared_key = "give every agent the same --preshared-key-file (the chart's presharedKeySecret), with flannel's PSK if that has one";
        let none = format!("no WireGuard handshake with node {name} has succeeded");
        Some(match self {
            Self { response: true, .. } => (
                Code::WrongKey.error(format!("node {name} has another preshared key than this node"), same_preshared_key),
                "it answers this node's handshakes, and WireGuard rejects the answers",
            ),
            Self { initiation: true, is_authentic: false, .. } => (
                Code::WrongKey.error(
                    format!("node {name} does not use the WireGuard key that it announces, {key}, or has an old one of this node's"),
                    format!("start the agent on {name}, or let it reach the API server; `overlayctl status` there shows its key"),
                ),
                "its handshakes arrive here, and WireGuard rejects them",
            ),
            Self { had_handshake: true, .. } => return None,
            Self { initiation: true, .. } => (
                Code::NoHandshake.error(none, format!("{open_ports}; if they are open, {same_preshared_key}")),
                "its handshakes arrive here and are answered, but it completes none",
            ),
            _ => (
                Code::NoHandshake.error(none, format!("{open_ports}; if they are open, check that its agent runs")),
                "this node has sent handshakes, and nothing has come from there",
            ),
        })
    }
}
