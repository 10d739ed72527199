//! Sees WireGuard's handshakes arrive, after the host's firewall and whether or not they are valid.

use std::io;
use std::net::{IpAddr, UdpSocket};

use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::model::family::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Message {
    Initiation,
    Response,
}

/// A raw socket, in the type for datagrams.
pub struct HandshakeTap(UdpSocket, Family);

impl HandshakeTap {
    pub fn open(family: Family, port: u16) -> io::Result<Self> {
        const INDEX_FROM_NUMBER: u16 = 0x01;
        const INDEX_FROM_IPV4_HEADER: u16 = 0xb1;
        const LOAD_HALF_AT_INDEX: u16 = 0x48;
        const LOAD_BYTE_AT_INDEX: u16 = 0x50;
        const IF_EQUAL: u16 = 0x15;
        const IF_ABOVE: u16 = 0x25;
        const RETURN: u16 = 0x06;
        // Only an IPv4 socket sees the IP header. The message's type follows UDP's.
        let filter = [
            SockFilter::new(
                family.pick(INDEX_FROM_IPV4_HEADER, INDEX_FROM_NUMBER),
                0,
                0,
                0,
            ),
            SockFilter::new(LOAD_HALF_AT_INDEX, 0, 0, 2),
            SockFilter::new(IF_EQUAL, 0, 3, port.into()),
            SockFilter::new(LOAD_BYTE_AT_INDEX, 0, 0, 8),
            SockFilter::new(IF_ABOVE, 1, 0, 2),
            SockFilter::new(RETURN, 0, 0, 256),
            SockFilter::new(RETURN, 0, 0, 0),
        ];
        let domain = family.pick(Domain::IPV4, Domain::IPV6);
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::UDP))?;
        socket.attach_filter(&filter)?;
        let tap = Self(socket.into(), family);
        // Any packet could come before the filter did.
        tap.drain().for_each(drop);
        Ok(tap)
    }

    /// What has arrived, with its sender.
    pub fn drain(&self) -> impl Iterator<Item = (IpAddr, Message)> {
        let mut packet = [0; 256];
        std::iter::from_fn(move || {
            let (_, from) = self.0.recv_from(&mut packet).ok()?;
            let udp = self.1.pick(usize::from(packet[0] & 0xf) * 4, 0);
            let message = match packet[udp + 8] {
                1 => Message::Initiation,
                _ => Message::Response,
            };
            Some((from.ip(), message))
        })
    }
}
