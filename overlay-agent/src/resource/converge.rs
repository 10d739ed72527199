//! Brings any one resource in line: compare, write the difference, and retry by key.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::{Context, Drift, Kind, Postponed, Reaction, Resource, RowDiff, Rows};
use crate::kernel::events::HostChange;
use crate::model::code::Code;
use crate::model::desired::{Desired, Input};
use crate::model::diff::Diff;
use crate::model::problem::Problem;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// More failing rows than this have one cause.
const PROBLEMS_SHOWN: usize = 3;

/// The pause after so many failures in a row.
pub fn backoff(failures: u32) -> Duration {
    (FIRST_RETRY * (1 << failures.saturating_sub(1).min(16))).min(SLOWEST_RETRY)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Else the resource is compared with what was last written.
    pub reads_back: bool,
    /// False while something that it needs is not in place.
    pub may_write: bool,
    /// Whether failed rows are tried without waiting out their back-off.
    pub retries_all: bool,
    pub now: Instant,
}

impl Run {
    /// For a caller with no schedule.
    pub fn once() -> Self {
        Self {
            reads_back: true,
            may_write: true,
            retries_all: true,
            now: Instant::now(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// What it should hold is not known yet.
    #[default]
    Idle,
    /// But for the rows that failed.
    Converged,
    /// It differs, and may not write.
    Held,
    Failed,
}

impl State {
    /// Whether those that need it may go on.
    pub fn is_in_place(self) -> bool {
        matches!(self, Self::Idle | Self::Converged)
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub state: State,
    /// Whether it has tried to change the host.
    pub wrote: bool,
    /// The rows that it changed, and that count as drift.
    pub changes: usize,
    /// Whether it has written a row that had failed.
    pub has_mended: bool,
    pub failures: Vec<Problem>,
    /// When the first failed row is due again.
    pub retry_at: Option<Instant>,
}

/// A resource of any type.
pub trait Converge {
    fn kind(&self) -> &'static Kind;
    fn converge<'a>(&'a self, cx: &'a Context, run: Run) -> LocalBoxFuture<'a, Report>;
    fn has_drifted<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, bool>;
    /// Reads back, and describes each row that has drifted.
    fn drift<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<Vec<String>>>;
    fn react(&self, change: &HostChange) -> Reaction;
    fn problems(&self) -> Vec<Problem>;
}

pub struct Tracked<R: Resource> {
    resource: R,
    /// What the kernel holds as far as we know, for a resource that follows the peers.
    written: RefCell<Option<Rc<Rows<R>>>>,
    /// What those rows were compiled from.
    written_for: RefCell<Arc<Desired>>,
    retries: RefCell<BTreeMap<R::Key, Retry<R::Value>>>,
}

struct Comparison<R: Resource> {
    diff: RowDiff<R>,
    /// At least the rows in `diff`.
    held: Rc<Rows<R>>,
    wanted: Rc<Rows<R>>,
}

struct Retry<V> {
    /// What could not be written; `None` for a removal. A new value is tried at once.
    value: Option<V>,
    failures: u32,
    due: Instant,
    problem: Option<Problem>,
}

impl<R: Resource> Default for Tracked<R> {
    fn default() -> Self {
        Self {
            resource: R::default(),
            written: RefCell::default(),
            written_for: RefCell::default(),
            retries: RefCell::default(),
        }
    }
}

impl<R: Resource> Tracked<R> {
    async fn try_converge(&self, cx: &Context, run: Run) -> Result<Report> {
        let Some(Comparison {
            mut diff,
            held,
            wanted,
        }) = self.compare(cx, run).await?
        else {
            self.retries.take();
            return Ok(Report::default());
        };
        if diff.changes() > 0 && !run.may_write {
            self.written.take();
            return Ok(Report {
                state: State::Held,
                ..Report::default()
            });
        }
        let mut earlier = self.retries.take();
        let mut retries = take_waiting::<R>(&mut diff, &mut earlier, run);

        let wrote = diff.changes() > 0;
        let failed = match wrote {
            true => self.resource.write(cx, &diff, &held).await?,
            false => Vec::new(),
        };
        for (key, error) in failed {
            let is_failure = !error.is::<Postponed>();
            let failures =
                earlier.get(&key).map_or(0, |retry| retry.failures) + u32::from(is_failure);
            let retry = Retry {
                value: wanted.get(&key).cloned(),
                failures,
                due: run.now.max(Instant::now()) + backoff(failures),
                problem: is_failure.then(|| failure(R::KIND.name, error)),
            };
            retries.insert(key, retry);
        }
        self.remember(cx, wanted, &held, retries.keys());
        let report = Report {
            state: State::Converged,
            wrote,
            has_mended: (diff.write.iter().chain(&diff.remove))
                .any(|(key, _)| earlier.contains_key(key) && !retries.contains_key(key)),
            changes: drifted::<R>(cx, &diff, &held)
                .filter(|key| !retries.contains_key(key))
                .count(),
            failures: summary(
                R::KIND.name,
                retries.values().flat_map(|retry| &retry.problem),
            ),
            retry_at: retries.values().map(|retry| retry.due).min(),
        };
        self.retries.replace(retries);
        Ok(report)
    }

    /// Leaves the wanted rows as the written ones, by which the echoes of a write are judged.
    async fn compare(&self, cx: &Context, run: Run) -> Result<Option<Comparison<R>>> {
        let mut written = self.written.take().filter(|_| !run.reads_back);
        let (diff, held, wanted);
        if let Some([old, new]) = self.changed_rows(cx)
            && let Some(written) = written.take()
        {
            diff = Diff::between(&old, &new);
            let mut all = Rc::unwrap_or_clone(written);
            diff.remove
                .iter()
                .for_each(|(key, _)| drop(all.remove(key)));
            all.extend(diff.write.iter().cloned());
            (held, wanted) = (Rc::new(old), Rc::new(all));
            self.written.replace(Some(wanted.clone()));
        } else {
            let Some(all) = self.resource.desired(cx).await? else {
                return Ok(None);
            };
            wanted = Rc::new(all);
            self.written.replace(Some(wanted.clone()));
            held = match written {
                Some(written) => written,
                None => Rc::new(self.resource.read(cx, &wanted).await?),
            };
            diff = Diff::between(&held, &wanted);
        }
        Ok(Some(Comparison { diff, held, wanted }))
    }

    /// The rows of the peers that changed, as written and as wanted, if only those need looking at.
    fn changed_rows(&self, cx: &Context) -> Option<[Rows<R>; 2]> {
        self.retries.borrow().is_empty().then_some(())?;
        let [old, new] = cx.desired.changed_peers(&self.written_for.borrow())?;
        Some([
            self.resource.rows_of(cx, &old)?,
            self.resource.rows_of(cx, &new)?,
        ])
    }

    /// The kernel now holds `wanted`, but for the `unwritten` rows, which are as they were.
    fn remember<'a>(
        &self,
        cx: &Context,
        wanted: Rc<Rows<R>>,
        held: &Rows<R>,
        unwritten: impl Iterator<Item = &'a R::Key>,
    ) {
        self.written.take();
        if !R::KIND.inputs.contains(&Input::Peers) {
            return;
        }
        let mut written = Rc::unwrap_or_clone(wanted);
        for key in unwritten {
            match held.get(key) {
                Some(value) => written.insert(key.clone(), value.clone()),
                None => written.remove(key),
            };
        }
        self.written.replace(Some(Rc::new(written)));
        self.written_for.replace(cx.desired.clone());
    }

    /// What the kernel holds, and what it should.
    async fn read_back(&self, cx: &Context) -> Result<[Rows<R>; 2]> {
        Ok(match self.resource.desired(cx).await? {
            Some(wanted) => [self.resource.read(cx, &wanted).await?, wanted],
            None => Default::default(),
        })
    }
}

/// Takes the rows whose back-off has not ended out of `diff`, and returns their retries.
fn take_waiting<R: Resource>(
    diff: &mut RowDiff<R>,
    earlier: &mut BTreeMap<R::Key, Retry<R::Value>>,
    run: Run,
) -> BTreeMap<R::Key, Retry<R::Value>> {
    let mut waiting = BTreeMap::new();
    let mut is_due = |key: &R::Key, value: Option<&R::Value>| {
        let waits = |retry: &Retry<R::Value>| retry.value.as_ref() == value && retry.due > run.now;
        let is_due = run.retries_all || !earlier.get(key).is_some_and(waits);
        if !is_due {
            waiting.extend(earlier.remove_entry(key));
        }
        is_due
    };
    diff.write.retain(|(key, value)| is_due(key, Some(value)));
    diff.remove.retain(|(key, _)| is_due(key, None));
    waiting
}

fn drifted<'a, R: Resource>(
    cx: &Context,
    diff: &'a RowDiff<R>,
    held: &Rows<R>,
) -> impl Iterator<Item = &'a R::Key> {
    let missing = diff.write.iter().filter(|(key, wanted)| {
        R::KIND.drift != Drift::Never
            && !held
                .get(key)
                .is_some_and(|held| R::is_own_change(cx, held, wanted))
    });
    let left_over = diff
        .remove
        .iter()
        .filter(|_| R::KIND.drift == Drift::AnyRow);
    missing.chain(left_over).map(|(key, _)| key)
}

pub fn failure(name: &str, error: anyhow::Error) -> Problem {
    error.downcast().unwrap_or_else(|error| {
        Code::ApplyFailed.error(
            format!("cannot update {name}: {error:#}"),
            "remove that cause; the agent keeps retrying. It needs root, or the capabilities in deploy/overlay.yaml",
        )
    })
}

fn summary<'a>(name: &str, all: impl Iterator<Item = &'a Problem>) -> Vec<Problem> {
    let mut distinct = Vec::from_iter(all);
    distinct.sort();
    distinct.dedup();
    let mut shown = Vec::from_iter(distinct.iter().take(PROBLEMS_SHOWN).copied().cloned());
    if let (Some(last), more @ 1..) = (
        shown.last_mut(),
        distinct.len().saturating_sub(PROBLEMS_SHOWN),
    ) {
        last.message += &format!("; {more} more changes to {name} fail too");
    }
    shown
}

