//! Requests to netfilter over netlink, for conntrack and nftables alike.

use anyhow::{Context, Result, bail};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

/// The size of netlink's header and netfilter's.
pub const HEADERS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    One,
    Dump,
}

/// Calls `visit` for each answer, without holding them all in memory.
pub fn request(
    family: NetfilterProtoFamily,
    message: impl Into<NetfilterMessageInner>,
    answers: Answers,
    mut visit: impl FnMut(NetfilterMessageInner),
) -> Result<()> {
    request_undecoded(family, message.into(), answers, &mut |answer| {
        let answer = NetlinkMessage::<NetfilterMessage>::deserialize(answer)
            .context("cannot decode the kernel's answer")?;
        if let NetlinkPayload::InnerMessage(answer) = answer.payload {
            visit(answer.inner);
        }
        Ok(())
    })
}

/// The same, with each answer as it came. Its attributes begin at [`HEADERS`].
pub fn request_undecoded(
    family: NetfilterProtoFamily,
    message: NetfilterMessageInner,
    answers: Answers,
    visit: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    let header = NetfilterHeader::new(family, 0, 0);
    let mut request = NetlinkMessage::from(NetfilterMessage::new(header, message));
    request.header.flags = match answers {
        Answers::One => NLM_F_REQUEST,
        Answers::Dump => NLM_F_REQUEST | NLM_F_DUMP,
    };
    request.finalize();
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    socket.send(&buffer, 0)?;

    buffer.resize(1 << 16, 0);
    loop {
        let size = socket.recv(&mut &mut buffer[..], 0)?;
        let mut rest = &buffer[..size];
        while !rest.is_empty() {
            let header = NetlinkBuffer::new_checked(rest)?;
            let length = header.length() as usize;
            if header.message_type() >= libc::NLMSG_MIN_TYPE as u16 {
                visit(&rest[..length])?;
            } else {
                match NetlinkMessage::<NetfilterMessage>::deserialize(rest)?.payload {
                    NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                    NetlinkPayload::Done(done) => {
                        bail!(std::io::Error::from_raw_os_error(-done.code))
                    }
                    NetlinkPayload::Error(error) => bail!(error.to_io()),
                    _ => {}
                }
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            if answers == Answers::One {
                return Ok(());
            }
        }
    }
}
