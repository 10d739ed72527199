//! The cost of each program, by the kernel's own timing of test runs. It leaves the rest of the
//! stack out, and so shows a regression that a noisy machine would hide from the other sections.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions, Xdp};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS;
use aya_obj::programs::XdpAttachType;
use overlay_tests::{Agent, Datapath, NIC, Node, NodeSpec, Pod, VXLAN_DEVICE, ping};

use crate::frames::{Device, STRANGER, ipv4, tc_context, xdp_context};
use crate::meter::Meter;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::{Distribution, Spread, interleaved};
use crate::{assembler, made_up, pins};

const POD: &str = "overlay_pod";
const WIRE: &str = "overlay_wire";
const XDP: &str = "overlay_xdp";
const STACK: &str = "overlay_stack";
/// Does nothing, and so shows what reading the clock costs.
const EMPTY: &str = "/sys/fs/bpf/empty";
const RUNS_PER_MILLISECOND: u32 = 25;
const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 10);

struct Case {
    program: &'static str,
    what: &'static str,
    /// The counter that proves that the frames went the way that is meant.
    counter: Option<&'static str>,
    device: Device,
    /// Taken in turn.
    frames: Vec<Vec<u8>>,
}

/// A node whose remote pods belong to one made-up peer, or to many.
struct Rig {
    node: Node,
    cases: Vec<Case>,
    _alive: (Node, [Pod; 2]),
}

/// Cases whose sum is a packet's way through both nodes.
const ONE_PEER_AT_A_TIME: [&str; 2] = ["encapsulate", "decapsulate"];
const A_NEW_PEER_EACH_TIME: [&str; 2] = ["encapsulate, scattered", "decapsulate, scattered"];

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    eprintln!("measuring the programs");
    let peers = options.scale.nodes;
    let rigs = [Rig::start(peers, false)?, Rig::start(peers, true)?];
    let runs = options.millis * RUNS_PER_MILLISECOND;
    // For each case, each rig's samples.
    let samples = Meter::on_one_core(|_| {
        let cases = 0..rigs[0].cases.len();
        (cases.map(|case| Rig::sample(&rigs, case, options.rounds, runs)))
            .collect::<Result<Vec<_>>>()
    })?;

    let columns = ["2 peers".to_owned(), format!("{peers} peers")];
    let mut table = Table::new(Section::Programs, "Nanoseconds per packet", columns);
    let cases = || rigs[0].cases.iter().zip(&samples);
    for (case, samples) in cases() {
        let medians = samples.iter().map(|own| Spread::of(own.clone()).median);
        let name = format!("`{}`: {}", case.program, case.what);
        table.line(name, medians.map(Figure::Number));
    }
    report.tables.push(table);
    for (names, traffic) in [
        (ONE_PEER_AT_A_TIME, "one flow"),
        (A_NEW_PEER_EACH_TIME, "scattered"),
    ] {
        let [few, many] = [0, 1].map(|rig| {
            let parts =
                cases().filter(|(case, _)| case.program != XDP && names.contains(&case.what));
            let total = |round| parts.clone().map(|(_, own)| own[rig][round]).sum();
            Vec::<f64>::from_iter((0..usize::from(options.rounds)).map(total))
        });
        let what = format!("Programs' time per packet, {peers} peers / 2: {traffic}");
        let ratio = Spread::of_ratios(&many, &few).median;
        report.target(Section::Programs, what, ratio, Bound::AtMost(1.05));
    }

    let columns = ["instructions", "verified instructions"];
    let mut table = Table::new(Section::Programs, "Program sizes", columns);
    for name in [POD, WIRE, XDP, STACK] {
        let info = (rigs[0].node).run(|| ProgramInfo::from_pin(pins::tables().join(name)))?;
        let size = info.size_translated().map(|bytes| bytes / 8);
        let counts = size.zip(info.verified_instruction_count());
        let counts: [u32; 2] = counts.context("the kernel hides the counts")?.into();
        table.line(format!("`{name}`"), counts.map(|n| Figure::Count(n.into())));
    }
    report.tables.push(table);
    Ok(())
}

