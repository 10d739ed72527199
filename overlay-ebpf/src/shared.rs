//! Map values. Other CPUs and user space write them at any time, and one program can look the same
//! value up twice, so nothing holds a reference to their contents: they are copied in and out.

use core::cell::UnsafeCell;

use overlay_common::address::Mac;
use overlay_common::blocks::Slot;
use overlay_common::flows::{Dial, Dials};
use overlay_common::policy::Permit;
use overlay_common::services::{Reply, Translation};
use overlay_common::tables::{Peer, Pod, Route};

/// A value in a map. Each is made of integers, so a copy that races with a write is a mix of old
/// and new numbers. The compiler loads only the fields of a copy that are used.
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

impl<T: Copy> Shared<T> {
    /// # Safety
    ///
    /// `pointer` must lead into a map's value, and stay valid for `'a`.
    #[inline(always)]
    pub unsafe fn at<'a>(pointer: *mut T) -> &'a Self {
        // SAFETY: the layouts are the same, and the caller vouches for the rest.
        unsafe { &*pointer.cast() }
    }

    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the value is alive, and no reference to it exists.
        unsafe { *self.0.get() }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as above.
        unsafe { *self.0.get() = value }
    }
}

/// Methods that lead to single fields of a value.
macro_rules! fields {
    ($($name:ident: $type:ty),+) => {$(
        #[inline(always)]
        pub fn $name(&self) -> &Shared<$type> {
            // SAFETY: a field lives as long as the whole.
            unsafe { Shared::at(&raw mut (*self.0.get()).$name) }
        }
    )+};
}

impl<A: Copy> Shared<Route<A>> {
    fields!(
        tick: u64, remote_pod: A, ifindex: u32, nic_mac: Mac, next_hop_mac: Mac, path_mtu: u16,
        next_id: u16, peer: Peer
    );
}

impl Shared<Slot> {
    fields!(owner: Peer);
}

impl Shared<Pod> {
    fields!(mac: Mac);
}

impl Shared<Translation> {
    fields!(state: u64, seen: u64);
}

impl Shared<Reply> {
    fields!(seen: u64, has_twin: u32);
}

impl Shared<Permit> {
    fields!(generation: u64, seen: u64, is_answered: u8);

    /// `end` is 0 for the pod, and 1 for its peer.
    #[inline(always)]
    pub fn close(&self, end: usize) {
        // SAFETY: the value is alive, and no reference to it exists.
        unsafe { (*self.0.get()).is_closed_by[end & 1] = 1 }
    }
}

impl<A> Shared<Dials<A>> {
    #[inline(always)]
    pub fn ways(&self) -> &[Shared<Dial<A>>; 4] {
        // SAFETY: a field lives as long as the whole, and `Shared` has the layout of what it holds.
        unsafe { &*<*mut [Dial<A>; 4]>::cast(&raw mut (*self.0.get()).ways) }
    }
}

/// The loader clears this on arm64 before Linux 5.18, which cannot compile the instruction.
#[unsafe(no_mangle)]
static HAS_CMPXCHG: u8 = 1;

/// A time or a count that CPUs race to write.
pub type Stamp = Shared<u64>;

impl Stamp {
    /// Reads it exactly once.
    #[inline(always)]
    pub fn load(&self) -> u64 {
        // SAFETY: the value is alive and aligned.
        unsafe { self.0.get().read_volatile() }
    }

    /// Writes `new` if the stamp is `expected`, in one step. Returns what it was.
    #[inline(always)]
    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        // SAFETY: it is a static. The read is volatile because the loader may change it.
        if unsafe { (&raw const HAS_CMPXCHG).read_volatile() } != 0 {
            return self.cmpxchg(expected, new);
        }
        let found = self.load();
        if found == expected {
            self.set(new);
        }
        found
    }

    /// Makes the stamp at least `time`. This is rare, so its code stays out of the packets' way.
    #[inline(never)]
    pub fn raise(&self, time: u64) {
        // The verifier wants a bound. A try is lost only to a writer with yet another, older tick.
        const TRIES: usize = 4;
        let mut seen = self.load();
        for _ in 0..TRIES {
            if seen >= time {
                return;
            }
            seen = match self.compare_and_swap(seen, time) {
                found if found == seen => return,
                found => found,
            };
        }
        if seen < time {
            self.set(time);
        }
    }

    /// `core` has no atomic addition for this target.
    #[cfg(target_arch = "bpf")]
    #[inline(always)]
    pub fn add(&self, amount: i64) {
        // SAFETY: the value is alive and aligned, and the instruction touches nothing else.
        unsafe {
            core::arch::asm!(
                "lock *(u64 *)({count} + 0) += {amount}",
                count = in(reg) self.0.get(),
                amount = in(reg) amount,
                options(nostack),
            );
        }
    }

    #[cfg(not(target_arch = "bpf"))]
    pub fn add(&self, amount: i64) {
        use core::sync::atomic::{AtomicI64, Ordering::SeqCst};
        // SAFETY: the value is alive and aligned.
        unsafe { AtomicI64::from_ptr(self.0.get().cast()) }.fetch_add(amount, SeqCst);
    }

    /// `core` has no compare-and-swap for this target.
    #[cfg(target_arch = "bpf")]
    #[inline(always)]
    fn cmpxchg(&self, expected: u64, new: u64) -> u64 {
        let found;
        // SAFETY: the value is alive and aligned, and the instruction touches nothing else.
        unsafe {
            core::arch::asm!(
                "r0 = cmpxchg_64({stamp} + 0, r0, {new})",
                stamp = in(reg) self.0.get(),
                new = in(reg) new,
                inout("r0") expected => found,
                options(nostack),
            );
        }
        found
    }

    #[cfg(not(target_arch = "bpf"))]
    fn cmpxchg(&self, expected: u64, new: u64) -> u64 {
        use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
        // SAFETY: the value is alive and aligned.
        let stamp = unsafe { AtomicU64::from_ptr(self.0.get()) };
        let (Ok(found) | Err(found)) = stamp.compare_exchange(expected, new, SeqCst, SeqCst);
        found
    }
}
