//! The packet that tries one path, and the answer that shows it open.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Result, bail};
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Icmpv4Type, Icmpv6Type, LaxNetSlice,
    LaxSlicedPacket, PacketBuilder, TransportSlice,
};

use crate::doctor::transports::CLOSED_PORT;
use crate::kernel::injector::Injector;
use crate::model::family::Family;
use crate::model::lease::PodAddress;
use crate::model::steering::octets;

/// A firewall that lets pods reach anything on their node lets them reach this.
const KUBELET_PORT: u16 = 10_250;

/// Causes come before their effects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    Gateway,
    FromNode,
    ToOtherPods,
    ToOutside,
    ToNode,
}

#[derive(Clone)]
pub struct End {
    pub name: String,
    /// Of the host's end of its veth.
    pub index: u32,
    pub first: PodAddress,
    pub address: IpAddr,
}

#[derive(Clone)]
pub struct Attempt {
    pub pod: End,
    pub path: Path,
    pub target: IpAddr,
}

impl Attempt {
    /// `port` is the pod's.
    pub fn send(&self, injector: &Injector, port: u16) -> Result<()> {
        let (pod_mac, host_mac) = (self.pod.first.pod_mac().0, self.pod.first.host_mac().0);
        let ip = || match (self.pod.address, self.target) {
            (IpAddr::V4(from), IpAddr::V4(to)) => Ok(
                PacketBuilder::ethernet2(pod_mac, host_mac).ipv4(from.octets(), to.octets(), 64)
            ),
            (IpAddr::V6(from), IpAddr::V6(to)) => Ok(
                PacketBuilder::ethernet2(pod_mac, host_mac).ipv6(from.octets(), to.octets(), 64)
            ),
            _ => bail!("{} is of another family", self.target),
        };
        let mut frames = Vec::new();
        match self.path {
            Path::Gateway => {
                // With no sender, it teaches the host no MAC, which the pod may have changed.
                let request = ArpPacket::new(
                    ArpHardwareId::ETHERNET,
                    EtherType::IPV4,
                    ArpOperation::REQUEST,
                    &pod_mac,
                    &[0; 4],
                    &[0; 6],
                    &octets(self.target),
                )?;
                let frame = PacketBuilder::ethernet2(pod_mac, [0xff; 6]).arp(request);
                frame.write(frames.push_mut(Vec::new()))?;
            }
            Path::FromNode => {
                let socket = UdpSocket::bind((Family::of(self.target).unspecified(), 0))?;
                // A firewall's drop is an error here, and shows as silence too.
                let _ = socket.send_to(b"overlay doctor", (self.target, port));
            }
            Path::ToOtherPods => {
                let packet = ip()?.udp(port, CLOSED_PORT);
                packet.write(frames.push_mut(Vec::new()), b"overlay doctor")?;
            }
            Path::ToOutside | Path::ToNode => {
                let kubelet = (self.path == Path::ToNode).then_some(KUBELET_PORT);
                for to in [CLOSED_PORT].into_iter().chain(kubelet) {
                    let packet = ip()?.tcp(port, to, fastrand::u32(..), 1024).syn();
                    packet.write(frames.push_mut(Vec::new()), &[])?;
                }
            }
        }
        Ok(frames.iter().try_for_each(|frame| injector.send(frame))?)
    }

    /// For a frame that the host sent to the pod.
    pub fn is_answered_by(&self, frame: &[u8], port: u16) -> bool {
        let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else {
            return false;
        };
        let (source, destination): (IpAddr, IpAddr) = match &packet.net {
            Some(LaxNetSlice::Arp(arp)) => {
                return self.path == Path::Gateway
                    && arp.operation() == ArpOperation::REPLY
                    && arp.sender_protocol_addr() == octets(self.target);
            }
            Some(LaxNetSlice::Ipv4(ip)) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            Some(LaxNetSlice::Ipv6(ip)) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            None => return false,
        };
        let is_from_target = source == self.target;
        match (self.path, packet.transport) {
            (Path::FromNode, Some(TransportSlice::Udp(udp))) => {
                destination == self.target && udp.destination_port() == port
            }
            (Path::ToOutside | Path::ToNode, Some(TransportSlice::Tcp(tcp))) => {
                is_from_target && tcp.destination_port() == port
            }
            // A firewall on the other node may answer TCP so, as it did for the host.
            (Path::ToOtherPods | Path::ToOutside, Some(TransportSlice::Icmpv4(icmp))) => {
                is_from_target && matches!(icmp.icmp_type(), Icmpv4Type::DestinationUnreachable(_))
            }
            (Path::ToOtherPods | Path::ToOutside, Some(TransportSlice::Icmpv6(icmp))) => {
                is_from_target && matches!(icmp.icmp_type(), Icmpv6Type::DestinationUnreachable(_))
            }
            _ => false,
        }
    }
}