impl Rig {
    fn start(subnets: u32, each_has_a_node: bool) -> Result<Self> {
        let specs = [NodeSpec::alder(), NodeSpec::birch()];
        let [node, router] = Node::back_to_back(specs.each_ref());
        made_up::house(&router);
        made_up::route(&node, &router);
        let mut cluster = specs.to_vec();
        if each_has_a_node {
            cluster.extend((0..subnets).map(made_up::node));
        } else {
            let pod_cidrs = vec![made_up::POD_NETWORK.parse()?];
            let first = made_up::node(0);
            cluster.push(NodeSpec { pod_cidrs, ..first });
        }
        let agent = Agent::start_on_nodes_file(&node, &cluster, Datapath::Xdp);
        let pods = ["pa", "pb"].map(|name| node.add_pod(name));
        drop(agent);
        // Resolves the next hop.
        ping(&node, router.address)?;
        let code = assembler::exit_with(0);
        node.run(|| assembler::pin(BPF_PROG_TYPE_SCHED_CLS, &code, EMPTY))?;
        let owner = |subnet| made_up::address(if each_has_a_node { subnet } else { 0 });
        Ok(Self {
            cases: cases(&node, &pods, subnets, owner),
            node,
            _alive: (router, pods),
        })
    }

    fn sample(rigs: &[Self; 2], case: usize, rounds: u16, runs: u32) -> Result<Vec<Vec<f64>>> {
        let Case { what, counter, .. } = rigs[0].cases[case];
        let count = |rig: &Self| counter.map(|name| rig.node.status().packets(name));
        let before = rigs.each_ref().map(count);
        let samples = interleaved(rigs, rounds, |rig| {
            rig.node.run(|| rig.cases[case].nanoseconds(runs))
        })?;
        for (rig, before) in rigs.iter().zip(before) {
            let counted = count(rig).zip(before).map(|(after, before)| after - before);
            let expected = u64::from(rounds) * u64::from(runs);
            ensure!(
                counted.is_none_or(|counted| counted >= expected),
                "{what}: {counter:?} counted {counted:?} of {expected} packets"
            );
        }
        Ok(samples)
    }
}

fn cases(node: &Node, pods: &[Pod; 2], subnets: u32, owner: impl Fn(u32) -> Ipv4Addr) -> Vec<Case> {
    let [nic, tunnel, veth] =
        [NIC, VXLAN_DEVICE, &pods[0].host_device()].map(|name| Device::of(node, name));
    let (own, [pod, neighbour]) = (ipv4(node), pods.each_ref().map(|pod| ipv4(pod)));
    let remote = |subnet| made_up::in_subnet(subnet, 2);
    let outward = |subnet| veth.gets(pod, remote(subnet));
    let from = |sender, subnet| nic.gets_tunnelled(sender, own, &tunnel.gets(remote(subnet), pod));
    let inward = |subnet| from(owner(subnet), subnet);
    // A prime stride, so that one packet's way through the trie does not warm the next one's.
    let scattered = || (0..subnets).map(|turn| turn * 7919 % subnets);
    let [encapsulate, decapsulate] = ONE_PEER_AT_A_TIME;
    let [scatter, gather] = A_NEW_PEER_EACH_TIME;
    #[rustfmt::skip]
    let cases = [
        (POD, encapsulate, Some("encap"), veth, vec![outward(0)]),
        (POD, scatter, Some("encap"), veth, scattered().map(outward).collect()),
        (POD, "to a pod on this node", Some("local"), veth, vec![veth.gets(pod, neighbour)]),
        (POD, "to a Service", Some("not_to_pod"), veth, vec![veth.gets(pod, SERVICE)]),
        (WIRE, decapsulate, Some("decap"), nic, vec![inward(0)]),
        (WIRE, gather, Some("decap"), nic, scattered().map(inward).collect()),
        (WIRE, "refuse a stranger", Some("unknown_node"), nic, vec![from(STRANGER, 0)]),
        (WIRE, "pass the host's own traffic", None, nic, vec![nic.gets(STRANGER, own)]),
        (XDP, decapsulate, Some("decap_xdp"), nic, vec![inward(0)]),
        (XDP, "refuse a stranger", Some("unknown_node"), nic, vec![from(STRANGER, 0)]),
        (STACK, "record a translated flow", None, tunnel, vec![tunnel.gets(neighbour, remote(0))]),
    ];
    let case = |(program, what, counter, device, frames)| Case {
        program,
        what,
        counter,
        device,
        frames,
    };
    cases.into_iter().map(case).collect()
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
        run: impl Fn(TestRunOptions) -> Result<std::time::Duration>,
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
