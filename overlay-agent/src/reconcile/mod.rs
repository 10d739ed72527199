//! The one loop. It compiles whenever a source changes, and runs the resources side by side, each
//! when [`schedule`] says so.

mod compiler;
mod report;
mod schedule;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures::StreamExt;
use tokio::sync::watch;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::sleep_until;

use self::compiler::Compiler;
use self::report::{Outputs, Reporter};
use self::schedule::{Cause, Job, Schedule};
pub use crate::compat::reconcile::run;
use crate::compile::underlay::PathMtus;
use crate::kernel::events::HostChange;
use crate::kernel::hooks;
use crate::kernel::routes::Target;
use crate::metrics::PassMetrics;
use crate::model::cluster::Cluster;
use crate::model::config::Config;
use crate::model::desired::Desired;
use crate::model::heartbeat::Heartbeat;
use crate::model::options::Options;
use crate::model::problem::Problem;
use crate::model::status::Status;
use crate::resource::converge::{Converge, Report, State, failure};
use crate::resource::pinned::Pinned;
use crate::resource::{self, Context, Machine, Reaction};
use crate::source::{changes, host_rules};

/// How often the things that no event announces are polled.
const TICK: Duration = Duration::from_millis(500);
/// Lets a burst of netlink events end.
const SETTLE: Duration = Duration::from_millis(20);
/// How often everything is read back from the kernel, whatever the events said.
const AUDIT_PERIOD: Duration = Duration::from_secs(30);
/// In a large cluster, audits take at most one part in this many.
const AUDIT_DUTY: u32 = 200;
const LONGEST_AUDIT_PERIOD: Duration = Duration::from_secs(300);
/// Child processes and locks have shorter deadlines. A run this long is stuck in the kernel or on a
/// disk, and the heartbeat stops.
const LONGEST_RUN: Duration = Duration::from_secs(120);

pub struct Inputs {
    pub cluster: watch::Receiver<Cluster>,
    pub path_mtus: watch::Receiver<PathMtus>,
}

/// Returns only on failure. Give it a thread of its own: compiling would delay other futures.
pub(crate) async fn follow(
    config: Config,
    options: Options,
    pinned: Arc<Pinned>,
    inputs: Inputs,
    status: watch::Sender<Status>,
    metrics: PassMetrics,
    heartbeat: Heartbeat,
) -> Result<()> {
    hooks::detach_unpinned(&pinned.dir);
    let (resources, now) = (resource::all(), Instant::now());
    let kinds = Vec::from_iter(resources.iter().map(|resource| resource.kind()));
    let mut machine = Machine::new(config, pinned)?;
    machine.options = options;
    let reconciler = Reconciler {
        compiler: Compiler::new(&machine, inputs, host_rules::follow().await?),
        machine: Arc::new(machine),
        schedule: Schedule::new(&kinds, now),
        resources,
        jobs: JoinSet::new(),
        reporter: Reporter::new(Outputs { status, metrics }),
        last_plan: Arc::default(),
        disturbed: BTreeSet::new(),
        audit: Audit {
            due: now,
            rested_at: now,
            began: None,
        },
        host_problem: None,
    };
    LocalSet::new().run_until(reconciler.run(heartbeat)).await
}

struct Reconciler {
    machine: Arc<Machine>,
    compiler: Compiler,
    resources: Vec<Rc<dyn Converge>>,
    schedule: Schedule,
    jobs: JoinSet<(usize, Outcome)>,
    reporter: Reporter,
    /// The last in which this node had a part. Writing that again is a repair.
    last_plan: Arc<Desired>,
    /// The resources that events call to read back, at the next tick.
    disturbed: BTreeSet<usize>,
    audit: Audit,
    host_problem: Option<Problem>,
}

enum Outcome {
    Polled { has_drifted: bool },
    Converged(Report),
}

