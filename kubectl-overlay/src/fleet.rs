//! The nodes, their agents' pods, and asking many agents at once.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Args, value_parser};
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, LogParams};
use overlay_agent::source::api::NAMESPACE;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::api::{self, CONTAINER, Connection};
use crate::exec::Place;
use crate::{mailbox, screen};

/// Each is a connection to the API server, and one from there to a kubelet.
const AT_ONCE: usize = 50;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Which agents to ask.
#[derive(Args, Clone, Default)]
pub struct Scope {
    /// Only this node; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub node: Vec<String>,
    /// Ask and list every node, however many there are
    #[arg(long, conflicts_with = "node")]
    pub all: bool,
    /// How long to wait for an agent's answer
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=3600))]
    pub timeout: Option<u64>,
}

pub struct Fleet {
    pub connection: Connection,
    /// By name.
    pub members: Vec<Member>,
    pub daemon_set: Option<DaemonSet>,
}

#[derive(Default)]
pub struct Member {
    pub name: String,
    pub is_node_ready: bool,
    pub is_windows: bool,
    pub address: Option<IpAddr>,
    pub pod: Option<AgentPod>,
    /// Its agent has no pod, and is asked by way of ConfigMaps.
    pub is_process: bool,
}

pub struct AgentPod {
    pub name: String,
    /// As `kubectl get pods` shows it.
    pub state: String,
    pub is_ready: bool,
}

/// An agent's answer, or why there is none.
pub type Answer<'a, T> = (&'a Member, Result<T, String>);

impl Member {
    /// By the kubelet's probe of the agent. A kubelet that is down leaves its pods as they were.
    pub fn seems_ready(&self) -> bool {
        let is_ready = |pod: &AgentPod| pod.is_ready && pod.is_running();
        self.is_node_ready && (self.is_process || self.pod.as_ref().is_some_and(is_ready))
    }

    pub fn can_be_asked(&self) -> bool {
        self.is_process || self.runs_pod()
    }

    pub fn runs_pod(&self) -> bool {
        self.pod.as_ref().is_some_and(AgentPod::is_running)
    }
}

impl AgentPod {
    fn is_running(&self) -> bool {
        self.state == "Running"
    }
}

