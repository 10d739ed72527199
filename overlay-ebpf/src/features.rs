//! What this node can do without. The loader clears these, and the verifier then neither checks nor
//! keeps the code behind them, which is most of its work.

use overlay_common::address::Address;

#[unsafe(no_mangle)]
static HAS_PODS: [u8; 2] = [1; 2];
#[unsafe(no_mangle)]
static HAS_POLICY: u8 = 1;
#[unsafe(no_mangle)]
static HAS_DEBUG_LOG: u8 = 1;

#[inline(always)]
pub fn has_pods<A: Address>() -> bool {
    // SAFETY: it is a static. The read is volatile because the loader may change it.
    unsafe { (&raw const HAS_PODS[A::IS_V6 as usize]).read_volatile() != 0 }
}

#[inline(always)]
pub fn has_policy() -> bool {
    // SAFETY: as above.
    unsafe { (&raw const HAS_POLICY).read_volatile() != 0 }
}

#[inline(always)]
pub fn has_debug_log() -> bool {
    // SAFETY: as above.
    unsafe { (&raw const HAS_DEBUG_LOG).read_volatile() != 0 }
}
