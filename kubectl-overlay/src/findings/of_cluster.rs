//! What no one agent can see: agents that are missing or silent, and settings that differ.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use overlay_agent::desk::mailbox::SIGN_PREFIX;
use overlay_agent::model::problem::Problem;
use overlay_agent::model::subnet::listed;
use tokio::time::timeout;

use super::{Finding, NAMED, Report};
use crate::answers::Status;
use crate::fleet::{Answer, Fleet, Member};
use crate::screen::some;

pub const NO_ANSWER: &str = "AgentSilent";
const LOGS_READ: usize = 10;
const LOG_TIMEOUT: Duration = Duration::from_secs(1);
const ROLLOUT: &str = "`kubectl -n overlay-system rollout status daemonset/overlay`";

pub fn of_installation(fleet: &Fleet) -> Option<Finding> {
    let status = fleet.daemon_set.as_ref()?.status.as_ref()?;
    let (updated, wanted) = (
        status.updated_number_scheduled.unwrap_or(0),
        status.desired_number_scheduled,
    );
    (updated < wanted).then(|| {
        let message = format!(
            "only {updated} of {wanted} agents have the DaemonSet's current image and settings"
        );
        let fix = format!("wait for {ROLLOUT}; an agent that is not ready holds it up");
        Finding::new(
            Vec::new(),
            Problem::warning("RolloutIncomplete", message, fix),
        )
    })
}

/// For each of `members` whose agent gave no answer, or was not asked and is not ready.
pub async fn of_silent<T>(
    fleet: &Fleet,
    members: &[&Member],
    answers: &[Answer<'_, T>],
) -> Vec<Report> {
    let answers = BTreeMap::from_iter(
        answers
            .iter()
            .map(|(member, answer)| (&member.name, answer)),
    );
    let silent = members.iter().filter_map(|&member| {
        let problem = match (&member.pod, answers.get(&member.name)) {
            (_, Some(Ok(_))) => return None,
            (None, _) if member.is_windows => return None,
            (_, None) if member.seems_ready() => return None,
            (None, _) if !member.is_process => without_pod(fleet),
            (None, Some(Err(why))) => Problem::error(
                NO_ANSWER,
                format!("cannot ask the agent, which is a plain process: {why}"),
                format!("start overlay-agent there. If it is gone for good, run `kubectl -n overlay-system delete configmap {SIGN_PREFIX}{}`", member.name),
            ),
            (Some(pod), _) if !member.can_be_asked() => Problem::error(
                "AgentNotRunning",
                format!("the agent's pod is {}", pod.state),
                format!("see `kubectl -n overlay-system describe pod {}` and its log", pod.name),
            ),
            (_, Some(Err(why))) => Problem::error(
                NO_ANSWER,
                format!("the agent does not answer: {why}"),
                "check that the node is up, and that the API server can reach its kubelet on TCP 10250",
            ),
            (_, None) => Problem::error(
                "AgentNotReady",
                "the Node or its agent is not ready, and there were too many such to ask each",
                format!("run `kubectl overlay doctor --node {}`", member.name),
            ),
        };
        Some((member, problem))
    });
    let mut room = LOGS_READ;
    let reports = silent.map(|(member, problem)| {
        let crashed = (member.pod.as_ref())
            .filter(|pod| room > 0 && ["CrashLoopBackOff", "Error"].contains(&&*pod.state));
        room -= usize::from(crashed.is_some());
        async move {
            let last_line = async {
                timeout(LOG_TIMEOUT, fleet.log(crashed?, 1, false))
                    .await
                    .ok()?
                    .ok()
            };
            let evidence = last_line
                .await
                .map(|line| format!("its log ends: {}", line.trim()));
            Report {
                node: member.name.clone(),
                problem,
                evidence,
            }
        }
    });
    join_all(reports).await
}

fn without_pod(fleet: &Fleet) -> Problem {
    let fix = match fleet.daemon_set {
        Some(_) => {
            "give the Node the labels and tolerations that `kubectl -n overlay-system describe daemonset overlay` asks for"
        }
        None => "install overlay; `kubectl overlay plan` previews that",
    };
    let fix = format!(
        "{fix}. An agent that runs as a plain process needs to create and watch ConfigMaps in overlay-system"
    );
    Problem::error("NoAgentPod", "there is no agent pod to ask", fix)
}

/// Those that must be the same on every node. The datapath and the MTU need not be.
fn settings(status: &Status) -> [(&'static str, Option<String>); 9] {
    let text = |value: &Option<String>| value.clone();
    [
        ("version", Some(status.agent_version.clone())),
        ("--port", status.port.map(|it| it.to_string())),
        ("--vni", status.vni.map(|it| it.to_string())),
        ("--encryption", text(&status.encryption)),
        ("--network-policy", text(&status.network_policy)),
        ("--services", text(&status.services)),
        (
            "--direct-routing",
            status.direct_routing.map(|it| it.to_string()),
        ),
        ("--subnet-source", text(&status.subnet_source)),
        (
            "--pod-network",
            Some(listed(&status.pod_network)).filter(|it| !it.is_empty()),
        ),
    ]
}

/// The nodes of each finding are those outside the largest group.
pub fn differences(answers: &[Answer<Status>]) -> Vec<Finding> {
    let mut holders = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (member, answer) in answers {
        for (name, value) in answer.iter().flat_map(settings) {
            if let Some(value) = value {
                holders
                    .entry(name)
                    .or_default()
                    .entry(value)
                    .or_default()
                    .push(member.name.clone());
            }
        }
    }
    let differing = holders.into_iter().filter(|(_, values)| values.len() > 1);
    let findings = differing.map(|(name, values)| {
        let mut groups = Vec::from_iter(values);
        groups.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
        let each = groups
            .iter()
            .take(NAMED)
            .map(|(value, nodes)| format!("{value} on {}", some(nodes, 3)));
        let code = if name == "version" {
            "VersionsDiffer"
        } else {
            "SettingsDiffer"
        };
        let message = format!(
            "the agents differ in {name}: {}",
            Vec::from_iter(each).join("; ")
        );
        let fix = format!(
            "let a rollout finish, with {ROLLOUT}; otherwise give every agent the same {name}"
        );
        let odd = groups.into_iter().skip(1).flat_map(|(_, nodes)| nodes);
        Finding::new(odd.collect(), Problem::warning(code, message, fix))
    });
    findings.collect()
}
