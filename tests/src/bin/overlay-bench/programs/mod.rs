//! The cost of each program, by the kernel's own timing of test runs. It leaves the rest of the
//! stack out, and so shows a regression that a noisy machine would hide from the other sections.

mod cases;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions, Xdp};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS;
use aya_obj::programs::XdpAttachType;
use overlay_tests::{Agent, Datapath, Family, Node, NodeSpec, Pod, Stack, ping};

use self::cases::{A_NEW_PEER_EACH_TIME, Case, DIRECT, ONE_PEER_AT_A_TIME, POD, STACK, WIRE, XDP};
use crate::frames::{tc_context, xdp_context};
use crate::meter::Meter;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::{Distribution, Spread, interleaved};
use crate::{assembler, made_up, pins};

/// Does nothing, and so shows what reading the clock costs.
const EMPTY: &str = "/sys/fs/bpf/empty";
const RUNS_PER_MILLISECOND: u32 = 25;

/// A node whose agent has come and gone.
struct Rig {
    node: Node,
    cases: Vec<Case>,
    pods: [Pod; 2],
    _router: Node,
}

/// Nanoseconds by case, rig and round.
type Samples = Vec<Vec<Vec<f64>>>;

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    eprintln!("measuring the programs");
    let peers = options.scale.nodes;
    let rigs = [Rig::in_ipv4(peers, false)?, Rig::in_ipv4(peers, true)?];
    let samples = sample(&rigs, options)?;
    let columns = ["2 peers".to_owned(), format!("{peers} peers")];
    let table = Table::new(Section::Programs, "Nanoseconds per packet", columns);
    report
        .tables
        .push(tabulate(table, &rigs[0].cases, &samples));
    judge(&rigs[0].cases, &samples, options, report);

    let rigs = [Rig::with_the_variants()?];
    let title = "Nanoseconds per packet, dual-stack and with direct routing";
    let table = Table::new(Section::Programs, title, ["2 peers"]);
    let samples = sample(&rigs, options)?;
    report
        .tables
        .push(tabulate(table, &rigs[0].cases, &samples));
    report.tables.push(sizes(&rigs[0].node)?);
    Ok(())
}

/// The rigs have the same cases.
fn sample(rigs: &[Rig], options: &Options) -> Result<Samples> {
    let runs = options.millis * RUNS_PER_MILLISECOND;
    let expected = u64::from(options.rounds) * u64::from(runs);
    let sample_case = |case: usize| {
        let Case { what, counter, .. } = rigs[0].cases[case];
        let count = |rig: &Rig| counter.map(|name| rig.node.status().packets(name));
        let before: Vec<_> = rigs.iter().map(count).collect();
        let samples = interleaved(rigs, options.rounds, |rig| {
            rig.node.run(|| rig.cases[case].nanoseconds(runs))
        })?;
        for (rig, before) in rigs.iter().zip(before) {
            let counted = count(rig).zip(before).map(|(after, before)| after - before);
            ensure!(
                counted.is_none_or(|counted| counted >= expected),
                "{what}: {counter:?} counted {counted:?} of {expected} packets"
            );
        }
        Ok(samples)
    };
    Meter::on_one_core(|_| (0..rigs[0].cases.len()).map(sample_case).collect())
}

fn tabulate(mut table: Table, cases: &[Case], samples: &Samples) -> Table {
    for (case, samples) in cases.iter().zip(samples) {
        let medians = samples.iter().map(|own| Spread::of(own.clone()).median);
        let name = format!("`{}`: {}", case.program, case.what);
        table.line(name, medians.map(Figure::Number));
    }
    table
}

fn judge(cases: &[Case], samples: &Samples, options: &Options, report: &mut Report) {
    for (names, traffic, bound) in [
        (ONE_PEER_AT_A_TIME, "one flow", 1.05),
        (A_NEW_PEER_EACH_TIME, "scattered", 1.15),
    ] {
        let parts = (cases.iter().zip(samples))
            .filter(|(case, _)| case.program != XDP && names.contains(&case.what));
        let [few, many] = [0, 1].map(|rig| {
            let total = |round| parts.clone().map(|(_, own)| own[rig][round]).sum();
            Vec::<f64>::from_iter((0..usize::from(options.rounds)).map(total))
        });
        let peers = options.scale.nodes;
        let what = format!("Programs' time per packet, {peers} peers / 2: {traffic}");
        let ratio = Spread::of_ratios(&many, &few).median;
        report.target(Section::Programs, what, ratio, Bound::AtMost(bound));
    }
}

