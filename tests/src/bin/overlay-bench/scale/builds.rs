//! This build and the last release take turns on one node, among the same Nodes.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use overlay_tests::{Build, Node};

use super::moves::Mover;
use super::{PATIENCE, peak_rss_mebibytes, start_agent};
use crate::options::{Scale, Section};
use crate::report::{Figure, Table};
use crate::statistics::{Spread, interleaved};

const FIGURES: [&str; 4] = [
    "start until all peers are programmed (s)",
    "peak RSS (MiB)",
    "a change until it is in the map, p50 (ms)",
    "a change until it is in the map, p99 (ms)",
];

/// No agent may be running on `node`.
pub fn compare(node: &Node, source: &[&str], mover: &Mover, scale: &Scale) -> Result<Table> {
    let samples = interleaved(&[Build::Current, Build::Released], scale.starts, |&build| {
        eprintln!("starting the {build:?} build among them");
        // Each start programs an empty kernel, and has no saved table.
        node.try_overlayctl(&["uninstall"])?;
        let (agent, seconds) = start_agent(build, node, source, mover.peers, PATIENCE)?
            .context("the agent did not get ready")?;
        let ready = Instant::now();
        let [_, delays] = mover.time(node, scale.changes)?;
        // The peak may come with the first periodic audit.
        sleep(Duration::from_secs(scale.idle_seconds).saturating_sub(ready.elapsed()));
        let rss = peak_rss_mebibytes(&agent.process)?;
        Ok([seconds, rss, delays.median(), delays.quantile(0.99)])
    })?;

    let title = format!(
        "{} Nodes beside the last release: medians of {} alternating starts",
        scale.nodes, scale.starts
    );
    let mut table = Table::new(
        Section::Nodes,
        title,
        ["this build", "released", "ratio (quartiles)"],
    );
    for (index, name) in FIGURES.iter().enumerate() {
        let [current, released] =
            [0, 1].map(|build| Vec::from_iter(samples[build].iter().map(|start| start[index])));
        let ratio = Figure::Ratio(Spread::of_ratios(&current, &released));
        let median = |values| Figure::Number(Spread::of(values).median);
        table.line(name, [median(current), median(released), ratio]);
    }
    Ok(table)
}
