//! How fast a node drops tunnel packets from a machine that is no node. An XDP program on the
//! other end of the veth sends them, since a socket would cost more than the refusal.

use anyhow::{Result, ensure};
use aya::programs::{TestRun, TestRunAttrs, TestRunOptions, Xdp};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_XDP;
use aya_obj::programs::XdpAttachType;
use overlay_tests::{Agent, Datapath, NIC, Node, NodeSpec, Offloads, VXLAN_DEVICE};

use crate::assembler;
use crate::frames::{Device, STRANGER, xdp_context};
use crate::meter::Meter;
use crate::options::{Options, Section};
use crate::report::{Figure, Report, Table};
use crate::statistics::{Spread, interleaved};

const SENDER: &str = "/sys/fs/bpf/sender";
const XDP_TX: u32 = 3;
const BATCH: u32 = 64;
const FRAMES_PER_MILLISECOND: u32 = 5000;

struct Rig {
    datapath: Datapath,
    node: Node,
    stranger: Node,
    frame: Vec<u8>,
    context: Vec<u8>,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    eprintln!("measuring the refusal of strangers");
    let rigs = [Rig::start(Datapath::Tc)?, Rig::start(Datapath::Xdp)?];
    let frames = options.millis * FRAMES_PER_MILLISECOND;
    let samples =
        Meter::on_one_core(|_| interleaved(&rigs, options.rounds, |rig| rig.sample(frames)))?;
    let title = "Refusing a stranger, with the sender on the same core";
    let columns = ["packets per second", "multiple of tc"];
    let mut table = Table::new(Section::Refusal, title, columns);
    for (rig, rates) in rigs.iter().zip(&samples) {
        let figures = [
            Figure::Number(Spread::of(rates.clone()).median),
            Figure::Ratio(Spread::of_ratios(rates, &samples[0])),
        ];
        table.line(format!("overlay {}", rig.datapath), figures);
    }
    report.tables.push(table);
    Ok(())
}

impl Rig {
    fn start(datapath: Datapath) -> Result<Self> {
        let outsider = NodeSpec::new("stranger", &STRANGER.to_string(), "10.71.2.0/24");
        let cluster = [NodeSpec::alder(), NodeSpec::birch()];
        let [node, stranger] = Node::back_to_back([&cluster[0], &outsider]);
        // A veth takes XDP's frames only while it polls, which GRO makes it do.
        for end in [&node, &stranger] {
            end.set_offloads(Offloads::WireSized);
        }
        drop(Agent::start_on_nodes_file(&node, &cluster, datapath));
        ensure!(node.status().datapath == Some(datapath), "no {datapath}");
        let code = assembler::exit_with(XDP_TX);
        stranger.run(|| assembler::pin(BPF_PROG_TYPE_XDP, &code, SENDER))?;
        let inner = Device::of(&node, VXLAN_DEVICE);
        let inner = inner.gets([10, 71, 2, 2].into(), [10, 71, 1, 2].into());
        let frame = Device::of(&node, NIC).gets_tunnelled(STRANGER, node.address, &inner);
        Ok(Self {
            context: xdp_context(Device::of(&stranger, NIC), &frame),
            datapath,
            node,
            stranger,
            frame,
        })
    }

    /// Counts only what the node says that it refused.
    fn sample(&self, frames: u32) -> Result<f64> {
        let refused = || self.node.status().packets("unknown_node");
        let before = refused();
        let result = self.stranger.run(|| {
            Xdp::from_pin(SENDER, XdpAttachType::Interface)?.test_run(TestRunOptions {
                data_in: Some(&self.frame),
                ctx_in: Some(&self.context),
                repeat: frames,
                attrs: TestRunAttrs::new().xdp_live_frames(BATCH),
                ..TestRunOptions::new()
            })
        })?;
        let refused = refused() - before;
        ensure!(refused > 0, "{} refused nothing", self.datapath);
        Ok(refused as f64 / (result.duration * frames).as_secs_f64())
    }
}
