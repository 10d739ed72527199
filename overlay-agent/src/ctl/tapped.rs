//! What `trace` and `capture` share: reading a tap until told to stop, and choosing packets.

use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use etherparse::{IpNumber, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use nix::time::{ClockId, clock_gettime};
use overlay_common::tap::{TRACE, TapEvent};
use overlay_common::wire::ETHERTYPE_IPV6;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use super::counters::{self, Meaning};
use super::names::Names;
use super::rule_denials::RuleDenials;
use crate::kernel::maps::Tables;
use crate::kernel::tap::Reader;
use crate::model::config::Datapath;
use crate::model::family::Family;
use crate::model::paths::StateDir;

const POLL: Duration = Duration::from_millis(10);
const NAMES_PERIOD: Duration = Duration::from_secs(1);

pub struct Selection {
    /// Addresses or pod names. Empty selects all.
    pub ends: Vec<String>,
    pub port: Option<u16>,
    pub count: Option<u64>,
    pub duration: Option<Duration>,
}

pub struct Packet<'a> {
    pub time: SystemTime,
    pub outcome: Meaning,
    /// The start of the frame that a pod sent or would get. A traced packet may begin with its IP header.
    pub frame: &'a [u8],
    /// Of that whole frame. Zero for a flow that nftables denied, of which there is no copy.
    pub length: u32,
    pub flow: Option<Flow>,
    /// The outer source, if it came in the tunnel.
    pub sender: Option<IpAddr>,
}

#[derive(Clone, Serialize)]
pub struct Flow {
    pub protocol: String,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

pub enum Taken {
    Yes,
    No,
    /// Nobody reads the output any more.
    Stop,
}

/// Gives `take` each selected packet of a tap, and ends by saying how many were lost.
pub async fn read(
    state: &StateDir,
    tap: u32,
    snap_length: u32,
    selection: &Selection,
    mut take: impl FnMut(&Packet, &Names) -> Result<Taken>,
) -> Result<()> {
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let mut names = Names::read(state)?;
    let pins = names.status.pin_dir.clone();
    let mut by_rules = super::policy_mode(state)
        .filter(|_| tap == TRACE)
        .map(RuleDenials::new);
    let has_programs = names.status.datapath != Some(Datapath::Kernel);
    ensure!(
        has_programs || by_rules.is_some(),
        "this node is on the kernel path, so no packets pass through eBPF; use tcpdump instead"
    );
    let ends: Vec<IpAddr> = selection
        .ends
        .iter()
        .map(|end| names.resolve(end))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let open = || Reader::open(&pins, state, tap, snap_length + Family::V6.overhead());
    let mut reader = has_programs.then(open).transpose()?;
    let tables = has_programs.then(|| Tables::open(&pins)).transpose()?;
    let tapped = counters::all().filter(|counter| counter.tap == Some(tap));
    let counted = || {
        let counts = tables
            .iter()
            .flat_map(|tables| tapped.clone().map(|it| tables.count_in(it.slot)));
        counts.map(|count| Ok(count?.packets)).sum::<Result<u64>>()
    };
    let boot = SystemTime::now() - Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);

