//! Reads which flow a packet belongs to.

use overlay_common::address::Address;
use overlay_common::flows::{FlowKey, Socket};
use overlay_common::ip::{IpHeader, Ipv4Header, Ipv6Header};
use overlay_common::outcome::Outcome;
use overlay_common::services::Tuple;
use overlay_common::wire::{Ethernet, Icmp, PROTOCOL_TCP, PROTOCOL_UDP, Tcp, Udp};

use crate::maps::Family;
use crate::packet::{Bytes, Skb};

pub const FIN: u8 = 0x01;
pub const RST: u8 = 0x04;

/// It has no padding, which the compiler would move about in pieces.
#[derive(Clone, Copy, Default)]
pub struct Flow<A> {
    pub tuple: Tuple<A>,
    /// A TCP SYN without ACK.
    pub opens_connection: bool,
    /// A TCP packet's [`FIN`] and [`RST`].
    pub closes: u8,
    /// The transport header's length, which GSO repeats in each segment.
    pub header_length: u16,
}

impl<A: Family> Flow<A> {
    /// The flow of a packet that the fast path could carry, whose IP header is at `offset`.
    #[inline(always)]
    pub fn of_plain_packet(bytes: Bytes, offset: usize, ip: &A::Header) -> Result<Self, Outcome> {
        ip.check_plain()?;
        Self::read(bytes, offset + A::Header::LEN, ip, ip.protocol())
    }

    /// The same for a frame with no tunnel headers.
    #[inline(always)]
    pub fn of_frame(bytes: Bytes) -> Option<Self> {
        Self::of_plain_packet(bytes, Ethernet::LEN, bytes.at(Ethernet::LEN)?).ok()
    }

    /// The flow of a packet whose transport header is at `offset`.
    #[inline(always)]
    pub fn read(
        bytes: Bytes,
        offset: usize,
        ip: &A::Header,
        protocol: u8,
    ) -> Result<Self, Outcome> {
        let mut flow = Self {
            header_length: Udp::LEN as u16,
            ..Self::default()
        };
        let (source, destination) = match protocol {
            PROTOCOL_TCP => {
                let tcp: &Tcp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                flow.read_flags(tcp);
                (tcp.source, tcp.destination)
            }
            PROTOCOL_UDP => {
                let udp: &Udp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                (udp.source, udp.destination)
            }
            _ if protocol == A::Header::ICMP => {
                let icmp: &Icmp = bytes.at(offset).ok_or(Outcome::Malformed)?;
                // An error quotes another flow's packet, which netfilter may have to translate.
                if !icmp.is_echo::<A>() {
                    return Err(Outcome::OtherProtocol);
                }
                (0, 0)
            }
            _ => return Err(Outcome::OtherProtocol),
        };
        flow.tuple = Tuple {
            source: ip.source(),
            destination: ip.destination(),
            source_port: u16::from_be(source),
            destination_port: u16::from_be(destination),
            protocol: protocol.into(),
        };
        Ok(flow)
    }

    #[inline(always)]
    pub fn read_flags(&mut self, tcp: &Tcp) {
        self.opens_connection = tcp.opens_connection();
        self.closes = tcp.flags & (FIN | RST);
        self.header_length = tcp.header_length() as u16;
    }

    #[inline(always)]
    pub fn source(&self) -> Socket<A> {
        self.tuple.from()
    }

    #[inline(always)]
    pub fn destination(&self) -> Socket<A> {
        self.tuple.to()
    }

    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        self.tuple.protocol as u8
    }

    #[inline(always)]
    pub fn key(&self) -> FlowKey<A> {
        self.tuple.undirected()
    }
}

/// Where the transport header is in any packet, with options or in fragments too.
#[derive(Default)]
pub struct Layout {
    /// Its offset. A later fragment has none.
    pub transport: u32,
    /// Of a fragment's datagram.
    pub id: u32,
    pub protocol: u8,
    pub is_later_fragment: bool,
    pub has_more_fragments: bool,
}

impl Layout {
    /// The IP header is at `start`. False if it is cut short.
    #[inline(always)]
    pub fn read<A: Address>(&mut self, skb: &Skb, start: usize) -> bool {
        match A::IS_V6 {
            true => self.after_extension_headers(skb, start).is_some(),
            false => self.after_options(skb, start).is_some(),
        }
    }

    #[inline(always)]
    fn after_options(&mut self, skb: &Skb, start: usize) -> Option<()> {
        const MORE_FRAGMENTS: u16 = 0x2000;
        let ip: Ipv4Header = skb.copy_at(start)?;
        *self = Self {
            transport: (start + ip.header_length()) as u32,
            id: u32::from(ip.protocol) << 16 | u32::from(ip.id),
            protocol: ip.protocol,
            is_later_fragment: ip.is_later_fragment(),
            has_more_fragments: ip.fragment & MORE_FRAGMENTS.to_be() != 0,
        };
        Some(())
    }

    #[inline(always)]
    fn after_extension_headers(&mut self, skb: &Skb, start: usize) -> Option<()> {
        /// One of each kind, and destination options twice (RFC 8200, section 4.1).
        const MOST: usize = 5;
        const LENGTH_AND_NEXT: usize = 4;
        let [_, _, mut next, _] = skb.copy_at(start + LENGTH_AND_NEXT)?;
        let mut offset = start + Ipv6Header::LEN;
        for _ in 0..MOST {
            let is_fragment = next == Ipv6Header::FRAGMENT;
            if !is_fragment && !Ipv6Header::is_option_header(next) {
                break;
            }
            let [first, id]: [u32; 2] = skb.copy_at(offset)?;
            let [following, eights, high, low] = first.to_ne_bytes();
            next = following;
            if is_fragment {
                self.id = id;
                self.has_more_fragments = low & 1 != 0;
                self.is_later_fragment = u16::from_be_bytes([high, low]) >> 3 != 0;
                if self.is_later_fragment {
                    break;
                }
            }
            offset += 8 + if is_fragment {
                0
            } else {
                usize::from(eights) * 8
            };
        }
        (self.transport, self.protocol) = (offset as u32, next);
        Some(())
    }
}
