//! `kubectl overlay` among thousands of Nodes. They have no kubelets, so no agent answers.

use std::time::Instant;

use anyhow::{Result, ensure};
use overlay_tests::checks::policy::pod_object;
use overlay_tests::{Api, Desk};
use serde_json::json;

use crate::made_up;
use crate::statistics::Distribution;

const RUNS: usize = 3;

/// The median seconds of `status`, with an agent's pod on each of the made-up nodes.
pub fn status_seconds(desk: &Desk, api: &Api, nodes: u32) -> Result<f64> {
    api.store((0..nodes).map(|index| {
        let labels = json!({ "app.kubernetes.io/name": "overlay" });
        let name = format!("overlay-system/overlay-{index:05}");
        let mut pod = pod_object(
            &name,
            &made_up::node(index).name,
            labels,
            &[made_up::address(index).into()],
        );
        pod["spec"]["containers"][0]["name"] = "agent".into();
        pod["status"]["containerStatuses"] =
            json!([{ "name": "agent", "ready": true, "state": { "running": {} } }]);
        pod
    }))?;
    let mut seconds = Vec::new();
    for _ in 0..RUNS {
        let began = Instant::now();
        let ran = desk.run("status");
        seconds.push(began.elapsed().as_secs_f64());
        let counts_all = ran.stdout.contains(&format!(" {}: ", nodes + 1));
        ensure!(ran.code == Some(1) && counts_all, "{ran:?}");
    }
    Ok(Distribution::of(seconds).median())
}
