//! The one loop: wait, read, compile, apply, publish.

mod pass;
mod report;

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use self::pass::{Reconciler, Scope};
use crate::compile::underlay::PathMtus;
use crate::metrics::PassMetrics;
use crate::model::cluster::Cluster;
use crate::model::config::Config;
use crate::model::heartbeat::Heartbeat;
use crate::model::status::Status;
use crate::model::tables::MANY_PEERS;
use crate::resource::fast_path::FastPath;
use crate::source::changes::{self, HostChange};

/// How often the things that no event announces are looked at.
const TICK: Duration = Duration::from_millis(500);
/// How often everything is read back from the kernel, whatever the events said.
const AUDIT_PERIOD: Duration = Duration::from_secs(30);
/// Lets a burst of netlink events end.
const SETTLE: Duration = Duration::from_millis(20);
/// On a host whose routes or rules never rest, looking takes at most one part in this many.
const DUTY: u32 = 5;
/// The same for audits, which in a large cluster take long enough to delay a Node's change.
const AUDIT_DUTY: u32 = 200;
const LONGEST_AUDIT_PERIOD: Duration = Duration::from_secs(300);

pub struct Inputs {
    pub cluster: watch::Receiver<Cluster>,
    pub path_mtus: watch::Receiver<PathMtus>,
}

pub async fn run(
    config: Config,
    fast_path: FastPath,
    inputs: Inputs,
    published: watch::Sender<Status>,
    metrics: PassMetrics,
) -> Result<()> {
    run_with_heartbeat(
        config,
        fast_path,
        inputs,
        published,
        metrics,
        Heartbeat::new(),
    )
    .await
}

pub(crate) async fn run_with_heartbeat(
    config: Config,
    fast_path: FastPath,
    mut inputs: Inputs,
    published: watch::Sender<Status>,
    metrics: PassMetrics,
    heartbeat: Heartbeat,
) -> Result<()> {
    let mut host_changes = changes::subscribe(&changes::EVERYTHING)?;
    let mut reconciler = Reconciler::new(config, fast_path)?;
    // What is due at once, and what can wait for the tick.
    let (mut now, mut soon) = (Some(Scope::Everything), None);
    let (mut next_tick, mut next_audit) = (Instant::now() + TICK, Instant::now());
    let mut rested_at = Instant::now();
    let mut unpublished = None;
    let publish = |status: &mut Option<Status>, reconciler: &Reconciler| {
        if let Some(status) = status.take() {
            report::publish(status, &reconciler.config, &published);
        }
    };
    loop {
        heartbeat.beat();
        if let Some(scope) = now.take() {
            let began = Instant::now();
            let is_large = scope < Scope::Everything && published.borrow().peers.len() > MANY_PEERS;
            let revised = match unpublished.take() {
                _ if !is_large || scope != Scope::Peers => None,
                last => {
                    reconciler
                        .revise(
                            last.unwrap_or_else(|| published.borrow().clone()),
                            &mut inputs,
                        )
                        .await
                }
            };
            let (status, failed) = match revised {
                Some(status) => (status, false),
                None => reconciler.pass(scope, &mut inputs).await,
            };
            metrics.observe(began.elapsed(), failed);
            unpublished = Some(status);
            // A large status takes long enough to wait for the tick.
            if !is_large {
                publish(&mut unpublished, &reconciler);
            }
            soon = soon
                .filter(|&waiting| waiting > scope)
                .max(failed.then_some(Scope::Everything));
            if scope == Scope::Everything {
                next_audit = Instant::now()
                    + (began.elapsed() * AUDIT_DUTY).clamp(AUDIT_PERIOD, LONGEST_AUDIT_PERIOD);
                rested_at = Instant::now() + began.elapsed();
                next_tick = next_tick.max(Instant::now() + began.elapsed().min(TICK * 2));
            }
        }
        tokio::select! {
            changed = inputs.cluster.changed() => now = changed.map(|()| Some(Scope::Peers))?,
            changed = inputs.path_mtus.changed() => now = changed.map(|()| Some(Scope::Peers))?,
            change = host_changes.next() => match change.context("netlink events ended")? {
                HostChange::Device | HostChange::AddressRemoved(_) if Instant::now() >= rested_at => {
                    sleep(SETTLE).await;
                    while let Some(Some(_)) = host_changes.next().now_or_never() {}
                    now = Some(Scope::Everything);
                }
                other => soon = soon.max(reconciler.scope_of(other)),
            },
            () = sleep_until(next_tick) => {
                let began = Instant::now();
                publish(&mut unpublished, &reconciler);
                now = soon.take().max(reconciler.look_for_drift());
                now = now.max((began >= next_audit).then_some(Scope::Everything));
                next_tick = Instant::now() + TICK.max(began.elapsed() * DUTY);
            }
        }
    }
}