/// Reading the host and every resource afresh.
struct Audit {
    due: Instant,
    /// On a host whose routes never rest, audits take at most half the time.
    rested_at: Instant,
    began: Option<Instant>,
}

impl Audit {
    fn want(&mut self, at: Instant) {
        self.due = self.due.min(at);
    }

    fn begin(&mut self, now: Instant) {
        (self.began, self.due) = (Some(now), now + LONGEST_AUDIT_PERIOD);
    }

    /// When the next one starts. Call only while none is under way.
    fn next(&mut self, now: Instant) -> Instant {
        if let Some(took) = self.began.take().map(|began| now - began) {
            self.want(now + (took * AUDIT_DUTY).max(AUDIT_PERIOD));
            self.rested_at = now + took.min(TICK * 2);
        }
        self.due.max(self.rested_at)
    }
}

impl Reconciler {
    async fn run(mut self, heartbeat: Heartbeat) -> Result<()> {
        let mut host_changes = changes::subscribe(&changes::EVERYTHING)?;
        let mut next_tick = Instant::now() + TICK;
        self.run_audit().await;
        loop {
            let now = Instant::now();
            if self.schedule.longest_run(now) < LONGEST_RUN {
                heartbeat.beat();
            }
            self.start_jobs(now);
            let may_audit = !self.schedule.is_in_mid_round(now);
            let next_audit = may_audit.then(|| self.audit.next(now));
            let alarms = [next_audit, self.schedule.next_retry()]
                .into_iter()
                .flatten();
            let inputs = &mut self.compiler.inputs;
            tokio::select! {
                changed = inputs.cluster.changed() => {
                    changed?;
                    self.follow_cluster().await;
                }
                changed = inputs.path_mtus.changed() => {
                    changed?;
                    self.follow_cluster().await;
                }
                changed = self.compiler.host_rules.changed() => {
                    changed.context("the watch of the host's rules crashed")?;
                    self.follow_cluster().await;
                }
                changed = self.compiler.handshakes.changed() => {
                    changed.context("the watch of WireGuard's handshakes crashed")?;
                    self.follow_cluster().await;
                }
                change = host_changes.next() => self.notice(change.context("netlink events ended")?, next_tick),
                Some(joined) = self.jobs.join_next() => self.finish(joined.context("a resource crashed")?),
                () = sleep_until(alarms.fold(next_tick, Instant::min).into()) => {
                    let now = Instant::now();
                    if now >= next_tick {
                        next_tick = now + TICK;
                        self.tick(now);
                    }
                    if next_audit.is_some_and(|due| now >= due) {
                        self.run_audit().await;
                    }
                }
            }
        }
    }

    async fn run_audit(&mut self) {
        self.audit.begin(Instant::now());
        self.reporter.begin_pass();
        self.read_host().await;
        let desired = self.compiler.compile(&self.machine).await;
        self.adopt(desired);
        self.disturbed.clear();
        self.schedule.audit();
        self.reporter.invalidate();
    }

    async fn read_host(&mut self) {
        let outcome = self.compiler.read_host(&self.machine).await;
        self.host_problem = outcome
            .err()
            .map(|error| failure("its list of the host's devices", error));
        if self.host_problem.is_some() {
            self.audit.want(Instant::now() + TICK);
        }
    }

    async fn follow_cluster(&mut self) {
        self.reporter.begin_pass();
        // A change to this node's own part may rest on a host event that is still on its way.
        if self.machine.latest().local.is_some() {
            let desired = self.compiler.compile(&self.machine).await;
            if desired.is_same_node(&self.machine.latest()) {
                return self.adopt(desired);
            }
        }
        self.read_host().await;
        let desired = self.compiler.compile(&self.machine).await;
        self.adopt(desired);
    }

