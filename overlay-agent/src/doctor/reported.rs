//! Findings from what the agent and the probes already know.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Finding;
use crate::model::code::Code;
use crate::model::health::{Health, Reach};
use crate::model::paths::Paths;
use crate::model::plan::Local;
use crate::model::problem::Severity;
use crate::model::status::Status;
use crate::model::transport::{SavedTransports, Transport};
use crate::resource::forward_rules::DROPS_FORWARDING;

/// How long a repair is worth mentioning.
const REPAIR_SHOWN_FOR: Duration = Duration::from_secs(120);

fn reported_by_agent(status: &Status) -> String {
    format!("reported by the agent on {}", status.node)
}

/// Subnets, the choice of NIC, the kernel's features and the API.
pub fn of_this_node(status: &Status, is_running: bool) -> Vec<Finding> {
    // Doctor checks the firewall itself.
    let own = status
        .problems
        .iter()
        .filter(|p| p.peer.is_none() && p.code != DROPS_FORWARDING);
    let mut findings: Vec<Finding> = own
        .map(|p| p.clone().shown_by(reported_by_agent(status)))
        .collect();
    if is_running && !status.is_ready() && status.errors().next().is_none() {
        let fix =
            "wait a few seconds; if this lasts, check that this host can reach the API server";
        let problem = Code::AgentStarting.error(
            "the agent is still starting: it has no list of Nodes yet",
            fix,
        );
        findings
            .push(problem.shown_by(
                "the agent is running, has configured nothing yet, and reports no error",
            ));
    }
    findings
}

pub fn stopped_agent(paths: &Paths, is_running: bool) -> Option<Finding> {
    (!is_running).then(|| {
        Code::AgentNotRunning.error("overlay-agent is not running; existing pods keep their connectivity, but changes to Nodes and NetworkPolicies are not applied",
            "find this node's agent pod with `kubectl -n overlay-system get pods -o wide`, and check its events and log",
        )
        .shown_by(format!("no process holds the lock {}", paths.state.agent_lock().display()))
    })
}

pub fn recent_repair(status: &Status) -> Option<Finding> {
    let repair = status.last_repair.as_ref()?;
    let age = repair
        .at
        .elapsed()
        .ok()
        .filter(|&age| age < REPAIR_SHOWN_FOR)?;
    Some(repair.as_problem().shown_by(format!(
        "the agent logged this repair {} s ago",
        age.as_secs()
    )))
}

/// A peer that pods cannot reach is an error here, though it never makes this node unready.
pub fn of_peers(
    status: &Status,
    local: &Local,
    saved: &SavedTransports,
    health: &Health,
) -> Vec<Finding> {
    let skipped: BTreeSet<&str> = status.skipped_peers().map(|(name, _)| name).collect();
    let mut explained = BTreeSet::new();
    let mut findings = Vec::new();
    for problem in &status.problems {
        let Some(peer) = problem.peer.as_deref() else {
            continue;
        };
        let mut problem = problem.clone();
        if skipped.contains(peer) || problem.code == Code::NoRouteToPeer.name() {
            problem.severity = Severity::Error;
            explained.insert(peer);
        }
        findings.push(problem.shown_by(reported_by_agent(status)));
    }
    for peer in status
        .peers
        .iter()
        .filter(|peer| !explained.contains(peer.name.as_str()))
    {
        let probed = health.of(&peer.name);
        let evidence = match probed.reach {
            Reach::HostDown => {
                "that node answers no pings, either through the VXLAN tunnel or at its node address"
            }
            Reach::BlockedOutbound => {
                "VXLAN packets from that node arrive here, but it answers none of this node's pings through the tunnel"
            }
            Reach::BlockedInbound => {
                "that node's agent reports receiving this node's VXLAN packets, but no VXLAN packets from that node arrive here"
            }
            Reach::Blocked => {
                "that node answers pings at its node address, but not through the VXLAN tunnel"
            }
            Reach::Up | Reach::Unknown => {
                "VXLAN test packets of that size are answered, and packets one byte larger are not"
            }
        };
        let evidence = match saved.choice(&peer.name).tunnel {
            Transport::Wireguard => evidence.replace("VXLAN", "WireGuard"),
            Transport::Ipip => evidence.replace("VXLAN", "IPIP"),
            Transport::Vxlan | Transport::Direct => evidence.to_owned(),
        };
        let problem = saved.problem(&probed, &peer.name, &status.node, local.port);
        findings.extend(problem.map(|problem| problem.shown_by(evidence)));
    }
    findings
}
