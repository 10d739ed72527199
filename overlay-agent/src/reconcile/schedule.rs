//! Decides which resource runs when. It does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use crate::model::code::Code;
use crate::model::desired::Input;
use crate::model::problem::Problem;
use crate::resource::Kind;
use crate::resource::converge::{Report, Run, State, backoff};

/// How long a running resource holds up those that come after it.
const PATIENCE: Duration = Duration::from_secs(1);
/// With nothing started or ended for this long, only hung resources are left.
const STALLED: Duration = Duration::from_secs(2);
/// Longer than a wait for the plugin's lock.
const LONGEST_TURN: Duration = Duration::from_secs(6);
/// A failure that is mended sooner does not show in the status.
const GRACE: Duration = Duration::from_secs(2);
/// Polling takes at most one part in this many.
const POLL_DUTY: u32 = 5;

/// Why a resource runs. Each covers those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Poll,
    /// An input changed, or a retry is due.
    Changes,
    ReadBack,
}

/// Whether what a run writes undoes someone else's change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Drift,
    Plan,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Job {
    Poll,
    Converge(Run),
}

pub struct Schedule {
    slots: Vec<Slot>,
    active_at: Instant,
    grace_from: Option<Instant>,
}

struct Slot {
    kind: &'static Kind,
    needs: Vec<usize>,
    /// Those, and the ones that it comes after.
    follows: Vec<usize>,
    due: Option<Depth>,
    cause: Cause,
    retries_all: bool,
    running: Option<Running>,
    state: State,
    failing: Option<Failing>,
    retry_at: Option<Instant>,
    poll_after: Instant,
}

#[derive(Clone, Copy)]
struct Running {
    depth: Depth,
    cause: Cause,
    since: Instant,
}

struct Failing {
    problems: Vec<Problem>,
    runs: u32,
    since: Instant,
}

impl Slot {
    fn backs_off(&self, now: Instant) -> bool {
        self.state == State::Failed && !self.retries_all && self.retry_at.is_some_and(|at| at > now)
    }

    /// Whether a run of at least that depth is under way or about to start.
    fn is_pending(&self, depth: Depth, now: Instant) -> bool {
        self.running.is_some_and(|run| run.depth >= depth)
            || self.due >= Some(depth) && !self.backs_off(now)
    }

    /// A stream of changed peers must not starve the others, so only reading back counts.
    fn is_unsettled(&self, now: Instant) -> bool {
        let depth = if self.kind.is_awaited {
            Depth::Changes
        } else {
            Depth::ReadBack
        };
        self.is_pending(depth, now)
    }

    fn may_be_hung(&self, now: Instant) -> bool {
        !self.kind.is_awaited && self.running.is_some_and(|run| now - run.since > PATIENCE)
    }

    fn mark(&mut self, depth: Depth, cause: Cause) {
        self.due = self.due.max(Some(depth));
        self.cause = self.cause.max(cause);
    }
}

