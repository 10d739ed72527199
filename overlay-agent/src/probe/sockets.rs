//! Sends and receives the probes.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Ipv4Slice, PacketBuilder};
use futures::future::select_all;
use overlay_common::wire::{Ethernet, Vxlan};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;

use super::peer::{Echo, Kind, Request};
use crate::model::family::Family;
use crate::model::mac::Mac;
use crate::model::plan::{End, Local};
use crate::model::wireguard;

/// The payload begins with this, and ends with one byte: whether the receiver's probes arrive.
const SIGNATURE: &[u8] = b"overlay probe 1";
const ECHO_ID: u16 = 0x4f56;
const ECHO_REQUEST_V6: u8 = 128;

#[derive(Clone, Copy)]
pub struct Received {
    pub source: IpAddr,
    pub echo: Echo,
}

pub struct Sockets {
    /// A raw ICMP socket on each of this node's addresses, inner and outer. They are in tokio's
    /// type for datagrams, which fits any socket that has them.
    icmp: BTreeMap<IpAddr, UdpSocket>,
    /// By underlay. They send tunnel packets of an exact size, ignoring the cached path MTU.
    udp: BTreeMap<Family, Socket>,
    local: Local,
}

fn bound(address: IpAddr, kind: Type, protocol: Protocol) -> io::Result<Socket> {
    let address = SocketAddr::new(address, 0);
    let socket = Socket::new(Domain::for_address(address), kind, Some(protocol))?;
    socket.set_nonblocking(true)?;
    // A new IPv6 address takes a moment to come into use.
    if address.is_ipv6() {
        socket.set_freebind_v6(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn ignore_path_mtu(socket: &Socket, family: Family) -> io::Result<()> {
    let (level, option, mode) = family.pick(
        (libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE),
        (
            libc::SOL_IPV6,
            libc::IPV6_MTU_DISCOVER,
            libc::IPV6_PMTUDISC_PROBE,
        ),
    );
    let (value, size) = ((&raw const mode).cast(), size_of_val(&mode) as u32);
    // SAFETY: the option takes an int, which outlives the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Sockets {
    pub fn open(local: &Local) -> io::Result<Self> {
        let outer = local.tunnels.iter().map(|tunnel| tunnel.nic.address);
        let (mut icmp, mut udp) = (BTreeMap::new(), BTreeMap::new());
        for address in outer.clone().chain(local.tunnel_addresses.clone()) {
            let protocol = Family::of(address).pick(Protocol::ICMPV4, Protocol::ICMPV6);
            icmp.insert(
                address,
                UdpSocket::from_std(bound(address, Type::RAW, protocol)?.into())?,
            );
        }
        for address in outer {
            let socket = bound(address, Type::DGRAM, Protocol::UDP)?;
            ignore_path_mtu(&socket, Family::of(address))?;
            udp.insert(Family::of(address), socket);
        }
        let local = local.clone();
        Ok(Self { icmp, udp, local })
    }

    /// Whether `local` has the settings that they were opened with.
    pub fn are_open_for(&self, local: &Local) -> bool {
        let settings = |local: &Local| {
            (
                local.tunnels.clone(),
                local.tunnel_addresses.clone(),
                local.vni,
                local.port,
                local.mtu,
                local.annotations.contains_key(wireguard::OFFER),
            )
        };
        settings(&self.local) == settings(local)
    }

    fn has_wireguard(&self) -> bool {
        self.local.annotations.contains_key(wireguard::OFFER)
    }

    /// `to` is the peer's tunnel address. A probe that cannot be sent is a lost probe.
    pub fn send(&self, request: Request, to: IpAddr, end: &End) {
        let (Some(from), Some(tunnel)) = (
            self.local.tunnel_address(Family::of(to)),
            self.local.tunnel_over(end.underlay()),
        ) else {
            return;
        };
        let header = IcmpEchoHeader {
            id: ECHO_ID,
            seq: request.sequence,
        };
        match request.kind {
            Kind::Small => self.echo(from, to, header, false),
            // It would leave in clear. A narrow path fragments WireGuard's packets instead.
            Kind::Sized(_) if self.has_wireguard() => self.echo(from, to, header, false),
            Kind::Diagnostic { receives_from_peer } => {
                self.echo(from, to, header, false);
                self.echo(tunnel.nic.address, end.address, header, receives_from_peer);
            }
            Kind::Sized(size) => {
                let mut datagram = vec![8, 0, 0, 0];
                datagram.extend((self.local.vni.get() << 8).to_be_bytes());
                write_echo_frame(&mut datagram, [(tunnel.mac, from), (end.mac, to)], header);
                // The padding follows the inner packet, so the reply is small, and only the way
                // there is measured.
                let inner = (size - end.underlay().overhead()) as usize;
                datagram.resize(Vxlan::LEN + Ethernet::LEN + inner, 0);
                let to = SocketAddr::new(end.address, self.local.port);
                let _ = self.udp[&end.underlay()].send_to(&datagram, &to.into());
            }
        }
    }

    fn echo(&self, from: IpAddr, to: IpAddr, header: IcmpEchoHeader, receives_from_peer: bool) {
        let payload = [SIGNATURE, &[receives_from_peer.into()]].concat();
        let header = Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(header), &payload);
        let mut packet = [&header.to_bytes()[..], &payload].concat();
        // ICMPv6 has the same layout, and the kernel writes its checksum.
        if to.is_ipv6() {
            packet[0] = ECHO_REQUEST_V6;
        }
        let _ = socket2::SockRef::from(&self.icmp[&from])
            .send_to(&packet, &SocketAddr::new(to, 0).into());
    }

    pub async fn receive(&self) -> Received {
        let listen = async |socket: &UdpSocket| {
            let mut buffer = [0; 128];
            loop {
                if let Ok((length, from)) = socket.recv_from(&mut buffer).await
                    && let Some(echo) = parse(&buffer[..length], Family::of(from.ip()))
                {
                    return Received {
                        source: from.ip(),
                        echo,
                    };
                }
            }
        };
        select_all(self.icmp.values().map(|socket| Box::pin(listen(socket))))
            .await
            .0
    }
}

fn write_echo_frame(
    out: &mut Vec<u8>,
    [from, to]: [(Mac, IpAddr); 2],
    IcmpEchoHeader { id, seq }: IcmpEchoHeader,
) {
    const TTL: u8 = 64;
    let (frame, payload) = (
        PacketBuilder::ethernet2(from.0.0, to.0.0),
        [SIGNATURE, &[0]].concat(),
    );
    // Writing to a Vec does not fail.
    let _ = match (from.1, to.1) {
        (IpAddr::V4(from), IpAddr::V4(to)) => frame
            .ipv4(from.octets(), to.octets(), TTL)
            .icmpv4_echo_request(id, seq)
            .write(out, &payload),
        (IpAddr::V6(from), IpAddr::V6(to)) => frame
            .ipv6(from.octets(), to.octets(), TTL)
            .icmpv6_echo_request(id, seq)
            .write(out, &payload),
        _ => Ok(()),
    };
}

/// Only an IPv4 socket passes the IP header on.
fn parse(packet: &[u8], family: Family) -> Option<Echo> {
    let icmp = match family {
        Family::V4 => Ipv4Slice::from_slice(packet).ok()?.payload().payload,
        Family::V6 => packet,
    };
    let (&[kind, .., high, low], payload) = icmp.split_first_chunk::<8>()?;
    let receives_from_us = payload.strip_prefix(SIGNATURE)? == [1];
    match (family, kind) {
        (Family::V4, 0) | (Family::V6, 129) => Some(Echo::Reply {
            sequence: u16::from_be_bytes([high, low]),
        }),
        (Family::V4, 8) | (Family::V6, ECHO_REQUEST_V6) => Some(Echo::Request { receives_from_us }),
        _ => None,
    }
}
