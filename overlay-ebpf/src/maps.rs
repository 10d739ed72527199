//! The maps, and the only code that looks values up in them.

#![expect(
    non_upper_case_globals,
    reason = "these are the names that bpftool shows"
)]

pub mod policy;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use aya_ebpf::macros::btf_map;
use overlay_common::abi::{
    COUNTER_SLOTS, DIAL_SLOTS_V6, MAX_NODES, MAX_PODS, MAX_STACK_FLOWS, MAX_SUBNETS, PORT_SLOTS,
    ROUTE_SLOTS, SPILL_SLOTS,
};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::blocks::{Block, SLOTS, Slot};
use overlay_common::flows::{Dials, FlowKey, Socket, spill_slot};
use overlay_common::services::{
    Backend, BackendKey, Datagram, Frontend, FrontendKey, MAX_BACKENDS, MAX_FLOWS, MAX_FRAGMENTED,
    MAX_FRONTENDS, Reply, Translation, Tuple, gate,
};
use overlay_common::tables::{Count, Peer, Pod, Route, Settings};
use overlay_common::tap::{Tap, TapEvent};

use crate::packet::Plain;
use crate::shared::{Shared, Stamp};

const EEXIST: i32 = 17;
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map]
static settings: Array<Settings, 1> = Array::new();
#[btf_map]
static peers_v4: LpmTrie<[u8; 4], Peer, MAX_SUBNETS> = LpmTrie::new();
#[btf_map]
static peers_v6: LpmTrie<[u8; 16], Peer, MAX_SUBNETS> = LpmTrie::new();
#[btf_map]
static peer_blocks: Array<Slot, { 2 * SLOTS as usize }> = Array::new();
/// By family.
#[btf_map]
static block_masks: Array<Block, 2> = Array::new();
#[btf_map]
static nodes_v4: HashMap<Ipv4, u8, MAX_NODES, ON_DEMAND> = HashMap::new();
#[btf_map]
static nodes_v6: HashMap<Ipv6, u8, MAX_NODES, ON_DEMAND> = HashMap::new();
#[btf_map]
static pods_v4: HashMap<Ipv4, Pod, MAX_PODS, ON_DEMAND> = HashMap::new();
#[btf_map]
static pods_v6: HashMap<Ipv6, Pod, MAX_PODS, ON_DEMAND> = HashMap::new();
#[btf_map]
static routes_v4: PerCpuArray<Route<Ipv4>, ROUTE_SLOTS> = PerCpuArray::new();
#[btf_map]
static routes_v6: PerCpuArray<Route<Ipv6>, ROUTE_SLOTS> = PerCpuArray::new();
#[btf_map]
static counters: PerCpuArray<Count, COUNTER_SLOTS> = PerCpuArray::new();

#[btf_map]
static taps: Array<Tap, 2> = Array::new();
#[btf_map]
static tap_rings: ArrayOfMaps<Ring, 2> = ArrayOfMaps::new();
/// Its reader makes each, with a size of its own.
pub type Ring = RingBuf<TapEvent, { 1 << 16 }>;
/// Packets' outcomes and lengths.
#[btf_map]
static debug_log: RingBuf<[u32; 2], { 1 << 16 }> = RingBuf::new();

/// Flows that must cross the host stack, and when each last left it.
#[btf_map]
static stack_flows_v4: HashMap<FlowKey, u64, MAX_STACK_FLOWS, ON_DEMAND> = HashMap::new();
#[btf_map]
static stack_flows_v6: HashMap<FlowKey<Ipv6>, u64, MAX_STACK_FLOWS, ON_DEMAND> = HashMap::new();
#[btf_map]
static dials_v4: Array<Dials, PORT_SLOTS> = Array::new();
#[btf_map]
static dials_v6: Array<Dials<Ipv6>, DIAL_SLOTS_V6> = Array::new();
/// When a pod last sent UDP straight to another pod from a port.
#[btf_map]
static udp_ports: Array<u64, PORT_SLOTS> = Array::new();
/// When recording one of a pod's flows last failed.
#[btf_map]
static spills: Array<u64, SPILL_SLOTS> = Array::new();
/// When the agent last began to copy conntrack into the stack flows. Zero turns the fast path off.
#[btf_map]
static swept_at: Array<u64, 1> = Array::new();

