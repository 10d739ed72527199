//! Reads which flow a packet belongs to.

use overlay_common::flows::{FlowKey, Socket};
use overlay_common::outcome::Outcome;
use overlay_common::wire::{Icmp, Ipv4Header, PROTOCOL_ICMP, PROTOCOL_TCP, PROTOCOL_UDP, Tcp, Udp};

use crate::packet::Bytes;

#[derive(Clone, Copy)]
pub struct Flow {
    pub source: Socket,
    pub destination: Socket,
    pub protocol: u8,
    /// A TCP SYN without ACK.
    pub opens_connection: bool,
    /// The transport header's length, which GSO repeats in each segment.
    pub header_length: u32,
}

impl Flow {
    /// The flow of a packet that the fast path could carry, whose IP header is at `offset`.
    #[inline(always)]
    pub fn of_plain_packet(bytes: Bytes, offset: usize, ip: &Ipv4Header) -> Result<Self, Outcome> {
        if ip.version_and_length != Ipv4Header::PLAIN {
            let has_options =
                ip.version_and_length >> 4 == 4 && ip.header_length() > Ipv4Header::LEN;
            return Err(if has_options {
                Outcome::IpOptions
            } else {
                Outcome::Malformed
            });
        }
        if ip.is_fragment() {
            return Err(Outcome::Fragment);
        }
        Self::read(bytes, offset + Ipv4Header::LEN, ip)
    }

    /// The flow of a packet whose transport header is at `offset`.
    #[inline(always)]
    pub fn read(bytes: Bytes, offset: usize, ip: &Ipv4Header) -> Result<Self, Outcome> {
        let protocol = ip.protocol;
        let (source, destination, opens_connection, header_length) = match protocol {
            PROTOCOL_TCP => {
                let tcp: &Tcp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                let opens = tcp.opens_connection();
                (tcp.source, tcp.destination, opens, tcp.header_length())
            }
            PROTOCOL_UDP => {
                let udp: &Udp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                (udp.source, udp.destination, false, Udp::LEN as u32)
            }
            PROTOCOL_ICMP => {
                let icmp: &Icmp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                // An error quotes another flow's packet, which netfilter may have to translate.
                if !icmp.is_echo() {
                    return Err(Outcome::OtherProtocol);
                }
                (0, 0, false, Icmp::LEN as u32)
            }
            _ => return Err(Outcome::OtherProtocol),
        };
        let socket = |address, port| Socket {
            address,
            port: u16::from_be(port),
        };
        Ok(Self {
            source: socket(ip.source, source),
            destination: socket(ip.destination, destination),
            protocol,
            opens_connection,
            header_length,
        })
    }

    #[inline(always)]
    pub fn key(&self) -> FlowKey {
        FlowKey::new(self.protocol, self.source, self.destination)
    }
}
