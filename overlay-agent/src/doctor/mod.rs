//! `overlayctl doctor`. Checks run from causes to effects, and one that fails hides those that
//! depend on it. Nothing here changes the host's configuration.

mod drift;
mod handshakes;
mod host;
pub(crate) mod old_rules;
mod pod_paths;
mod reported;
mod transports;

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::pod_paths::Targets;
use crate::ipam::store::Store;
use crate::kernel::netlink::Netlink;
use crate::model::code::Code;
use crate::model::config::Masquerade;
use crate::model::health::{Health, Reach};
use crate::model::options::SavedSettings;
use crate::model::paths::Paths;
use crate::model::plan::Local;
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::model::transport::SavedTransports;
use crate::probe;
use crate::resource::pods::{self, KnownLeases, RunningPods};
use crate::state::Stored;
use crate::state::lock;

/// A running agent repairs drift, and a running plugin finishes its pod, sooner than this.
const SECOND_LOOK: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Report {
    /// True if no finding is an error.
    pub healthy: bool,
    /// Errors first, and among them causes before effects.
    pub findings: Vec<Finding>,
    pub not_checked: Vec<&'static str>,
}

#[derive(Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub problem: Problem,
    pub evidence: String,
}

impl Problem {
    fn shown_by(self, evidence: impl Into<String>) -> Finding {
        Finding {
            problem: self,
            evidence: evidence.into(),
        }
    }
}

pub async fn examine(paths: &Paths) -> Result<Report> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the doctor reads eBPF maps and firewall rules; use sudo"
    );
    let mut report = Report {
        healthy: true,
        findings: Vec::new(),
        not_checked: Vec::new(),
    };
    let is_running = lock::is_running(&paths.state);
    let unwritable = host::state_disk(&paths.state);
    // A running agent has gone on from the last status that it could save.
    let is_status_current = unwritable.is_none() || !is_running;
    report.findings.extend(unwritable);
    if is_running && is_status_current && !paths.state.status().exists() {
        tokio::time::sleep(SECOND_LOOK).await;
    }
    match Status::load(&paths.state.status()) {
        Ok(Some(status)) if is_status_current => examine_node(paths, &status, &mut report).await?,
        _ if !is_status_current => {
            (report.not_checked).push("everything else, since the agent cannot save its status")
        }
        unusable => {
            let path = paths.state.status();
            let evidence = unusable
                .err()
                .map_or(format!("{} does not exist", path.display()), |e| {
                    format!("{e:#}")
                });
            let fix = "start overlay-agent, or pass its --state-dir";
            let problem =
                Code::NoStatus.error("overlay-agent has left no status on this node", fix);
            report.findings.push(problem.shown_by(evidence));
            report
                .not_checked
                .push("everything else, which needs the agent's status");
        }
    }
    report
        .findings
        .sort_by_key(|finding| finding.problem.severity);
    report.healthy = report
        .findings
        .iter()
        .all(|f| f.problem.severity != Severity::Error);
    Ok(report)
}

