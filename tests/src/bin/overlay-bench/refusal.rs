//! How fast a node drops tunnel packets from a machine that is no node.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::{Agent, Datapath, Node, NodeSpec, Offloads, VXLAN_DEVICE};

use crate::frames::{Device, STRANGER, VXLAN_PORT, in_vxlan};
use crate::meter::Meter;
use crate::options::{Options, Section};
use crate::report::{Figure, Report, Table};
use crate::statistics::{Spread, interleaved};

/// Datagrams to a system call, which keeps the sender's share of the core small.
const BATCH: usize = 64;

struct Rig {
    datapath: Datapath,
    node: Node,
    /// The stranger's, which keeps its namespace alive.
    socket: UdpSocket,
    batch: Vec<u8>,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    eprintln!("measuring the refusal of strangers");
    let rigs = [Rig::start(Datapath::Tc)?, Rig::start(Datapath::Xdp)?];
    let samples = Meter::on_one_core(|meter| {
        interleaved(&rigs, options.rounds, |rig| {
            rig.sample(meter, options.sample_length())
        })
    })?;
    let title = "Refusing a stranger, the sender's work included";
    let columns = ["packets per CPU-second", "multiple of tc"];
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
        // Or a batch would cross the veth as one packet.
        for end in [&node, &stranger] {
            end.set_offloads(Offloads::WireSized);
        }
        drop(Agent::start_on_nodes_file(&node, &cluster, datapath));
        ensure!(node.status().datapath == Some(datapath), "no {datapath}");
        let inner = Device::of(&node, VXLAN_DEVICE);
        let datagram = in_vxlan(&inner.gets([10, 71, 2, 2].into(), [10, 71, 1, 2].into()));
        let socket = stranger.run(|| UdpSocket::bind(stranger.at(0)))?;
        socket.connect(node.at(VXLAN_PORT))?;
        setsockopt(&socket, sockopt::UdpGsoSegment, &(datagram.len() as i32))?;
        Ok(Self {
            datapath,
            node,
            socket,
            batch: datagram.repeat(BATCH),
        })
    }

    /// Counts only what the node says that it refused.
    fn sample(&self, meter: &Meter, length: Duration) -> Result<f64> {
        let refused = || self.node.status().packets("unknown_node");
        let (before, mut sent) = (refused(), 0);
        let rate = meter.rate(length, || {
            sent += BATCH;
            self.socket.send(&self.batch).map(|_| BATCH)
        })?;
        let refused = refused() - before;
        ensure!(refused > 0, "{} refused nothing", self.datapath);
        Ok(rate * refused as f64 / sent as f64)
    }
}