impl<R: Resource> Converge for Tracked<R> {
    fn kind(&self) -> &'static Kind {
        R::KIND
    }

    fn converge<'a>(&'a self, cx: &'a Context, run: Run) -> LocalBoxFuture<'a, Report> {
        let finish = move |outcome: Result<Report>| {
            let report = outcome.unwrap_or_else(|error| {
                self.written.take();
                Report {
                    // What it needs has failed first, and says why.
                    state: if run.may_write {
                        State::Failed
                    } else {
                        State::Held
                    },
                    failures: Vec::from_iter(run.may_write.then(|| failure(R::KIND.name, error))),
                    ..Report::default()
                }
            });
            if let (State::Failed, Some(feature)) = (report.state, R::KIND.protects)
                && let Err(error) = cx.fall_back(feature)
            {
                tracing::error!("cannot stop the fast path: {error:#}");
            }
            report
        };
        self.try_converge(cx, run).map(finish).boxed_local()
    }

    fn has_drifted<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, bool> {
        Box::pin(async move {
            if !self.resource.may_have_drifted(cx).await {
                return false;
            }
            self.read_back(cx).await.map_or(true, |[held, wanted]| {
                let (diff, retries) = (Diff::between(&held, &wanted), self.retries.borrow());
                (diff.write.iter().chain(&diff.remove)).any(|(key, _)| !retries.contains_key(key))
            })
        })
    }

    fn drift<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<Vec<String>>> {
        Box::pin(async move {
            let [held, wanted] = self.read_back(cx).await?;
            let describe = |key| R::describe(key, held.get(key), wanted.get(key));
            let diff = Diff::between(&held, &wanted);
            Ok(drifted::<R>(cx, &diff, &held).map(describe).collect())
        })
    }

    fn react(&self, change: &HostChange) -> Reaction {
        let written = self.written.borrow();
        (self.resource).react(change, written.as_deref().unwrap_or(&BTreeMap::new()))
    }

    fn problems(&self) -> Vec<Problem> {
        self.resource.problems()
    }
}