    /// Marks the resources that a new result concerns.
    fn adopt(&mut self, desired: Desired) {
        let before = self.machine.latest();
        if desired == *before {
            return;
        }
        for input in desired.changed_inputs(&before) {
            self.schedule.input_changed(input, Cause::Drift);
        }
        if !desired.is_same_node(&before) {
            self.schedule.node_changed(Cause::Drift);
        }
        self.machine.set_desired(desired);
        self.reporter.invalidate();
        let desired = self.machine.latest();
        if desired.local.is_some() {
            for input in desired.changed_inputs(&self.last_plan) {
                self.schedule.input_changed(input, Cause::Plan);
            }
            if !desired.is_same_setup(&self.last_plan) {
                self.schedule.node_changed(Cause::Plan);
            }
            self.last_plan = desired;
        }
    }

    fn notice(&mut self, mut change: HostChange, next_tick: Instant) {
        if let HostChange::Route {
            subnet,
            target: Target::Device(_),
            ..
        } = change
            && subnet.host_bits() == 0
            && (self.machine.latest().local.as_ref())
                .is_some_and(|local| local.gateway_of(subnet.first()).is_some())
        {
            change = HostChange::PodDevice;
        }
        let mut is_explained = false;
        for (index, resource) in self.resources.iter().enumerate() {
            let reaction = resource.react(&change);
            is_explained |= reaction != Reaction::Unrelated;
            self.disturbed
                .extend((reaction == Reaction::ReadBack).then_some(index));
        }
        match change {
            _ if is_explained => {}
            HostChange::Device | HostChange::AddressRemoved(_) => {
                self.audit.want(Instant::now() + SETTLE)
            }
            HostChange::Routing | HostChange::Route { .. } => self.audit.want(next_tick),
            _ => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        self.report(now);
        let is_in_mid_round = self.schedule.is_in_mid_round(now);
        let is_due =
            |&index: &usize| !is_in_mid_round || self.resources[index].kind().protects.is_some();
        for index in self.disturbed.extract_if(.., is_due) {
            self.schedule.read_back(index);
        }
        self.schedule.poll(now);
    }

    fn start_jobs(&mut self, now: Instant) {
        // Those that start together share one turn at the plugin's lock.
        let mut pods = None;
        for (index, job) in self.schedule.start(now) {
            let resource = self.resources[index].clone();
            let listing = (resource.kind().locks_pods).then(|| {
                pods.get_or_insert_with(|| self.machine.pod_listing())
                    .clone()
            });
            let cx = Context::new(&self.machine, listing);
            if job != Job::Poll {
                self.reporter.begin_pass();
            }
            self.jobs.spawn_local(async move {
                let outcome = match job {
                    Job::Poll => Outcome::Polled {
                        has_drifted: resource.has_drifted(&cx).await,
                    },
                    Job::Converge(run) => Outcome::Converged(resource.converge(&cx, run).await),
                };
                (index, outcome)
            });
        }
    }

    fn finish(&mut self, (index, outcome): (usize, Outcome)) {
        let now = Instant::now();
        match outcome {
            Outcome::Polled { has_drifted } => self.schedule.finish_poll(index, has_drifted, now),
            Outcome::Converged(report) => {
                self.reporter
                    .note_failures(&report.failures, self.schedule.is_failing(index));
                let (name, changes) = (self.resources[index].kind().name, report.changes);
                let cause = self.schedule.finish(index, report, now);
                self.reporter.note_changes(name, changes, cause);
                if self
                    .machine
                    .is_snapshot_outdated
                    .swap(false, Ordering::Relaxed)
                {
                    self.audit.want(now);
                }
                self.report(now);
            }
        }
    }

    fn report(&mut self, now: Instant) {
        let standing = |schedule: &Schedule| {
            let active = self
                .resources
                .iter()
                .enumerate()
                .filter(|&(index, _)| schedule.state(index) != State::Idle);
            (active.flat_map(|(_, resource)| resource.problems()))
                .chain(self.host_problem.clone())
                .collect()
        };
        self.reporter
            .report(&self.machine, &mut self.schedule, standing, now);
    }
}
