//! Follows the Nodes of an API server.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::watch;

use super::node_json::NodeObject;
use crate::model::node::{Cluster, Node};
use crate::model::problem::Problem;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);

/// A client from `kubeconfig`, else the pod's service account, else `KUBECONFIG`.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let options = KubeConfigOptions::default();
    let config = match kubeconfig {
        Some(path) => {
            let unusable = || format!("cannot use {} as --kubeconfig", path.display());
            let file = Kubeconfig::read_from(path).with_context(unusable)?;
            let config = kube::Config::from_custom_kubeconfig(file, &options).await;
            config.with_context(unusable)?
        }
        None => match kube::Config::incluster() {
            Ok(config) => config,
            Err(_) => kube::Config::from_kubeconfig(&options).await.context(
                "no cluster is configured; pass --kubeconfig, or --nodes-file to run without one",
            )?,
        },
    };
    Client::try_from(config).context("cannot make a client from the kubeconfig; check its keys")
}

/// Publishes every change that matters to the network; a status heartbeat is none.
pub async fn follow(client: Client, cluster: watch::Sender<Cluster>) {
    let api = Api::<NodeObject>::all(client);
    let watch = || watcher::watcher(api.clone(), watcher::Config::default()).boxed();
    let mut events = watch();
    let mut listing = BTreeMap::new();
    let mut retry = FIRST_RETRY;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listing.clear(),
            Ok(Event::InitApply(NodeObject { node, .. })) => {
                listing.insert(node.name.clone(), node);
            }
            Ok(event) => {
                retry = FIRST_RETRY;
                cluster.send_if_modified(|cluster| {
                    let recovered = !std::mem::take(&mut cluster.problems).is_empty();
                    apply(event, &mut cluster.nodes, &mut listing) || recovered
                });
            }
            Err(error) => {
                tracing::debug!("watching Nodes failed: {error}");
                cluster.send_if_modified(|cluster| {
                    // The first error says the most, and one report is enough.
                    let is_first = cluster.problems.is_empty() && !is_expiry(&error);
                    if is_first {
                        cluster.problems = vec![problem(&error, cluster.nodes.is_some())];
                    }
                    is_first
                });
                tokio::time::sleep(retry).await;
                retry = SLOWEST_RETRY.min(retry * 2);
                if !cluster.borrow().problems.is_empty() {
                    // A resumed watch is silent until a Node changes; a listing proves recovery.
                    events = watch();
                }
            }
        }
    }
}

fn apply(
    event: Event<NodeObject>,
    nodes: &mut Option<BTreeMap<String, Node>>,
    listing: &mut BTreeMap<String, Node>,
) -> bool {
    match (event, nodes) {
        (Event::InitDone, nodes) => {
            let listed = Some(std::mem::take(listing));
            std::mem::replace(nodes, listed) != *nodes
        }
        (Event::Apply(NodeObject { node, .. }), Some(nodes)) => {
            let changed = nodes.get(&node.name) != Some(&node);
            nodes.insert(node.name.clone(), node);
            changed
        }
        (Event::Delete(NodeObject { node, .. }), Some(nodes)) => nodes.remove(&node.name).is_some(),
        _ => false,
    }
}

/// The API server has forgotten where the watch was. The watcher lists again by itself.
fn is_expiry(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::WatchError(status) if status.code == 410)
}

fn problem(error: &watcher::Error, has_nodes: bool) -> Problem {
    let message = format!("cannot watch Nodes: {error}");
    let fix = "check that the API server is reachable from this host, and that the agent's \
               account may list and watch nodes";
    match has_nodes {
        true => Problem::warning("ApiUnavailable", message + "; the last table stays", fix),
        false => Problem::error("ApiUnavailable", message, fix),
    }
}
