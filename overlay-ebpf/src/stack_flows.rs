//! A flow that the host stack translated must come back through it. Such flows are recorded as
//! they leave the stack, and never evicted: only the agent removes one, after conntrack has.

use overlay_common::abi::MARK_UNTRANSLATED;
use overlay_common::outcome::Outcome;
use overlay_common::tables::Pod;

use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::transport::Flow;

#[inline(always)]
pub fn contains<A: Family>(flow: &Flow<A>) -> bool {
    A::stack_flow(&flow.key()).is_some()
}

/// Whether a flow of this pod that is not in the map may take the fast path.
#[inline(always)]
pub fn check_pod(address: impl Family, pod: &Pod) -> Result<(), Outcome> {
    if pod.kernel_path != 0 {
        return Err(Outcome::KernelPathPod);
    }
    match maps::spilled_at(address) {
        Some(spilled_at) if *spilled_at < maps::last_sweep() => Ok(()),
        _ => Err(Outcome::FlowsUnknown),
    }
}

/// If there is no room, the flow's local pods leave the fast path until a sweep finds some.
#[inline(always)]
pub fn record<A: Family>(flow: &Flow<A>, now: u64) -> Result<(), Outcome> {
    let key = flow.key();
    if let Some(seen_at) = A::stack_flow(&key) {
        // Not writing keeps the cache line shared between CPUs.
        if *seen_at != now {
            *seen_at = now;
        }
        return Ok(());
    }
    if A::insert_stack_flow(&key, now) {
        return Ok(());
    }
    spill(flow.source.address, now);
    spill(flow.destination.address, now);
    Err(Outcome::FlowMapFull)
}

#[inline(always)]
fn spill(address: impl Family, now: u64) {
    if address.pod().is_some()
        && let Some(spilled_at) = maps::spilled_at(address)
    {
        *spilled_at = now;
    }
}

/// Keeps a packet that is handed off for its own sake, such as a fragment, from taking the rest of
/// its flow off the fast path.
#[inline(always)]
pub fn note_hand_off(skb: &Skb, outcome: Outcome) {
    let keeps_flow = matches!(
        outcome,
        Outcome::Translated | Outcome::UntrackedDial | Outcome::NotToPod
    );
    if !keeps_flow {
        skb.set_mark(skb.mark() | MARK_UNTRANSLATED);
    }
}
