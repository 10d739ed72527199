//! A copy of the peers' subnets that have the usual size, each in the slot that its address gives.
//! In a large cluster that is one miss of the CPU's cache, where the trie takes a dozen.

use crate::address::Address;
use crate::tables::Peer;

/// For each family. Neighbouring subnets get neighbouring slots.
pub const SLOTS: u32 = 1 << 13;

/// A subnet, or a family's mask. With a `size` of zero it is neither.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub words: [u32; 4],
    /// How many bits of an address lie outside the prefix, plus 256.
    pub size: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot {
    pub block: Block,
    pub owner: Peer,
}

impl Block {
    /// `self` is the mask.
    #[inline(always)]
    pub fn around(&self, address: &impl Address) -> Self {
        let ([a, b, c, d], [w, x, y, z]) = (address.words(), self.words);
        Self {
            words: [a & w, b & x, c & y, d & z],
            size: self.size,
        }
    }

    #[inline(always)]
    pub fn slot(&self, is_v6: bool) -> u32 {
        let [a, b, c, d] = self.words;
        u32::from_be(a ^ b ^ c ^ d).wrapping_shr(self.size) % SLOTS + SLOTS * u32::from(is_v6)
    }

    /// As [`Address::matches`].
    #[inline(always)]
    pub fn matches(&self, other: &Self) -> bool {
        let ([a, b, c, d], [w, x, y, z]) = (self.words, other.words);
        (a ^ w) | (b ^ x) | (c ^ y) | (d ^ z) | (self.size ^ other.size) == 0
    }
}

crate::map_types!(Block = 20, Slot = 56);
