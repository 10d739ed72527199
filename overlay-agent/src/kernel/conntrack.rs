//! Reads the kernel's connection table.

use anyhow::{Context, Result, bail};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use overlay_common::address::Address;
use overlay_common::flows::Socket;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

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
    let hint = "cannot read conntrack; load the nf_conntrack_netlink module";
    let socket = rtnetlink::sys::Socket::new(NETLINK_NETFILTER).context(hint)?;
    let family = if A::IS_V6 {
        NetfilterProtoFamily::IPv6
    } else {
        NetfilterProtoFamily::IPv4
    };
    let mut request = NetlinkMessage::from(NetfilterMessage::new(
        NetfilterHeader::new(family, 0, 0),
        ConntrackMessage::Get(Vec::new()),
    ));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    socket.send(&buffer, 0).context(hint)?;

    buffer.resize(1 << 16, 0);
    loop {
        let size = socket.recv(&mut &mut buffer[..], 0).context(hint)?;
        let mut rest = &buffer[..size];
        while !rest.is_empty() {
            let message = NetlinkMessage::<NetfilterMessage>::deserialize(rest)
                .context("cannot decode a conntrack entry")?;
            let length = (message.header.length as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => bail!("{hint}: error {}", done.code),
                NetlinkPayload::Error(error) => bail!("{hint}: {error}"),
                NetlinkPayload::InnerMessage(NetfilterMessage {
                    inner: NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)),
                    ..
                }) => connection(&attributes).into_iter().for_each(&mut visit),
                _ => {}
            }
        }
    }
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
