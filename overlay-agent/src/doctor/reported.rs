//! Findings from what the agent and the probes already know.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Finding;
use crate::model::health::{Health, Reach};
use crate::model::paths::Paths;
use crate::model::plan::Local;
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::resource::forward_rules::DROPS_FORWARDING;

/// How long a repair is worth mentioning.
const RECENT: Duration = Duration::from_secs(120);

fn compiled(status: &Status) -> String {
    format!(
        "the agent on {} found this when it last compiled its table",
        status.node
    )
}

/// Subnets, the choice of NIC, the kernel's features and the API.
pub fn of_this_node(status: &Status, is_running: bool) -> Vec<Finding> {
    // The doctor looks at the firewall afresh.
    let own = status
        .problems
        .iter()
        .filter(|p| p.peer.is_none() && p.code != DROPS_FORWARDING);
    let mut findings: Vec<Finding> = own.map(|p| p.clone().shown_by(compiled(status))).collect();
    if is_running && !status.is_ready() && status.errors().next().is_none() {
        let fix = "wait a moment; if it lasts, check that this host reaches the API server";
        let problem = Problem::error("AgentStarting", "the agent has no list of Nodes yet", fix);
        findings.push(problem.shown_by("its status has no plan and no error"));
    }
    findings
}

pub fn stopped_agent(paths: &Paths, is_running: bool) -> Option<Finding> {
    (!is_running).then(|| {
        Problem::error(
            "AgentNotRunning",
            "overlay-agent is not running; running pods keep their traffic, but nothing follows the cluster or makes repairs",
            "start it; `kubectl -n overlay-system get pods -o wide` shows its pod",
        )
        .shown_by(format!("no process holds {}", paths.state.agent_lock().display()))
    })
}

pub fn recent_repair(status: &Status) -> Option<Finding> {
    let repair = status.last_repair.as_ref()?;
    let age = repair.at.elapsed().ok().filter(|&age| age < RECENT)?;
    Some(
        repair
            .as_problem()
            .shown_by(format!("the agent did so {} s ago", age.as_secs())),
    )
}

/// A peer that pods cannot reach is an error here, though it never makes this node unready.
pub fn of_peers(status: &Status, local: &Local, health: &Health) -> Vec<Finding> {
    let skipped: BTreeSet<&str> = status.skipped_peers().map(|(name, _)| name).collect();
    let mut explained = BTreeSet::new();
    let mut findings = Vec::new();
    for problem in &status.problems {
        let Some(peer) = problem.peer.as_deref() else {
            continue;
        };
        let mut problem = problem.clone();
        if skipped.contains(peer) || problem.code == "NoRouteToPeer" {
            problem.severity = Severity::Error;
            explained.insert(peer);
        }
        findings.push(problem.shown_by(compiled(status)));
    }
    for peer in status
        .peers
        .iter()
        .filter(|peer| !explained.contains(peer.name.as_str()))
    {
        let probed = health.of(&peer.name);
        let evidence = match probed.reach {
            Reach::HostDown => "it answers no ping, through the tunnel or beside it",
            Reach::BlockedOutbound => "its tunnel probes arrive here, but none of ours is answered",
            Reach::BlockedInbound => {
                "it says that our tunnel probes arrive, but none of its tunnel packets comes here"
            }
            Reach::Blocked => "it answers pings beside the tunnel, but none through it",
            Reach::Up | Reach::Unknown => {
                "tunnel probes of that size are answered, and those of one byte more are not"
            }
        };
        let problem = probed.problem(&peer.name, &status.node, local.port);
        findings.extend(problem.map(|problem| problem.shown_by(evidence)));
    }
    findings
}
