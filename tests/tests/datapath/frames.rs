//! Builds packets and frames with etherparse, which shares no code with the programs.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{
    EtherType, Ethernet2Header, Icmpv4Type, IpEcn, IpNumber, Ipv4Header, PacketBuilder, UdpHeader,
};

pub type Mac = [u8; 6];

pub const VXLAN_PORT: u16 = 8472;
/// The flag that says that there is a VNI, and VNI 1.
pub const VXLAN_HEADER: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 1, 0];
pub const CLIENT_PORT: u16 = 40_000;
pub const SERVER_PORT: u16 = 8080;

/// Where each header of a tunnel frame starts. A plain frame has the first two.
pub const IP: usize = Ethernet2Header::LEN;
pub const TRANSPORT: usize = IP + Ipv4Header::MIN_LEN;
pub const VXLAN: usize = TRANSPORT + UdpHeader::LEN;
pub const INNER_ETHERNET: usize = VXLAN + VXLAN_HEADER.len();
pub const INNER_IP: usize = INNER_ETHERNET + Ethernet2Header::LEN;

const TTL: u8 = 64;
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
        self.frame_of(EtherType::IPV4, &packet.bytes())
    }

    pub fn frame_of(self, ether_type: EtherType, payload: &[u8]) -> Vec<u8> {
        let header = Ethernet2Header {
            source: self.from,
            destination: self.to,
            ether_type,
        };
        [&header.to_bytes(), payload].concat()
    }
}

/// The two ends of a flow, and the packets that pass from one to the other.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

impl Flow {
    pub fn new(client: Ipv4Addr, server: Ipv4Addr) -> Self {
        Self {
            from: SocketAddrV4::new(client, CLIENT_PORT),
            to: SocketAddrV4::new(server, SERVER_PORT),
        }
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
        self.udp_with(&vec![0x5a; length - Ipv4Header::MIN_LEN - UdpHeader::LEN])
    }

    pub fn udp_with(self, payload: &[u8]) -> Packet {
        let udp = self.ip().udp(self.from.port(), self.to.port());
        Packet::written(|bytes| udp.write(bytes, payload))
    }

    /// A segment from the middle of a connection.
    pub fn tcp(self) -> Packet {
        self.tcp_with(PAYLOAD)
    }

    pub fn tcp_with(self, payload: &[u8]) -> Packet {
        let tcp = self.ip().tcp(self.from.port(), self.to.port(), 1000, 512);
        Packet::written(|bytes| tcp.ack(2000).write(bytes, payload))
    }

    pub fn syn(self) -> Packet {
        let tcp = self.ip().tcp(self.from.port(), self.to.port(), 999, 512);
        Packet::written(|bytes| tcp.syn().write(bytes, &[]))
    }

    pub fn syn_ack(self) -> Packet {
        let tcp = self.ip().tcp(self.from.port(), self.to.port(), 1999, 512);
        Packet::written(|bytes| tcp.syn().ack(1000).write(bytes, &[]))
    }

    pub fn echo_request(self) -> Packet {
        Packet::written(|bytes| self.ip().icmpv4_echo_request(7, 1).write(bytes, PAYLOAD))
    }

    pub fn echo_reply(self) -> Packet {
        Packet::written(|bytes| self.ip().icmpv4_echo_reply(7, 1).write(bytes, PAYLOAD))
    }

    /// The answer to a datagram that came the other way.
    pub fn port_unreachable(self) -> Packet {
        let kind =
            Icmpv4Type::DestinationUnreachable(etherparse::icmpv4::DestUnreachableHeader::Port);
        let quoted = self.reversed().udp().bytes();
        Packet::written(|bytes| self.ip().icmpv4(kind).write(bytes, &quoted))
    }

    pub fn sctp(self) -> Packet {
        self.udp().with(|ip| ip.protocol = IpNumber::SCTP)
    }

    fn ip(self) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
        PacketBuilder::ipv4(self.from.ip().octets(), self.to.ip().octets(), TTL)
    }
}

