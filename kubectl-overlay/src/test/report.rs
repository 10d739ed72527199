//! The test's matrix, and each cause once.

use std::collections::{BTreeMap, BTreeSet};

use overlay_agent::desk::render::{View, printable, table};
use overlay_agent::desk::trial::Speed;
use overlay_agent::model::subnet::counted;
use serde::Serialize;

use super::checks::{Check, Kind};
use crate::screen::{Judged, shortened, some};

#[derive(Default, Serialize)]
pub struct Outcome {
    passed: bool,
    /// Those that were tested.
    pub nodes: Vec<String>,
    all_nodes: usize,
    /// Failures outside the checks, such as a pod that did not start.
    pub errors: Vec<String>,
    pub not_tested: Vec<&'static str>,
    pub speed: Option<Measurement>,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub from: String,
    pub to: String,
    #[serde(flatten)]
    pub speed: Speed,
}

impl Outcome {
    pub fn new(all_nodes: usize) -> Self {
        Self {
            all_nodes,
            ..Self::default()
        }
    }

    pub fn finish(self) -> Self {
        let passed = self.errors.is_empty() && self.checks.iter().all(|it| it.failure.is_none());
        Self { passed, ..self }
    }

    fn matrix(&self) -> String {
        let pairs = self
            .nodes
            .iter()
            .flat_map(|from| self.nodes.iter().map(move |to| (from, to)));
        let rows = pairs.map(|(from, to)| {
            let [a, b, c, d, e, f, g] = Kind::ALL.map(|kind| {
                let own = self
                    .checks
                    .iter()
                    .filter(|it| (it.kind, &it.from, &it.to) == (kind, from, to));
                match own.map(|it| it.failure.is_some()).max() {
                    Some(true) => "FAIL".to_owned(),
                    Some(false) => "ok".into(),
                    None => "-".into(),
                }
            });
            [shortened(from, 20), shortened(to, 20), a, b, c, d, e, f, g]
        });
        let kinds = Kind::ALL.map(Kind::name);
        table(
            &Vec::from_iter(
                ["FROM", "TO"]
                    .into_iter()
                    .chain(kinds.iter().map(String::as_str)),
            ),
            rows,
        )
    }

    fn causes(&self) -> impl Iterator<Item = String> {
        let mut by_cause = BTreeMap::<_, Vec<&Check>>::new();
        for check in &self.checks {
            if let Some(cause) = &check.cause {
                by_cause.entry(cause).or_default().push(check);
            }
        }
        by_cause.into_iter().map(|(cause, failed)| {
            let ways = Vec::from_iter(BTreeSet::from_iter(
                failed.iter().map(|it| format!("{} to {}", it.from, it.to)),
            ));
            let kinds = Vec::from_iter(
                BTreeSet::from_iter(failed.iter().map(|it| it.kind))
                    .into_iter()
                    .map(Kind::name),
            );
            let cause = printable(cause);
            let (what, fix) = cause
                .split_once(". Fix: ")
                .unwrap_or((&cause, "run `kubectl overlay doctor`"));
            let example = printable(&format!(
                "{}: {}",
                failed[0].what,
                failed[0].failure.as_deref().unwrap_or_default()
            ));
            format!(
                "Error: {what}\n  Failed: {}, from {}\n  Evidence: {example}\n  Fix: {fix}",
                some(&kinds, 7),
                some(&ways, 4)
            )
        })
    }
}

impl View for Outcome {
    fn text(&self) -> String {
        let mut sections = vec![self.matrix()];
        sections.extend(
            self.errors
                .iter()
                .map(|it| format!("Error: {}", printable(it))),
        );
        sections.extend(self.causes());
        sections.extend(self.speed.iter().map(|Measurement { from, to, speed }| {
            let (gigabits, micros) = (speed.bits_per_second as f64 / 1e9, speed.round_trip_micros);
            format!("From {from} to {to}: {gigabits:.2} Gbit/s on one TCP connection; a round trip takes {micros} us.")
        }));
        let passed = self.checks.iter().filter(|it| it.failure.is_none()).count();
        let mut summary = Vec::from_iter(
            self.not_tested
                .iter()
                .map(|it| format!("Not tested: {it}.")),
        );
        summary.push(format!(
            "{passed} of {} passed, on {} of {}.",
            counted(self.checks.len() as u128, "check"),
            self.nodes.len(),
            counted(self.all_nodes as u128, "node")
        ));
        summary.extend(
            (self.nodes.len() < self.all_nodes)
                .then(|| "Choose others with --node or --sample.".into()),
        );
        sections.push(summary.join("\n"));
        sections.join("\n\n")
    }
}

impl Judged for Outcome {
    fn is_well(&self) -> bool {
        self.passed
    }
}
