//! Reads which flow a packet belongs to.

use overlay_common::address::Address;
use overlay_common::flows::{FlowKey, Socket};
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::wire::{Icmp, PROTOCOL_TCP, PROTOCOL_UDP, Tcp, Udp};

use crate::packet::Bytes;

#[derive(Clone, Copy)]
pub struct Flow<A> {
    pub source: Socket<A>,
    pub destination: Socket<A>,
    pub protocol: u8,
    /// A TCP SYN without ACK.
    pub opens_connection: bool,
    /// The transport header's length, which GSO repeats in each segment.
    pub header_length: u32,
}

impl<A: Address> Flow<A> {
    /// The flow of a packet that the fast path could carry, whose IP header is at `offset`.
    #[inline(always)]
    pub fn of_plain_packet(bytes: Bytes, offset: usize, ip: &A::Header) -> Result<Self, Outcome> {
        ip.check_plain()?;
        Self::read(bytes, offset + A::Header::LEN, ip, ip.protocol())
    }

    /// The flow of a packet whose transport header is at `offset`.
    #[inline(always)]
    pub fn read(
        bytes: Bytes,
        offset: usize,
        ip: &A::Header,
        protocol: u8,
    ) -> Result<Self, Outcome> {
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
            _ if protocol == A::Header::ICMP => {
                let icmp: &Icmp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                // An error quotes another flow's packet, which netfilter may have to translate.
                if !icmp.is_echo::<A>() {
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
            source: socket(ip.source(), source),
            destination: socket(ip.destination(), destination),
            protocol,
            opens_connection,
            header_length,
        })
    }

    #[inline(always)]
    pub fn key(&self) -> FlowKey<A> {
        FlowKey::new(self.protocol, self.source, self.destination)
    }
}
