//! A flow that the host stack translated must come back through it. Such flows are recorded as
//! they leave the stack, and never evicted: only the agent removes one, after conntrack has.
//!
//! A flow can begin again at any moment, so removal and renewal both swap the entry's stamp, and
//! only one of them wins. A packet that loses finds a tombstone, and treats it as a full map.

use overlay_common::flows::FlowKey;
use overlay_common::outcome::Outcome;
use overlay_common::sweep::{RENEWAL_PERIOD, TOMBSTONE};
use overlay_common::tables::Pod;

use crate::maps::{self, Family};
use crate::marks;
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::Flow;

#[inline(always)]
pub fn contains<A: Family>(flow: &Flow<A>) -> bool {
    A::stack_flow(&flow.key()).is_some()
}

/// Whether a flow of this pod that is not in the map may take the fast path.
#[inline(always)]
pub fn check_pod(address: impl Family, pod: &Shared<Pod>) -> Result<(), Outcome> {
    if pod.get().kernel_path != 0 {
        return Err(Outcome::KernelPathPod);
    }
    match maps::spilled_at(address) {
        Some(spilled_at) if spilled_at.load() < maps::last_sweep() => Ok(()),
        _ => Err(Outcome::FlowsUnknown),
    }
}

/// If there is no room, the flow's local pods leave the fast path until a sweep finds some.
#[inline(always)]
pub fn record<A: Family>(flow: &Flow<A>, now: u64) -> Result<(), Outcome> {
    let key = flow.key();
    let result = match renew(&key, now) {
        Entry::Renewed => return Ok(()),
        Entry::Absent if A::insert_stack_flow(&key, now) => return Ok(()),
        Entry::Absent => Err(Outcome::FlowMapFull),
        Entry::BeingRemoved => Ok(()),
    };
    spill(flow.tuple.source, now);
    spill(flow.tuple.destination, now);
    result
}

enum Entry {
    Renewed,
    Absent,
    BeingRemoved,
}

/// `now` must have been read before this call.
#[inline(always)]
fn renew<A: Family>(key: &FlowKey<A>, now: u64) -> Entry {
    let Some(stamp) = A::stack_flow(key) else {
        return Entry::Absent;
    };
    let mut seen = stamp.load();
    if seen < now {
        // Not writing keeps the cache line shared between CPUs.
        if now - seen < RENEWAL_PERIOD {
            return Entry::Renewed;
        }
        // If this fails, another packet has renewed it, or the sweep has claimed it.
        seen = stamp.compare_and_swap(seen, now);
    }
    if seen == TOMBSTONE {
        return Entry::BeingRemoved;
    }
    // Since the lookup, the entry may have been removed and its memory given to a new flow. That
    // flow's stamp is no older than `now`, so it cannot have passed for a recent one above.
    match A::stack_flow(key) {
        Some(_) => Entry::Renewed,
        None => Entry::Absent,
    }
}

/// Removes an entry whose stamp is before `cutoff`, unless a packet renews it first.
#[inline(always)]
pub fn remove_if_before<A: Family>(key: &FlowKey<A>, cutoff: u64) {
    let Some(stamp) = A::stack_flow(key) else {
        return;
    };
    let seen = stamp.load();
    if seen < cutoff
        && stamp.compare_and_swap(seen, TOMBSTONE) == seen
        && !A::remove_stack_flow(key)
    {
        // The bucket's lock was busy. The next sweep tries again.
        stamp.set(seen);
    }
}

#[inline(always)]
fn spill(address: impl Family, now: u64) {
    if address.pod().is_some()
        && let Some(spilled_at) = maps::spilled_at(address)
    {
        spilled_at.raise(now);
    }
}

/// Keeps a packet that is handed off for its own sake, such as a fragment, from taking the rest of
/// its flow off the fast path.
#[inline(always)]
pub fn mark_hand_off(skb: &Skb, outcome: Outcome) {
    let keeps_flow = matches!(
        outcome,
        Outcome::Translated | Outcome::UntrackedDial | Outcome::NotToPod
    );
    if !keeps_flow {
        skb.set_mark(skb.mark() | marks::untranslated());
    }
}