impl Schedule {
    /// Each kind must come after those that it names.
    pub fn new(kinds: &[&'static Kind], now: Instant) -> Self {
        let slot = |(index, &kind): (usize, &&'static Kind)| {
            let place = |named: &&Kind| {
                let place = kinds[..index]
                    .iter()
                    .position(|other| std::ptr::eq(*other, *named));
                place
                    .unwrap_or_else(|| panic!("{} must be listed before {}", named.name, kind.name))
            };
            Slot {
                kind,
                needs: kind.needs.iter().map(place).collect(),
                follows: kind.needs.iter().chain(kind.after).map(place).collect(),
                due: Some(Depth::ReadBack),
                cause: Cause::Plan,
                retries_all: false,
                running: None,
                state: State::Idle,
                failing: None,
                retry_at: None,
                poll_after: now,
            }
        };
        Self {
            slots: kinds.iter().enumerate().map(slot).collect(),
            active_at: now,
            grace_from: None,
        }
    }

    /// This node's own part has changed, which may end any failure.
    pub fn node_changed(&mut self, cause: Cause) {
        for slot in &mut self.slots {
            slot.mark(Depth::ReadBack, cause);
            slot.retries_all = true;
        }
    }

    pub fn input_changed(&mut self, input: Input, cause: Cause) {
        let slots = self
            .slots
            .iter_mut()
            .filter(|slot| slot.kind.inputs.contains(&input));
        slots.for_each(|slot| slot.mark(Depth::Changes, cause));
    }

    pub fn read_back(&mut self, index: usize) {
        self.slots[index].mark(Depth::ReadBack, Cause::Drift);
    }

    pub fn audit(&mut self) {
        (0..self.slots.len()).for_each(|index| self.read_back(index));
    }

    pub fn poll(&mut self, now: Instant) {
        for slot in &mut self.slots {
            if slot.state == State::Converged && slot.running.is_none() && now >= slot.poll_after {
                slot.mark(Depth::Poll, Cause::Drift);
            }
        }
    }

    /// The jobs to start now, by the resources' places in the list.
    pub fn start(&mut self, now: Instant) -> Vec<(usize, Job)> {
        (0..self.slots.len())
            .filter_map(|index| Some((index, self.start_one(index, now)?)))
            .collect()
    }

    fn start_one(&mut self, index: usize, now: Instant) -> Option<Job> {
        let slot = &mut self.slots[index];
        if slot.retry_at.take_if(|at| *at <= now).is_some() {
            slot.mark(Depth::Changes, Cause::Drift);
        }
        let slot = &self.slots[index];
        let depth = slot
            .due
            .filter(|_| slot.running.is_none() && !slot.backs_off(now))?;
        let mut followed = slot.follows.iter().map(|&other| &self.slots[other]);
        if followed.any(|other| other.is_unsettled(now) && !other.may_be_hung(now)) {
            return None;
        }
        let may_write = self.may_write(slot, now);
        let slot = &mut self.slots[index];
        slot.due = None;
        slot.running = Some(Running {
            depth,
            cause: slot.cause,
            since: now,
        });
        if depth == Depth::Poll {
            return Some(Job::Poll);
        }
        (slot.cause, self.active_at) = (Cause::Drift, now);
        Some(Job::Converge(Run {
            reads_back: depth == Depth::ReadBack,
            may_write,
            retries_all: std::mem::take(&mut slot.retries_all),
            now,
        }))
    }

    pub fn finish_poll(&mut self, index: usize, has_drifted: bool, now: Instant) {
        let slot = &mut self.slots[index];
        let took = now - slot.running.take().expect("it was started").since;
        slot.poll_after = now + (took * POLL_DUTY).min(STALLED);
        if has_drifted {
            self.read_back(index);
        }
    }

    /// Returns the run's cause.
    pub fn finish(&mut self, index: usize, report: Report, now: Instant) -> Cause {
        self.active_at = now;
        let slot = &mut self.slots[index];
        let Running { depth, cause, .. } = slot.running.take().expect("it was started");
        // The run may have seen a newer plan than it started with.
        let cause = if report.has_mended {
            Cause::Plan
        } else {
            cause.max(slot.cause)
        };
        let was_down = !std::mem::replace(&mut slot.state, report.state).is_in_place();
        let earlier = slot.failing.take();
        if !report.failures.is_empty() {
            slot.failing = Some(Failing {
                problems: report.failures,
                runs: earlier.as_ref().map_or(0, |failing| failing.runs) + 1,
                since: earlier.map_or(now, |failing| failing.since),
            });
        }
        slot.retry_at = match (report.state, &slot.failing) {
            (State::Failed, Some(failing)) => Some(now + backoff(failing.runs)),
            _ => report.retry_at,
        };
        if report.state != State::Converged {
            slot.cause = slot.cause.max(cause);
        }

        // A changed peer concerns nobody else.
        let is_one_peer = depth == Depth::Changes && slot.kind.inputs.contains(&Input::Peers);
        let is_news = report.state.is_in_place() && (was_down || report.wrote && !is_one_peer);
        for other in self
            .slots
            .iter_mut()
            .filter(|other| is_news && other.follows.contains(&index))
        {
            other.mark(Depth::ReadBack, cause);
            other.retries_all = true;
        }
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            if slot.state == State::Held && slot.running.is_none() && self.may_write(slot, now) {
                self.read_back(index);
            }
        }
        cause
    }

    fn may_write(&self, slot: &Slot, now: Instant) -> bool {
        let mut needed = slot.needs.iter().map(|&index| &self.slots[index]);
        needed.all(|other| other.state.is_in_place() && !other.is_unsettled(now))
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.slots.iter().filter_map(|slot| slot.retry_at).min()
    }

    pub fn is_pending(&self, depth: Depth, now: Instant) -> bool {
        self.slots.iter().any(|slot| slot.is_pending(depth, now))
    }

    /// Whether resources are still reading back, and another round would keep the last of them from
    /// ever having its turn. Those that hang do not count.
    pub fn is_in_mid_round(&self, now: Instant) -> bool {
        let hangs = |slot: &Slot| {
            slot.running
                .is_some_and(|run| now - run.since > LONGEST_TURN)
        };
        let is_working = |slot: &Slot| slot.is_pending(Depth::ReadBack, now) && !hangs(slot);
        !self.is_stalled(now) && self.slots.iter().any(is_working)
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        now - self.active_at > STALLED
    }

    pub fn longest_run(&self, now: Instant) -> Duration {
        let runs = self.slots.iter().filter_map(|slot| slot.running);
        runs.map(|run| now - run.since).max().unwrap_or_default()
    }

    pub fn state(&self, index: usize) -> State {
        self.slots[index].state
    }

    pub fn is_failing(&self, index: usize) -> bool {
        self.slots[index].failing.is_some()
    }

    /// From now on a failure shows only once it has outlasted a retry and the grace.
    pub fn grant_grace(&mut self, now: Instant) {
        self.grace_from = Some(now);
    }

    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let mut problems = Vec::new();
        for slot in &self.slots {
            let lasts = |failing: &&Failing| {
                self.grace_from.is_none_or(|from| failing.since <= from)
                    || failing.runs > 1 && now - failing.since >= GRACE
            };
            problems.extend(
                slot.failing
                    .iter()
                    .filter(lasts)
                    .flat_map(|failing| failing.problems.clone()),
            );
            if slot.state == State::Failed && slot.kind.protects.is_some() {
                problems.push(Code::FastPathStopped.warning(
                    format!("all pod traffic takes the slower kernel path, because the agent cannot update {}", slot.kind.name),
                    "fix the error that the agent reports for that; the fast path then returns by itself",
                ));
            }
        }
        problems
    }
}
