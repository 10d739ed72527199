//! Probes the peers through the tunnel and on the underlay. The probes are ICMP echoes, which any
//! host answers, so they work against flannel and against a node whose agent is down.

mod peer;
mod sockets;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use self::peer::PeerProbe;
use self::sockets::{Received, Sockets};
use crate::compile::underlay::PathMtus;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::health::{Health, PeerHealth, Reach};
use crate::model::paths::StateDir;
use crate::model::plan::End;
use crate::model::status::Status;
use crate::model::transport::SavedTransports;
use crate::state::Stored;

const TICK: Duration = Duration::from_millis(100);
/// With the tick, the bound on the probe rate in a cluster of any size: 100 a second.
const PROBES_PER_TICK: usize = 10;
/// Round-trip times change with every probe, and are not worth a write each.
const PUBLISH_PERIOD: Duration = Duration::from_secs(10);

/// Delay per peer before publishing a change, since publishing takes time for each peer.
const PUBLISH_DELAY_PER_PEER: Duration = Duration::from_micros(400);
/// More failing peers than this have one cause, and get one line.
const LOGGED_PEERS: usize = 20;

pub struct Outputs {
    pub health: watch::Sender<Health>,
    pub path_mtus: watch::Sender<PathMtus>,
    pub file: Option<PathBuf>,
}

/// One end of a peer's tunnel.
struct Target {
    name: String,
    end: End,
    probe: PeerProbe,
}

struct Prober {
    node: String,
    port: u16,
    sockets: Sockets,
    /// By tunnel address.
    targets: BTreeMap<IpAddr, Box<Target>>,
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
    let (mut has_warned, mut has_changed) = (false, false);
    loop {
        let received = async {
            match &prober {
                Some(prober) => prober.sockets.receive().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            // An answer that is waiting must count before its probe is called lost.
            biased;
            received = received => prober.iter_mut().for_each(|prober| prober.receive(received)),
            changed = status.changed() => {
                if changed.is_err() {
                    return;
                }
                prober = Prober::follow(prober, &status.borrow_and_update()).unwrap_or_else(|error| {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot check whether other nodes are reachable: {error}. Fix: give the agent's container the NET_RAW capability, or pass --peer-probes=false");
                    }
                    None
                });
            }
            _ = ticks.tick() => {
                let Some(prober) = &mut prober else { continue };
                has_changed |= prober.tick();
                let pause = if has_changed { PUBLISH_DELAY_PER_PEER * prober.targets.len() as u32 } else { PUBLISH_PERIOD };
                if published_at.elapsed() >= pause.min(PUBLISH_PERIOD) {
                    has_changed = false;
                    prober.publish(&outputs);
                    published_at = Instant::now();
                }
            }
        }
    }
}

pub fn has_every_verdict(status: &Status, health: &Health) -> bool {
    let mut probed = status
        .peers
        .iter()
        .filter(|peer| !peer.tunnel_addresses.is_empty());
    probed.all(|peer| health.of(&peer.name).reach != Reach::Unknown)
}

