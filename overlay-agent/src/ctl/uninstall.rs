//! `overlayctl uninstall`: takes overlay off this host, and off its Node.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use crate::model::family::Family;
use crate::model::paths::{Paths, StateDir};
use crate::model::status::Status;
use crate::model::text::{command_word, message};
use crate::model::{flannel, node, wireguard};
use crate::resource::uninstall;
use crate::source::api::{self, Access};
use crate::source::node_json::NodeObject;
use crate::state::Stored;

const PATIENCE: Duration = Duration::from_secs(10);
/// Those that only the agent writes. `overlay.internal/datapath` is the operator's.
const OWN_ANNOTATIONS: [&str; 5] = [
    node::PORT,
    node::MTU,
    node::DIRECT_ROUTING,
    wireguard::OFFER,
    wireguard::MODE,
];

/// Returns what the operator should know. A Node that cannot be reached does not stop the removal.
pub async fn run(paths: &Paths) -> Result<Vec<String>> {
    let mut failure = None;
    let leave = async |keeps_tunnel| failure = leave_cluster(&paths.state, keeps_tunnel).await;
    let mut notes = uninstall::run_with(paths, leave).await?;
    notes.extend(failure);
    Ok(notes)
}

async fn leave_cluster(state: &StateDir, keeps_tunnel: bool) -> Option<String> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let is_in_pod = super::is_in_pod();
    let mut access = super::agents_access(state);
    // An agent with a nodes file wrote to no Node.
    (is_in_pod || access.kubeconfig.is_some() || state.cluster().exists()).then_some(())?;
    let saved_name = Status::load(&state.status()).ok().flatten();
    let name = (saved_name.map(|status| status.node)).or_else(|| variable("NODE_NAME"))?;
    access.server = variable("OVERLAY_API_SERVER").or(access.server);
    let cleaned = async {
        // The user's own kubeconfig may be for another cluster with a Node of this name.
        ensure!(
            is_in_pod || access.kubeconfig.is_some(),
            "the agent's credentials are not on this host"
        );
        let cleaned = timeout(PATIENCE, clean_node(&access, &name, keeps_tunnel)).await;
        cleaned.context("the API server did not answer")?
    };
    let error = cleaned.await.err()?;
    Some(message(&format!(
        "Node {name} still has overlay's condition and annotations: {error:#}. Before another \
         network starts there, run `kubectl patch node {} --subresource=status -p '{}'`",
        command_word(&name, "NODE"),
        removal(true, keeps_tunnel)
    )))
}

async fn clean_node(access: &Access, name: &str, keeps_tunnel: bool) -> Result<()> {
    let nodes = Api::<NodeObject>::all(api::connect(access).await?);
    while let Some(object) = nodes.get_opt(name).await? {
        let has_ours = (OWN_ANNOTATIONS.iter()).any(|key| object.node.annotation(key).is_some());
        if !has_ours && !object.node.runs_overlay {
            break;
        }
        let mut patch = removal(object.node.runs_overlay, keeps_tunnel);
        // The next network may be writing its own condition just now.
        patch["metadata"]["resourceVersion"] = object.resource_version().into();
        let (options, patch) = (PatchParams::default(), Patch::Strategic(patch));
        match nodes.patch_status(name, &options, &patch).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            patched => return Ok(patched.map(drop)?),
        }
    }
    Ok(())
}

/// Once another network has declared itself up, the condition and flannel's annotations are its own.
/// Peers also need those annotations for as long as the tunnel stays.
fn removal(runs_overlay: bool, keeps_tunnel: bool) -> Value {
    let ends = Family::ALL
        .map(flannel::keys)
        .map(|keys| [keys.backend_data, keys.public_ip]);
    let flannels = (ends.into_iter().flatten())
        .chain([flannel::MANAGED, flannel::BACKEND_TYPE])
        .filter(|_| runs_overlay && !keeps_tunnel);
    let keys = OWN_ANNOTATIONS.into_iter().chain(flannels);
    let annotations = Map::from_iter(keys.map(|key| (key.to_owned(), Value::Null)));
    let mut patch = json!({ "metadata": { "annotations": annotations } });
    if runs_overlay {
        let condition = json!({ "type": "NetworkUnavailable", "$patch": "delete" });
        patch["status"] = json!({ "conditions": [condition] });
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_next_network_needs_or_has_written_stays() {
        for (runs_overlay, keeps_tunnel, removed) in [
            (true, false, [true, true, true]),
            (true, true, [true, true, false]),
            (false, false, [true, false, false]),
        ] {
            let patch = removal(runs_overlay, keeps_tunnel).to_string();
            let parts = [node::PORT, "NetworkUnavailable", flannel::MANAGED];
            assert_eq!(parts.map(|part| patch.contains(part)), removed, "{patch}");
        }
    }
}
