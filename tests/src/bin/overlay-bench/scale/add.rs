//! CNI ADD as two nodes fill up: one with overlay's plugin, one with bridge and host-local.

use std::time::Instant;

use anyhow::Result;
use overlay_tests::{Agent, Datapath, Flannel, Node, NodeSpec, PluginCall, PodSpec, Sandbox, Verb};

use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::{Distribution, interleaved};

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let pods = options.scale.pods;
    eprintln!("measuring ADD of {pods} pods");
    let specs = [NodeSpec::alder(), NodeSpec::birch()];
    let nodes = Node::back_to_back(specs.each_ref());
    let _agent = Agent::start_on_nodes_file(&nodes[0], &specs, Datapath::Tc);
    Flannel::install(&nodes[1]);
    let mut sandboxes = Vec::new();
    let times = interleaved(&nodes, pods as u16, |node| {
        let sandbox = Sandbox::new(node, PodSpec::new(&format!("pod-{}", sandboxes.len())));
        // The first plugin alone: those after it are the same on both.
        let call = PluginCall::new(node, Verb::Add, node.cni_configs().remove(0)).on(&sandbox);
        let start = Instant::now();
        call.run()?;
        sandboxes.push(sandbox);
        Ok(start.elapsed().as_secs_f64() * 1e3)
    })?;

    let title = format!("CNI ADD of {pods} pods (ms)");
    let columns = ["first tenth, p50", "last tenth, p50", "all, p99"];
    let mut table = Table::new(Section::Add, title, columns);
    let tenth = pods.div_ceil(10) as usize;
    let median = |times: &[f64]| Distribution::of(times.to_vec()).median();
    let when_full = |times: &[f64]| median(&times[times.len() - tenth..]);
    for (name, times) in ["overlay-cni", "bridge + host-local"].iter().zip(&times) {
        let tail = Distribution::of(times.clone()).quantile(0.99);
        let figures = [median(&times[..tenth]), when_full(times), tail];
        table.line(name, figures.map(Figure::Number));
    }
    report.tables.push(table);
    let what = format!("ADD's time with {pods} pods / bridge + host-local");
    let ratio = when_full(&times[0]) / when_full(&times[1]);
    report.target(Section::Add, what, ratio, Bound::AtMost(1.0));
    Ok(())
}
