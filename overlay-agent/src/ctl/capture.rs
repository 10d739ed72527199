//! `overlayctl capture`: every packet of a pod, or the node's fast-path packets, as pcap.
//!
//! A pod's device on the host shows all that the pod sends, and all that the kernel path delivers.
//! The fast path delivers past that device, so those packets alone are taken from the programs' tap.

mod pod_devices;
mod xdp;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use overlay_common::outcome::Outcome;
use overlay_common::tap::CAPTURE;
use pcap_file::pcap::{PcapPacket, PcapWriter};

use self::pod_devices::PodDevices;
use self::xdp::LastSteps;
use super::names::Names;
use super::tapped::{self, Batch, Ends, Flow, HEADERS, Output, Packet, Recorder, Selection, Until};
use crate::model::paths::StateDir;
use crate::model::subnet::listed;

const PCAP_HEADER_BYTES: usize = 24;
const FLOWS_REMEMBERED: usize = 1 << 16;

struct Capturer {
    ends: Ends,
    snap_length: u32,
    devices: PodDevices,
    xdp: Option<LastSteps>,
    /// Those that came while the sources were being read, and may have earlier ones still to come.
    early: Vec<Seen>,
    /// What the captured pods have sent, so that it is not shown again when another of them gets it.
    sent: HashSet<Flow>,
}

struct Seen {
    time: SystemTime,
    frame: Vec<u8>,
    length: u32,
    flow: Option<Flow>,
    /// By one of the captured pods.
    is_sent: bool,
}

pub async fn run(
    state: &StateDir,
    selection: &Selection,
    path: Option<&Path>,
    snap_length: u32,
) -> Result<()> {
    run_until(state, selection, path, snap_length, Until::Stopped).await
}

pub async fn run_until(
    state: &StateDir,
    selection: &Selection,
    path: Option<&Path>,
    snap_length: u32,
    until: Until,
) -> Result<()> {
    let output = open(path.filter(|&path| path != Path::new("-")))?;
    let names = Names::read(state)?;
    let ends = Ends::resolve(selection, &names)?;
    let mut devices = PodDevices::new(snap_length.max(HEADERS));
    for pod in ends.local_pods(&names) {
        devices.add(pod)?;
    }
    ensure!(
        tapped::has_programs(&names) || devices.count() > 0,
        "this node is on the kernel path, so no packets pass through eBPF; name one of its pods \
         with --pod, or use tcpdump"
    );
    let others = ends.others(&names);
    if !others.is_empty() {
        tapped::say(&format!(
            "No pod on this node has {}, so only its fast-path packets are captured.",
            listed(others)
        ));
    }
    let capturer = Capturer {
        xdp: LastSteps::open(&names.status),
        early: Vec::new(),
        sent: HashSet::new(),
        ends,
        snap_length,
        devices,
    };
    tapped::run(state, names, selection, until, capturer, output).await
}

fn open(path: Option<&Path>) -> Result<Output> {
    let Some(path) = path else {
        ensure!(
            !io::stdout().is_terminal(),
            "pcap is binary; pass --write FILE, or pipe it to `tcpdump -nr -`"
        );
        return Output::stdout();
    };
    // Only root may read pods' traffic.
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let shown = path.display();
    match options.open(path) {
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => bail!(
            "cannot write {shown}: the file system is read-only, as in the agent's container. For a \
             file on your own machine, run `kubectl overlay capture NAMESPACE/POD > FILE`"
        ),
        file => {
            Output::new(file.with_context(|| format!("cannot write {shown}; choose another file"))?)
        }
    }
}

impl Capturer {
    /// `None` if it was not asked for, or if a pod's device shows it.
    fn of_tap(&self, mut packet: Packet) -> Option<Seen> {
        let has_outcome = |outcome: Outcome| packet.outcome.slot == outcome as u32;
        let is_leaving = has_outcome(Outcome::Encap) || has_outcome(Outcome::DirectOut);
        match &packet.flow {
            Some(flow) if !is_leaving && self.devices.have(flow.destination) => {
                if let Some(xdp) = self.xdp.as_ref().filter(|_| has_outcome(Outcome::DecapXdp)) {
                    xdp.apply(flow, &mut packet.frame);
                    packet.flow = Flow::of(&packet.frame);
                }
            }
            Some(flow) if self.devices.have(flow.source) => return None,
            _ if self.ends.has_address_of(&packet) => {}
            _ => return None,
        }
        Some(Seen {
            time: packet.time,
            frame: packet.frame,
            length: packet.length,
            flow: packet.flow,
            is_sent: false,
        })
    }

    /// Call in the order of time.
    fn is_repeat(&mut self, seen: &Seen) -> bool {
        let Some(flow) = seen.flow.as_ref().filter(|_| self.devices.count() > 1) else {
            return false;
        };
        if seen.is_sent {
            // Each packet brings its flow back.
            if self.sent.len() >= FLOWS_REMEMBERED {
                self.sent.clear();
            }
            self.sent.insert(flow.clone());
        }
        !seen.is_sent && self.sent.contains(flow)
    }

    fn record(&self, seen: &Seen) -> Result<Vec<u8>> {
        let time = seen.time.duration_since(SystemTime::UNIX_EPOCH)?;
        let kept = &seen.frame[..seen.frame.len().min(self.snap_length as usize)];
        let mut pcap = PcapWriter::new(Vec::new())?;
        pcap.write_packet(&PcapPacket::new(time, seen.length, kept))?;
        Ok(pcap.into_writer().split_off(PCAP_HEADER_BYTES))
    }
}

impl Recorder for Capturer {
    const TAP: u32 = CAPTURE;

    fn snap_length(&self) -> u32 {
        self.snap_length.max(HEADERS)
    }

    fn preamble(&self) -> Result<Vec<u8>> {
        Ok(PcapWriter::new(Vec::new())?.into_writer())
    }

    fn records(&mut self, batch: Batch, _: &Names) -> Result<Vec<Vec<u8>>> {
        let at_devices = self.devices.drain().into_iter().map(|frame| Seen {
            time: frame.time,
            flow: Flow::of(&frame.bytes),
            frame: frame.bytes,
            length: frame.length,
            is_sent: !frame.is_outgoing,
        });
        let (mut due, early): (Vec<_>, _) = (batch.packets.into_iter())
            .filter_map(|packet| self.of_tap(packet))
            .chain(at_devices)
            .filter(|seen| self.ends.has_port_of(seen.flow.as_ref()))
            .partition(|seen| batch.is_last || seen.time <= batch.complete_until);
        due.extend(std::mem::replace(&mut self.early, early));
        due.sort_by_key(|seen| seen.time);
        due.retain(|seen| !self.is_repeat(seen));
        let wanted = due.iter().take(batch.room);
        wanted.map(|seen| self.record(seen)).collect()
    }

    fn refresh(&mut self, names: &Names) {
        // A pod that comes later is always ours. Its device may not be made yet.
        for pod in self.ends.local_pods(names).filter(|it| !it.is_inherited()) {
            let _ = self.devices.add(pod);
        }
        self.xdp = LastSteps::open(&names.status);
    }

    fn lost(&self) -> u64 {
        self.devices.lost()
    }
}