fn sizes(node: &Node) -> Result<Table> {
    let columns = ["instructions", "verified instructions"];
    let mut table = Table::new(Section::Programs, "Program sizes", columns);
    for name in [POD, WIRE, XDP, STACK, DIRECT] {
        let info = node.run(|| ProgramInfo::from_pin(pins::tables().join(name)));
        let info = info.with_context(|| format!("cannot open {name}"))?;
        let size = info.size_translated().map(|bytes| bytes / 8);
        let counts = size.zip(info.verified_instruction_count());
        let counts: [u32; 2] = counts.context("the kernel hides the counts")?.into();
        table.line(format!("`{name}`"), counts.map(|n| Figure::Count(n.into())));
    }
    Ok(table)
}

impl Rig {
    /// Its remote pods belong to one made-up peer, or to many.
    fn in_ipv4(subnets: u32, each_has_a_node: bool) -> Result<Self> {
        let mut cluster = vec![NodeSpec::alder(), NodeSpec::birch()];
        if each_has_a_node {
            cluster.extend((0..subnets).map(made_up::node));
        } else {
            cluster.push(made_up::node_of_all_pods());
        }
        let mut rig = Self::start(&cluster, &[])?;
        let owner = |subnet| made_up::address(if each_has_a_node { subnet } else { 0 }).into();
        rig.cases = cases::in_ipv4(&rig.node, &rig.pods, subnets, owner);
        Ok(rig)
    }

    fn with_the_variants() -> Result<Self> {
        let mut cluster = NodeSpec::standard([Stack::DUAL.over(&[Family::V4]); 3]);
        cluster[2].address = made_up::address(0).into();
        let mut rig = Self::start(&cluster, &["--direct-routing"])?;
        rig.cases = cases::in_the_variants(&rig.node, &rig.pods[0], [&cluster[1], &cluster[2]]);
        Ok(rig)
    }

    /// It is the first of `cluster`, and the second leads to the rest.
    fn start(cluster: &[NodeSpec], flags: &[&str]) -> Result<Self> {
        let [node, router] = Node::back_to_back([&cluster[0], &cluster[1]]);
        made_up::house(&router);
        made_up::route(&node, &router);
        let agent = Agent::start_on_nodes_file_with(&node, cluster, Datapath::Xdp, flags);
        let pods = ["pa", "pb"].map(|name| node.add_pod(name));
        drop(agent);
        // Resolves the next hop.
        ping(&node, router.address)?;
        let code = assembler::exit_with(0);
        node.run(|| assembler::pin(BPF_PROG_TYPE_SCHED_CLS, &code, EMPTY))?;
        Ok(Self {
            node,
            cases: Vec::new(),
            pods,
            _router: router,
        })
    }
}

impl Case {
    /// Each run is a call of its own, since a repeated run would get the last one's output.
    fn nanoseconds(&self, runs: u32) -> Result<f64> {
        let pin = pins::tables().join(self.program);
        let skb = tc_context(self.device);
        let empty = SchedClassifier::from_pin(EMPTY)?;
        let clock = self.time(&skb, runs, |input| Ok(empty.test_run(input)?.duration))?;
        let total = if self.program == XDP {
            let program = Xdp::from_pin(pin, XdpAttachType::Interface)?;
            let buffer = xdp_context(self.device, &self.frames[0]);
            self.time(&buffer, runs, |input| Ok(program.test_run(input)?.duration))?
        } else {
            let program = SchedClassifier::from_pin(pin)?;
            self.time(&skb, runs, |input| Ok(program.test_run(input)?.duration))?
        };
        Ok(total - clock)
    }

    fn time(
        &self,
        context: &[u8],
        runs: u32,
        run: impl Fn(TestRunOptions) -> Result<Duration>,
    ) -> Result<f64> {
        let frames = self.frames.iter().cycle().take(runs as usize);
        let times = frames.map(|frame| {
            let duration = run(TestRunOptions {
                data_in: Some(frame),
                ctx_in: Some(context),
                ..TestRunOptions::new()
            });
            Ok(duration?.as_nanos() as f64)
        });
        let times = times.collect::<Result<Vec<_>>>()?;
        Ok(Distribution::of(times).mean_of_middle_half())
    }
}
