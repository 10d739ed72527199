//! Counting, logging and tapping, once per packet.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use overlay_common::outcome::{Action, Outcome};
use overlay_common::policy::Refusal;
use overlay_common::services::Event;
use overlay_common::tables::Count;
use overlay_common::tap::{self, TapEvent};

use crate::packet::{Packet, Skb};
use crate::{features, kernel, maps};

pub struct Report<L: Fn() -> u32, F: Fn() -> u32> {
    pub outcome: Outcome,
    /// As the packet arrived.
    pub length: u32,
    /// These two are asked only while someone is watching.
    pub length_now: L,
    /// One of [`TapEvent`]'s constants.
    pub framing: F,
}

impl<L: Fn() -> u32, F: Fn() -> u32> Report<L, F> {
    #[inline(always)]
    pub fn send(self, context: &impl Packet) {
        let Self {
            outcome, length, ..
        } = self;
        count(outcome as u32, length);
        let (slot, length_now, framing) = (outcome as u32, self.length_now, self.framing);
        if outcome.action() == Action::Fast {
            copy(context, tap::CAPTURE, slot, length_now, framing);
        } else {
            copy(context, tap::TRACE, slot, length_now, framing);
            if features::has_debug_log() {
                log(outcome as u32, length);
            }
        }
    }
}

/// Not aya-log: it finds a record's size in a loop, which Linux 7 cannot follow in a program as
/// large as ours.
#[inline(never)]
fn log(outcome: u32, length: u32) {
    maps::log([outcome, length]);
}

/// Counts what became of a new flow to a Service.
#[inline(never)]
pub fn service_event(skb: &Skb, event: Event) {
    count(event.slot(), skb.length());
    if event.is_hand_off() {
        copy(
            skb,
            tap::TRACE,
            event.slot(),
            || skb.length(),
            || TapEvent::FRAME,
        );
    }
}

#[inline(always)]
pub fn refusal(skb: &Skb, refusal: Refusal) {
    count(refusal.slot(), skb.length());
    copy(
        skb,
        tap::TRACE,
        refusal.slot(),
        || skb.length(),
        || TapEvent::FRAME,
    );
}

/// `slot` is the counter that says why.
#[inline(always)]
fn copy<P: Packet>(
    context: &P,
    index: u32,
    slot: u32,
    length: impl Fn() -> u32,
    framing: impl Fn() -> u32,
) {
    let is_on = |until| until != 0 && until > kernel::now();
    let Some(tap) = maps::tap(index).filter(|tap| is_on(tap.get().until)) else {
        return;
    };
    let length = length();
    let event = TapEvent {
        time: kernel::exact_now(),
        outcome: slot,
        length,
        copied: length.min(tap.get().snap_length as u32),
        is_tunnelled: framing(),
    };
    put_in_ring::<P>(context.as_ptr(), index, &event);
}

#[inline(always)]
pub fn count(slot: u32, length: u32) {
    if let Some(count) = maps::counter(slot) {
        let Count { packets, bytes } = count.get();
        count.set(Count {
            packets: packets + 1,
            bytes: bytes + u64::from(length),
        });
    }
}

/// The verifier wants a constant size for each record, so there are a few: for headers, a frame, a
/// jumbo frame and a GSO packet. This is rare, so its code stays out of the packets' way.
#[inline(never)]
fn put_in_ring<P: Packet>(context: *mut c_void, index: u32, event: &TapEvent) {
    let is_sent = match event.copied {
        ..=232 => put::<P, 232>(context, index, event),
        233..=1600 => put::<P, 1600>(context, index, event),
        1601..=9296 => put::<P, 9296>(context, index, event),
        _ => put::<P, 65_536>(context, index, event),
    };
    if is_sent.is_none() {
        count(tap::overflow_slot(index), event.length);
    }
}

#[inline(always)]
fn put<P: Packet, const ROOM: usize>(
    context: *mut c_void,
    index: u32,
    event: &TapEvent,
) -> Option<()> {
    #[repr(C)]
    struct Record<const ROOM: usize>(TapEvent, MaybeUninit<[u8; ROOM]>);
    // The reader polls.
    const NO_WAKEUP: u64 = 1;
    let mut entry = maps::tap_ring(index)?.reserve_untyped::<Record<ROOM>>(0)?;
    let record = entry.as_mut_ptr();
    // SAFETY: the record is reserved, and the context is the program's own. The length is read again
    // so that the compiler keeps the bounds check where the verifier can see it.
    unsafe {
        let length = u64::from((&raw const event.copied).read_volatile());
        let room = (&raw mut (*record).1).cast();
        let before_last = core::hint::black_box(length.wrapping_sub(1));
        let is_copied = before_last < ROOM as u64 && P::copy_start(context, room, before_last + 1);
        let copied = if is_copied { length as u32 } else { 0 };
        (&raw mut (*record).0).write(TapEvent { copied, ..*event });
    }
    entry.submit(NO_WAKEUP);
    Some(())
}
