//! `kubectl overlay status`

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use overlay_agent::desk::render::{View, or_dash, table};
use overlay_agent::model::subnet::{Subnet, counted, listed};
use serde::Serialize;
use tokio::time::timeout;

use crate::answers::Status;
use crate::findings::{self, Finding, Report};
use crate::fleet::{Fleet, Member, Scope};
use crate::plan;
use crate::screen::{Judged, shortened};

const MOST_ASKED: usize = 50;
const PATIENCE_SECONDS: u64 = 15;
/// With a sample, the whole command has 5 s.
const HURRIED_SECONDS: u64 = 3;
/// Without `--all`.
const MOST_ROWS: usize = 30;
const MOST_PROBLEMS: usize = 5;

#[derive(Serialize)]
pub struct Overview {
    healthy: bool,
    problems: Vec<Finding>,
    /// Those with problems first.
    nodes: Vec<Row>,
    #[serde(skip)]
    shows_all: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    state: State,
    /// From the agent, else from the API server.
    subnets: Vec<Subnet>,
    /// The agent's own answer.
    agent: Option<Status>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    NoAnswer,
    NotRunning,
    NotReady,
    NoAgentPod,
    /// It serves pods, and is part of a problem.
    Degraded,
    Ready,
    /// It passes its kubelet's readiness probe.
    NotAsked,
    Windows,
}

impl State {
    fn of(member: &Member, answer: Option<&Result<Status, String>>, has_problem: bool) -> Self {
        match answer {
            Some(Err(_)) => Self::NoAnswer,
            Some(Ok(status)) if !status.ready => Self::NotReady,
            None if member.pod.is_none() && member.is_windows => Self::Windows,
            None if member.pod.is_none() && !member.is_process => Self::NoAgentPod,
            None if !member.can_be_asked() => Self::NotRunning,
            None if !member.seems_ready() => Self::NotReady,
            _ if has_problem => Self::Degraded,
            Some(_) => Self::Ready,
            None => Self::NotAsked,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::NoAnswer => "no answer",
            Self::NotRunning => "not running",
            Self::NotReady => "not ready",
            Self::NoAgentPod => "no agent pod",
            Self::Degraded => "degraded",
            Self::Ready => "ready",
            Self::NotAsked => "not asked",
            Self::Windows => "Windows",
        }
    }
}

pub async fn read(fleet: &Fleet, scope: &Scope) -> Result<Overview> {
    let members = fleet.select(&scope.node)?;
    let asked = scope.sample(&members, MOST_ASKED);
    let is_large = members.len() > MOST_ASKED && !scope.all;
    let patience = scope.patience(if is_large {
        HURRIED_SECONDS
    } else {
        PATIENCE_SECONDS
    });
    let (answers, mut subnets) = tokio::join!(
        fleet.ask_each::<Status>(&asked, &["status"], patience),
        subnets_by_node(fleet, asked.len() < members.len(), patience)
    );
    let answers = answers?;

    let mut reports = findings::of_silent(fleet, &members, &answers).await;
    let mut answered = BTreeSet::new();
    for (member, status) in answers
        .iter()
        .filter_map(|(member, it)| Some((member, it.as_ref().ok()?)))
    {
        answered.insert(member.name.as_str());
        let problems = status.problems.iter().chain(&status.peer_problems).cloned();
        reports.extend(problems.map(|problem| Report {
            node: member.name.clone(),
            problem,
            evidence: None,
        }));
    }
    let mut problems = findings::merge(reports, &answered);
    problems.extend(findings::differences(&answers));
    problems.extend(findings::of_installation(fleet));

    let troubled = BTreeSet::from_iter(problems.iter().flat_map(|it| &it.nodes));
    let mut answers = BTreeMap::from_iter(
        answers
            .into_iter()
            .map(|(member, answer)| (&member.name, answer)),
    );
    let mut nodes = Vec::from_iter(members.iter().map(|member| {
        let answer = answers.remove(&member.name);
        let state = State::of(member, answer.as_ref(), troubled.contains(&member.name));
        let agent = answer.and_then(Result::ok);
        let subnets =
            (agent.as_ref().map(|it| it.subnets.clone())).or_else(|| subnets.remove(&member.name));
        Row {
            name: member.name.clone(),
            state,
            subnets: subnets.unwrap_or_default(),
            agent,
        }
    }));
    nodes.sort_by_key(|row| row.state);
    Ok(Overview {
        healthy: problems.is_empty() && nodes.first().is_some_and(|row| row.state == State::Ready),
        problems,
        nodes,
        shows_all: scope.all,
    })
}

