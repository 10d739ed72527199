//! Finds the node that a remote pod is on.

use overlay_common::address::Ipv4;
use overlay_common::tables::{Peer, Route};

use crate::{kernel, maps};

/// The route to `remote_pod`, if this CPU looked it up during this tick.
#[inline(always)]
pub fn cached(remote_pod: Ipv4, now: u64) -> Option<&'static mut Route> {
    maps::route_slot(remote_pod)
        .filter(|route| route.tick == now && route.remote_pod.raw() == remote_pod.raw())
}

/// Starts a route from the peer table. Encapsulation adds the next hop.
#[inline(always)]
pub fn start(remote_pod: Ipv4, peer: &Peer, now: u64) -> Option<&'static mut Route> {
    let route = maps::route_slot(remote_pod)?;
    if route.remote_pod.raw() != remote_pod.raw() {
        route.next_id = kernel::random() as u16;
    }
    route.tick = now;
    route.remote_pod = remote_pod;
    route.peer = *peer;
    route.ifindex = 0;
    Some(route)
}
