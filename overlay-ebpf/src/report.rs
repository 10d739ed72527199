//! Counting, logging and tapping, once per packet.

use aya_ebpf::EbpfContext;
use aya_log_ebpf::debug;
use overlay_common::outcome::{Action, Outcome};
use overlay_common::tables::Count;
use overlay_common::tap::{self, TapEvent};

use crate::{kernel, maps};

pub struct Report<L: Fn() -> u32> {
    pub outcome: Outcome,
    /// As the packet arrived.
    pub length: u32,
    /// Asked only while someone is watching.
    pub length_now: L,
    pub came_tunnelled: bool,
}

impl<L: Fn() -> u32> Report<L> {
    #[inline(always)]
    pub fn send(self, context: &impl EbpfContext) {
        let Self {
            outcome, length, ..
        } = self;
        if let Some(count) = maps::counter(outcome) {
            let Count { packets, bytes } = count.get();
            count.set(Count {
                packets: packets + 1,
                bytes: bytes + u64::from(length),
            });
        }
        if outcome.action() == Action::Fast {
            self.copy(context, tap::CAPTURE, outcome == Outcome::Encap);
        } else {
            self.copy(context, tap::TRACE, self.came_tunnelled);
            // The level is a load-time constant, so with debug off the verifier removes this code.
            debug!(context, "outcome {} for {} bytes", outcome as u32, length);
        }
    }

    #[inline(always)]
    fn copy(&self, context: &impl EbpfContext, index: u32, is_tunnelled: bool) {
        let is_on = |until| until != 0 && until > kernel::now();
        let Some(tap) = maps::tap(index).filter(|tap| is_on(tap.get().until)) else {
            return;
        };
        let length = (self.length_now)();
        let event = TapEvent {
            time: kernel::exact_now(),
            outcome: self.outcome as u32,
            length,
            copied: length.min(tap.get().snap_length as u32),
            is_tunnelled: is_tunnelled.into(),
        };
        maps::send_tap_event(context, index, &event);
    }
}
