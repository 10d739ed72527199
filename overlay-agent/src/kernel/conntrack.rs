//! Reads the kernel's connection table.

use anyhow::{Context, Result};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use overlay_common::address::Address;
use overlay_common::flows::Socket;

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

/// Calls `visit` for each connection of one family, without holding the table in memory.
pub fn for_each<A: Address>(mut visit: impl FnMut(Connection<A>)) -> Result<()> {
    let family = match A::IS_V6 {
        true => NetfilterProtoFamily::IPv6,
        false => NetfilterProtoFamily::IPv4,
    };
    let request = ConntrackMessage::Get(Vec::new());
    netfilter::request(family, request, Answers::Dump, |answer| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = answer {
            connection(&attributes).into_iter().for_each(&mut visit);
        }
    })
    .context("cannot read conntrack; load the nf_conntrack_netlink module")
}

fn connection<A: Address>(attributes: &[ConntrackAttribute]) -> Option<Connection<A>> {
    let (mut original, mut reply, mut was_answered) = (None, None, false);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = direction(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = direction(tuple),
            ConntrackAttribute::CtaStatus(status) => {
                was_answered = status.contains(Status::SeenReply);
            }
            _ => {}
        }
    }
    Some(Connection {
        original: original?,
        reply: reply?,
        was_answered,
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