/// Probes until every peer has a result, for `overlayctl doctor` when no agent has results.
pub async fn once(status: &Status) -> Health {
    const TIMEOUT: Duration = Duration::from_secs(8);
    let (sender, mut receiver) = watch::channel(status.clone());
    receiver.mark_changed();
    let (health, mut found) = watch::channel(Health::default());
    let outputs = Outputs {
        health,
        path_mtus: watch::Sender::default(),
        file: None,
    };
    let is_complete = |health: &Health| has_every_verdict(status, health);
    tokio::select! {
        () = run(receiver, outputs) => {}
        _ = tokio::time::timeout(TIMEOUT, found.wait_for(is_complete)) => {}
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
        let (sockets, mut known) =
            match previous.filter(|previous| previous.sockets.are_open_for(local)) {
                Some(previous) => (previous.sockets, previous.targets),
                None => (Sockets::open(local)?, BTreeMap::new()),
            };
        let now = Instant::now();
        let (mut targets, mut endpoints) = (Vec::new(), Vec::new());
        for peer in &status.peers {
            for &end in &peer.ends {
                let mut addresses = peer.tunnel_addresses.iter();
                let Some(&address) =
                    addresses.find(|&&address| *peer.end_for(Family::of(address)) == end)
                else {
                    continue;
                };
                let kept = (known.remove(&address))
                    .filter(|was| (&was.name, was.end.address) == (&peer.name, end.address));
                let mut target = kept.unwrap_or_else(|| {
                    let probe = PeerProbe::new(local.mtu + end.underlay().overhead(), now);
                    Box::new(Target {
                        name: peer.name.clone(),
                        end,
                        probe,
                    })
                });
                target.end = end;
                targets.push((address, target));
                endpoints.push((end.address, address));
            }
        }
        Ok(Some(Self {
            node: status.node.clone(),
            port: local.port,
            endpoints: endpoints.into_iter().collect(),
            sockets,
            targets: targets.into_iter().collect(),
            resume_at: None,
        }))
    }

    fn receive(&mut self, received: Received) {
        let now = Instant::now();
        let via_underlay = self.endpoints.get(&received.source).copied();
        if let Some(target) = self
            .targets
            .get_mut(&via_underlay.unwrap_or(received.source))
        {
            target
                .probe
                .receive(received.echo, via_underlay.is_none(), now);
        }
    }

    /// Sends the probes that are due. True if a result changed.
    fn tick(&mut self) -> bool {
        let now = Instant::now();
        // Healthy peers take a fifth of the budget at most, which leaves the rest for the failing.
        let period =
            peer::HEALTHY_PERIOD.max(Duration::from_millis(50) * self.targets.len() as u32);
        let start = self.resume_at.take();
        let targets = self.targets.iter_mut();
        let mut due: Vec<_> = targets
            .filter(|(_, target)| target.probe.is_due(now))
            .collect();
        due.sort_by_key(|(address, target)| (!target.probe.is_urgent(), Some(**address) < start));
        self.resume_at = due.get(PROBES_PER_TICK).map(|(address, _)| **address);
        for (&address, target) in due.into_iter().take(PROBES_PER_TICK) {
            self.sockets
                .send(target.probe.next(now, period), address, &target.end);
        }
        (self.targets.values_mut()).fold(false, |any, target| target.probe.take_changed() | any)
    }

    fn publish(&self, outputs: &Outputs) {
        let mut health = Health::default();
        for Target { name, end, probe } in self.targets.values().map(Box::as_ref) {
            let found = PeerHealth {
                endpoint: Some(end.address),
                ..probe.health
            };
            let worst = health.peers.entry(name.clone()).or_insert(found);
            *worst = std::cmp::max_by_key(found, *worst, PeerHealth::concern);
        }
        let previous = outputs.health.send_replace(health.clone());
        let [were_failing, failing] = [&previous, &health].map(|health| {
            health
                .peers
                .values()
                .filter(|peer| peer.reach > Reach::Up || peer.path_mtu.is_some())
                .count()
        });
        if failing > LOGGED_PEERS && were_failing <= LOGGED_PEERS {
            tracing::warn!(code = %Code::ManyPeersFail.name(), "at least {failing} nodes are unreachable or have a low path MTU. Fix: run `overlayctl doctor` on this node for each node and its cause");
        }
        let state = (outputs.file.as_ref().and_then(|file| file.parent()))
            .filter(|_| failing.max(were_failing) > 0);
        let saved = state
            .map(|state| SavedTransports::read(&StateDir(state.into())))
            .unwrap_or_default();
        for (name, found) in health
            .peers
            .iter()
            .filter(|_| failing.max(were_failing) <= LOGGED_PEERS)
        {
            let [before, now] =
                [previous.of(name), *found].map(|h| saved.problem(&h, name, &self.node, self.port));
            match (&before, &now) {
                (_, Some(problem)) if before != now => {
                    tracing::warn!(code = %problem.code, "{problem}")
                }
                (Some(problem), None) if found.reach == Reach::Up => {
                    tracing::info!(code = %problem.code, peer = name, "a problem is gone");
                }
                _ => {}
            }
        }
        let limit = |target: &Target| Some((target.end.address, target.probe.health.path_mtu?));
        let limits: PathMtus = self
            .targets
            .values()
            .map(Box::as_ref)
            .filter_map(limit)
            .collect();
        outputs
            .path_mtus
            .send_if_modified(|held| std::mem::replace(held, limits) != *held);
        // The reconciler reports a state directory that cannot be written.
        let _ = outputs.file.as_ref().map(|path| health.save(path));
    }
}
