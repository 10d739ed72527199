//! A copy of the peers' subnets that have the usual size, in a hash table. In a large cluster that
//! is quicker than the trie, which still has them all.

use crate::address::Address;

/// A subnet that finds no room is looked up in the trie.
pub const MAX_BLOCKS: usize = 1 << 14;

/// The key of a subnet. A family's mask has this form too, and is all zero while none is copied.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub words: [u32; 4],
    /// How many bits of an address lie outside the prefix, plus 1 for IPv4 and 256 for IPv6.
    pub size: u32,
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
}

crate::map_types!(Block = 20);
