//! `kubectl overlay doctor`

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use overlay_agent::desk::render::View;
use overlay_agent::model::subnet::counted;
use serde::Serialize;

use crate::answers;
use crate::findings::{self, Finding};
use crate::fleet::{Fleet, Scope};
use crate::screen::{self, Judged, some};

/// Each agent probes every peer, so a few find a fault between any of them and the rest.
const MOST_ASKED: usize = 100;
/// With no verdicts from its agent, a node's doctor sends probes of its own.
const PATIENCE_SECONDS: u64 = 60;

#[derive(Serialize)]
pub struct Diagnosis {
    healthy: bool,
    nodes: usize,
    /// The nodes whose doctors ran.
    examined: Vec<String>,
    /// Whether some agents were not asked.
    sampled: bool,
    findings: Vec<Finding>,
    /// What was left out, and on which nodes.
    not_checked: BTreeMap<String, Vec<String>>,
}

pub async fn examine(fleet: &Fleet, scope: &Scope) -> Result<Diagnosis> {
    let members = fleet.select(&scope.node)?;
    let (asked, patience) = (
        scope.sample(&members, MOST_ASKED),
        scope.patience(PATIENCE_SECONDS),
    );
    screen::note(&format!(
        "Examining {}.",
        counted(asked.len() as u128, "node")
    ));
    let (answers, statuses) = tokio::try_join!(
        fleet.ask_each::<answers::Doctor>(&asked, &["doctor"], patience),
        fleet.ask_each(&asked, &["status"], patience)
    )?;
    let mut reports = findings::of_silent(fleet, &members, &answers).await;
    let (mut examined, mut not_checked) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for (member, doctor) in answers
        .into_iter()
        .filter_map(|(member, it)| Some((member, it.ok()?)))
    {
        examined.insert(member.name.as_str());
        for what in &doctor.not_checked {
            not_checked
                .entry(what.clone())
                .or_default()
                .push(member.name.clone());
        }
        reports.extend(doctor.reports(&member.name));
    }
    let mut findings = findings::merge(reports, &examined);
    findings.extend(findings::differences(&statuses));
    findings.extend(findings::of_installation(fleet));
    Ok(Diagnosis {
        healthy: findings.is_empty() && !examined.is_empty(),
        nodes: members.len(),
        examined: examined.into_iter().map(String::from).collect(),
        sampled: asked.len() < members.iter().filter(|it| it.can_be_asked()).count(),
        findings,
        not_checked,
    })
}

impl View for Diagnosis {
    fn text(&self) -> String {
        let mut sections = Vec::from_iter(self.findings.iter().map(Finding::text));
        let omissions = self.not_checked.iter();
        sections.extend(
            omissions.map(|(what, nodes)| format!("Not checked on {}: {what}.", some(nodes, 3))),
        );
        let found = match self.findings.len() {
            0 => "No problems".into(),
            count => counted(count as u128, "problem"),
        };
        let mut summary = format!(
            "{found} found. Examined {} of {}.",
            self.examined.len(),
            counted(self.nodes as u128, "node")
        );
        if self.sampled {
            summary += &format!(
                " The sample was {}; --all examines every node.",
                some(&self.examined, 3)
            );
        }
        if self.findings.iter().any(|it| it.nodes.len() > 2) {
            summary +=
                " A finding on several nodes is worded for the first; --node NAME shows another's.";
        }
        sections.push(summary);
        sections.join("\n\n")
    }
}

impl Judged for Diagnosis {
    fn is_well(&self) -> bool {
        self.healthy
    }
}