async fn examine_node(paths: &Paths, status: &Status, report: &mut Report) -> Result<()> {
    let is_running = lock::is_running(&paths.state);
    let netlink = Netlink::open()?;
    let findings = &mut report.findings;
    findings.extend(reported::of_this_node(status, is_running));
    findings.extend(host::flanneld(status));
    let Some(local) = status.local.as_ref().filter(|_| status.datapath.is_some()) else {
        findings.extend(reported::stopped_agent(paths, is_running));
        report
            .not_checked
            .push("the kernel's state and the peers, since the agent has not set this node up");
        return Ok(());
    };
    let mut has_link = true;
    for tunnel in &local.tunnels {
        let defect = host::nic(&netlink, &tunnel.nic).await?.filter(|_| has_link);
        has_link &= defect.is_none();
        findings.extend(defect);
    }

    let look = async || {
        let mut found = drift::find(paths, status, local).await?;
        found.extend(drift::policy_rules(paths)?);
        let saved = SavedTransports::read(&paths.state);
        found.extend(handshakes::unannounced_key(status, &saved));
        found.extend(host::firewall(local, &saved.own));
        found.extend(host::cni_files(paths)?);
        found.extend(host::leases(&netlink, paths).await?);
        anyhow::Ok(found)
    };
    let mut found = look().await?;
    if !found.is_empty() && is_running {
        tokio::time::sleep(SECOND_LOOK).await;
        found = look().await?;
    }
    let has_tunnel = !found
        .iter()
        .any(|finding| finding.problem.code == Code::TunnelDrift.name());
    findings.extend(found);
    findings.extend(reported::stopped_agent(paths, is_running));
    let latest = Status::load(&paths.state.status()).ok().flatten();
    findings.extend(reported::recent_repair(latest.as_ref().unwrap_or(status)));

    let spared = SavedSettings::read(&paths.state).options.non_masquerade;
    findings.extend(old_rules::naming_old_devices());
    if local.masquerade != Masquerade::Off {
        let pods = [&local.networks.pods[..], &local.subnets].concat();
        findings.extend(old_rules::masquerade_exceptions(&pods, &spared));
    }

    if !has_link || !has_tunnel {
        report
            .not_checked
            .push("the peers, since this node's own end of the tunnel is broken");
        return Ok(());
    }
    let mut health = Health::load(&paths.state.health())
        .ok()
        .flatten()
        .filter(|_| is_running)
        .unwrap_or_default();
    if !probe::has_every_verdict(status, &health) {
        health.peers.retain(|_, peer| peer.reach != Reach::Unknown);
        for (name, found) in probe::once(status).await.peers {
            health.peers.entry(name).or_insert(found);
        }
    }
    let saved = SavedTransports::read(&paths.state);
    let of_transports = transports::test(status, local, &saved, &mut health).await;
    let mut of_peers = reported::of_peers(status, local, &saved, &health);
    match handshakes::examine(status, local, &saved, &health).await {
        Ok(causes) => {
            let is_explained = |found: &Finding| {
                causes
                    .iter()
                    .any(|cause| cause.problem.peer == found.problem.peer)
            };
            of_peers.retain(|found| {
                found.problem.code != Code::TunnelBlocked.name() || !is_explained(found)
            });
            findings.extend(causes);
        }
        Err(_) => (report.not_checked).push("WireGuard's handshakes, which needs raw sockets"),
    }
    findings.extend(of_peers);
    findings.extend(of_transports);
    // An error that is already named would explain whatever fails here.
    if !(findings.iter())
        .any(|found| found.problem.severity == Severity::Error && found.problem.peer.is_none())
    {
        let targets = Targets::find(status, local, &health, &spared).await;
        match try_pods(&netlink, paths, local, &targets).await {
            Ok(found) => findings.extend(found),
            Err(_) => {
                (report.not_checked).push("pods' own paths, which needs eBPF and packet sockets")
            }
        }
    }
    if !probe::has_every_verdict(status, &health) {
        report
            .not_checked
            .push("some peers, whose probes have no verdict yet");
    }
    Ok(())
}

async fn try_pods(
    netlink: &Netlink,
    paths: &Paths,
    local: &Local,
    targets: &Targets,
) -> Result<Vec<Finding>> {
    let store = Store::new(&paths.state);
    let mut pods = connected_pods(netlink, &store).await?;
    loop {
        let found = pod_paths::test(local, &pods, targets)?;
        // A pod that went meanwhile proves nothing.
        let (still, before) = (connected_pods(netlink, &store).await?, pods.len());
        pods.retain(|first, pod| {
            (still.get(first)).is_some_and(|now| now.device.index == pod.device.index)
        });
        if found.is_empty() || pods.len() == before {
            return Ok(found);
        }
    }
}

/// Only those that ADD has finished with.
async fn connected_pods(netlink: &Netlink, store: &Store) -> Result<RunningPods> {
    let mut devices = pods::devices(netlink).await?;
    devices.retain(|&address, device| device.alias.is_some() && store.lease(address).is_some());
    Ok(pods::running(devices, store, &mut KnownLeases::new()))
}
