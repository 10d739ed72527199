//! Probes the peers through the tunnel and beside it. The probes are ICMP echoes, which any host
//! answers, so they work against flannel and against a node whose agent is down.

mod peer;
mod sockets;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use self::peer::PeerProbe;
use self::sockets::{Heard, Sockets};
use crate::files::Stored;
use crate::model::health::{Health, Reach};
use crate::model::plan::{Local, Peer};
use crate::model::status::Status;

const TICK: Duration = Duration::from_millis(100);
/// With the tick, the bound on the probe rate in a cluster of any size: 100 a second.
const PROBES_PER_TICK: usize = 10;
/// Round-trip times change with every probe, and are not worth a write each.
const PUBLISH_PERIOD: Duration = Duration::from_secs(10);

pub struct Outputs {
    pub health: watch::Sender<Health>,
    pub path_mtus: watch::Sender<BTreeMap<String, u32>>,
    pub file: Option<PathBuf>,
}

struct Prober {
    node: String,
    local: Local,
    sockets: Sockets,
    /// By tunnel address.
    peers: BTreeMap<IpAddr, (Peer, PeerProbe)>,
    /// The tunnel address of each endpoint.
    endpoints: BTreeMap<IpAddr, IpAddr>,
    /// Where the last tick ran out of probes.
    resume_at: Option<IpAddr>,
}

pub async fn run(mut status: watch::Receiver<Status>, outputs: Outputs) {
    let mut prober: Option<Prober> = None;
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut published_at = Instant::now();
    let mut has_warned = false;
    loop {
        let heard = async {
            match &prober {
                Some(prober) => prober.sockets.receive().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            // An answer that is waiting must count before its probe is called lost.
            biased;
            heard = heard => prober.iter_mut().for_each(|prober| prober.hear(heard)),
            changed = status.changed() => {
                if changed.is_err() {
                    return;
                }
                prober = Prober::follow(prober, &status.borrow_and_update()).unwrap_or_else(|error| {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot probe peers: {error}; the agent needs CAP_NET_RAW for that");
                    }
                    None
                });
            }
            _ = ticks.tick() => {
                let Some(prober) = &mut prober else { continue };
                let is_due = published_at.elapsed() >= PUBLISH_PERIOD;
                if prober.tick() || is_due {
                    prober.publish(&outputs);
                    published_at = Instant::now();
                }
            }
        }
    }
}

/// Probes until every peer has a verdict, for `overlayctl doctor` while no agent does.
pub async fn once(status: &Status) -> Health {
    const PATIENCE: Duration = Duration::from_secs(8);
    let (sender, mut receiver) = watch::channel(status.clone());
    receiver.mark_changed();
    let (health, mut found) = watch::channel(Health::default());
    let outputs = Outputs {
        health,
        path_mtus: watch::Sender::default(),
        file: None,
    };
    let expected = status
        .peers
        .iter()
        .filter(|peer| peer.tunnel_address.is_some())
        .count();
    let is_complete = |health: &Health| {
        health
            .peers
            .values()
            .filter(|peer| peer.reach != Reach::Unknown)
            .count()
            >= expected
    };
    tokio::select! {
        () = run(receiver, outputs) => {}
        _ = tokio::time::timeout(PATIENCE, found.wait_for(is_complete)) => {}
    }
    drop(sender);
    found.borrow().clone()
}

impl Prober {
    /// Keeps what is known of each peer whose tunnel end is unchanged.
    fn follow(previous: Option<Self>, status: &Status) -> std::io::Result<Option<Self>> {
        let Some(local) = status.local.as_ref().filter(|_| status.datapath.is_some()) else {
            return Ok(previous);
        };
        let is_same_end = |p: &Self| {
            (&p.local.nic, &p.local.tunnel, p.local.mtu) == (&local.nic, &local.tunnel, local.mtu)
        };
        let (sockets, mut known) = match previous.filter(is_same_end) {
            Some(previous) => (previous.sockets, previous.peers),
            None => (Sockets::open(local)?, BTreeMap::new()),
        };
        let now = Instant::now();
        let largest = local.mtu + overlay_common::wire::OVERHEAD_V4 as u32;
        let probed = status.peers.iter().filter_map(|peer| {
            let address = peer.tunnel_address?;
            let kept = known
                .remove(&address)
                .filter(|(was, _)| (&was.name, was.endpoint) == (&peer.name, peer.endpoint));
            let probe = kept.map_or_else(|| PeerProbe::new(largest, now), |(_, probe)| probe);
            Some((address, (peer.clone(), probe)))
        });
        let peers: BTreeMap<_, _> = probed.collect();
        Ok(Some(Self {
            node: status.node.clone(),
            local: local.clone(),
            endpoints: peers
                .iter()
                .map(|(&address, (peer, _))| (peer.endpoint, address))
                .collect(),
            sockets,
            peers,
            resume_at: None,
        }))
    }

    fn hear(&mut self, heard: Heard) {
        let now = Instant::now();
        let beside = self.endpoints.get(&heard.source).copied();
        if let Some((_, probe)) = self.peers.get_mut(&beside.unwrap_or(heard.source)) {
            probe.hear(heard.echo, beside.is_none(), now);
        }
    }

    /// Sends the probes that are due. True if a verdict changed.
    fn tick(&mut self) -> bool {
        let now = Instant::now();
        // Healthy peers take a fifth of the budget at most, which leaves the rest for the failing.
        let period = peer::HEALTHY_PERIOD.max(Duration::from_millis(50) * self.peers.len() as u32);
        let start = self.resume_at.take();
        let mut due: Vec<_> = self
            .peers
            .iter_mut()
            .filter(|(_, (_, probe))| probe.is_due(now))
            .collect();
        due.sort_by_key(|(address, (_, probe))| (!probe.is_urgent(), Some(**address) < start));
        self.resume_at = due.get(PROBES_PER_TICK).map(|(address, _)| **address);
        for (&address, (peer, probe)) in due.into_iter().take(PROBES_PER_TICK) {
            self.sockets.send(probe.next(now, period), address, peer);
        }
        self.peers
            .values_mut()
            .fold(false, |any, (_, probe)| probe.take_news() | any)
    }

    fn publish(&self, outputs: &Outputs) {
        let named = self
            .peers
            .values()
            .map(|(peer, probe)| (peer.name.clone(), probe.health));
        let health = Health {
            peers: named.collect(),
        };
        let previous = outputs.health.send_replace(health.clone());
        for (peer, probe) in self.peers.values() {
            let was = previous.peers.get(&peer.name).copied().unwrap_or_default();
            let [before, now] =
                [was, probe.health].map(|h| h.problem(peer, &self.node, self.local.tunnel.port));
            match (&before, &now) {
                (_, Some(problem)) if before != now => {
                    tracing::warn!(code = %problem.code, "{problem}")
                }
                (Some(problem), None) if probe.health.reach == Reach::Up => {
                    tracing::info!(code = %problem.code, peer = peer.name, "a problem is gone");
                }
                _ => {}
            }
        }
        let limits = health
            .peers
            .iter()
            .filter_map(|(name, h)| Some((name.clone(), h.path_mtu?)));
        let limits: BTreeMap<_, _> = limits.collect();
        outputs
            .path_mtus
            .send_if_modified(|held| std::mem::replace(held, limits) != *held);
        // The reconciler reports a state directory that cannot be written.
        let _ = outputs.file.as_ref().map(|path| health.save(path));
    }
}
