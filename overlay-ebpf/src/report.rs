//! Counting and logging, once per packet.

use aya_ebpf::EbpfContext;
use aya_log_ebpf::debug;
use overlay_common::outcome::Outcome;

use crate::maps;

#[inline(always)]
pub fn packet(context: &impl EbpfContext, outcome: Outcome, length: u32) {
    if let Some(count) = maps::counter(outcome) {
        count.packets += 1;
        count.bytes += u64::from(length);
    }
    // The level is a load-time constant, so with debug off the verifier removes this code.
    if outcome as u32 > Outcome::Local as u32 {
        debug!(context, "outcome {} for {} bytes", outcome as u32, length);
    }
}
