//! Takes in packets that a node on the same link sent with no tunnel.

use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Peer, Pod};
use overlay_common::wire::{Ethernet, Tcp};

use crate::deliver::{self, Accepted};
use crate::maps::Family;
use crate::packet::Skb;
use crate::shared::Shared;
use crate::{Verdict, kernel, route};

/// `None` if the packet is not from such a node's pod to one of ours.
#[inline(always)]
pub fn receive<A: Family>(skb: &mut Skb) -> Option<Result<Verdict, Outcome>> {
    let ip: &A::Header = skb.bytes().at(Ethernet::LEN)?;
    let pod = ip.destination().pod()?;
    let now = kernel::now();
    let peer = route::to(&ip.source(), now).ok()?.peer();
    if peer.get().kind != Peer::DIRECT {
        return None;
    }
    // No outer header names the sender, so the link is all there is to check.
    if peer.get().link != skb.ifindex() {
        return Some(Err(Outcome::WrongNode));
    }
    Some(to_pod::<A>(skb, pod, now))
}

#[inline(always)]
fn to_pod<A: Family>(
    skb: &mut Skb,
    pod: &'static Shared<Pod>,
    now: u64,
) -> Result<Verdict, Outcome> {
    skb.pull(Ethernet::LEN + A::Header::LEN + Tcp::LEN);
    let bytes = skb.bytes();
    let ip: &A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    // A short frame is padded on the wire, which the pod's own stack trims.
    if ip.length() + Ethernet::LEN as u32 > skb.length() {
        return Err(Outcome::Malformed);
    }
    let (tos, reply) = (
        ip.tos(),
        deliver::admit::<A>(bytes, Ethernet::LEN, ip, pod, now)?,
    );
    Accepted { pod, tos, reply }.deliver::<A>(skb, Outcome::DirectIn)
}
