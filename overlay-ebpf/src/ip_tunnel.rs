//! Takes in packets that the kernel has taken out of WireGuard or IPIP. They have no Ethernet header.
//! Their sender is known to own the source: WireGuard has checked that, or for IPIP, nftables.

use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::wire::Tcp;

use crate::deliver::{self, Accepted};
use crate::maps::Family;
use crate::packet::Skb;
use crate::route::{self, NotRemote};
use crate::{Verdict, kernel};

#[inline(always)]
pub fn receive<A: Family>(skb: &mut Skb) -> Result<Verdict, Outcome> {
    skb.pull(A::Header::LEN + Tcp::LEN);
    let (bytes, now) = (skb.bytes(), kernel::now());
    let ip: &A::Header = bytes.at(0).ok_or(Outcome::Malformed)?;
    match route::to(&ip.source(), now) {
        Ok(_) => {}
        // A Calico block may hold an address that this node has borrowed.
        Err(NotRemote::InOwnSubnet) => return Err(Outcome::WrongNode),
        Err(NotRemote::InNoSubnet) => return Err(Outcome::NotFromPod),
    }
    let pod = ip.destination().pod().ok_or(Outcome::NotToPod)?;
    if ip.length() != skb.length() {
        return Err(Outcome::Malformed);
    }
    let (tos, reply) = (ip.tos(), deliver::admit::<A>(bytes, 0, ip, pod, now)?);
    // Last, since the host stack could not take the packet after this.
    if !skb.grow_for_ethernet() {
        return Err(Outcome::CannotResize);
    }
    Accepted { pod, tos, reply }.deliver::<A>(skb, Outcome::Decap)
}
