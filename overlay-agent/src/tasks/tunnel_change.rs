//! Says that a new tunnel port or VNI will cut traffic, before the agent applies it.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::{Api, Client};
use tokio::time::timeout;

use super::events;
use crate::compile::member::Wire;
use crate::kernel::netlink::Netlink;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, Vni};
use crate::model::host::Device;
use crate::model::installation::{self, Setting};
use crate::model::problem::Problem;
use crate::model::status::Status;
use crate::source::node_json::NodeObject;
use crate::state::Stored;

/// How long the change waits for its Event.
const PATIENCE: Duration = Duration::from_secs(5);

/// Logs it. Call before the last agent's status is replaced.
pub async fn find(config: &Config) -> Option<Problem> {
    let last = Status::load(&config.paths.state.status()).ok().flatten();
    let (before, after) = match last.and_then(|status| status.local) {
        Some(was) => {
            let wire = Wire::resolve(
                config,
                was.predecessor,
                was.subnet_source,
                &Cluster::default(),
            );
            ((was.vni, was.port), (wire.vni, wire.port))
        }
        // The agent keeps those settings of an earlier network's tunnel that it is not given.
        None => {
            let devices = Netlink::open().ok()?.devices().await.ok()?;
            let mut tunnels = devices.into_iter().filter(Device::belongs_to_a_pod_network);
            let held = tunnels.find_map(|device| device.vxlan)?;
            let (vni, chosen) = (Vni::new(held.vni.into())?, config.tunnel);
            let after = (chosen.vni.unwrap_or(vni), chosen.port.unwrap_or(held.port));
            ((vni, held.port), after)
        }
    };
    let problem = (before != after).then(|| warning(before, after))?;
    tracing::warn!(code = %problem.code, "{problem}");
    Some(problem)
}

fn warning((old_vni, old_port): (Vni, u16), (vni, port): (Vni, u16)) -> Problem {
    let undo = installation::fix(&[
        (Setting::Vni, &old_vni.to_string()),
        (Setting::Port, &old_port.to_string()),
    ]);
    Code::TunnelChanging.warning(
        format!(
            "this node's tunnel is about to change from VNI {old_vni} on UDP port {old_port} to VNI \
             {vni} on port {port}; its pods cannot reach pods on another node until that has changed too"
        ),
        format!("let every node change, and allow UDP port {port} between them. To go back, {undo}"),
    )
}

pub async fn announce(client: &Client, node: &str, problem: &Problem) {
    let create = async {
        let own = Api::<NodeObject>::all(client.clone()).get(node).await?;
        events::create(client, node, &own.node, problem, None).await
    };
    let sent: Result<_> = timeout(PATIENCE, create)
        .await
        .context("the API server did not answer");
    if let Err(error) = sent.flatten() {
        tracing::warn!("the change of the tunnel gets no Event: {error:#}");
    }
}
