//! What the operator should know about policy.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use super::inputs::Inputs;
use crate::compile::policy::Compiler;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::installation::Setting;
use crate::model::limits::{POLICY_ROWS, POLICY_ROWS_PER_POD};
use crate::model::policy::Direction;
use crate::model::policy::mode::{Mode, RECORD, SavedPolicy, TOTALS};
use crate::model::problem::Problem;
use crate::model::subnet::listed;
use crate::source::api::NAMESPACE;

const SHOWN: usize = 5;
const OWN: [Code; 5] = [
    Code::BadPolicy,
    Code::PodsClosed,
    Code::PolicyAuditOnly,
    Code::PolicyModeNotRecorded,
    Code::PolicyNotApplied,
];

pub struct Reporter {
    cluster: watch::Sender<Cluster>,
    failure: Option<String>,
    failing: Lasting,
    waiting: Lasting,
    unknown: Lasting,
}

/// Tells whether a condition has held for some time.
#[derive(Default)]
struct Lasting(Option<Instant>);

impl Lasting {
    fn exceeds(&mut self, holds: bool, seconds: u64) -> bool {
        self.0 = holds.then(|| self.0.unwrap_or_else(Instant::now));
        self.0
            .is_some_and(|since| since.elapsed() >= Duration::from_secs(seconds))
    }
}

impl Reporter {
    pub fn new(cluster: watch::Sender<Cluster>) -> Self {
        Self {
            cluster,
            failure: None,
            failing: Lasting::default(),
            waiting: Lasting::default(),
            unknown: Lasting::default(),
        }
    }

    pub fn note(&mut self, outcome: Result<()>) {
        let failure = outcome.err().map(|error| format!("{error:#}"));
        if let (Some(failure), None) = (&failure, &self.failure) {
            tracing::warn!("cannot apply policy: {failure}; retrying");
        }
        self.failure = failure;
    }

    pub fn report(
        &mut self,
        inputs: &Inputs,
        saved: &SavedPolicy,
        compiler: &Compiler,
        is_waiting: bool,
    ) {
        let mut problems = Vec::new();
        if saved.mode == Some(Mode::Audit) {
            problems.push(audit_only());
        }
        problems.extend(
            inputs
                .mode_problem
                .clone()
                .filter(|_| !saved.namespaces.is_empty()),
        );
        if self.failing.exceeds(self.failure.is_some(), 2) {
            problems.push(Code::PolicyNotApplied.error(
                format!(
                    "cannot apply policy: {}",
                    self.failure.as_deref().unwrap_or_default()
                ),
                "fix that error; the agent retries by itself",
            ));
        }
        const EFFECT: &str =
            "changes to policy are not applied, and new pods under one stay closed";
        let has_waited = self.waiting.exceeds(is_waiting && saved.has_rules(), 20);
        if let Some((kind, why)) = inputs.refused.as_ref().filter(|_| saved.has_rules()) {
            problems.push(Code::PolicyNotApplied.warning(
                format!("the agent may not list or watch {kind} ({why}), so {EFFECT}"),
                "apply this release's manifest or chart, which grants that",
            ));
        } else if has_waited {
            problems.push(Code::PolicyNotApplied.warning(
                format!(
                    "the API server has not listed {}, so {EFFECT}",
                    inputs.unlisted.unwrap_or("pods")
                ),
                "check that this node can reach the API server, and that server's load",
            ));
        }

        let subjects = &compiler.plan().subjects;
        let binding = subjects
            .iter()
            .flat_map(|(_, bindings)| bindings.iter().flatten().flatten());
        let mut flawed = Vec::from_iter(binding.filter(|policy| !policy.flaws.is_empty()));
        flawed.sort_by_key(|policy| &policy.name);
        flawed.dedup_by_key(|policy| &policy.name);
        problems.extend(flawed.into_iter().take(SHOWN).map(|policy| {
            Code::BadPolicy.warning(
                format!("{policy} has a part that fails closed: {}", policy.flaws[0]),
                "correct or remove that part; the rest of the policy is in force",
            )
        }));
        let unknown = Vec::from_iter(
            subjects
                .iter()
                .filter(|(it, _)| it.is_closed)
                .map(|(it, _)| &it.name),
        );
        let is_enforced = saved.mode == Some(Mode::Enforce);
        if self.unknown.exceeds(is_enforced && !unknown.is_empty(), 10) {
            problems.push(Code::PodsClosed.warning(
                format!(
                    "only this node can reach {}: a policy may select them, and the API server lists no such Pods here",
                    listed(unknown.iter().take(SHOWN))
                ),
                "check that this node can reach the API server; if the Pods were deleted, check the kubelet",
            ));
        }
        let oversized = compiler.oversized();
        problems.extend((is_enforced && !oversized.is_empty()).then(|| {
            Code::PodsClosed.warning(
                format!(
                    "{} are closed, because their policies need over {POLICY_ROWS_PER_POD} rows, or those of \
                     all of this node's pods over {POLICY_ROWS}",
                    listed(oversized.iter().take(SHOWN))
                ),
                "give them fewer or wider rules, or spread them over more nodes",
            )
        }));

        let mut totals = TOTALS.lock();
        totals.mode = saved.mode;
        totals.isolated_pods = Direction::BOTH.map(|it| {
            subjects
                .iter()
                .filter(|(_, all)| all[it as usize].is_some())
                .count()
        });
        totals.closed_pods = unknown.len() + oversized.len();
        drop(totals);
        let is_own = |problem: &Problem| OWN.iter().any(|code| code.name() == problem.code);
        (self.cluster).send_if_modified(|cluster| cluster.replace_problems(is_own, problems));
    }
}

fn audit_only() -> Problem {
    Code::PolicyAuditOnly.warning(
        "overlay audits NetworkPolicies and does not enforce them",
        format!(
            "`overlayctl drops` lists the flows that would be dropped. Once those are right, run `kubectl -n \
             {NAMESPACE} patch configmap {RECORD} -p '{{\"data\":{{\"mode\":\"enforce\"}}}}'`, or if the agents \
             are set to audit, {}",
            Setting::NetworkPolicy.fix("enforce")
        ),
    )
}
