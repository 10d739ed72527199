//! One real agent among thousands of Nodes on a real API server.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use overlay_tests::{
    Agent, Api, Build, ControlPlane, Daemon, Desk, Fabric, Node, NodeSpec, VXLAN_DEVICE, wait_until,
};
use serde_json::json;

use super::moves::Mover;
use super::{PATIENCE, builds, map_mebibytes, peak_rss_mebibytes, side_by_side, start_agent};
use crate::made_up;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::Distribution;

/// Long enough for an event to reach the agent, and for the agent's next tick.
const SETTLE: Duration = Duration::from_millis(600);

struct Cluster<'a> {
    api: &'a Api,
    node: &'a Node,
    agent: Agent,
    peers: u32,
    /// Print a line for each change of the tunnel's routes and neighbours, and of nftables.
    monitors: [Daemon; 2],
}

pub fn measure(
    fabric: &Fabric,
    plane: &ControlPlane,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let scale = &options.scale;
    eprintln!("creating {} Nodes", scale.nodes);
    let (api, peers) = (Api::open(fabric, plane), scale.nodes - 1);
    made_up::house(fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    api.create_node(&node.spec.to_json())?;
    let node_bytes = side_by_side(peers, |index| api.create_node(&made_up::realistic(index)))?;

    eprintln!("measuring an agent among them");
    let source = ["--kubeconfig", plane.install_agent_kubeconfig(&node)];
    let writes_before = api.writes()?;
    let (agent, start_seconds) = start_agent(Build::Current, &node, &source, peers, PATIENCE)?
        .context("the agent did not get ready")?;
    let monitors = [
        format!("ip monitor link route neigh dev {VXLAN_DEVICE}"),
        "stdbuf -oL nft monitor".to_owned(),
    ];
    let cluster = Cluster {
        monitors: monitors.map(|line| {
            let mut command = node.command("env");
            command.args(line.split(' '));
            Daemon::spawn(&line, command)
        }),
        api: &api,
        node: &node,
        agent,
        peers,
    };
    // The agent announces itself once, which also shows that the count sees its writes.
    wait_until("the agent's first write", PATIENCE, || {
        cluster.api.writes().is_ok_and(|now| now > writes_before)
    });
    sleep(SETTLE);
    let idle_writes = cluster.api_writes_while_idle(Duration::from_secs(scale.idle_seconds))?;
    let [passes, kernel_writes] = cluster.effect_of_heartbeats(scale.changes)?;
    let mover = Mover::new(&api, peers);
    let [answers, delays] = cluster.time_changes(&mover, scale.changes)?;
    let status_seconds =
        super::plugin::status_seconds(&Desk::of_admin(fabric, plane), &api, peers)?;

    let title = format!("{} Nodes on a real API server", scale.nodes);
    let mut table = Table::new(Section::Nodes, title, ["measured"]);
    let heartbeats = format!("{} heartbeats", scale.changes);
    let (rss, maps) = (
        peak_rss_mebibytes(&cluster.agent.process)?,
        map_mebibytes(&node)?,
    );
    let idle = format!("API writes in {} idle seconds", scale.idle_seconds);
    #[rustfmt::skip]
    let figures = [
        ("a Node as JSON (KiB)", node_bytes as f64 / 1024.0, None),
        ("start until all peers are programmed (s)", start_seconds, Some(3.0)),
        ("peak RSS (MiB)", rss, Some(40.0)),
        ("map memory (MiB)", maps, Some(32.0)),
        ("a change until the API server answers, p50 (ms)", answers.median(), None),
        ("a change until the API server answers, p99 (ms)", answers.quantile(0.99), None),
        ("a change until it is in the map, p50 (ms)", delays.median(), None),
        ("a change until it is in the map, p99 (ms)", delays.quantile(0.99), Some(50.0)),
        (&format!("recompiles for {heartbeats}"), passes, Some(0.0)),
        (&format!("kernel writes for {heartbeats}"), kernel_writes, Some(0.0)),
        (&idle, idle_writes as f64, Some(0.0)),
        ("`kubectl overlay status` (s)", status_seconds, Some(5.0)),
    ];
    for (name, value, most) in figures {
        table.line(name, [Figure::Number(value)]);
        if let Some(most) = most {
            let what = format!("{} Nodes: {name}", scale.nodes);
            report.target(Section::Nodes, what, value, Bound::AtMost(most));
        }
    }
    table.line("changes timed", [Figure::Count(delays.count() as u64)]);
    report.tables.push(table);
    drop(cluster);
    if options.released {
        report
            .tables
            .push(builds::compare(&node, &source, &mover, scale)?);
    }
    Ok(())
}

impl Cluster<'_> {
    fn api_writes_while_idle(&self, length: Duration) -> Result<u64> {
        let before = self.api.writes()?;
        sleep(length);
        Ok(self.api.writes()? - before)
    }

    /// The agent's passes, and the changes that the kernel has announced. Only a pass writes a map.
    fn activity(&self) -> Result<[f64; 2]> {
        const PASSES: &str = "overlay_reconcile_duration_seconds_count ";
        let (_, metrics) = self.agent.get("/metrics")?;
        let passes = metrics.lines().find_map(|line| line.strip_prefix(PASSES));
        let passes = passes.context("the agent does not count passes")?.parse()?;
        let events = self.monitors.iter().map(|m| m.log().lines().count());
        Ok([passes, events.sum::<usize>() as f64])
    }

    /// The median of three batches, since the agent's periodic audit may fall into one.
    fn effect_of_heartbeats(&self, count: u32) -> Result<[f64; 2]> {
        let mut batches = Vec::new();
        for batch in 0..3 {
            let before = self.activity()?;
            for turn in 0..count {
                let heartbeat = 1 + batch * count.div_ceil(self.peers) + turn / self.peers;
                let patch = json!({ "status": { "conditions": made_up::conditions(heartbeat) } });
                let name = made_up::node(turn % self.peers).name;
                self.api.patch_node(&format!("{name}/status"), &patch)?;
            }
            sleep(SETTLE);
            let after = self.activity()?;
            batches.push([0, 1].map(|kind| after[kind] - before[kind]));
        }
        Ok([0, 1].map(|kind| Distribution::of(batches.iter().map(|batch| batch[kind])).median()))
    }

    fn time_changes(&self, mover: &Mover, count: u32) -> Result<[Distribution; 2]> {
        let before = self.activity()?;
        let times = mover.time(self.node, count)?;
        // Without such a trace, the heartbeats' zeros would prove nothing.
        wait_until("the changes to show in the counts", PATIENCE, || {
            (self.activity()).is_ok_and(|after| after[0] > before[0] && after[1] > before[1])
        });
        Ok(times)
    }
}