    reader.iter_mut().try_for_each(Reader::renew)?;
    let (began, counted_before) = (Instant::now(), counted()?);
    eprintln!("Listening; press Ctrl-C to stop.");
    let (mut seen, mut taken, mut named_at) = (0, 0, began);
    let mut counted_after = None;
    let mut is_done = false;
    loop {
        let copies = Vec::from_iter(reader.iter_mut().flat_map(Reader::drain));
        seen += copies.len() as u64;
        let packets = (copies.iter()).filter_map(|(event, bytes)| Packet::new(event, bytes, boot));
        for packet in packets.chain(by_rules.iter_mut().flat_map(RuleDenials::poll)) {
            if !is_done && packet.is_selected(&ends, selection.port) {
                match take(&packet, &names)? {
                    Taken::Yes => taken += 1,
                    Taken::No => {}
                    Taken::Stop => is_done = true,
                }
                is_done |= Some(taken) == selection.count;
            }
        }
        if let Some(after) = counted_after {
            let lost = u64::saturating_sub(after - counted_before, seen)
                .max(reader.map_or(0, |it| it.overflowed));
            eprintln!("{taken} packets shown, {lost} lost.");
            return Ok(());
        }
        let is_over = is_done
            || selection
                .duration
                .is_some_and(|limit| began.elapsed() >= limit);
        let is_signalled = tokio::select! {
            _ = interrupt.recv() => true,
            _ = terminate.recv() => true,
            () = sleep(POLL) => false,
        };
        if is_over || is_signalled {
            counted_after = Some(counted()?);
            reader.iter_mut().for_each(Reader::stop);
        } else if named_at.elapsed() >= NAMES_PERIOD {
            reader.iter_mut().try_for_each(Reader::renew)?;
            names = Names::read(state).unwrap_or(names);
            named_at = Instant::now();
        }
    }
}

impl<'a> Packet<'a> {
    /// `None` for an outcome that a newer release added.
    fn new(event: &TapEvent, bytes: &'a [u8], boot: SystemTime) -> Option<Self> {
        let is_over_v6 = bytes.get(12..14) == Some(&ETHERTYPE_IPV6.to_ne_bytes());
        let underlay = if is_over_v6 { Family::V6 } else { Family::V4 };
        let outer = if event.is_tunnelled == TapEvent::IN_VXLAN {
            underlay.overhead() as usize
        } else {
            0
        };
        let frame = bytes.get(outer..).unwrap_or_default();
        Some(Self {
            time: boot + Duration::from_nanos(event.time),
            outcome: counters::all().find(|counter| counter.slot == event.outcome)?,
            length: event.length.saturating_sub(outer as u32),
            flow: match event.is_tunnelled {
                TapEvent::BARE_IP => LaxSlicedPacket::from_ip(frame)
                    .ok()
                    .and_then(Flow::of_packet),
                _ => Flow::of(frame),
            },
            sender: Flow::of(bytes)
                .filter(|_| outer > 0)
                .map(|flow| flow.source),
            frame,
        })
    }

    fn is_selected(&self, ends: &[IpAddr], port: Option<u16>) -> bool {
        let flow = self.flow.as_ref();
        let addresses = flow
            .into_iter()
            .flat_map(|flow| [flow.source, flow.destination]);
        let has_port = |flow: &Flow| [flow.source_port, flow.destination_port].contains(&port);
        (ends.is_empty()
            || addresses
                .chain(self.sender)
                .any(|address| ends.contains(&address)))
            && (port.is_none() || flow.is_some_and(has_port))
    }
}

impl Flow {
    fn of(frame: &[u8]) -> Option<Self> {
        Self::of_packet(LaxSlicedPacket::from_ethernet(frame).ok()?)
    }

    fn of_packet(packet: LaxSlicedPacket) -> Option<Self> {
        let (source, destination, protocol) = match &packet.net? {
            LaxNetSlice::Ipv4(ip) => (
                ip.header().source_addr().into(),
                ip.header().destination_addr().into(),
                ip.payload().ip_number,
            ),
            LaxNetSlice::Ipv6(ip) => (
                ip.header().source_addr().into(),
                ip.header().destination_addr().into(),
                ip.payload().ip_number,
            ),
            _ => return None,
        };
        let (source_port, destination_port) = match &packet.transport {
            Some(TransportSlice::Tcp(tcp)) => Some((tcp.source_port(), tcp.destination_port())),
            Some(TransportSlice::Udp(udp)) => Some((udp.source_port(), udp.destination_port())),
            _ => None,
        }
        .unzip();
        Some(Self {
            protocol: protocol_name(protocol),
            source,
            destination,
            source_port,
            destination_port,
        })
    }
}

pub fn protocol_name(protocol: IpNumber) -> String {
    (protocol.keyword_str()).map_or_else(|| protocol.0.to_string(), str::to_lowercase)
}