#[btf_map]
static service_gate: Array<u64, { gate::SLOTS }> = Array::new();
#[btf_map]
static frontends: HashMap<FrontendKey, Frontend, MAX_FRONTENDS, ON_DEMAND> = HashMap::new();
#[btf_map]
static backends: HashMap<BackendKey, Backend, MAX_BACKENDS, ON_DEMAND> = HashMap::new();
#[btf_map]
static nat_flows_v4: HashMap<Tuple<Ipv4>, Translation, MAX_FLOWS, ON_DEMAND> = HashMap::new();
#[btf_map]
static nat_flows_v6: HashMap<Tuple<Ipv6>, Translation, MAX_FLOWS, ON_DEMAND> = HashMap::new();
#[btf_map]
static nat_replies_v4: HashMap<Tuple<Ipv4>, Reply, MAX_FLOWS, ON_DEMAND> = HashMap::new();
#[btf_map]
static nat_replies_v6: HashMap<Tuple<Ipv6>, Reply, MAX_FLOWS, ON_DEMAND> = HashMap::new();
/// How many translated flows have a port of a pod.
#[btf_map]
static nat_ports: Array<u64, PORT_SLOTS> = Array::new();
/// The address that a datagram's first fragment was given.
#[btf_map]
static nat_fragments: LruHashMap<Datagram, Ipv6, MAX_FRAGMENTED> = LruHashMap::new();

/// The result of adding an entry that must be new.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insertion {
    Done,
    KeyExists,
    Refused,
}

impl Insertion {
    #[inline(always)]
    fn of(result: Result<(), i32>) -> Self {
        match result {
            Ok(()) => Self::Done,
            Err(error) if error == -EEXIST => Self::KeyExists,
            Err(_) => Self::Refused,
        }
    }
}

#[inline(always)]
fn value<T: Copy>(pointer: Option<*mut T>) -> Option<&'static Shared<T>> {
    // SAFETY: the kernel keeps a looked-up value's memory valid, and aligned, until the program
    // returns. A hash map may give that memory to another key meanwhile.
    pointer.map(|pointer| unsafe { Shared::at(pointer) })
}

#[inline(always)]
pub fn node_settings() -> Option<&'static Shared<Settings>> {
    value(settings.get_ptr_mut(0))
}

#[inline(always)]
fn indexed_peer<A: Address>(address: &A) -> Option<&'static Shared<Peer>> {
    let mask = value(block_masks.get_ptr_mut(A::IS_V6.into()))?.get();
    let block = (mask.size != 0).then(|| mask.around(address))?;
    let slot = value(peer_blocks.get_ptr_mut(block.slot(A::IS_V6)))?;
    slot.get().block.matches(&block).then(|| slot.owner())
}

/// The maps that exist once for each address family.
pub trait Family: Address<Header: Plain> + Plain + policy::Permits {
    fn peer(&self) -> Option<&'static Shared<Peer>>;
    fn is_node(&self) -> bool;
    fn pod(&self) -> Option<&'static Shared<Pod>>;
    fn route_slot(&self) -> Option<&'static Shared<Route<Self>>>;
    fn stack_flow(key: &FlowKey<Self>) -> Option<&'static Stamp>;
    /// Whether the map now holds the key. It never replaces an entry.
    fn insert_stack_flow(key: &FlowKey<Self>, now: u64) -> bool;
    fn remove_stack_flow(key: &FlowKey<Self>) -> bool;
    fn dials(from: Socket<Self>) -> Option<&'static Shared<Dials<Self>>>;
    fn nat_flow(key: &Tuple<Self>) -> Option<&'static Shared<Translation>>;
    fn insert_nat_flow(key: &Tuple<Self>, flow: &Translation) -> Insertion;
    fn remove_nat_flow(key: &Tuple<Self>) -> bool;
    fn nat_reply(key: &Tuple<Self>) -> Option<&'static Shared<Reply>>;
    fn insert_nat_reply(key: &Tuple<Self>, reply: &Reply) -> Insertion;
    fn remove_nat_reply(key: &Tuple<Self>) -> bool;
}