/// An IPv4 packet. Its header's checksum is computed anew as it is written.
#[derive(Clone, Debug)]
pub struct Packet {
    pub ip: Ipv4Header,
    pub body: Vec<u8>,
}

impl Packet {
    fn written<E: std::fmt::Debug>(write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Self {
        let mut bytes = Vec::new();
        write(&mut bytes).expect("the payload fits");
        let (ip, body) = Ipv4Header::from_slice(&bytes).expect("etherparse reads its own header");
        let body = body.to_vec();
        Self { ip, body }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut ip = self.ip.clone();
        ip.header_checksum = ip.calc_header_checksum();
        [&ip.to_bytes()[..], &self.body].concat()
    }

    pub fn with(&self, change: impl FnOnce(&mut Ipv4Header)) -> Self {
        let mut packet = self.clone();
        change(&mut packet.ip);
        packet
    }

    /// As it leaves a router.
    pub fn routed(&self) -> Self {
        self.with(|ip| ip.time_to_live -= 1)
    }

    pub fn with_ttl(&self, ttl: u8) -> Self {
        self.with(|ip| ip.time_to_live = ttl)
    }

    /// Also sets a DSCP, which no ECN rule may disturb.
    pub fn with_ecn(&self, ecn: IpEcn) -> Self {
        self.with(|ip| (ip.dscp, ip.ecn) = (46.try_into().expect("six bits"), ecn))
    }

    pub fn with_options(&self) -> Self {
        const NO_OPERATION: u8 = 1;
        self.with(|ip| {
            ip.options = [NO_OPERATION; 4].into();
            ip.total_len += 4;
        })
    }

    pub fn first_fragment(&self) -> Self {
        self.with(|ip| (ip.dont_fragment, ip.more_fragments) = (false, true))
    }

    pub fn last_fragment(&self) -> Self {
        let offset = 100.try_into().expect("thirteen bits");
        self.with(|ip| (ip.dont_fragment, ip.fragment_offset) = (false, offset))
    }

    /// Keeps `length` bytes after the IP header, which says so.
    pub fn cut_to(&self, length: usize) -> Self {
        let mut packet = self.with(|ip| ip.set_payload_len(length).expect("a short packet"));
        packet.body.truncate(length);
        packet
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
        self.packet_of(EtherType::IPV4, &inner.bytes())
    }

    /// The outer packet as flannel sends it: free to be fragmented, and with no UDP checksum.
    pub fn packet_of(self, ether_type: EtherType, inner: &[u8]) -> Packet {
        let inner = self.inner_link.frame_of(ether_type, inner);
        let mut packet = self.outer.udp_with(&[&self.vxlan[..], &inner].concat());
        packet.body[UdpHeader::LEN - 2..UdpHeader::LEN].fill(0);
        packet.with(|ip| (ip.identification, ip.ecn, ip.dont_fragment) = (self.id, self.ecn, false))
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
    let (ip, rest) = Ipv4Header::from_slice(frame.get(IP..)?).ok()?;
    let (udp, _) = UdpHeader::from_slice(rest).ok()?;
    Some((ip.identification, udp.source_port))
}

/// `frame` with one bit of the checksum wrong in the IP header that starts at `header`.
pub fn with_bad_checksum(mut frame: Vec<u8>, header: usize) -> Vec<u8> {
    frame[header + 11] ^= 1;
    frame
}

/// An ARP request, after its Ethernet header.
pub fn arp_request(mac: Mac, from: Ipv4Addr, wanted: Ipv4Addr) -> Vec<u8> {
    let fixed = [0, 1, 8, 0, 6, 4, 0, 1];
    [&fixed[..], &mac, &from.octets(), &[0; 6], &wanted.octets()].concat()
}

/// A datagram between two link-local IPv6 addresses.
pub fn ipv6_datagram() -> Vec<u8> {
    let address = |host| std::net::Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host).octets();
    let udp = PacketBuilder::ipv6(address(1), address(2), TTL).udp(CLIENT_PORT, VXLAN_PORT);
    let mut bytes = Vec::new();
    udp.write(&mut bytes, PAYLOAD).expect("the payload fits");
    bytes
}
