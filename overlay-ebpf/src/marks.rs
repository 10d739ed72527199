//! The two bits of the packet mark by which the programs and the nftables rules talk. The loader
//! sets them.

use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};

#[unsafe(no_mangle)]
static MARKS: [u32; 2] = [MARK_REMAP_PORT, MARK_UNTRANSLATED];

#[inline(always)]
pub fn remap_port() -> u32 {
    // SAFETY: it is a static. The read is volatile because the loader may change it.
    unsafe { (&raw const MARKS[0]).read_volatile() }
}

#[inline(always)]
pub fn untranslated() -> u32 {
    // SAFETY: as above.
    unsafe { (&raw const MARKS[1]).read_volatile() }
}
