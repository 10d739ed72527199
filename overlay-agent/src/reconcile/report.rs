//! Saves, logs and publishes what the resources have done. The log is quiet while nothing changes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use super::TICK;
use super::schedule::{Cause, Depth, Schedule};
use crate::kernel::files;
use crate::metrics::PassMetrics;
use crate::model::code::Code;
use crate::model::config::Datapath;
use crate::model::plan::{Peer, Tunnel};
use crate::model::problem::{Problem, Severity};
use crate::model::status::{Repair, Status};
use crate::model::subnet::listed;
use crate::model::tables::MANY_PEERS;
use crate::resource::Machine;
use crate::resource::changes::Changes;
use crate::state::Stored;

/// Changes that never let up are logged this often.
const LONGEST_PASS: Duration = Duration::from_secs(5);
/// How long a plan that the kernel does not hold yet is kept back.
const LONGEST_DELAY: Duration = Duration::from_secs(20);
const SAVE_RETRY: Duration = Duration::from_secs(2);

pub struct Outputs {
    pub status: watch::Sender<Status>,
    pub metrics: PassMetrics,
}

pub struct Reporter {
    outputs: Outputs,
    pass: Option<Pass>,
    /// Whether every resource has had its turn with a plan, and none stops this node.
    has_started: bool,
    last_repair: Option<Repair>,
    published: Option<Summary>,
    /// Since when the plan has been newer than the published one.
    outdated_since: Option<Instant>,
    published_at: Option<Instant>,
    is_saved: bool,
}

/// From a change until the resources have caught up with it.
struct Pass {
    began: Instant,
    applied: Changes,
    repaired: Changes,
    failed: bool,
}

/// The part of the status that does not come from the plan.
#[derive(Clone, PartialEq)]
struct Summary {
    datapath: Option<Datapath>,
    problems: Vec<Problem>,
    last_repair: Option<Repair>,
}

impl Reporter {
    pub fn new(outputs: Outputs) -> Self {
        Self {
            outputs,
            pass: None,
            has_started: false,
            last_repair: None,
            published: None,
            outdated_since: None,
            published_at: None,
            is_saved: true,
        }
    }

    pub fn invalidate(&mut self) {
        self.outdated_since.get_or_insert_with(Instant::now);
    }

    pub fn begin_pass(&mut self) {
        self.pass();
    }

    fn pass(&mut self) -> &mut Pass {
        self.pass.get_or_insert_with(|| Pass {
            began: Instant::now(),
            applied: Changes::default(),
            repaired: Changes::default(),
            failed: false,
        })
    }

    /// The status shows only those that last, so the log has each at once.
    pub fn note_failures(&mut self, failures: &[Problem], was_failing: bool) {
        self.pass().failed |= failures
            .iter()
            .any(|problem| problem.severity == Severity::Error);
        for problem in failures.iter().filter(|_| self.has_started && !was_failing) {
            tracing::warn!("{}; retrying", problem.message);
        }
    }

    pub fn note_changes(&mut self, name: &'static str, count: usize, cause: Cause) {
        match cause {
            Cause::Plan => self.pass().applied.note(name, count),
            Cause::Drift => self.pass().repaired.note(name, count),
        }
    }

    /// A new plan waits until the kernel holds it. A failure or a repair waits less long.
    pub fn report(
        &mut self,
        machine: &Machine,
        schedule: &mut Schedule,
        standing: impl FnOnce(&Schedule) -> Vec<Problem>,
        now: Instant,
    ) {
        let desired = machine.latest();
        let is_error = |problem: &Problem| problem.severity == Severity::Error;
        let starts = !self.has_started
            && desired.local.is_some()
            && !schedule.is_pending(Depth::ReadBack, now)
            && !schedule.problems(now).iter().any(is_error);
        if starts {
            self.has_started = true;
            schedule.grant_grace(now);
        }
        let is_overdue = |pass: &Pass| now.saturating_duration_since(pass.began) > LONGEST_PASS;
        let is_over = !schedule.is_pending(Depth::Changes, now);
        if !(starts
            || is_over
            || schedule.is_stalled(now)
            || self.pass.as_ref().is_some_and(is_overdue))
        {
            return;
        }
        self.end_pass(now);

        let since_last = self.published_at.map_or(Duration::MAX, |at| now - at);
        // A large status takes long enough to delay a Node's change.
        if desired.peers.len() > MANY_PEERS && since_last < TICK && !starts {
            return;
        }
        let mut problems = standing(schedule);
        problems.extend(schedule.problems(now));
        // Resources that share a cause give the same words.
        problems.sort();
        problems.dedup();
        let summary = Summary {
            datapath: (self.has_started && desired.local.is_some())
                .then(|| machine.pinned.datapath()),
            problems,
            last_repair: self.last_repair.clone(),
        };
        let path = machine.config.paths.state.status();
        let needs_saving = if self.is_saved {
            !files::has_content(&path)
        } else {
            since_last > SAVE_RETRY
        };
        let is_due = |since| is_over || now.saturating_duration_since(since) > LONGEST_DELAY;
        let has_plan_to_show = self.outdated_since.is_some_and(is_due);
        if self.published.as_ref() == Some(&summary) && !needs_saving && !has_plan_to_show {
            return;
        }
        let mut status = Status {
            datapath: summary.datapath,
            local: desired.local.clone(),
            peers: (desired.peers.iter())
                .map(|peer| Peer::clone(peer))
                .collect(),
            problems: [&desired.problems[..], &summary.problems].concat(),
            last_repair: summary.last_repair.clone(),
            ..Status::starting(&machine.config.node_name, &machine.config.paths.pins)
        };
        // A node that has no plan for now has not changed its ways.
        let transports = (desired.local.iter()).try_for_each(|_| {
            desired
                .saved_transports()
                .write(&machine.config.paths.state)
        });
        let unsaved = status.save(&path).and(transports).err().map(|error| {
            let message = format!("overlayctl shows outdated information: {error:#}");
            Code::CannotSaveStatus.warning(message, "make the state directory writable")
        });
        (self.published, self.published_at, self.is_saved) =
            (Some(summary), Some(now), unsaved.is_none());
        self.outdated_since = None;
        status.problems.extend(unsaved);
        self.outputs.status.send_if_modified(|previous| {
            log_problems(previous, &status);
            log_readiness(previous, &status);
            std::mem::replace(previous, status) != *previous
        });
    }

    fn end_pass(&mut self, now: Instant) {
        let Some(Pass {
            began,
            applied,
            repaired,
            failed,
        }) = self.pass.take()
        else {
            return;
        };
        self.outputs
            .metrics
            .observe(now.saturating_duration_since(began), failed);
        if !applied.is_empty() {
            tracing::info!("updated {applied}");
        }
        if !repaired.is_empty() {
            let number = self.last_repair.as_ref().map_or(0, |last| last.number) + 1;
            let repair = self.last_repair.insert(Repair {
                number,
                what: repaired.to_string(),
                at: SystemTime::now(),
            });
            tracing::warn!(code = %Code::Repaired.name(), "{}", repair.as_problem());
        }
    }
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
        let network = match networks.pods.is_empty() {
            true => "the cluster names no pod network, so each Node's subnet is routed as it is"
                .to_owned(),
            false => format!(
                "the pod network is {}, from {}",
                listed(&networks.pods),
                networks.origin
            ),
        };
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
