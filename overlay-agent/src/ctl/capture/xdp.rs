//! XDP copies a packet before TC has addressed it to the pod and undone a Service's translation.
//! This does both to the copy.

use std::net::{IpAddr, SocketAddr};

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::checksum::replace;
use overlay_common::services::{Tuple, narrow, widen};
use overlay_common::wire::{Ethernet, PROTOCOL_TCP, PROTOCOL_UDP};

use crate::ctl::tapped::Flow;
use crate::kernel::maps::Tables;
use crate::kernel::service_maps::{FlowTable, Keyed, socket, wide};
use crate::model::config::Datapath;
use crate::model::status::Status;

pub struct LastSteps {
    tables: Tables,
    v4: FlowTable<Ipv4>,
    v6: FlowTable<Ipv6>,
}

impl LastSteps {
    /// `None` unless the node uses XDP.
    pub fn open(status: &Status) -> Option<Self> {
        let pins = (status.datapath == Some(Datapath::Xdp)).then_some(&status.pin_dir)?;
        Some(Self {
            tables: Tables::open(pins).ok()?,
            v4: FlowTable::open(pins).ok()?,
            v6: FlowTable::open(pins).ok()?,
        })
    }

    pub fn apply(&self, flow: &Flow, frame: &mut [u8]) {
        if let Some(pod) = self.tables.pods.get(flow.destination) {
            frame[..6].copy_from_slice(&pod.mac.octets);
            frame[6..12].copy_from_slice(&pod.host_mac.octets);
        }
        let undone = match flow.source {
            IpAddr::V4(_) => as_for_pod(&self.v4, flow),
            IpAddr::V6(_) => as_for_pod(&self.v6, flow),
        };
        if let Some((protocol, frontend, pod_port)) = undone {
            rewrite(frame, protocol, frontend, pod_port);
        }
    }
}

/// The protocol, source and destination port that the pod sees, if a Service's backend sent it.
fn as_for_pod<A: Keyed>(table: &FlowTable<A>, flow: &Flow) -> Option<(u8, SocketAddr, u16)> {
    let protocol = match flow.protocol.as_str() {
        "tcp" => PROTOCOL_TCP,
        _ => PROTOCOL_UDP,
    };
    let undone = table.reply_for_pod(Tuple {
        source: narrow(&wide(flow.source)),
        destination: narrow(&wide(flow.destination)),
        source_port: flow.source_port?,
        destination_port: flow.destination_port?,
        protocol: protocol.into(),
    })?;
    let frontend = socket(widen(undone.source), undone.source_port);
    Some((protocol, frontend, undone.destination_port))
}

/// The frame has whole TCP or UDP headers, and no IP options.
fn rewrite(frame: &mut [u8], protocol: u8, source: SocketAddr, destination_port: u16) {
    let packet = &mut frame[Ethernet::LEN..];
    let (address, address_at, transport, mut checksums) = match source.ip() {
        IpAddr::V4(address) => (address.octets().to_vec(), 12, 20, vec![10]),
        IpAddr::V6(address) => (address.octets().to_vec(), 8, 40, vec![]),
    };
    let own = transport + if protocol == PROTOCOL_TCP { 16 } else { 6 };
    // UDP may go without one.
    let own = Vec::from_iter((protocol == PROTOCOL_TCP || word(packet, own) != 0).then_some(own));
    checksums.extend(&own);
    set(packet, address_at, &address, &checksums);
    let ports = [source.port(), destination_port].map(u16::to_be_bytes);
    set(packet, transport, ports.as_flattened(), &own);
}

fn set(packet: &mut [u8], start: usize, bytes: &[u8], checksums: &[usize]) {
    for offset in (0..bytes.len()).step_by(2) {
        let (old, new) = (word(packet, start + offset), word(bytes, offset));
        for &at in checksums {
            let mended = replace(word(packet, at), old, new);
            packet[at..at + 2].copy_from_slice(&mended.to_ne_bytes());
        }
    }
    packet[start..start + bytes.len()].copy_from_slice(bytes);
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]])
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn frame(protocol: u8, source: SocketAddr, port: u16) -> Vec<u8> {
        let (ethernet, mut frame) = (PacketBuilder::ethernet2([2; 6], [4; 6]), Vec::new());
        let ip = match source.ip() {
            IpAddr::V4(source) => ethernet.ipv4(source.octets(), [10, 71, 1, 2], 9),
            IpAddr::V6(source) => ethernet.ipv6(source.octets(), [0xfd; 16], 9),
        };
        let written = match protocol {
            PROTOCOL_TCP => ip
                .tcp(source.port(), port, 1, 2)
                .write(&mut frame, b"reply"),
            _ => ip.udp(source.port(), port).write(&mut frame, b"reply"),
        };
        written.unwrap();
        frame
    }

    #[test]
    fn a_rewritten_reply_is_what_the_frontend_would_have_sent() {
        for ends in [
            ["10.71.3.2:8080", "10.96.0.7:80"],
            ["[fd71:0:0:3::2]:8080", "[fd96::7]:80"],
        ] {
            let [backend, frontend] = ends.map(|end| end.parse().unwrap());
            for protocol in [PROTOCOL_TCP, PROTOCOL_UDP] {
                let mut reply = frame(protocol, backend, 40_001);
                rewrite(&mut reply, protocol, frontend, 40_000);
                assert_eq!(reply, frame(protocol, frontend, 40_000));
            }
        }
    }
}
