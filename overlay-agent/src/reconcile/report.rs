//! Saves, logs and publishes the outcome of a pass. The log is quiet while nothing changes.

use std::collections::BTreeMap;

use tokio::sync::watch;

use crate::model::config::Config;
use crate::model::plan::Tunnel;
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::state::Stored;

pub fn publish(mut status: Status, config: &Config, published: &watch::Sender<Status>) {
    const CANNOT_SAVE: &str = "CannotSaveStatus";
    status
        .problems
        .retain(|problem| problem.code != CANNOT_SAVE);
    if let Err(error) = status.save(&config.paths.state.status()) {
        let message = format!("overlayctl will show old facts: {error:#}");
        let fix = "make the state directory writable";
        status
            .problems
            .push(Problem::warning(CANNOT_SAVE, message, fix));
    }
    published.send_if_modified(|previous| {
        log_problems(previous, &status);
        log_readiness(previous, &status);
        std::mem::replace(previous, status) != *previous
    });
}

/// Each problem is logged once when it appears, and once when it goes.
fn log_problems(previous: &Status, current: &Status) {
    let [before, now] = [previous, current].map(|status| {
        BTreeMap::from_iter(
            status
                .problems
                .iter()
                .map(|problem| (problem.identity(), problem)),
        )
    });
    for (_, problem) in now
        .iter()
        .filter(|(identity, _)| !before.contains_key(identity))
    {
        match problem.severity {
            Severity::Error => tracing::error!(code = %problem.code, "{problem}"),
            Severity::Warning => tracing::warn!(code = %problem.code, "{problem}"),
        }
    }
    let remains = |gone: &Problem| gone.peer.is_none() && now.values().any(|p| p.code == gone.code);
    for (_, problem) in before
        .iter()
        .filter(|(id, p)| !now.contains_key(id) && !remains(p))
    {
        tracing::info!(code = %problem.code, peer = problem.peer, "a problem is gone");
    }
}

fn log_readiness(previous: &Status, current: &Status) {
    let describe = |status: &Status| {
        let (local, datapath) = status.local.as_ref().zip(status.datapath)?;
        let networks = &local.networks;
        let nics = local.tunnels.iter().map(|Tunnel { nic, .. }| {
            format!("{} on {}, which {}", nic.address, nic.name, nic.reason)
        });
        let ranges = match networks.pods.is_empty() {
            true => "not declared".to_owned(),
            false => listed(&networks.pods),
        };
        let network = format!("the pod network is {ranges}, from {}", networks.origin);
        let ready = format!(
            "ready: pods get {} with MTU {}; the {datapath} datapath uses {}",
            listed(&local.subnets),
            local.mtu,
            nics.collect::<Vec<_>>().join(", and "),
        );
        status.is_ready().then_some([network, ready])
    };
    let before = describe(previous).unwrap_or_default();
    for line in describe(current)
        .iter()
        .flatten()
        .filter(|line| !before.contains(line))
    {
        tracing::info!("{line}");
    }
}
