//! Explicit congestion notification across the tunnel, as the kernel's VXLAN driver does it, so
//! that both paths agree.

pub const MASK: u8 = 0b11;
pub const NOT_CAPABLE: u8 = 0b00;
pub const CAPABLE_1: u8 = 0b01;
pub const CAPABLE_0: u8 = 0b10;
pub const CONGESTED: u8 = 0b11;

/// The outer TOS byte for an inner one (RFC 3168, section 9.1.1). DSCP is not copied.
#[inline(always)]
pub const fn encapsulate(inner: u8) -> u8 {
    match inner & MASK {
        CONGESTED => CAPABLE_0,
        other => other,
    }
}

/// The inner TOS byte after the tunnel (RFC 6040, section 4.2). `None` means drop: the underlay
/// signalled congestion to a sender that only understands loss.
#[inline(always)]
pub const fn decapsulate(outer: u8, inner: u8) -> Option<u8> {
    match (outer & MASK, inner & MASK) {
        (CONGESTED, NOT_CAPABLE) => None,
        (CONGESTED, _) => Some(inner | CONGESTED),
        (CAPABLE_1, CAPABLE_0) => Some(inner & !MASK | CAPABLE_1),
        _ => Some(inner),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decapsulation_follows_the_table_in_rfc_6040() {
        let columns = [NOT_CAPABLE, CAPABLE_0, CAPABLE_1, CONGESTED];
        let rows = [
            [Some(0), Some(0), Some(0), None],
            [Some(2), Some(2), Some(1), Some(3)],
            [Some(1), Some(1), Some(1), Some(3)],
            [Some(3), Some(3), Some(3), Some(3)],
        ];
        let dscp = 0xb8;
        for (inner, row) in columns.into_iter().zip(rows) {
            for (outer, expected) in columns.into_iter().zip(row) {
                let expected = expected.map(|ecn| dscp | ecn);
                assert_eq!(decapsulate(outer, dscp | inner), expected);
            }
        }
    }
}
