//! The maps for NetworkPolicy.

use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap};
use aya_ebpf::macros::btf_map;
use overlay_common::abi::MAX_PODS;
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::policy::{
    ClassKey, GrantKey, MAX_DENIALS, MAX_FRAGMENTED, MAX_ROWS, NO_CLASS, POD_SLOTS, Permit,
    PortKey, RECENT_FLOWS, Subject, pod_slot,
};
use overlay_common::services::{Datagram, Tuple, widen};

use super::{ON_DEMAND, value};
use crate::features::has_policy;
use crate::shared::{Shared, Stamp};

#[btf_map]
static policy_gate: Array<u64, 1> = Array::new();
/// Not zero if a pod with that slot is isolated.
#[btf_map]
static policy_guards: Array<u64, POD_SLOTS> = Array::new();
/// About how many flows the pods with that slot have. The agent counts them anew now and then.
#[btf_map]
static policy_usage: Array<u64, POD_SLOTS> = Array::new();
#[btf_map]
static policy_pods: HashMap<Ipv6, Subject, { 2 * MAX_PODS }, ON_DEMAND> = HashMap::new();
#[btf_map]
static policy_classes: LpmTrie<ClassKey, u32, MAX_ROWS> = LpmTrie::new();
#[btf_map]
static policy_grants: LpmTrie<GrantKey, u32, MAX_ROWS> = LpmTrie::new();
#[btf_map]
static policy_ports: LpmTrie<PortKey, u32, MAX_ROWS> = LpmTrie::new();

/// The agent makes each, with a size of its own.
/// It gives them no BTF, and Linux 6.1 then takes one only if this value is no struct.
type Flows<A> = HashMap<Tuple<A>, Words, 1, ON_DEMAND>;
type Words = [u64; size_of::<Permit>() / 8];
#[btf_map]
static policy_flows_v4: ArrayOfMaps<Flows<Ipv4>, 1> = ArrayOfMaps::new();
#[btf_map]
static policy_flows_v6: ArrayOfMaps<Flows<Ipv6>, 1> = ArrayOfMaps::new();
#[btf_map]
static policy_new_v4: Array<Tuple<Ipv4>, RECENT_FLOWS> = Array::new();
#[btf_map]
static policy_new_v6: Array<Tuple<Ipv6>, RECENT_FLOWS> = Array::new();

/// When each flow was last denied. The keys have no source port.
#[btf_map]
static policy_denials: LruHashMap<Tuple<Ipv6>, u64, MAX_DENIALS> = LruHashMap::new();
/// Those whose first fragment was allowed.
#[btf_map]
static policy_frags: LruHashMap<Datagram, u8, MAX_FRAGMENTED> = LruHashMap::new();

pub trait Permits: Address {
    fn permit(key: &Tuple<Self>) -> Option<&'static Shared<Permit>>;
    fn insert_permit(key: &Tuple<Self>, permit: &Permit) -> bool;
    fn remove_permit(key: &Tuple<Self>) -> bool;
    /// One of the places that hold the keys of recent flows.
    fn recent_flow(any: u32) -> Option<&'static Shared<Tuple<Self>>>;
}

macro_rules! permits {
    ($address:ty: $flows:ident, $recent:ident) => {
        impl Permits for $address {
            #[inline(always)]
            fn permit(key: &Tuple<Self>) -> Option<&'static Shared<Permit>> {
                value($flows.get(0)?.get_ptr_mut(key).map(<*mut Words>::cast))
            }

            #[inline(always)]
            fn insert_permit(key: &Tuple<Self>, permit: &Permit) -> bool {
                // SAFETY: a permit is as large and as aligned, and has no padding.
                let permit = unsafe { &*core::ptr::from_ref(permit).cast::<Words>() };
                ($flows.get(0)).is_some_and(|flows| flows.insert(key, permit, 0).is_ok())
            }

            #[inline(always)]
            fn remove_permit(key: &Tuple<Self>) -> bool {
                ($flows.get(0)).is_some_and(|flows| flows.remove(key).is_ok())
            }

            #[inline(always)]
            fn recent_flow(any: u32) -> Option<&'static Shared<Tuple<Self>>> {
                value($recent.get_ptr_mut(any % RECENT_FLOWS as u32))
            }
        }
    };
}
permits!(Ipv4: policy_flows_v4, policy_new_v4);
permits!(Ipv6: policy_flows_v6, policy_new_v6);

#[inline(always)]
pub fn generation() -> u64 {
    value(policy_gate.get_ptr_mut(0)).map_or(0, Stamp::load)
}

/// False for nearly every address that is not an isolated pod's, and all that those pay.
#[inline(always)]
pub fn may_be_isolated(address: impl Address) -> bool {
    has_policy()
        && value(policy_guards.get_ptr_mut(pod_slot(address)))
            .is_some_and(|guard| guard.load() != 0)
}

#[inline(always)]
pub fn isolated_pod(address: impl Address) -> Option<&'static Shared<Subject>> {
    value(policy_pods.get_ptr_mut(widen(address))).filter(|pod| pod.get().isolated != 0)
}

#[inline(always)]
pub fn usage(pod: impl Address) -> Option<&'static Stamp> {
    value(policy_usage.get_ptr_mut(pod_slot(pod)))
}

#[inline(always)]
pub fn class<A: Address>(address: &A) -> u32 {
    let bits = ClassKey::BITS_BEFORE_ADDRESS + size_of::<A>() as u32 * 8;
    let (is_v6, address) = (A::IS_V6.into(), address.words());
    (policy_classes.get(&Key::new(bits, ClassKey { is_v6, address }))).map_or(NO_CLASS, |&it| it)
}

#[inline(always)]
pub fn grant(key: GrantKey) -> Option<u32> {
    policy_grants.get(&Key::new(GrantKey::BITS, key)).copied()
}

#[inline(always)]
pub fn has_port(key: PortKey) -> bool {
    policy_ports.get(&Key::new(PortKey::BITS, key)).is_some()
}

#[inline(always)]
pub fn note_denial(flow: &Tuple<Ipv6>, now: u64) {
    match value(policy_denials.get_ptr_mut(flow)) {
        Some(denied_at) => denied_at.set(now),
        None => _ = policy_denials.insert(flow, now, 0),
    }
}

#[inline(always)]
pub fn is_datagram_allowed(datagram: &Datagram) -> bool {
    policy_frags.get_ptr(datagram).is_some()
}

#[inline(always)]
pub fn allow_datagram(datagram: &Datagram, is_allowed: bool) {
    let _ = match is_allowed {
        true => policy_frags.insert(datagram, 1, 0),
        false => policy_frags.remove(datagram),
    };
}
