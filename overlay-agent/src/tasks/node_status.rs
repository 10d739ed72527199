//! What the agent writes to the API: its tunnel end, the NetworkUnavailable condition, and events.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use crate::compile::member::announced_mac;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::flannel;
use crate::model::node::{DIRECT_ROUTING, Node, OVERLAY_IS_UP};
use crate::model::plan::Tunnel;
use crate::model::problem::Problem;
use crate::model::status::{Repair, Status};
use crate::model::wireguard;
use crate::source::node_json::NodeObject;
use crate::source::tracker::jittered;

const RETRY: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const COMPONENT: &str = "overlay-agent";

/// Keeps the API up to date. It runs beside the reconciler, so a slow API never delays forwarding.
/// `announced` holds the problems that already have their event.
pub async fn publish(
    client: Client,
    mut status: watch::Receiver<Status>,
    mut cluster: watch::Receiver<Cluster>,
    announced: &mut BTreeSet<Problem>,
) {
    let mut last_failure = String::new();
    loop {
        let update = Update::of(&status.borrow_and_update(), &cluster.borrow_and_update());
        let sent = tokio::time::timeout(REQUEST_TIMEOUT, update.send(&client, announced)).await;
        match sent.context("the API server did not answer").flatten() {
            Ok(()) => last_failure.clear(),
            Err(error) => {
                let failure = format!("{error:#}");
                if failure != last_failure {
                    tracing::warn!("{failure}");
                    last_failure = failure;
                }
                tokio::time::sleep(jittered(RETRY)).await;
                continue;
            }
        }
        let ended = tokio::select! {
            changed = status.changed() => changed.is_err(),
            changed = cluster.changed() => changed.is_err(),
        };
        if ended {
            return;
        }
    }
}

/// How the API differs from the status.
#[derive(Default)]
struct Update {
    node: Node,
    patch: Option<serde_json::Value>,
    problems: BTreeSet<Problem>,
}

impl Update {
    fn of(status: &Status, cluster: &Cluster) -> Self {
        let Some(node) = cluster
            .node(&status.node)
            .filter(|_| cluster.nodes.is_current())
        else {
            return Self::default();
        };
        // Each node reports its own problems, or one bad Node would cause an event from every other.
        let own = status
            .problems
            .iter()
            .filter(|problem| problem.peer.is_none())
            // Watches resume one by one, so each restart of the API server would cause these too.
            .filter(|problem| problem.code != Code::ApiUnavailable.name());
        Self {
            node: node.clone(),
            patch: patch(status, node),
            problems: own
                .cloned()
                .chain(status.last_repair.as_ref().map(Repair::as_problem))
                .collect(),
        }
    }

    async fn send(self, client: &Client, announced: &mut BTreeSet<Problem>) -> Result<()> {
        let name = &self.node.name;
        if name.is_empty() {
            return Ok(());
        }
        if let Some(patch) = self.patch {
            let nodes = Api::<NodeObject>::all(client.clone());
            let patch = Patch::Strategic(patch);
            (nodes
                .patch_status(name, &PatchParams::default(), &patch)
                .await)
                .with_context(|| {
                    format!("cannot update Node {name} (the agent needs patch on nodes/status)")
                })?;
        }
        announced.retain(|problem| self.problems.contains(problem));
        // Events of cluster-wide objects live in the default namespace.
        let events = Api::<Event>::namespaced(client.clone(), "default");
        for problem in self.problems {
            if !announced.contains(&problem) {
                let event = event(&self.node, &problem);
                (events.create(&PostParams::default(), &event).await)
                    .context("cannot create an Event (the agent needs create on events)")?;
                announced.insert(problem);
            }
        }
        Ok(())
    }
}

fn patch(status: &Status, node: &Node) -> Option<serde_json::Value> {
    let local = status.local.as_ref().filter(|_| status.is_ready())?;
    // The reconciler is about to adopt it. Writing the old one back would make the value flap.
    let has_other_mac = |tunnel: &Tunnel| {
        announced_mac(node, local.subnet_source, tunnel.underlay())
            .is_some_and(|mac| mac != tunnel.mac)
    };
    if local.tunnels.iter().any(has_other_mac) {
        return None;
    }
    let wanted = &local.annotations;
    let changed = wanted
        .iter()
        .filter(|(key, value)| node.annotation(key) != Some(value));
    // Peers would go on using a tunnel end, direct routing or a key that this node no longer has.
    let ends = Family::ALL
        .map(flannel::keys)
        .map(|keys| [keys.backend_data, keys.public_ip]);
    let ends = ends
        .into_iter()
        .flatten()
        .filter(|_| wanted.contains_key(flannel::MANAGED));
    let stale = (ends.chain([DIRECT_ROUTING, wireguard::OFFER, wireguard::MODE]))
        .filter(|&key| node.annotation(key).is_some() && !wanted.contains_key(key));
    let annotations: BTreeMap<_, _> = (changed.map(|(key, value)| (key.as_str(), Some(value))))
        .chain(stale.map(|key| (key, None)))
        .collect();
    if annotations.is_empty() && node.runs_overlay {
        return None;
    }
    let mut patch = json!({"metadata": {"annotations": annotations}});
    if !node.runs_overlay {
        let now = Time(Timestamp::now());
        patch["status"] = json!({"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "reason": OVERLAY_IS_UP,
            "message": "overlay is running on this node",
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        }]});
    }
    Some(patch)
}

fn event(node: &Node, problem: &Problem) -> Event {
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{}-overlay-", node.name)),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(node.name.clone()),
            uid: Some(node.uid.clone()),
            ..ObjectReference::default()
        },
        type_: Some("Warning".into()),
        reason: Some(problem.code.clone()),
        message: Some(problem.to_string()),
        source: Some(EventSource {
            component: Some(COMPONENT.into()),
            host: Some(node.name.clone()),
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}
