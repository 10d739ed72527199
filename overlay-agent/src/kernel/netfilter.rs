//! Requests to netfilter over netlink, for conntrack and nftables alike.

use anyhow::{Context, Result, bail};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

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
            let message = NetlinkMessage::<NetfilterMessage>::deserialize(rest)
                .context("cannot decode the kernel's answer")?;
            let length = (message.header.length as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => bail!(std::io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => bail!(error.to_io()),
                NetlinkPayload::InnerMessage(answer) => visit(answer.inner),
                _ => {}
            }
            if answers == Answers::One {
                return Ok(());
            }
        }
    }
}
