//! Builds packets and frames with etherparse, which shares no code with the programs.

// The path makes it the same file for every suite that includes this one.
#[path = "packet.rs"]
mod packet;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, Icmpv4Type, Icmpv6Type, IpEcn, IpHeaders, IpNumber, Ipv4Header,
    Ipv6FlowLabel, PacketBuilder, PacketBuilderStep, UdpHeader, icmpv4, icmpv6,
};
use overlay_tests::Family;

pub use self::packet::{Packet, ether_type, header_length};

pub type Mac = [u8; 6];

pub const VXLAN_PORT: u16 = 8472;
/// The flag that says that there is a VNI, and VNI 1.
pub const VXLAN_HEADER: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 1, 0];
pub const CLIENT_PORT: u16 = 40_000;
pub const SERVER_PORT: u16 = 8080;

/// Where each header of a tunnel frame starts over IPv4. A plain frame has the first two.
pub const IP: usize = Ethernet2Header::LEN;
pub const TRANSPORT: usize = IP + Ipv4Header::MIN_LEN;
pub const VXLAN: usize = TRANSPORT + UdpHeader::LEN;
pub const INNER_ETHERNET: usize = VXLAN + VXLAN_HEADER.len();
pub const INNER_IP: usize = INNER_ETHERNET + Ethernet2Header::LEN;

/// Where a header that comes after the first IP header starts, given its place over IPv4.
pub fn offset(family: Family, over_ipv4: usize) -> usize {
    over_ipv4 + header_length(family) - Ipv4Header::MIN_LEN
}

pub fn family_of(frame: &[u8]) -> Option<Family> {
    let kind = Ethernet2Header::from_slice(frame).ok()?.0.ether_type;
    (Family::BOTH.into_iter()).find(|&family| ether_type(family) == kind)
}

const TTL: u8 = 64;
/// It shares a byte with the traffic class, and must outlast every change to that.
const FLOW_LABEL: u32 = 0xa_bcde;
/// Of odd length, as checksums find hardest.
const PAYLOAD: &[u8] = b"the quick brown fox jumps";

/// The two ends of an Ethernet hop.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub from: Mac,
    pub to: Mac,
}

impl Link {
    pub fn reversed(self) -> Self {
        let Self { from, to } = self;
        Self { from: to, to: from }
    }

    pub fn frame(self, packet: &Packet) -> Vec<u8> {
        self.frame_of(ether_type(packet.family()), &packet.bytes())
    }

    pub fn frame_of(self, kind: EtherType, payload: &[u8]) -> Vec<u8> {
        let header = Ethernet2Header {
            source: self.from,
            destination: self.to,
            ether_type: kind,
        };
        [&header.to_bytes(), payload].concat()
    }
}

/// The two ends of a flow, and the packets that pass from one to the other.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Flow {
    pub fn new(client: impl Into<IpAddr>, server: impl Into<IpAddr>) -> Self {
        Self {
            from: SocketAddr::new(client.into(), CLIENT_PORT),
            to: SocketAddr::new(server.into(), SERVER_PORT),
        }
    }

    pub fn family(self) -> Family {
        Family::of(self.from.ip())
    }

    pub fn with_client_port(mut self, port: u16) -> Self {
        self.from.set_port(port);
        self
    }

    pub fn reversed(self) -> Self {
        let Self { from, to } = self;
        Self { from: to, to: from }
    }

    pub fn udp(self) -> Packet {
        self.udp_with(PAYLOAD)
    }

    /// A datagram whose IP packet has `length` bytes.
    pub fn udp_of(self, length: usize) -> Packet {
        let headers = header_length(self.family()) + UdpHeader::LEN;
        self.udp_with(&vec![0x5a; length - headers])
    }

    pub fn udp_with(self, payload: &[u8]) -> Packet {
        let udp = self.ip().udp(self.from.port(), self.to.port());
        self.written(|bytes| udp.write(bytes, payload))
    }

    /// A segment from the middle of a connection.
    pub fn tcp(self) -> Packet {
        self.tcp_with(PAYLOAD)
    }

    pub fn tcp_with(self, payload: &[u8]) -> Packet {
        let tcp = self.ip().tcp(self.from.port(), self.to.port(), 1000, 512);
        self.written(|bytes| tcp.ack(2000).write(bytes, payload))
    }

    pub fn syn(self) -> Packet {
        self.syn_numbered(999)
    }

    pub fn syn_numbered(self, sequence: u32) -> Packet {
        let tcp = self
            .ip()
            .tcp(self.from.port(), self.to.port(), sequence, 512);
        self.written(|bytes| tcp.syn().write(bytes, &[]))
    }

    pub fn syn_ack(self) -> Packet {
        let tcp = self.ip().tcp(self.from.port(), self.to.port(), 1999, 512);
        self.written(|bytes| tcp.syn().ack(1000).write(bytes, &[]))
    }

    pub fn echo_request(self) -> Packet {
        self.written(|bytes| match self.family() {
            Family::V4 => self.ip().icmpv4_echo_request(7, 1).write(bytes, PAYLOAD),
            Family::V6 => self.ip().icmpv6_echo_request(7, 1).write(bytes, PAYLOAD),
        })
    }

    pub fn echo_reply(self) -> Packet {
        self.written(|bytes| match self.family() {
            Family::V4 => self.ip().icmpv4_echo_reply(7, 1).write(bytes, PAYLOAD),
            Family::V6 => self.ip().icmpv6_echo_reply(7, 1).write(bytes, PAYLOAD),
        })
    }

    /// The answer to a datagram that came the other way.
    pub fn port_unreachable(self) -> Packet {
        self.port_unreachable_quoting(&self.reversed().udp())
    }

    pub fn port_unreachable_quoting(self, quoted: &Packet) -> Packet {
        let v4 = Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port);
        let v6 = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port);
        let quoted = quoted.bytes();
        self.written(|bytes| match self.family() {
            Family::V4 => self.ip().icmpv4(v4).write(bytes, &quoted),
            Family::V6 => self.ip().icmpv6(v6).write(bytes, &quoted),
        })
    }

    pub fn neighbour_solicitation(self) -> Packet {
        let icmp = self.ip().icmpv6(Icmpv6Type::NeighborSolicitation);
        self.written(|bytes| icmp.write(bytes, &[0; 16]))
            .with_ttl(255)
    }

    pub fn sctp(self) -> Packet {
        self.udp().with_protocol(IpNumber::SCTP)
    }

    fn ip(self) -> PacketBuilderStep<IpHeaders> {
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), TTL)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(from.octets(), to.octets(), TTL)
            }
            _ => panic!("{self:?} mixes two families"),
        }
    }

    fn written<E: std::fmt::Debug>(
        self,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Packet {
        let mut bytes = Vec::new();
        write(&mut bytes).expect("the payload fits");
        let packet = Packet::parse(self.family(), &bytes).expect("etherparse reads its own header");
        let label = Ipv6FlowLabel::try_new(FLOW_LABEL).expect("twenty bits");
        packet.with_either(|_| (), |ip| ip.flow_label = label)
    }
}

