//! One blocking netlink request, of any protocol.

use anyhow::{Context, Result, bail};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use rtnetlink::sys::Socket;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    One,
    Dump,
    /// The first of a dump.
    First,
    /// Only whether it was done.
    Acknowledgement,
}

/// Calls `visit` for each answer, without holding them all in memory.
pub fn send<M: NetlinkSerializable + NetlinkDeserializable>(
    protocol: isize,
    message: M,
    answers: Answers,
    mut visit: impl FnMut(M),
) -> Result<()> {
    send_undecoded(protocol, message, answers, &mut |answer| {
        decode(answer)?.into_iter().for_each(&mut visit);
        Ok(())
    })
}

/// `None` for a message of netlink's own.
pub fn decode<M: NetlinkDeserializable>(answer: &[u8]) -> Result<Option<M>> {
    let answer =
        NetlinkMessage::deserialize(answer).context("cannot decode the kernel's answer")?;
    Ok(match answer.payload {
        NetlinkPayload::InnerMessage(answer) => Some(answer),
        _ => None,
    })
}

/// The same, with each answer as it came.
pub fn send_undecoded<M: NetlinkSerializable + NetlinkDeserializable>(
    protocol: isize,
    message: M,
    answers: Answers,
    visit: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let socket = Socket::new(protocol)?;
    // Or a refusal would quote the request, which may be large.
    socket.set_cap_ack(true)?;
    let payload = NetlinkPayload::InnerMessage(message);
    let mut request = NetlinkMessage::new(NetlinkHeader::default(), payload);
    request.header.flags = match answers {
        Answers::One => NLM_F_REQUEST,
        Answers::Dump | Answers::First => NLM_F_REQUEST | NLM_F_DUMP,
        Answers::Acknowledgement => NLM_F_REQUEST | NLM_F_ACK,
    };
    request.finalize();
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    socket.send(&buffer, 0)?;

    let mut buffer = vec![0; 1 << 16];
    loop {
        let size = socket.recv(&mut &mut buffer[..], 0)?;
        let mut rest = &buffer[..size];
        while !rest.is_empty() {
            let header = NetlinkBuffer::new_checked(rest)?;
            let length = header.length() as usize;
            if header.message_type() >= libc::NLMSG_MIN_TYPE as u16 {
                visit(&rest[..length])?;
            } else {
                match NetlinkMessage::<M>::deserialize(rest)?.payload {
                    NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                    NetlinkPayload::Done(done) => {
                        bail!(std::io::Error::from_raw_os_error(-done.code))
                    }
                    NetlinkPayload::Error(error) if error.code.is_none() => return Ok(()),
                    NetlinkPayload::Error(error) => bail!(error.to_io()),
                    _ => {}
                }
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            if answers != Answers::Dump {
                return Ok(());
            }
        }
    }
}

/// Whether a request failed with this error number.
pub fn failed_with(error: &anyhow::Error, errno: i32) -> bool {
    (error.downcast_ref::<std::io::Error>())
        .is_some_and(|error| error.raw_os_error() == Some(errno))
}
