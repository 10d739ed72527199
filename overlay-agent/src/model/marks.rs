//! The two bits of the packet mark that overlay uses.

use std::fmt;
use std::str::FromStr;

use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};

/// Parsed from a mask with two bits set, such as `0x18`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    pub(crate) remap_port: u32,
    pub(crate) untranslated: u32,
}

impl Default for Marks {
    fn default() -> Self {
        Self {
            remap_port: MARK_REMAP_PORT,
            untranslated: MARK_UNTRANSLATED,
        }
    }
}

impl Marks {
    /// Those of release 0.1.0, which leaves no note.
    const FIRST: Self = Self {
        remap_port: 0x40,
        untranslated: 0x80,
    };

    /// The bits' numbers, which tell the next agent what the running programs use.
    pub(crate) fn note(self) -> u16 {
        u16::from_le_bytes([self.remap_port, self.untranslated].map(|bit| bit.ilog2() as u8))
    }

    pub(crate) fn from_note(note: u16) -> Self {
        let [remap_port, untranslated] = note.to_le_bytes().map(|number| 1 << (number % 32));
        match note {
            0 => Self::FIRST,
            _ => Self {
                remap_port,
                untranslated,
            },
        }
    }

    /// For rules that must answer to two sets of programs.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            remap_port: self.remap_port | other.remap_port,
            untranslated: self.untranslated | other.untranslated,
        }
    }
}

impl FromStr for Marks {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Helm turns an unquoted 0x18 into 24.
        let mask = match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => text.parse(),
        };
        let mask = (mask.ok().filter(|mask| mask.count_ones() == 2))
            .ok_or("give a 32-bit mask with exactly two bits set, such as 0x18")?;
        let remap_port = 1 << mask.trailing_zeros();
        let untranslated = mask ^ remap_port;
        Ok(Self {
            remap_port,
            untranslated,
        })
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.remap_port | self.untranslated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn m7_any_two_bits_survive_their_note_and_nothing_else_is_a_mask() {
        for (low, high) in (0..32).flat_map(|high| (0..high).map(move |low| (low, high))) {
            let marks: Marks = (1_u32 << low | 1 << high).to_string().parse().unwrap();
            assert_eq!(Marks::from_note(marks.note()), marks);
            assert_eq!(marks.to_string().parse(), Ok(marks));
        }
        for bad in ["", "0", "0x10", "0x1c", "0x180000000", "-3", "two"] {
            assert!(bad.parse::<Marks>().is_err(), "{bad}");
        }
    }

    #[test]
    fn m7_the_default_meets_no_known_users_bits() {
        let ours = MARK_REMAP_PORT | MARK_UNTRANSLATED;
        assert_eq!(Marks::default().to_string().parse(), Ok(Marks::default()));
        for (user, mask) in [
            ("KubeSpan", 0x60),
            ("kube-vip", 0x40),
            ("AWS VPC CNI", 0x80),
            ("Cilium", 0xf00),
            ("portmap", 0x2000),
            ("Kubernetes", 0xc000),
            ("Tailscale", 0xff_0000),
            ("Calico", 0xffff_0000),
        ] {
            assert_eq!(ours & mask, 0, "{user}");
        }
    }
}
