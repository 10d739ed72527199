//! What the programs remember about flows. docs/architecture.md explains why under "Services".
//! Times are nanoseconds of `CLOCK_MONOTONIC_COARSE`.

use crate::abi::{DIAL_SLOTS_V6, PORT_SLOTS, SPILL_SLOTS};
use crate::address::{Address, Ipv4, Ipv6};
use crate::services::Tuple;

/// One end of a flow. ICMP echo has port zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket<A = Ipv4> {
    pub address: A,
    pub port: u16,
}

impl<A: Address> Socket<A> {
    /// This socket's place in the maps that are indexed by local port. One pod's ports never share
    /// a slot.
    #[inline(always)]
    pub fn port_slot(self) -> u32 {
        let offset = self.address.number().wrapping_mul(GOLDEN_RATIO) >> 16;
        (offset + self.port as u32) % PORT_SLOTS as u32
    }

    #[inline(always)]
    pub fn dial_slot(self) -> u32 {
        self.port_slot() % if A::IS_V6 { DIAL_SLOTS_V6 } else { PORT_SLOTS } as u32
    }

    #[inline(always)]
    fn number(self) -> u64 {
        (self.address.number() as u64) << 16 | self.port as u64
    }
}

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// Names a flow; both directions have the same key.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlowKey<A = Ipv4> {
    pub one: A,
    pub other: A,
    pub one_port: u16,
    pub other_port: u16,
    pub protocol: u32,
}

impl<A: Address> FlowKey<A> {
    #[inline(always)]
    pub fn new(protocol: u8, a: Socket<A>, b: Socket<A>) -> Self {
        Tuple::new(protocol, a, b).undirected()
    }
}

/// The outer UDP source port of a flow, in the range that RFC 7348 recommends. It spreads flows
/// over the underlay's links and the receiver's queues.
#[inline(always)]
pub fn outer_source_port<A: Address>(source: Socket<A>, destination: Socket<A>) -> u16 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = source.number().wrapping_mul(ODD);
    let mixed = (mixed ^ mixed >> 32 ^ destination.number()).wrapping_mul(ODD);
    0xc000 | (mixed >> 50) as u16
}

/// A TCP connection that a local pod opened straight to another pod. Conntrack does not know it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Dial<A = Ipv4> {
    pub pod: A,
    pub remote: A,
    pub pod_port: u16,
    pub remote_port: u16,
    pub netns_id: u32,
}

/// The dials that share a [`Socket::dial_slot`]. One is overwritten only when its socket is gone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Dials<A = Ipv4> {
    pub ways: [Dial<A>; 4],
}

/// A pod's place in the map of failed recordings. Pods that share one only lose speed together.
#[inline(always)]
pub fn spill_slot(pod: impl Address) -> u32 {
    pod.number() % SPILL_SLOTS as u32
}

crate::map_types!(FlowKey = 16, Dials = 64);
crate::map_types!(FlowKey<Ipv6> = 40, Dials<Ipv6> = 160);

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn socket(host: u8, port: u16) -> Socket {
        let octets = [10, 71, 1, host];
        let address = Ipv4 { octets };
        Socket { address, port }
    }

    #[test]
    fn both_directions_share_a_key_and_other_flows_do_not() {
        let key = FlowKey::new(6, socket(2, 80), socket(3, 4000));
        assert_eq!(key, FlowKey::new(6, socket(3, 4000), socket(2, 80)));
        assert_ne!(key, FlowKey::new(6, socket(3, 80), socket(2, 4000)));
        assert_ne!(key, FlowKey::new(17, socket(2, 80), socket(3, 4000)));
    }

    #[test]
    fn neighbouring_flows_spread_over_the_outer_ports() {
        let ports: BTreeSet<u16> = (40_000..41_000)
            .map(|port| outer_source_port(socket(2, port), socket(3, 80)))
            .collect();
        assert!(ports.len() > 940, "only {} distinct ports", ports.len());
        assert!(ports.iter().all(|&port| port >= 49_152));
    }
}