macro_rules! family {
    ($address:ty: $peers:ident, $nodes:ident, $pods:ident, $routes:ident, $flows:ident, $dials:ident,
     $nat_flows:ident, $nat_replies:ident) => {
        impl Family for $address {
            #[inline(always)]
            fn peer(&self) -> Option<&'static Shared<Peer>> {
                if let Some(peer) = indexed_peer(self) {
                    return Some(peer);
                }
                let peer = $peers.get(&Key::new(size_of::<Self>() as u32 * 8, self.octets));
                // aya offers no pointer into a trie.
                value(peer.map(|peer| core::ptr::from_ref(peer).cast_mut()))
            }

            #[inline(always)]
            fn is_node(&self) -> bool {
                $nodes.get_ptr(self).is_some()
            }

            #[inline(always)]
            fn pod(&self) -> Option<&'static Shared<Pod>> {
                crate::features::has_pods::<Self>().then(|| value($pods.get_ptr_mut(self)))?
            }

            #[inline(always)]
            fn route_slot(&self) -> Option<&'static Shared<Route<Self>>> {
                let number = self.number();
                // Pods on different nodes often end in the same byte.
                let slot = number.wrapping_add((number >> 8).wrapping_mul(37));
                value($routes.get_ptr_mut(slot % ROUTE_SLOTS as u32))
            }

            #[inline(always)]
            fn stack_flow(key: &FlowKey<Self>) -> Option<&'static Stamp> {
                value($flows.get_ptr_mut(key))
            }

            #[inline(always)]
            fn insert_stack_flow(key: &FlowKey<Self>, now: u64) -> bool {
                Insertion::of($flows.insert(key, now, BPF_NOEXIST.into())) != Insertion::Refused
            }

            #[inline(always)]
            fn remove_stack_flow(key: &FlowKey<Self>) -> bool {
                $flows.remove(key).is_ok()
            }

            #[inline(always)]
            fn dials(from: Socket<Self>) -> Option<&'static Shared<Dials<Self>>> {
                value($dials.get_ptr_mut(from.dial_slot()))
            }

            #[inline(always)]
            fn nat_flow(key: &Tuple<Self>) -> Option<&'static Shared<Translation>> {
                value($nat_flows.get_ptr_mut(key))
            }

            #[inline(always)]
            fn insert_nat_flow(key: &Tuple<Self>, flow: &Translation) -> Insertion {
                Insertion::of($nat_flows.insert(key, flow, BPF_NOEXIST.into()))
            }

            #[inline(always)]
            fn remove_nat_flow(key: &Tuple<Self>) -> bool {
                $nat_flows.remove(key).is_ok()
            }

            #[inline(always)]
            fn nat_reply(key: &Tuple<Self>) -> Option<&'static Shared<Reply>> {
                value($nat_replies.get_ptr_mut(key))
            }

            #[inline(always)]
            fn insert_nat_reply(key: &Tuple<Self>, reply: &Reply) -> Insertion {
                Insertion::of($nat_replies.insert(key, reply, BPF_NOEXIST.into()))
            }

            #[inline(always)]
            fn remove_nat_reply(key: &Tuple<Self>) -> bool {
                $nat_replies.remove(key).is_ok()
            }
        }
    };
}
family!(Ipv4: peers_v4, nodes_v4, pods_v4, routes_v4, stack_flows_v4, dials_v4, nat_flows_v4, nat_replies_v4);
family!(Ipv6: peers_v6, nodes_v6, pods_v6, routes_v6, stack_flows_v6, dials_v6, nat_flows_v6, nat_replies_v6);

#[inline(always)]
pub fn counter(slot: u32) -> Option<&'static Shared<Count>> {
    value(counters.get_ptr_mut(slot))
}

#[inline(always)]
pub fn udp_port_used_at(from: Socket<impl Address>) -> Option<&'static Stamp> {
    value(udp_ports.get_ptr_mut(from.port_slot()))
}

#[inline(always)]
pub fn spilled_at(pod: impl Address) -> Option<&'static Stamp> {
    spill_in_slot(spill_slot(pod))
}

#[inline(always)]
pub fn spill_in_slot(slot: u32) -> Option<&'static Stamp> {
    value(spills.get_ptr_mut(slot))
}

#[inline(always)]
pub fn last_sweep() -> u64 {
    value(swept_at.get_ptr_mut(0)).map_or(0, Stamp::load)
}

#[inline(always)]
pub fn tap(index: u32) -> Option<&'static Shared<Tap>> {
    value(taps.get_ptr_mut(index))
}

#[inline(always)]
pub fn tap_ring(index: u32) -> Option<&'static Ring> {
    tap_rings.get(index)
}

/// A record that finds the ring full is lost.
#[inline(always)]
pub fn log(record: [u32; 2]) {
    let _ = debug_log.output(record, 0);
}

/// `slot` is one of [`gate`]'s.
#[inline(always)]
pub fn gate(slot: u32) -> u64 {
    value(service_gate.get_ptr_mut(slot)).map_or(0, Stamp::load)
}

/// No Service flow is taken from now until the agent has read conntrack again.
#[inline(always)]
pub fn note_missed_flow(now: u64) {
    if let Some(missed_at) = value(service_gate.get_ptr_mut(gate::MISSED_AT)) {
        missed_at.set(now);
    }
}

#[inline(always)]
pub fn frontend(key: &FrontendKey) -> Option<&'static Shared<Frontend>> {
    value(frontends.get_ptr_mut(key))
}

#[inline(always)]
pub fn backend(key: &BackendKey) -> Option<&'static Shared<Backend>> {
    value(backends.get_ptr_mut(key))
}

#[inline(always)]
pub fn nat_port_users(pod: Socket<impl Address>) -> Option<&'static Stamp> {
    value(nat_ports.get_ptr_mut(pod.port_slot()))
}

#[inline(always)]
pub fn datagram_address(datagram: &Datagram) -> Option<&'static Shared<Ipv6>> {
    value(nat_fragments.get_ptr_mut(datagram))
}

#[inline(always)]
pub fn remember_datagram(datagram: &Datagram, address: &Ipv6) {
    let _ = nat_fragments.insert(datagram, address, 0);
}

#[inline(always)]
pub fn forget_datagram(datagram: &Datagram) {
    let _ = nat_fragments.remove(datagram);
}
