//! How time and memory grow with the subnets in a nodes file.

use anyhow::Result;
use overlay_tests::{Fabric, NODES_FILE, NodeSpec};

use super::{map_mebibytes, peak_rss_mebibytes, start_agent};
use crate::made_up;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};

const COLUMNS: [&str; 3] = ["start (s)", "peak RSS (MiB)", "map memory (MiB)"];

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let counts = [options.scale.subnets / 10, options.scale.subnets];
    let [few, many] = [start_with(counts[0])?, start_with(counts[1])?];
    let mut table = Table::new(Section::Subnets, "Subnets from a nodes file", COLUMNS);
    for (count, figures) in counts.into_iter().zip([few, many]) {
        table.line(count, figures.map(Figure::Number));
    }
    report.tables.push(table);
    let growth = f64::from(counts[1]) / f64::from(counts[0]);
    for (index, name) in ["time", "peak RSS", "map memory"].into_iter().enumerate() {
        let what = format!("{} subnets / {}: {name}", counts[1], counts[0]);
        let ratio = many[index] / few[index];
        report.target(Section::Subnets, what, ratio, Bound::AtMost(growth));
    }
    Ok(())
}

fn start_with(count: u32) -> Result<[f64; 3]> {
    eprintln!("measuring {count} subnets");
    let fabric = Fabric::new();
    made_up::house(&fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    let peers = (0..count).map(|index| made_up::node(index).to_json());
    node.write_nodes_file(peers.chain([node.spec.to_json()]));
    let (agent, seconds) = start_agent(&node, &["--nodes-file", NODES_FILE], count)?;
    Ok([seconds, peak_rss_mebibytes(&agent)?, map_mebibytes(&node)?])
}