/// Empty if that takes too long: the state of the nodes matters more.
async fn subnets_by_node(
    fleet: &Fleet,
    is_wanted: bool,
    patience: Duration,
) -> BTreeMap<String, Vec<Subnet>> {
    if !is_wanted {
        return BTreeMap::new();
    }
    let found = timeout(patience, plan::assigned_subnets(fleet)).await;
    found.ok().and_then(Result::ok).unwrap_or_default()
}

impl Row {
    fn cells(&self) -> [String; 6] {
        let of_agent = |cell: fn(&Status) -> String| {
            or_dash(self.agent.as_ref().map(cell).unwrap_or_default())
        };
        let more = (self.subnets.len() > 1).then(|| format!(" +{}", self.subnets.len() - 1));
        [
            shortened(&self.name, 28),
            self.state.name().into(),
            or_dash(shortened(
                &(listed(self.subnets.first()) + &more.unwrap_or_default()),
                23,
            )),
            of_agent(|it| format!("{}/{}", it.pods, it.pod_capacity)),
            of_agent(|it| {
                format!(
                    "{}/{}",
                    it.peers.saturating_sub(it.unreachable_peers),
                    it.peers
                )
            }),
            of_agent(|it| listed(&it.datapath)),
        ]
    }
}

impl Overview {
    fn totals(&self) -> String {
        let mut states = BTreeMap::<_, usize>::new();
        (self.nodes.iter()).for_each(|row| *states.entry(row.state).or_default() += 1);
        let each = states
            .iter()
            .map(|(state, count)| format!("{count} {}", state.name()));
        let mut facts = vec![[
            "Nodes".to_owned(),
            format!("{}: {}", self.nodes.len(), listed(each)),
        ]];
        let agents = Vec::from_iter(self.nodes.iter().flat_map(|row| &row.agent));
        if !agents.is_empty() {
            let pods: usize = agents.iter().map(|it| it.pods).sum();
            let values = |value: fn(&Status) -> Option<&String>| {
                or_dash(listed(BTreeSet::from_iter(
                    agents.iter().filter_map(|it| value(it)),
                )))
            };
            facts.push([
                "Pods".into(),
                format!(
                    "{pods} on the {} that answered",
                    counted(agents.len() as u128, "node")
                ),
            ]);
            facts.push([
                "Agents".into(),
                format!(
                    "{}; Services {}; NetworkPolicy {}; encryption {}",
                    values(|it| Some(&it.agent_version)),
                    values(|it| it.services.as_ref()),
                    values(|it| it.network_policy.as_ref()),
                    values(|it| it.encryption.as_ref()),
                ),
            ]);
        }
        let note = states.contains_key(&State::NotAsked).then_some(
            "\nAgents that were not asked pass their readiness probes; --all asks every one.",
        );
        table(&[], facts) + note.unwrap_or_default()
    }
}

impl View for Overview {
    fn text(&self) -> String {
        let limit = |most| if self.shows_all { usize::MAX } else { most };
        let hidden =
            |all: usize, most| Some(all.saturating_sub(limit(most))).filter(|&count| count > 0);
        let mut sections = Vec::from_iter(
            self.problems
                .iter()
                .take(limit(MOST_PROBLEMS))
                .map(Finding::text),
        );
        sections
            .extend(hidden(self.problems.len(), MOST_PROBLEMS).map(|count| {
                format!("... and {count} more; `kubectl overlay doctor` shows them.")
            }));
        let rows = self.nodes.iter().take(limit(MOST_ROWS)).map(Row::cells);
        let rest = hidden(self.nodes.len(), MOST_ROWS)
            .map(|count| format!("\n... and {count} more; --all lists them."));
        sections.push(
            table(
                &["NODE", "AGENT", "SUBNET", "PODS", "PEERS", "DATAPATH"],
                rows,
            ) + &rest.unwrap_or_default(),
        );
        sections.push(self.totals());
        sections.join("\n\n")
    }
}

impl Judged for Overview {
    fn is_well(&self) -> bool {
        self.healthy
    }
}
