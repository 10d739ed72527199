//! A packet that the programs have copied, with its headers read.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use etherparse::{IpNumber, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use overlay_common::tap::TapEvent;
use overlay_common::wire::ETHERTYPE_IPV6;
use serde::Serialize;

use crate::ctl::counters::{self, Meaning};
use crate::model::family::Family;

/// A snap length that is enough for the longest IP and TCP headers.
pub const HEADERS: u32 = 160;

pub struct Packet {
    pub time: SystemTime,
    pub outcome: Meaning,
    /// The start of the frame that a pod sent or would get. Empty if it has no Ethernet header.
    pub frame: Vec<u8>,
    /// Of that whole frame. Zero for a flow that nftables denied, of which there is no copy.
    pub length: u32,
    pub flow: Option<Flow>,
    /// The outer source, if it came in the tunnel.
    pub sender: Option<IpAddr>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Flow {
    pub protocol: String,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

impl Packet {
    /// `None` for an outcome that a newer release added.
    pub(super) fn new(event: &TapEvent, mut frame: Vec<u8>, boot: SystemTime) -> Option<Self> {
        let (mut length, mut sender) = (event.length, None);
        if event.is_tunnelled == TapEvent::IN_VXLAN {
            let is_over_v6 = frame.get(12..14) == Some(&ETHERTYPE_IPV6.to_ne_bytes());
            let outer = if is_over_v6 { Family::V6 } else { Family::V4 }.overhead();
            sender = Flow::of(&frame).map(|flow| flow.source);
            length = length.saturating_sub(outer);
            frame.drain(..frame.len().min(outer as usize));
        }
        let flow = match event.is_tunnelled {
            TapEvent::BARE_IP => LaxSlicedPacket::from_ip(&std::mem::take(&mut frame))
                .ok()
                .and_then(Flow::of_packet),
            _ => Flow::of(&frame),
        };
        Some(Self {
            time: boot + Duration::from_nanos(event.time),
            outcome: counters::all().find(|counter| counter.slot == event.outcome)?,
            frame,
            length,
            flow,
            sender,
        })
    }
}

impl Flow {
    pub fn of(frame: &[u8]) -> Option<Self> {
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
