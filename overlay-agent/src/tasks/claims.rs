//! Carries out the allocator's steps against the API.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::compile::allocation::{Situation, Step};
use crate::compile::networks;
use crate::ipam::store::Store;
use crate::kernel::netlink::Netlink;
use crate::model::cluster::{Claim, Cluster};
use crate::model::code::Code;
use crate::model::config::Config;
use crate::model::host::Host;
use crate::model::node::Node;
use crate::model::problem::Problem;
use crate::source::claims;
use crate::source::node_json::NodeObject;

/// How soon a full node is noticed, while a plugin waits.
const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// How far the watch may lag behind this agent's own write.
const MAX_WATCH_LAG: Duration = Duration::from_secs(60);
/// How long the garbage collector may take to delete the claims of a Node that is gone.
const COLLECTION: Duration = Duration::from_secs(10);

pub async fn run(client: Client, config: Config, cluster: watch::Sender<Cluster>) {
    let store = Store::new(&config.paths.state);
    let mut changes = cluster.subscribe();
    loop {
        let count = || store.addresses().unwrap_or_default().len();
        let (counted, pods) = (count(), store.all_addresses().unwrap_or_default());
        let (problem, failed) = match take_step(&client, &config, &pods, &mut changes).await {
            Ok(Step::Wait(problem)) => (problem, false),
            Ok(_) => continue,
            Err(error) => {
                let fix = "apply deploy/overlay.yaml, which has the CRD and the permissions";
                let message = format!("cannot update this node's SubnetClaims: {error:#}");
                (Some(Code::CannotClaim.warning(message, fix)), true)
            }
        };
        cluster.send_if_modified(|cluster| {
            cluster.replace_problems(|held| !super::flanneld::is_about_it(held), problem)
        });
        if failed {
            sleep(RETRY).await;
            continue;
        }
        while count() == counted && timeout(POLL, changes.changed()).await.is_err() {}
    }
}

/// Returns once the watch shows the step's effect, so that the next step builds on it.
async fn take_step(
    client: &Client,
    config: &Config,
    pods: &[IpAddr],
    cluster: &mut watch::Receiver<Cluster>,
) -> Result<Step> {
    let devices = Netlink::open()?.devices().await?;
    let host = Host {
        devices,
        ..Host::default()
    };
    let Some((step, node)) = decide(config, &cluster.borrow_and_update(), &host, pods) else {
        return Ok(Step::Wait(None));
    };
    let (subnet, before) = match &step {
        Step::Wait(_) => return Ok(step),
        Step::Create(subnet) => (*subnet, None),
        Step::Confirm(claim) | Step::Withdraw(claim) | Step::Release(claim) => {
            (claim.subnet, Some(claim))
        }
    };
    let name = Claim::name_for(subnet);
    let has_moved = |cluster: &Cluster| {
        cluster
            .claims
            .items
            .as_ref()
            .and_then(|claims| claims.get(&name))
            != before
    };
    let written = timeout(WRITE_TIMEOUT, write(client, &step, &name, &node)).await;
    let max_lag = match written.context("the API server did not answer")? {
        Ok(true) => MAX_WATCH_LAG,
        // A watch is behind.
        Ok(false) => {
            sleep(POLL).await;
            return Ok(step);
        }
        // Another agent was first, which the watch is about to show, unless its claim comes and
        // goes unseen.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {
            sleep(POLL / 4).await;
            RETRY * 2
        }
        // The admission policy leaves another node's claim to the garbage collector.
        Err(kube::Error::Api(status)) if status.code == 422 && matches!(step, Step::Release(_)) => {
            return Ok(
                match timeout(COLLECTION, cluster.wait_for(has_moved)).await {
                    Ok(_) => step,
                    Err(_) => Step::Wait(Some(uncollected(&name))),
                },
            );
        }
        Err(error) => return Err(error.into()),
    };
    let _ = timeout(max_lag, cluster.wait_for(has_moved)).await;
    Ok(step)
}

fn uncollected(claim: &str) -> Problem {
    Code::CannotClaim.warning(
        format!("the SubnetClaim {claim} outlives its Node, and no block is claimed until it goes"),
        format!(
            "check that kube-controller-manager runs its garbage collector, or run `kubectl delete \
             subnetclaim {claim}`"
        ),
    )
}

fn decide(
    config: &Config,
    cluster: &Cluster,
    host: &Host,
    pods: &[IpAddr],
) -> Option<(Step, Node)> {
    let is_current =
        cluster.is_complete() && cluster.nodes.is_current() && cluster.claims.is_current();
    let node = cluster.node(&config.node_name).filter(|_| is_current)?;
    let underlay: Vec<_> = host
        .underlay()
        .into_iter()
        .map(|(range, _)| range)
        .collect();
    let situation = Situation {
        node,
        cluster,
        networks: &networks::resolve(&config.addressing, cluster, &mut Vec::new()),
        block_prefix: config.addressing.block_prefix,
        underlay: &underlay,
        pods,
    };
    Some((situation.next_step(), node.clone()))
}

/// False if the step turned out to be needless.
async fn write(client: &Client, step: &Step, name: &str, node: &Node) -> kube::Result<bool> {
    let api = claims::api(client);
    match step {
        Step::Wait(_) => return Ok(false),
        Step::Create(subnet) => {
            let object = serde_json::from_value(json!({
                "apiVersion": claims::API_VERSION,
                "kind": "SubnetClaim",
                "metadata": {
                    "name": name,
                    "ownerReferences": [
                        {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid},
                    ],
                },
                "spec": {"node": node.name, "nodeUID": node.uid, "subnet": subnet, "confirmed": false},
            }));
            api.create(
                &PostParams::default(),
                &object.map_err(kube::Error::SerdeError)?,
            )
            .await?;
        }
        Step::Confirm(claim) => {
            // The uid makes the patch fail if the name has passed to another claim.
            let patch = json!({"metadata": {"uid": claim.uid}, "spec": {"confirmed": true}});
            api.patch(name, &PatchParams::default(), &Patch::Merge(patch))
                .await?;
            tracing::info!("claimed {}", claim.subnet);
        }
        Step::Withdraw(claim) | Step::Release(claim) => {
            let mut resource_version = None;
            if matches!(step, Step::Withdraw(_)) {
                // A confirmed claim may have pods, whatever the watch has shown so far.
                // It is listed by name, since the agent's ClusterRole does not grant `get`.
                let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
                let Some(held) = api.list(&by_name).await?.items.pop() else {
                    return Ok(false);
                };
                resource_version = held.resource_version();
                if claims::read(held).as_ref() != Some(claim) {
                    return Ok(false);
                }
            } else {
                let owner = Api::<NodeObject>::all(client.clone())
                    .get_opt(&claim.node)
                    .await?;
                if owner.is_some_and(|owner| claim.belongs_to(&owner.node)) {
                    return Ok(false);
                }
                tracing::info!(
                    "releasing {}, since Node {} is gone",
                    claim.subnet,
                    claim.node
                );
            }
            let only_this = Preconditions {
                uid: Some(claim.uid.clone()),
                resource_version,
            };
            api.delete(name, &DeleteParams::default().preconditions(only_this))
                .await?;
        }
    }
    Ok(true)
}
