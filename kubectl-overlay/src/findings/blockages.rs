//! Joins the reports of a blocked tunnel. Each pair of nodes gives two, and one firewall many pairs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use overlay_agent::model::problem::Problem;

use super::{Finding, NAMED, Report};
use crate::screen::some;

/// As one node of a pair has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Outbound,
    Inbound,
    /// One or both.
    Unknown,
}

impl Direction {
    fn reversed(self) -> Self {
        match self {
            Self::Outbound => Self::Inbound,
            Self::Inbound => Self::Outbound,
            Self::Unknown => Self::Unknown,
        }
    }
}

/// What is blocked, such as `UDP 8472`. Every release has worded it like this.
fn parse(problem: &Problem) -> Option<(String, Direction, String)> {
    let (tunnel, rest) =
        (problem.message.split_once(" is blocked ")).filter(|_| problem.code == "TunnelBlocked")?;
    let direction = match rest.split(',').next()? {
        "outbound" => Direction::Outbound,
        "inbound" => Direction::Inbound,
        _ => Direction::Unknown,
    };
    Some((tunnel.into(), direction, problem.peer.clone()?))
}

/// By the names of both nodes, the lesser first.
type Pairs = BTreeMap<(String, String), Direction>;

/// Returns the findings, and the reports that are about something else.
pub fn take(reports: Vec<Report>, answered: &BTreeSet<&str>) -> (Vec<Finding>, Vec<Report>) {
    let (mut tunnels, mut others) = (BTreeMap::<String, (Problem, Pairs)>::new(), Vec::new());
    for report in reports {
        let Some((tunnel, direction, peer)) = parse(&report.problem) else {
            others.push(report);
            continue;
        };
        let (pair, direction) = match report.node < peer {
            true => ((report.node, peer), direction),
            false => ((peer, report.node), direction.reversed()),
        };
        let (_, pairs) = tunnels
            .entry(tunnel)
            .or_insert((report.problem, Pairs::new()));
        let known = pairs.entry(pair).or_insert(direction);
        // One end may learn the direction before the other.
        *known = direction.min(*known);
    }
    let mut findings = Vec::new();
    for (tunnel, (problem, mut pairs)) in tunnels {
        while let Some((nodes, ends)) =
            everywhere(&mut pairs, answered).or_else(|| star(&mut pairs, answered))
        {
            findings.push(Finding {
                message: format!(
                    "{tunnel} is blocked {ends}, so their pods cannot reach each other"
                ),
                evidence: Some(
                    "the nodes answer pings at their own addresses, but not through the tunnel"
                        .into(),
                ),
                fix: problem
                    .fix
                    .replace("both nodes", "those nodes")
                    .replace("both agents", "their agents"),
                ..Finding::new(nodes, problem.clone())
            });
        }
    }
    (findings, others)
}

/// Takes all the pairs, if no two of three or more nodes can talk.
fn everywhere(pairs: &mut Pairs, answered: &BTreeSet<&str>) -> Option<(Vec<String>, String)> {
    let among = pairs
        .keys()
        .filter(|(a, b)| answered.contains(a.as_str()) && answered.contains(b.as_str()));
    let count = answered.len();
    (count >= 3 && among.count() == count * (count - 1) / 2).then(|| {
        let nodes = std::mem::take(pairs).into_keys().flat_map(|(a, b)| [a, b]);
        (
            Vec::from_iter(BTreeSet::from_iter(nodes)),
            "between all nodes".into(),
        )
    })
}

/// Takes the largest set of pairs that have one node and one direction in common.
fn star(pairs: &mut Pairs, answered: &BTreeSet<&str>) -> Option<(Vec<String>, String)> {
    let mut stars = BTreeMap::<_, Vec<String>>::new();
    for ((a, b), &direction) in &*pairs {
        stars
            .entry((direction, a.clone()))
            .or_default()
            .push(b.clone());
        stars
            .entry((direction.reversed(), b.clone()))
            .or_default()
            .push(a.clone());
    }
    let ((direction, hub), mut others) = stars
        .into_iter()
        .min_by_key(|(_, others)| Reverse(others.len()))?;
    others.sort();
    let is_other = |name: &str| others.binary_search_by_key(&name, String::as_str).is_ok();
    pairs.retain(|(a, b), _| !(*a == hub && is_other(b) || *b == hub && is_other(a)));
    let named = match others.len() > 1 && answered.iter().all(|&name| name == hub || is_other(name))
    {
        true => format!("all others ({})", some(&others, NAMED)),
        false => some(&others, NAMED),
    };
    let ends = match direction {
        Direction::Outbound => format!("from {hub} to {named}"),
        Direction::Inbound => format!("from {named} to {hub}"),
        Direction::Unknown => format!("between {hub} and {named}, in one direction or both"),
    };
    // With one pair, nothing says which end is at fault.
    let nodes = [hub]
        .into_iter()
        .chain(others.first().filter(|_| others.len() == 1).cloned());
    Some((nodes.collect(), ends))
}
