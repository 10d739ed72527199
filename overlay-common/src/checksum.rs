//! The Internet checksum (RFC 1071). It is the same in either byte order, so words stay as they
//! lie in the packet.

/// Adds the carries of `sum` back in.
#[inline(always)]
pub const fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}

/// The two halves of `word`, added.
#[inline(always)]
pub const fn halves(word: u32) -> u32 {
    (word & 0xffff) + (word >> 16)
}

/// `checksum` after one covered word changed from `old` to `new` (RFC 1624, equation 3). A wrong
/// checksum stays wrong, so the receiver still sees the damage.
#[inline(always)]
pub const fn replace(checksum: u16, old: u16, new: u16) -> u16 {
    !fold(!checksum as u32 + !old as u32 + new as u32)
}
