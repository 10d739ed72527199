//! Conntrack does not see direct flows, so it could translate a Service flow into the very
//! addresses and ports of one. These maps know which source ports are in direct use, so that
//! netfilter can be told to pick another.

use overlay_common::flows::{Dial, Socket};
use overlay_common::tables::Pod;
use overlay_common::wire::PROTOCOL_UDP;

use crate::kernel::{self, Connection};
use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::Flow;

/// As long as conntrack would remember a UDP flow.
const UDP_PORT_LIFETIME: u64 = 180_000_000_000;

#[inline(always)]
fn dial_of<A: Family>(flow: &Flow<A>, pod: &Shared<Pod>) -> Dial<A> {
    Dial {
        pod: flow.tuple.source,
        remote: flow.tuple.destination,
        pod_port: flow.tuple.source_port,
        remote_port: flow.tuple.destination_port,
        netns_id: pod.get().netns_id,
    }
}

#[inline(always)]
fn has_same_source<A: Family>(one: &Dial<A>, other: &Dial<A>) -> bool {
    one.pod.matches(&other.pod) && one.pod_port == other.pod_port
}

/// Records a packet that a pod sends straight to another pod. False if it opens a connection that
/// cannot be remembered, which conntrack must then see whole.
#[inline(always)]
pub fn record_direct<A: Family>(skb: &Skb, flow: &Flow<A>, pod: &Shared<Pod>, now: u64) -> bool {
    if flow.protocol() == PROTOCOL_UDP
        && let Some(used_at) = maps::udp_port_used_at(flow.source())
        && used_at.load() != now
    {
        used_at.set(now);
    }
    !flow.opens_connection || record_dial(skb, flow, pod)
}

#[inline(always)]
fn record_dial<A: Family>(skb: &Skb, flow: &Flow<A>, pod: &Shared<Pod>) -> bool {
    let dial = dial_of(flow, pod);
    // A sandboxed pod has no socket in this kernel, so nothing would tell when the flow is over.
    if kernel::connection(skb, &dial) == Connection::Absent {
        return false;
    }
    let Some(dials) = A::dials(flow.source()) else {
        return false;
    };
    for place in dials.ways() {
        let way = &place.get();
        let is_same = has_same_source(way, &dial)
            && way.remote.matches(&dial.remote)
            && way.remote_port == dial.remote_port;
        if is_same || way.pod_port == 0 || kernel::connection(skb, way) == Connection::Absent {
            place.set(dial);
            return true;
        }
    }
    false
}

/// Whether a packet that may start a Service flow comes from a port that a direct flow uses.
#[inline(always)]
pub fn source_port_is_in_direct_use<A: Family>(
    skb: &Skb,
    flow: &Flow<A>,
    pod: &Shared<Pod>,
    now: u64,
) -> bool {
    if flow.protocol() == PROTOCOL_UDP {
        return udp_port_is_in_direct_use(flow.source(), now);
    }
    if !flow.opens_connection {
        return false;
    }
    let dial = dial_of(flow, pod);
    A::dials(flow.source()).is_some_and(|dials| {
        dials.ways().iter().any(|place| {
            let way = &place.get();
            has_same_source(way, &dial) && kernel::connection(skb, way) != Connection::Absent
        })
    })
}

#[inline(always)]
pub fn udp_port_is_in_direct_use(port: Socket<impl Family>, now: u64) -> bool {
    (maps::udp_port_used_at(port).map(Shared::load))
        .is_some_and(|used_at| used_at != 0 && now < used_at + UDP_PORT_LIFETIME)
}

/// Whether a translated SYN has come out with the addresses and ports of an open connection.
#[inline(always)]
pub fn would_reset_a_connection<A: Family>(skb: &Skb, flow: &Flow<A>, pod: &Shared<Pod>) -> bool {
    flow.opens_connection && kernel::connection(skb, &dial_of(flow, pod)) == Connection::Open
}
