//! Reads the kernel's connection table.

mod write;

use std::time::Duration;

use anyhow::{Context, Result};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use overlay_common::address::Address;
use overlay_common::flows::Socket;
use overlay_common::services;

pub(crate) use self::write::{Change, apply};
use super::netfilter::{self, Answers};

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direction<A> {
    pub protocol: u8,
    pub source: Socket<A>,
    pub destination: Socket<A>,
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<A> {
    /// As its first packet arrived.
    pub original: Direction<A>,
    /// As replies arrive.
    pub reply: Direction<A>,
    pub was_answered: bool,
}

impl<A: Address> Connection<A> {
    /// By the addresses and not the status bits, which IPVS does not set.
    pub fn is_translated(&self) -> bool {
        self.original.source != self.reply.destination
            || self.original.destination != self.reply.source
    }
}

/// A connection, and how it is doing.
pub(crate) struct Entry<A> {
    pub connection: Connection<A>,
    /// For TCP, its handshake is complete.
    pub is_assured: bool,
    pub time_left: Duration,
}

impl<A: Address> Direction<A> {
    pub(crate) fn tuple(self) -> services::Tuple<A> {
        services::Tuple::new(self.protocol, self.source, self.destination)
    }
}

fn family<A: Address>() -> NetfilterProtoFamily {
    match A::IS_V6 {
        true => NetfilterProtoFamily::IPv6,
        false => NetfilterProtoFamily::IPv4,
    }
}

/// The value of `net.netfilter.nf_conntrack_NAME`.
pub(crate) fn setting(name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"));
    text.ok()?.trim().parse().ok()
}

/// Calls `visit` for each connection of one family, without holding the table in memory.
pub fn for_each<A: Address>(mut visit: impl FnMut(Connection<A>)) -> Result<()> {
    for_each_entry(|entry| visit(entry.connection))
}

pub(crate) fn for_each_entry<A: Address>(mut visit: impl FnMut(Entry<A>)) -> Result<()> {
    let request = ConntrackMessage::Get(Vec::new());
    netfilter::request(family::<A>(), request, Answers::Dump, |answer| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = answer {
            entry(&attributes).into_iter().for_each(&mut visit);
        }
    })
    .context("cannot read conntrack; load the nf_conntrack_netlink module")
}

fn entry<A: Address>(attributes: &[ConntrackAttribute]) -> Option<Entry<A>> {
    let (mut original, mut reply, mut status, mut seconds) = (None, None, Status::empty(), 0);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = direction(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = direction(tuple),
            ConntrackAttribute::CtaStatus(bits) => status = *bits,
            ConntrackAttribute::CtaTimeout(left) => seconds = *left,
            _ => {}
        }
    }
    Some(Entry {
        connection: Connection {
            original: original?,
            reply: reply?,
            was_answered: status.contains(Status::SeenReply),
        },
        is_assured: status.contains(Status::Assured),
        time_left: Duration::from_secs(seconds.into()),
    })
}

fn direction<A: Address>(tuple: &[Tuple]) -> Option<Direction<A>> {
    let (mut source, mut destination, mut protocol) = (None, None, None);
    let (mut source_port, mut destination_port) = (0, 0);
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => source = A::from_ip(address),
                IPTuple::DestinationAddress(address) => destination = A::from_ip(address),
                _ => {}
            }),
            Tuple::Proto(fields) => fields.iter().for_each(|field| match *field {
                ProtoTuple::Protocol(number) => protocol = Some(number.into()),
                ProtoTuple::SourcePort(port) => source_port = port,
                ProtoTuple::DestinationPort(port) => destination_port = port,
                _ => {}
            }),
            _ => {}
        }
    }
    let socket = |address, port| Socket { address, port };
    Some(Direction {
        protocol: protocol?,
        source: socket(source?, source_port),
        destination: socket(destination?, destination_port),
    })
}
