//! The agent's own files that nothing else would bring back: its lock, and the record of what it
//! changed and took over.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows, note};
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::footprint::{Footprint, Predecessor};
use crate::model::problem::Problem;
use crate::state::{Stored, lock};

/// How long a wipe is worth mentioning.
const RECENT: Duration = Duration::from_secs(120);

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("the state directory")
};

#[derive(Default)]
pub struct StateDir {
    /// `None` until the lock's file has been seen.
    lock: Mutex<Option<Option<File>>>,
    wiped: Mutex<Option<(Instant, Problem)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Lock,
    Footprint,
}

impl Resource for StateDir {
    type Key = Entry;
    /// What the footprint says was taken over.
    type Value = Option<Predecessor>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let mut lock = self.lock.lock();
        if cx.config.paths.state.agent_lock().exists() {
            lock.get_or_insert(None);
        }
        let known = cx.footprint();
        let planned = cx.desired.local.as_ref().map(|local| local.predecessor);
        let predecessor = planned.unwrap_or(known.predecessor);
        let has_record = predecessor.is_some() || known != Footprint::default();
        let footprint = has_record.then_some((Entry::Footprint, predecessor));
        let lock = lock.is_some().then_some((Entry::Lock, None));
        Ok(Some(lock.into_iter().chain(footprint).collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let state = &cx.config.paths.state;
        let row = |&entry: &Entry| match entry {
            Entry::Lock => state.agent_lock().exists().then_some((entry, None)),
            Entry::Footprint => Some((
                entry,
                Footprint::load(&state.footprint()).ok()??.predecessor,
            )),
        };
        Ok(wanted.keys().filter_map(row).collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let mut failures = Vec::new();
        for &(entry, predecessor) in &diff.write {
            let state = cx.config.paths.state.clone();
            match entry {
                Entry::Lock => {
                    let problem = Code::StateDirWiped.warning(
                        format!(
                            "something deleted the files in {}; the agent has written them again",
                            state.0.display()
                        ),
                        "keep clean-up jobs away from that directory",
                    );
                    *self.wiped.lock() = Some((Instant::now(), problem));
                    let locked = unblock(move || lock::lock_file(&state)).await;
                    note(
                        &mut failures,
                        &entry,
                        locked.map(|file| *self.lock.lock() = Some(Some(file))),
                    );
                }
                Entry::Footprint => {
                    let known = cx.footprint();
                    let is_takeover = known.predecessor != predecessor;
                    let recorded = Footprint::record(&state, |saved| {
                        *saved = Footprint {
                            predecessor,
                            ..known
                        }
                    });
                    if is_takeover {
                        // Once the device is ours, nothing else tells what it was.
                        recorded?;
                        tracing::info!("taking over from the previous pod network");
                    } else {
                        note(&mut failures, &entry, recorded);
                    }
                }
            }
        }
        Ok(failures)
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }

    fn problems(&self) -> Vec<Problem> {
        let wiped = self
            .wiped
            .lock()
            .clone()
            .filter(|(at, _)| at.elapsed() < RECENT);
        Vec::from_iter(wiped.map(|(_, problem)| problem))
    }
}
