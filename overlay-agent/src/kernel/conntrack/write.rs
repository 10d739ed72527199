//! Adds, prolongs and deletes conntrack entries, many to a system call.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP,
    ProtoTuple, Status, TCPFlags, Tuple as Part,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage};
use overlay_common::address::Address;
use overlay_common::flows::Socket;
use overlay_common::services::Tuple;
use overlay_common::wire::PROTOCOL_TCP;
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkHeader,
    NetlinkMessage, NetlinkPayload,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

/// The socket's buffer holds an error for each.
const BATCH: usize = 64;

pub enum Change<A> {
    /// An established connection, which netfilter translates from `original` to `translated`.
    Add {
        original: Tuple<A>,
        translated: Tuple<A>,
        timeout: Duration,
    },
    Prolong(Tuple<A>, Duration),
    /// The entry that has this as either of its directions.
    Delete(Tuple<A>),
}

/// Makes the changes in order, and returns the index and error of each that the kernel refused.
pub fn apply<A: Address>(changes: &[Change<A>]) -> Result<Vec<(usize, io::Error)>> {
    let mut refused = Vec::new();
    if changes.is_empty() {
        return Ok(refused);
    }
    let socket = rtnetlink::sys::Socket::new(NETLINK_NETFILTER)?;
    let mut answer = [0; 1024];
    for (first, batch) in (0..).step_by(BATCH).zip(changes.chunks(BATCH)) {
        let mut buffer = Vec::new();
        for (index, change) in (first..).zip(batch) {
            let (message, start) = (message(change, index), buffer.len());
            buffer.resize(start + message.buffer_len(), 0);
            message.serialize(&mut buffer[start..]);
        }
        // The kernel has answered by the time that this returns, and only to what failed.
        socket.send(&buffer, 0)?;
        loop {
            let size = match socket.recv(&mut &mut answer[..], libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                size => size?,
            };
            let answer = NetlinkMessage::<NetfilterMessage>::deserialize(&answer[..size])?;
            if let NetlinkPayload::Error(error) = answer.payload {
                refused.push((answer.header.sequence_number as usize, error.to_io()));
            }
        }
    }
    Ok(refused)
}

fn message<A: Address>(change: &Change<A>, index: u32) -> NetlinkMessage<NetfilterMessage> {
    let key = |tuple| Attribute::CtaTupleOrig(parts(tuple));
    let seconds = |time: &Duration| Attribute::CtaTimeout(time.as_secs().min(1 << 30) as u32);
    let (flags, request) = match change {
        Change::Add {
            original,
            translated,
            timeout,
        } => {
            let mut attributes = vec![key(original), seconds(timeout)];
            attributes.extend(translation(original, translated));
            (NLM_F_CREATE | NLM_F_EXCL, ConntrackMessage::New(attributes))
        }
        Change::Prolong(tuple, time) => (0, ConntrackMessage::New(vec![key(tuple), seconds(time)])),
        Change::Delete(tuple) => (0, ConntrackMessage::Delete(vec![key(tuple)])),
    };
    let request = NetfilterMessage::new(NetfilterHeader::new(super::family::<A>(), 0, 0), request);
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), request.into());
    (message.header.flags, message.header.sequence_number) = (NLM_F_REQUEST | flags, index);
    message.finalize();
    message
}

/// The numbers are from the kernel's nfnetlink_conntrack.h and nf_conntrack_tcp.h.
fn translation<A: Address>(original: &Tuple<A>, translated: &Tuple<A>) -> Vec<Attribute> {
    const NAT_SOURCE: u16 = 6;
    const NAT_DESTINATION: u16 = 13;
    const ESTABLISHED: u8 = 3;
    const BE_LIBERAL: u8 = 0x08;
    let mut attributes = vec![
        // The kernel turns this into the translated reply.
        Attribute::CtaTupleReply(parts(&original.reversed())),
        Attribute::CtaStatus(Status::Confirmed | Status::SeenReply | Status::Assured),
        nat(NAT_DESTINATION, translated.to()),
        // Without this it may pick another source port.
        nat(NAT_SOURCE, translated.from()),
    ];
    // Conntrack has seen no window, and the sysctl for this is put back by an uninstall.
    let liberal = || TCPFlags::parse(&[BE_LIBERAL; 2]).expect("flags and a mask");
    attributes.extend((original.protocol == u32::from(PROTOCOL_TCP)).then(|| {
        Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(vec![
            ProtoInfoTCP::State(ESTABLISHED),
            ProtoInfoTCP::OriginalFlags(liberal()),
            ProtoInfoTCP::ReplyFlags(liberal()),
        ])])
    }));
    attributes
}

/// A range with only its start is that address or port alone.
fn nat<A: Address>(kind: u16, to: Socket<A>) -> Attribute {
    const V4_START: u16 = 1;
    const PORTS: u16 = 3;
    const V6_START: u16 = 4;
    const PORT_START: u16 = 1;
    let nest = |kind: u16, inner: &[DefaultNla]| {
        let mut bytes = vec![0; inner.buffer_len()];
        inner.emit(&mut bytes);
        DefaultNla::new(kind | NLA_F_NESTED, bytes)
    };
    let address = match to.address.into() {
        IpAddr::V4(address) => DefaultNla::new(V4_START, address.octets().into()),
        IpAddr::V6(address) => DefaultNla::new(V6_START, address.octets().into()),
    };
    let port = DefaultNla::new(PORT_START, to.port.to_be_bytes().into());
    Attribute::Other(nest(kind, &[address, nest(PORTS, &[port])]))
}

fn parts<A: Address>(tuple: &Tuple<A>) -> Vec<Part> {
    vec![
        Part::Ip(vec![
            IPTuple::SourceAddress(tuple.source.into()),
            IPTuple::DestinationAddress(tuple.destination.into()),
        ]),
        Part::Proto(vec![
            ProtoTuple::Protocol((tuple.protocol as u8).into()),
            ProtoTuple::SourcePort(tuple.source_port),
            ProtoTuple::DestinationPort(tuple.destination_port),
        ]),
    ]
}