/// The headers that VXLAN puts around a packet.
#[derive(Clone, Copy, Debug)]
pub struct Tunnel {
    pub link: Link,
    pub outer: Flow,
    pub id: u16,
    pub ecn: IpEcn,
    pub vxlan: [u8; 8],
    pub inner_link: Link,
}

impl Tunnel {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn frame(self, inner: &Packet) -> Vec<u8> {
        self.link.frame(&self.packet(inner))
    }

    pub fn packet(self, inner: &Packet) -> Packet {
        self.packet_of(ether_type(inner.family()), &inner.bytes())
    }

    /// The outer packet as the fast path sends it: free to be fragmented, and with no UDP checksum.
    pub fn packet_of(self, kind: EtherType, inner: &[u8]) -> Packet {
        let inner = self.inner_link.frame_of(kind, inner);
        let mut packet = self.outer.udp_with(&[&self.vxlan[..], &inner].concat());
        packet.body[UdpHeader::LEN - 2..UdpHeader::LEN].fill(0);
        packet.with_either(
            |ip| (ip.identification, ip.ecn, ip.dont_fragment) = (self.id, self.ecn, false),
            |ip| (ip.traffic_class, ip.flow_label) = (self.ecn.value(), Ipv6FlowLabel::ZERO),
        )
    }

    /// Takes the two fields that a sender is free to choose from the `frame` that it sent.
    pub fn as_chosen_in(mut self, frame: &[u8]) -> Self {
        if let Some((id, port)) = outer_id_and_port(frame) {
            (self.id, self.outer) = (id, self.outer.with_client_port(port));
        }
        self
    }
}

pub fn outer_id_and_port(frame: &[u8]) -> Option<(u16, u16)> {
    let outer = Packet::parse(family_of(frame)?, &frame[IP..])?;
    let (udp, _) = UdpHeader::from_slice(&outer.body).ok()?;
    Some((outer.id(), udp.source_port))
}

/// `frame` with one bit of the checksum wrong in the IPv4 header that starts at `header`.
pub fn with_bad_checksum(mut frame: Vec<u8>, header: usize) -> Vec<u8> {
    frame[header + 11] ^= 1;
    frame
}

/// `frame` with another version in the IP header that starts at `header`.
pub fn with_bad_version(mut frame: Vec<u8>, header: usize) -> Vec<u8> {
    frame[header] ^= 0x10;
    frame
}

/// A request for a gateway's MAC, after its Ethernet header.
pub fn arp_request(mac: Mac) -> Vec<u8> {
    let [from, wanted] = [2, 1].map(|host| Ipv4Addr::new(10, 71, 1, host).octets());
    [&[0, 1, 8, 0, 6, 4, 0, 1][..], &mac, &from, &[0; 6], &wanted].concat()
}

pub fn mac_text(mac: Mac) -> String {
    mac.map(|octet| format!("{octet:02x}")).join(":")
}
