//! Events for what the probes find.
//!
//! Every node sees a dead one, so the Event goes on the Node that is likely at fault, under a name
//! that all would choose, and the API server keeps the first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::events;
use super::failing::Failing;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::health::{Health, Reach};
use crate::model::paths::StateDir;
use crate::model::problem::Problem;
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::model::transport::SavedTransports;

const TICK: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a finding must last.
const GRACE: Duration = Duration::from_secs(10);
/// A host that boots answers pings long before its agent has made the tunnel.
const BOOT_GRACE: Duration = Duration::from_secs(180);
/// Between one node's Events with the same reason.
const PAUSE: Duration = Duration::from_secs(60);
/// The API server deletes an Event after an hour.
const REMINDER: Duration = Duration::from_secs(50 * 60);
/// All reports about a Node that fall in one such period share an Event.
const NAME_PERIOD: Duration = Duration::from_secs(10 * 60);
const PEERS_NAMED: usize = 5;

pub async fn run(
    client: Client,
    state: StateDir,
    status: watch::Receiver<Status>,
    health: watch::Receiver<Health>,
    cluster: watch::Receiver<Cluster>,
) {
    let (mut findings, mut failing) = (Findings::default(), Failing::default());
    loop {
        sleep(TICK).await;
        let (own, peers) = {
            let status = status.borrow();
            (status.node.clone(), status.peers.len())
        };
        let is_well = (health.borrow().peers.values())
            .all(|peer| peer.reach <= Reach::Up && peer.path_mtu.is_none());
        let mut problems = match is_well {
            true => Vec::new(),
            false => {
                let (saved, health) = (SavedTransports::read(&state), health.borrow().clone());
                saved.probe_problems(&status.borrow(), &health)
            }
        };
        // A node that is joining, or that overlay has left, has no tunnel to answer through.
        problems.retain(|problem| {
            let cluster = cluster.borrow();
            let peer = problem.peer.as_deref().and_then(|name| cluster.node(name));
            peer.is_some_and(|peer| peer.has_announced() || peer.runs_calico())
        });
        findings.update(problems, Instant::now());
        let Some(report) = findings.due(&own, peers, Instant::now()) else {
            continue;
        };
        let Some(node) = cluster.borrow().node(&report.about).cloned() else {
            continue;
        };
        let name = Some(report.name(SystemTime::now()));
        let create = events::create(&client, &own, &node, &report.problem, name);
        let sent = timeout(REQUEST_TIMEOUT, create).await;
        let sent = sent.context("the API server did not answer").flatten();
        let is_sent = failing.note("report a failing peer", sent).is_some();
        findings.tried(&report, is_sent, Instant::now());
    }
}

#[derive(Default)]
struct Findings {
    by_peer: BTreeMap<String, Finding>,
    /// By problem code.
    paused_until: BTreeMap<String, Instant>,
}

struct Finding {
    problem: Problem,
    lasts_from: Instant,
    reported_at: Option<Instant>,
}

#[derive(Debug)]
struct Report {
    /// The Node that gets the Event.
    about: String,
    is_about_reporter: bool,
    peers: Vec<String>,
    problem: Problem,
}

impl Report {
    fn name(&self, now: SystemTime) -> String {
        /// Leaves room for the rest in a name of 253 bytes.
        const NODE_NAME: usize = 200;
        let node = &self.about[..self.about.floor_char_boundary(NODE_NAME)];
        let since_epoch = now.duration_since(UNIX_EPOCH).unwrap_or_default();
        format!(
            "{node}-overlay-{}-{}-{}",
            self.problem.code.to_lowercase(),
            if self.is_about_reporter {
                "own"
            } else {
                "peer"
            },
            since_epoch.as_secs() / NAME_PERIOD.as_secs()
        )
    }
}

impl Findings {
    fn update(&mut self, problems: Vec<Problem>, now: Instant) {
        let mut before = std::mem::take(&mut self.by_peer);
        for problem in problems {
            let peer = problem.peer.clone().unwrap_or_default();
            let (lasts_from, reported_at) = match before.remove(&peer) {
                Some(was) if was.problem.code == problem.code => (was.lasts_from, was.reported_at),
                Some(was) if was.problem.code == Code::PeerDown.name() => (now + BOOT_GRACE, None),
                _ => (now + GRACE, None),
            };
            let finding = Finding {
                problem,
                lasts_from,
                reported_at,
            };
            self.by_peer.insert(peer, finding);
        }
    }

