//! Requests to netfilter over netlink, for conntrack and nftables alike.

use anyhow::Result;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::request;
pub use super::request::Answers;

/// The size of netlink's header and netfilter's.
pub const HEADERS: usize = 20;

/// Calls `visit` for each answer, without holding them all in memory.
pub fn request(
    family: NetfilterProtoFamily,
    message: impl Into<NetfilterMessageInner>,
    answers: Answers,
    mut visit: impl FnMut(NetfilterMessageInner),
) -> Result<()> {
    let message = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
    request::send(NETLINK_NETFILTER, message, answers, |answer| {
        visit(answer.inner)
    })
}

/// The same, with each answer as it came. Its attributes begin at [`HEADERS`].
pub fn request_undecoded(
    family: NetfilterProtoFamily,
    message: NetfilterMessageInner,
    answers: Answers,
    visit: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let message = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
    request::send_undecoded(NETLINK_NETFILTER, message, answers, visit)
}
