//! Sets of ports. TCP's, UDP's and SCTP's lie on one line, and after them is one point for every
//! other protocol.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use crate::model::services::Protocol;

pub type Span = Range<u32>;

const OTHER_PROTOCOLS: u32 = (Protocol::ALL.len() as u32) << 16;
pub const EVERYTHING: Span = 0..OTHER_PROTOCOLS + 1;

/// nftables needs one lookup for each.
pub const PREFIX_LENGTHS: [u8; 4] = [16, 12, 8, 4];

pub fn span(protocol: Protocol, ports: RangeInclusive<u16>) -> Span {
    let point = |port: u16| (protocol as u32) << 16 | u32::from(port);
    point(*ports.start())..point(*ports.end()) + 1
}

/// What no rule has decided yet: each span's end, by its start.
pub struct Undecided(BTreeMap<u32, u32>);

impl Undecided {
    pub fn everything() -> Self {
        Self([(EVERYTHING.start, EVERYTHING.end)].into())
    }

    /// Moves the undecided parts of `span` to `taken`.
    pub fn take(&mut self, span: Span, taken: &mut Vec<Span>) {
        while let Some((&start, &end)) = self.0.range(..span.end).next_back()
            && end > span.start
        {
            self.0.remove(&start);
            taken.push(start.max(span.start)..end.min(span.end));
            self.put_back([start..span.start, span.end..end]);
        }
    }

    pub fn put_back(&mut self, spans: impl IntoIterator<Item = Span>) {
        let spans = spans.into_iter().filter(|span| !span.is_empty());
        self.0.extend(spans.map(|span| (span.start, span.end)));
    }
}

/// Spans in order, with a gap after each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortSet(Vec<Span>);

/// The ports that share their first `bits` bits with `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub protocol: Protocol,
    pub first: u16,
    pub bits: u8,
}

impl PortSet {
    /// The spans must not overlap.
    pub fn of(mut spans: Vec<Span>) -> Self {
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup_by(|next, last| {
            let touches = next.start == last.end;
            if touches {
                last.end = next.end;
            }
            touches
        });
        Self(spans)
    }

    pub fn has_other_protocols(&self) -> bool {
        self.0
            .last()
            .is_some_and(|span| span.contains(&OTHER_PROTOCOLS))
    }

    /// The fewest that hold exactly its ports.
    pub fn prefixes(&self) -> Vec<Prefix> {
        let mut prefixes = Vec::new();
        for span in &self.0 {
            let (mut start, end) = (span.start, span.end.min(OTHER_PROTOCOLS));
            while start < end {
                let size = |bits: u8| 1 << (16 - bits);
                let fits = |&bits: &u8| start % size(bits) == 0 && start + size(bits) <= end;
                let bits = PREFIX_LENGTHS.into_iter().rfind(fits).unwrap_or(16);
                prefixes.push(Prefix {
                    protocol: Protocol::ALL[start as usize >> 16],
                    first: start as u16,
                    bits,
                });
                start += size(bits);
            }
        }
        prefixes
    }
}