    /// One report covers every peer that has the same finding.
    fn due(&self, own: &str, peers: usize, now: Instant) -> Option<Report> {
        let (first, finding) = self.by_peer.iter().find(|(_, it)| {
            it.lasts_from <= now
                && it.reported_at.is_none_or(|at| now - at >= REMINDER)
                && (self.paused_until.get(&it.problem.code)).is_none_or(|&end| end <= now)
        })?;
        let alike = (self.by_peer.iter()).filter(|(_, it)| it.problem.code == finding.problem.code);
        let is_about_reporter = alike.clone().count() > (peers / 2).max(1);
        let lasting = alike.filter(|(_, it)| it.lasts_from <= now);
        let peers = Vec::from_iter(lasting.map(|(name, _)| name.clone()));
        let mut problem = finding.problem.clone();
        if peers.len() > 1 {
            let others = peers.iter().filter(|name| *name != first);
            let names = listed(others.take(PEERS_NAMED - 1));
            problem.message += &format!("; {own} finds the same for {names}");
        }
        if peers.len() > PEERS_NAMED {
            problem.message += &format!(" and {} more nodes", peers.len() - PEERS_NAMED);
        }
        Some(Report {
            about: if is_about_reporter { own } else { first }.to_owned(),
            is_about_reporter,
            peers,
            problem,
        })
    }

    fn tried(&mut self, report: &Report, is_sent: bool, now: Instant) {
        (self.paused_until).insert(report.problem.code.clone(), now + PAUSE);
        for peer in report.peers.iter().filter(|_| is_sent) {
            (self.by_peer.entry(peer.clone())).and_modify(|it| it.reported_at = Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const NODES: usize = 5000;

    fn found(code: Code, peer: &str) -> Problem {
        code.error(format!("{peer} fails"), "mend it").of_peer(peer)
    }

    /// The reports of a node whose probes find `problems` at each of these seconds.
    fn reports(
        own: &str,
        times: &[u64],
        problems: impl Fn(u64) -> Vec<Problem>,
    ) -> Vec<(u64, Report)> {
        let (mut findings, start) = (Findings::default(), Instant::now());
        let at = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            findings.update(problems(second), now);
            let report = findings.due(own, NODES - 1, now)?;
            findings.tried(&report, true, now);
            Some((second, report))
        };
        times.iter().filter_map(at).collect()
    }

    fn seconds(reports: &[(u64, Report)]) -> Vec<u64> {
        reports.iter().map(|(second, _)| *second).collect()
    }

    #[test]
    fn one_blocked_node_among_thousands_gets_two_events() {
        let names = Vec::from_iter((0..NODES).map(|number| format!("n{number:04}")));
        let (blocked, others) = names.split_last().unwrap();
        let times = [0, 10, 20, 100];
        let of = |peers: &[String]| {
            Vec::from_iter(peers.iter().map(|it| found(Code::TunnelBlocked, it)))
        };
        let mut all = reports(blocked, &times, |_| of(others));
        assert_eq!(
            all[0].1.problem.message,
            "n0000 fails; n4999 finds the same for n0001, n0002, n0003, n0004 and 4994 more nodes"
        );
        for own in others {
            all.extend(reports(own, &times, |_| of(std::slice::from_ref(blocked))));
        }
        assert_eq!(all.len(), NODES, "each node asks once");
        assert!(all.iter().all(|(_, report)| report.about == *blocked));
        let events = BTreeSet::from_iter(all.iter().map(|(_, report)| report.name(UNIX_EPOCH)));
        assert_eq!(events.len(), 2);
    }

    #[test]
    fn a_finding_is_reported_once_it_lasts_and_again_before_its_event_expires() {
        let down = |second| Vec::from_iter((second != 8).then(|| found(Code::PeerDown, "birch")));
        let all = reports("alder", &Vec::from_iter((0..3600).step_by(2)), down);
        assert_eq!(seconds(&all), [20, 3020]);
    }

    #[test]
    fn a_host_that_boots_has_time_to_start_its_agent() {
        let code = |second| {
            if second < 30 {
                Code::PeerDown
            } else {
                Code::TunnelBlocked
            }
        };
        let times = Vec::from_iter(0..300);
        let all = reports("alder", &times, |second| vec![found(code(second), "birch")]);
        assert_eq!(seconds(&all), [10, 210]);
    }

    #[test]
    fn peers_that_fail_one_by_one_are_reported_once_a_minute() {
        let down = |second| {
            (0..=second)
                .map(|n| found(Code::PeerDown, &format!("n{n}")))
                .collect()
        };
        let all = reports("alder", &Vec::from_iter(0..150), down);
        assert_eq!(seconds(&all), [10, 70, 130]);
    }
}
