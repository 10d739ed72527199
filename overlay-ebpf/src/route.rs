//! Finds the node that a remote pod is on.

use overlay_common::tables::{Peer, Route};

use crate::kernel;
use crate::maps::Family;
use crate::shared::Shared;

/// Why an address has no route.
pub enum NotRemote {
    InOwnSubnet,
    InNoSubnet,
}

/// The route to `remote_pod`, if this CPU looked it up during this tick.
#[inline(always)]
pub fn cached<A: Family>(remote_pod: &A, now: u64) -> Option<&'static Shared<Route<A>>> {
    let slot = remote_pod.route_slot();
    slot.filter(|route| route.tick().get() == now && route.remote_pod().get().matches(remote_pod))
}

/// Starts a route from the peer table. Sending adds the next hop.
#[inline(always)]
pub fn start<A: Family>(remote_pod: &A, now: u64) -> Result<&'static Shared<Route<A>>, NotRemote> {
    let peer = remote_pod.peer().ok_or(NotRemote::InNoSubnet)?;
    if peer.get().kind == Peer::LOCAL {
        return Err(NotRemote::InOwnSubnet);
    }
    let route = remote_pod.route_slot().ok_or(NotRemote::InNoSubnet)?;
    if !route.remote_pod().get().matches(remote_pod) {
        route.next_id().set(kernel::random() as u16);
    }
    route.tick().set(now);
    route.remote_pod().set(*remote_pod);
    route.peer().set(peer.get());
    route.ifindex().set(0);
    Ok(route)
}

#[inline(always)]
pub fn to<A: Family>(remote_pod: &A, now: u64) -> Result<&'static Shared<Route<A>>, NotRemote> {
    match cached(remote_pod, now) {
        Some(route) => Ok(route),
        None => start(remote_pod, now),
    }
}
