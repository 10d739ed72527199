//! Sends and receives the probes.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, NetSlice, PacketBuilder, SlicedPacket, TransportSlice,
};
use overlay_common::wire::{Ipv4Header, Udp};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::peer::{Echo, Kind, Request};
use crate::compile::tables::ipv4;
use crate::model::plan::{Local, Peer, Tunnel};

/// The payload begins with this, and ends with one byte: whether the sender hears the receiver.
const SIGNATURE: &[u8] = b"overlay probe 1";
const ECHO_ID: u16 = 0x4f56;

#[derive(Clone, Copy)]
pub struct Heard {
    pub source: IpAddr,
    pub echo: Echo,
}

pub struct Sockets {
    /// Hears all probes, and sends those through the tunnel device.
    icmp: AsyncFd<Socket>,
    /// Sends from the tunnel's outer address, by which the peer knows this node.
    beside: Socket,
    /// Sends tunnel packets of an exact size, whatever MTU the kernel believes in.
    udp: Socket,
    tunnel: Tunnel,
}

impl Sockets {
    pub fn open(local: &Local) -> io::Result<Self> {
        let open = |kind, protocol, address: IpAddr| {
            let socket = Socket::new(Domain::IPV4, kind, Some(protocol))?;
            socket.set_nonblocking(true)?;
            socket.bind(&SocketAddr::new(address, 0).into())?;
            io::Result::Ok(socket)
        };
        let icmp = open(Type::RAW, Protocol::ICMPV4, Ipv4Addr::UNSPECIFIED.into())?;
        let beside = open(Type::RAW, Protocol::ICMPV4, local.nic.address)?;
        // Nothing reads this one.
        beside.set_recv_buffer_size(0)?;
        let udp = open(Type::DGRAM, Protocol::UDP, local.nic.address)?;
        let mode = libc::IP_PMTUDISC_PROBE;
        // SAFETY: the option takes an int, which outlives the call. The socket is moved into the
        // `AsyncFd`, which owns it from then on.
        let icmp = unsafe {
            let (value, size) = ((&raw const mode).cast(), size_of_val(&mode) as u32);
            if libc::setsockopt(
                udp.as_raw_fd(),
                libc::SOL_IP,
                libc::IP_MTU_DISCOVER,
                value,
                size,
            ) != 0
            {
                return Err(io::Error::last_os_error());
            }
            AsyncFd::register_with_interest(icmp, Interest::READABLE)?
        };
        let tunnel = local.tunnel.clone();
        Ok(Self {
            icmp,
            beside,
            udp,
            tunnel,
        })
    }

    /// A probe that cannot be sent is a lost probe.
    pub fn send(&self, request: Request, tunnel_address: IpAddr, peer: &Peer) {
        let header = IcmpEchoHeader {
            id: ECHO_ID,
            seq: request.sequence,
        };
        let echo = |socket: &Socket, to: IpAddr, hears_peer: bool| {
            let payload = [SIGNATURE, &[hears_peer.into()]].concat();
            let header = Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(header), &payload);
            let packet = [&header.to_bytes()[..], &payload].concat();
            let _ = socket.send_to(&packet, &SocketAddr::new(to, 0).into());
        };
        match request.kind {
            Kind::Small => echo(self.icmp.get_ref(), tunnel_address, false),
            Kind::Doubtful { hears_peer } => {
                echo(self.icmp.get_ref(), tunnel_address, false);
                echo(&self.beside, peer.endpoint, hears_peer);
            }
            Kind::Sized(size) => {
                let mut datagram = vec![8, 0, 0, 0];
                datagram.extend((self.tunnel.vni.get() << 8).to_be_bytes());
                let _ = PacketBuilder::ethernet2(self.tunnel.mac.0, peer.vtep_mac.0)
                    .ipv4(
                        ipv4(self.tunnel.address).octets,
                        ipv4(tunnel_address).octets,
                        64,
                    )
                    .icmpv4_echo_request(header.id, header.seq)
                    .write(&mut datagram, &[SIGNATURE, &[0]].concat());
                // The padding follows the inner packet, so the reply is small, and only the way
                // there is measured.
                datagram.resize(size as usize - Ipv4Header::LEN - Udp::LEN, 0);
                let to = SocketAddr::new(peer.endpoint, self.tunnel.port);
                let _ = self.udp.send_to(&datagram, &to.into());
            }
        }
    }

    pub async fn receive(&self) -> Heard {
        let mut buffer = [0; 128];
        loop {
            let read = self
                .icmp
                .async_io(Interest::READABLE, |mut socket| socket.read(&mut buffer));
            if let Some(heard) = read.await.ok().and_then(|length| parse(&buffer[..length])) {
                return heard;
            }
        }
    }
}

fn parse(packet: &[u8]) -> Option<Heard> {
    let packet = SlicedPacket::from_ip(packet).ok()?;
    let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Icmpv4(icmp))) =
        (packet.net, packet.transport)
    else {
        return None;
    };
    let hears_us = icmp.payload().strip_prefix(SIGNATURE)? == [1];
    let echo = match icmp.icmp_type() {
        Icmpv4Type::EchoReply(header) => Echo::Reply {
            sequence: header.seq,
        },
        Icmpv4Type::EchoRequest(_) => Echo::Request { hears_us },
        _ => return None,
    };
    let source = ip.header().source_addr().into();
    Some(Heard { source, echo })
}
