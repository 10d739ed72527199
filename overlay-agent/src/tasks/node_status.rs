//! What the agent writes to the API: its tunnel end, the NetworkUnavailable condition, and events.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::events;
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
/// A Node has these until its kubelet, the controller manager and its agent have each had a turn.
const WHILE_JOINING: [Code; 5] = [
    Code::NodeNotFound,
    Code::NoNodeAddress,
    Code::NoInterface,
    Code::NoPodCIDR,
    Code::NoSubnetClaim,
];
const GRACE: Duration = Duration::from_secs(5);

/// Keeps the API up to date. It runs beside the reconciler, so a slow API never delays forwarding.
/// `announced` holds the problems that already have their event.
pub async fn publish(
    client: Client,
    mut status: watch::Receiver<Status>,
    mut cluster: watch::Receiver<Cluster>,
    announced: &mut BTreeSet<Problem>,
) {
    let mut last_failure = String::new();
    let mut joining = Joining::default();
    loop {
        let mut update = Update::of(&status.borrow_and_update(), &cluster.borrow_and_update());
        let grace_ends = joining.hold_back(&mut update.problems, Instant::now());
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
            () = sleep_until(grace_ends.unwrap_or_else(Instant::now)), if grace_ends.is_some() => false,
        };
        if ended {
            return;
        }
    }
}

/// When the grace ends, for each code of [`WHILE_JOINING`] that this node has.
#[derive(Default)]
struct Joining(BTreeMap<&'static str, Instant>);

impl Joining {
    /// Takes out the problems that have not lasted yet, and returns when the first will have.
    fn hold_back(&mut self, problems: &mut BTreeSet<Problem>, now: Instant) -> Option<Instant> {
        for code in WHILE_JOINING.map(Code::name) {
            if problems.iter().any(|problem| problem.code == code) {
                self.0.entry(code).or_insert(now + GRACE);
            } else {
                self.0.remove(code);
            }
        }
        problems.retain(|problem| self.0.get(&*problem.code).is_none_or(|&end| end <= now));
        self.0.values().copied().filter(|&end| end > now).min()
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
        for problem in self.problems {
            if !announced.contains(&problem) {
                events::create(client, name, &self.node, &problem, None).await?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_every_joining_node_has_for_a_moment_waits_and_the_rest_does_not() {
        let (mut joining, start) = (Joining::default(), Instant::now());
        let mut passed = |after: Duration, codes: &[Code]| {
            // The message may change meanwhile, as it counts Nodes.
            let mut problems = codes
                .iter()
                .map(|it| it.error(format!("{after:?}"), ""))
                .collect();
            let next = joining.hold_back(&mut problems, start + after);
            let codes = Vec::from_iter(problems.into_iter().map(|problem| problem.code));
            (codes.join(" "), next.map(|at| at - start))
        };
        let both = [Code::NoPodCIDR, Code::SubnetOverlap];
        assert_eq!(
            passed(Duration::ZERO, &both),
            ("SubnetOverlap".into(), Some(GRACE))
        );
        assert_eq!(
            passed(GRACE, &both),
            ("NoPodCIDR SubnetOverlap".into(), None)
        );
        assert_eq!(passed(GRACE, &[]), (String::new(), None));
        assert_eq!(passed(GRACE, &both[..1]), (String::new(), Some(GRACE * 2)));
    }
}
