//! Turns what each node reports into findings about the cluster.

mod blockages;
mod of_cluster;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use overlay_agent::desk::render::printable;
use overlay_agent::model::problem::{Problem, Severity};
use serde::Serialize;

pub use self::of_cluster::{NO_ANSWER, differences, of_installation, of_silent};
use crate::screen::some;

const NAMED: usize = 5;
const PEER_DOWN: &str = "PeerDown";
const PEER_NOT_READY: &str = "PeerNotReady";

pub struct Report {
    /// The node that it comes from.
    pub node: String,
    pub problem: Problem,
    pub evidence: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub code: String,
    /// Where the fault is. The message and the fix are those of the first.
    pub nodes: Vec<String>,
    /// Other nodes that noticed it.
    pub seen_from: Vec<String>,
    pub message: String,
    pub evidence: Option<String>,
    pub fix: String,
}

impl Finding {
    fn new(nodes: Vec<String>, problem: Problem) -> Self {
        Self {
            severity: problem.severity,
            code: problem.code,
            nodes,
            seen_from: Vec::new(),
            message: problem.message,
            evidence: None,
            fix: problem.fix,
        }
    }

    fn of(report: Report) -> Self {
        let peer = report.problem.peer.clone();
        Self {
            seen_from: peer.iter().map(|_| report.node.clone()).collect(),
            evidence: report.evidence,
            ..Self::new(vec![peer.unwrap_or(report.node)], report.problem)
        }
    }

    /// The message without what is particular to a node: names, addresses and other numbers.
    fn likeness(&self) -> String {
        let words = self
            .message
            .split(|it: char| !it.is_alphanumeric() && it != '-');
        let names = Vec::from_iter(
            self.nodes
                .iter()
                .chain(&self.seen_from)
                .flat_map(|it| it.split('.')),
        );
        let common = words
            .filter(|word| !word.contains(|it: char| it.is_ascii_digit()) && !names.contains(word));
        common.chain([self.code.as_str()]).collect()
    }

    pub fn text(&self) -> String {
        let severity = match self.severity {
            Severity::Error => "Error",
            Severity::Warning => "Warning",
        };
        let place = match self.nodes.len() {
            0 => String::new(),
            _ => format!(" on {}", some(&self.nodes, NAMED)),
        };
        let mut lines = vec![format!("{severity}{place}: {}", self.message)];
        lines.extend(self.evidence.iter().map(|it| format!("  Evidence: {it}")));
        lines.extend(
            (!self.seen_from.is_empty())
                .then(|| format!("  Seen from: {}", some(&self.seen_from, NAMED))),
        );
        lines.push(format!("  Fix: {}", self.fix));
        Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
    }
}

/// Errors come first, and among them a node's own before what others see of it. `answered` are the
/// nodes whose agents did.
pub fn merge(reports: Vec<Report>, answered: &BTreeSet<&str>) -> Vec<Finding> {
    let (blocked, reports) = blockages::take(reports, answered);
    let (own, of_peers): (Vec<_>, Vec<_>) =
        (reports.into_iter().map(Finding::of)).partition(|it| it.seen_from.is_empty());
    let down = of_peers.iter().filter(|it| it.code == PEER_DOWN);
    let down = BTreeSet::from_iter(down.map(|it| it.nodes[0].clone()));
    let mut findings = Vec::from_iter(
        own.into_iter()
            .filter(|it| it.code != NO_ANSWER || !down.contains(&it.nodes[0])),
    );

    // What peers say of a node joins what it says itself, or else what the first peer said.
    let mut places = BTreeMap::new();
    for (place, it) in findings.iter().enumerate() {
        let explains = (it.severity == Severity::Error).then_some(PEER_NOT_READY);
        for code in explains.into_iter().chain([it.code.as_str()]) {
            places
                .entry((it.nodes[0].clone(), code.to_owned()))
                .or_insert(place);
        }
    }
    for seen in of_peers {
        let place = *places
            .entry((seen.nodes[0].clone(), seen.code.clone()))
            .or_insert(findings.len());
        match findings.get_mut(place) {
            Some(known) => known.seen_from.extend(seen.seen_from),
            None => findings.push(seen),
        }
    }

    let mut merged = join_alike(findings);
    merged.extend(blocked);
    merged.sort_by_key(|it| it.severity);
    merged
}

/// Of different nodes only: two findings on one node are two things to fix.
fn join_alike(findings: Vec<Finding>) -> Vec<Finding> {
    let (mut merged, mut places) = (Vec::<Finding>::new(), BTreeMap::new());
    let mut repeats = BTreeMap::<_, usize>::new();
    for finding in findings {
        let likeness = (finding.severity, finding.likeness());
        let repeat = repeats
            .entry((likeness.clone(), finding.nodes[0].clone()))
            .or_default();
        let place = *places.entry((likeness, *repeat)).or_insert(merged.len());
        *repeat += 1;
        match merged.get_mut(place) {
            Some(first) => {
                first.nodes.extend(finding.nodes);
                first.seen_from.extend(finding.seen_from);
            }
            None => merged.push(finding),
        }
    }
    for finding in &mut merged {
        finding.seen_from.sort();
        finding.seen_from.dedup();
    }
    merged
}