impl Fleet {
    pub async fn list(connection: Connection) -> Result<Self> {
        let (every, ours) = (
            ListParams::default(),
            ListParams::default().labels("app.kubernetes.io/name=overlay"),
        );
        let path = format!("/api/v1/namespaces/{NAMESPACE}/pods");
        let (nodes, pods, daemon_set, processes) = tokio::join!(
            connection.table("/api/v1/nodes", &every),
            connection.table(&path, &ours),
            connection.daemon_set(),
            mailbox::nodes(&connection)
        );
        let (nodes, pods, daemon_set) = (nodes?, pods?, daemon_set?);
        if !processes.is_empty() {
            mailbox::tidy(&connection).await;
        }
        let mut by_node = BTreeMap::<_, AgentPod>::new();
        for [name, ready, state, node] in pods.columns(["Name", "Ready", "Status", "Node"]) {
            // During a rollout, a node can have two.
            if by_node.get(node).is_none_or(|other| !other.is_running()) {
                let is_ready = ready
                    .split_once('/')
                    .is_some_and(|(ready, all)| ready == all);
                let (name, state) = (name.into(), state.into());
                by_node.insert(
                    node,
                    AgentPod {
                        name,
                        state,
                        is_ready,
                    },
                );
            }
        }
        let rows = nodes.columns(["Name", "Status", "Internal-IP", "OS-Image"]);
        let mut members = Vec::from_iter(rows.map(|[name, state, address, system]| Member {
            name: name.into(),
            is_node_ready: state.split(',').any(|word| word == "Ready"),
            is_windows: system.starts_with("Windows"),
            address: address.parse().ok(),
            is_process: processes.contains(name) && !by_node.contains_key(name),
            pod: by_node.remove(name),
        }));
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self {
            connection,
            members,
            daemon_set,
        })
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        let place = self.members.binary_search_by_key(&name, |it| &it.name).ok();
        let found = place.map(|at| &self.members[at]);
        found.with_context(|| format!("there is no Node {name:?}; `kubectl get nodes` lists them"))
    }

    /// Those that are named, or else all.
    pub fn select(&self, names: &[String]) -> Result<Vec<&Member>> {
        let mut named = Vec::<&Member>::new();
        for name in names {
            if named.iter().all(|it| it.name != *name) {
                named.push(self.member(name)?);
            }
        }
        Ok(if named.is_empty() {
            self.members.iter().collect()
        } else {
            named
        })
    }

    pub fn agent<'a>(&self, member: &'a Member) -> Result<Place<'a>> {
        match &member.pod {
            Some(pod) if pod.is_running() => Ok(Place {
                pods: self.connection.within(NAMESPACE),
                pod: &pod.name,
                container: CONTAINER,
            }),
            Some(pod) => Err(anyhow!("its agent's pod {} is {}", pod.name, pod.state)),
            None if member.is_process => Err(anyhow!(
                "its agent runs as a plain process; run overlayctl on the node"
            )),
            None => Err(anyhow!("it has no agent pod")),
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, member: &Member, arguments: &[&str]) -> Result<T> {
        (self.ask_within(member, arguments, ANSWER_TIMEOUT).await)
            .with_context(|| format!("cannot ask node {}", member.name))
    }

    async fn ask_within<T: DeserializeOwned>(
        &self,
        member: &Member,
        arguments: &[&str],
        patience: Duration,
    ) -> Result<T> {
        let answer = if member.is_process {
            mailbox::ask(&self.connection, &member.name, arguments, patience).await
        } else {
            timeout(patience, self.agent(member)?.ask(arguments))
                .await
                .ok()
        };
        answer.with_context(|| format!("no answer came within {} s", patience.as_secs()))?
    }

    /// Gives each batch of agents `patience`. It fails only if the user may not ask.
    pub async fn ask_each<'a, T: DeserializeOwned>(
        &self,
        members: &[&'a Member],
        arguments: &[&str],
        patience: Duration,
    ) -> Result<Vec<Answer<'a, T>>> {
        let ask =
            async |member: &'a Member| (member, self.ask_within(member, arguments, patience).await);
        let mut asking = stream::iter(members.iter().copied())
            .map(ask)
            .buffer_unordered(AT_ONCE);
        let mut answers = Vec::new();
        loop {
            screen::progress(
                &format!("Asking agents for {}", arguments[0]),
                answers.len(),
                members.len(),
            );
            match asking.next().await {
                Some((_, Err(error))) if api::is_refusal(&error) => return Err(error),
                Some((member, answer)) => {
                    answers.push((member, answer.map_err(|it| api::describe(&it))))
                }
                None => break,
            }
        }
        answers.sort_by_key(|(member, _)| &member.name);
        Ok(answers)
    }

    /// The last lines, of the running container or of the one before.
    pub async fn log(&self, pod: &AgentPod, lines: i64, previous: bool) -> Result<String> {
        let params = LogParams {
            container: Some(CONTAINER.into()),
            tail_lines: Some(lines),
            limit_bytes: Some(8 << 20),
            previous,
            ..LogParams::default()
        };
        api::timely(
            self.connection
                .within::<Pod>(NAMESPACE)
                .logs(&pod.name, &params),
        )
        .await
    }
}

impl Scope {
    /// The agents to ask among `members`: all, or at most `limit`.
    pub fn sample<'a>(&self, members: &[&'a Member], limit: usize) -> Vec<&'a Member> {
        let askable = members.iter().copied().filter(|it| it.can_be_asked());
        if self.all || !self.node.is_empty() {
            return askable.collect();
        }
        let (well, unwell): (Vec<_>, Vec<_>) = askable.partition(|it| it.seems_ready());
        // Some that seem well are always asked, since they see what the others cannot say.
        let mut chosen = spread(&unwell, limit - well.len().min(limit / 2));
        chosen.extend(spread(&well, limit - chosen.len()));
        chosen
    }

    pub fn patience(&self, usual_seconds: u64) -> Duration {
        Duration::from_secs(self.timeout.unwrap_or(usual_seconds))
    }
}

/// At most `limit`, evenly apart. Names tend to follow racks and pools.
pub fn spread<T: Copy>(all: &[T], limit: usize) -> Vec<T> {
    let count = limit.min(all.len());
    (0..count)
        .map(|step| all[step * all.len() / count])
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_sample_is_bounded_and_favours_the_unready(ready in prop::collection::vec(any::<bool>(), 0..80), limit in 1..40_usize) {
            let members = Vec::from_iter(ready.iter().enumerate().map(|(number, &is_ready)| Member {
                name: number.to_string(),
                is_node_ready: true,
                pod: Some(AgentPod { name: String::new(), state: "Running".into(), is_ready }),
                ..Member::default()
            }));
            let chosen = Scope::default().sample(&Vec::from_iter(&members), limit);
            let names = BTreeSet::from_iter(chosen.iter().map(|it| &it.name));
            prop_assert_eq!((chosen.len(), names.len()), (limit.min(ready.len()), chosen.len()));
            let unready = ready.iter().filter(|&&it| !it).count();
            prop_assert!(chosen.iter().filter(|it| !it.seems_ready()).count() >= unready.min(limit.div_ceil(2)));
        }
    }
}
