//! How time and memory grow with the subnets in a nodes file.

use std::time::Duration;

use anyhow::{Context, Result};
use overlay_tests::{Build, Fabric, NODES_FILE, NodeSpec};

use super::{PATIENCE, map_mebibytes, peak_rss_mebibytes, start_agent};
use crate::made_up;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};

const COLUMNS: [&str; 3] = ["start (s)", "peak RSS (MiB)", "map memory (MiB)"];
/// A start that has missed its target is given up, but not sooner than this.
const LEAST_WAIT_SECONDS: f64 = 60.0;

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let counts = [options.scale.subnets / 10, options.scale.subnets];
    let growth = f64::from(counts[1]) / f64::from(counts[0]);
    let few = start_with(counts[0], PATIENCE)?.context("the agent did not get ready")?;
    let limit = LEAST_WAIT_SECONDS.max(few[0] * (growth + 1.0));
    let many = start_with(counts[1], Duration::from_secs_f64(limit))?;

    let mut table = Table::new(Section::Subnets, "Subnets from a nodes file", COLUMNS);
    table.line(counts[0], few.map(Figure::Number));
    let ratios = match many {
        Some(many) => {
            table.line(counts[1], many.map(Figure::Number));
            let names = ["time", "peak RSS", "map memory"].into_iter().enumerate();
            (names.map(|(index, name)| (name, many[index] / few[index]))).collect()
        }
        None => vec![("time until given up", limit / few[0])],
    };
    report.tables.push(table);
    for (name, ratio) in ratios {
        let what = format!("{} subnets / {}: {name}", counts[1], counts[0]);
        report.target(Section::Subnets, what, ratio, Bound::AtMost(growth));
    }
    Ok(())
}

/// The figures of [`COLUMNS`], unless the start takes over `limit`.
fn start_with(count: u32, limit: Duration) -> Result<Option<[f64; 3]>> {
    eprintln!("measuring {count} subnets");
    let fabric = Fabric::new();
    made_up::house(&fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    let peers = (0..count).map(|index| made_up::node(index).to_json());
    node.write_nodes_file(peers.chain([node.spec.to_json()]));
    let started = start_agent(
        Build::Current,
        &node,
        &["--nodes-file", NODES_FILE],
        count,
        limit,
    )?;
    let Some((agent, seconds)) = started else {
        return Ok(None);
    };
    let rss = peak_rss_mebibytes(&agent.process)?;
    Ok(Some([seconds, rss, map_mebibytes(&node)?]))
}
