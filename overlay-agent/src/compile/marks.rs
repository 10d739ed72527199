//! The marks that the host's output chains may give a tunnel packet. Where a condition cannot be
//! judged, both outcomes count.

use std::collections::BTreeSet;
use std::ops::{Bound, Range};

use overlay_common::wire::PROTOCOL_UDP;

use crate::model::family::Family;
use crate::model::steering::{
    DESTINATION_PORT, Field, Marker, Rule, Span, Steering, Step, TunnelPacket, address_places,
    octets,
};

/// Each doubtful rule can double the marks. After this many rules, any mark is taken as possible.
const MOST_RULES: usize = 20_000;
/// The kernel's own limit for nftables.
const DEEPEST_JUMP: usize = 16;

type Marks = BTreeSet<u32>;

/// Those that some routing rule tells from no mark, each with the chain that gives it. Without a
/// `packet` its addresses and port may be any.
pub fn steering_marks(
    steering: &Steering,
    family: Family,
    packet: Option<TunnelPacket>,
) -> Vec<(u32, &Marker)> {
    let rules = || steering.rules.iter().filter(|rule| rule.family == family);
    let steers = |mark: &u32| {
        rules().any(|rule| ((mark ^ rule.value) & rule.mask == 0) != (rule.value & rule.mask == 0))
    };
    let (mut marks, mut found) = (Marks::from([0]), Vec::new());
    for marker in &steering.markers {
        if marker.family.is_some_and(|seen| seen != family) {
            continue;
        }
        let mut walk = Walk {
            marker,
            family,
            packet,
            finished: Marks::new(),
            may_be_any: false,
            rules_run: 0,
        };
        let mut after = walk.chain(0, marks.clone(), 0);
        after.append(&mut walk.finished);
        if walk.may_be_any {
            after.extend(rules().flat_map(|rule| [rule.value, rule.value ^ rule.mask]));
        }
        found.extend(
            after
                .difference(&marks)
                .copied()
                .filter(steers)
                .map(|mark| (mark, marker)),
        );
        marks = after;
    }
    found
}

struct Walk<'a> {
    marker: &'a Marker,
    family: Family,
    packet: Option<TunnelPacket>,
    /// Of the packets that have had their verdict.
    finished: Marks,
    may_be_any: bool,
    rules_run: usize,
}

impl Walk<'_> {
    /// Returns the marks with which the packet may come back to the calling chain.
    fn chain(&mut self, place: usize, mut marks: Marks, depth: usize) -> Marks {
        let (marker, mut returned) = (self.marker, Marks::new());
        for rule in &marker.chains[place] {
            self.rules_run += marks.len();
            if self.rules_run > MOST_RULES || depth > DEEPEST_JUMP {
                self.may_be_any = true;
                break;
            }
            for mark in std::mem::take(&mut marks) {
                self.rule(rule, mark, depth, &mut marks, &mut returned);
            }
        }
        &returned | &marks
    }

    fn rule(
        &mut self,
        rule: &Rule,
        mut mark: u32,
        depth: usize,
        next: &mut Marks,
        returned: &mut Marks,
    ) {
        let mut loaded = None;
        for (index, step) in rule.iter().enumerate() {
            match step {
                Step::Load(field) => loaded = self.read(field, mark),
                Step::Mask { and, xor } => {
                    loaded = (loaded.filter(|value| value.len() == and.len())).map(|value| {
                        let bytes = value.iter().zip(and).zip(xor);
                        bytes.map(|((byte, and), xor)| byte & and ^ xor).collect()
                    });
                }
                Step::Within { spans, is_negated } => match holds(spans, loaded.as_ref()) {
                    Some(is_within) if is_within == *is_negated => break,
                    Some(_) => {}
                    None => _ = next.insert(mark),
                },
                Step::Maybe => _ = next.insert(mark),
                Step::Never => break,
                Step::SetMark => match loaded.as_deref().map(<[u8; 4]>::try_from) {
                    Some(Ok(bytes)) => mark = u32::from_ne_bytes(bytes),
                    _ => self.may_be_any = true,
                },
                Step::Jump(place) => {
                    let back = self.chain(*place, [mark].into(), depth + 1);
                    // A jump and then a return make a goto.
                    return match rule.get(index + 1) {
                        Some(Step::Return) => returned.extend(back),
                        _ => next.extend(back),
                    };
                }
                Step::Return => return returned.extend([mark]),
                Step::Finish => return self.finished.extend([mark]),
            }
        }
        next.insert(mark);
    }

    fn read(&self, field: &Field, mark: u32) -> Option<Vec<u8>> {
        const NFPROTO_IPV4: u8 = 2;
        const NFPROTO_IPV6: u8 = 10;
        let part = |wanted: &Range<usize>, start: usize, bytes: &[u8]| {
            let within = wanted.start.checked_sub(start)?..wanted.end.checked_sub(start)?;
            Some(bytes.get(within)?.to_vec())
        };
        match field {
            Field::Network(wanted) => part(wanted, self.family.pick(9, 6), &[PROTOCOL_UDP])
                .or_else(|| {
                    let ends = [self.packet?.source, self.packet?.destination].map(octets);
                    part(wanted, address_places(self.family)[0].start, &ends.concat())
                }),
            Field::Transport(wanted) => part(
                wanted,
                DESTINATION_PORT.start,
                &self.packet?.port.to_be_bytes(),
            ),
            Field::Family => Some(vec![self.family.pick(NFPROTO_IPV4, NFPROTO_IPV6)]),
            Field::Protocol => Some(vec![PROTOCOL_UDP]),
            Field::Mark => Some(mark.to_ne_bytes().into()),
            Field::Value(value) => Some(value.clone()),
            Field::Unknown => None,
        }
    }
}

/// `None` if that cannot be told.
fn holds(spans: &[Span], value: Option<&Vec<u8>>) -> Option<bool> {
    let Some((sample, _)) = spans.first() else {
        return Some(false);
    };
    let value = value.filter(|value| value.len() == sample.len())?;
    let begun = &spans[..spans.partition_point(|(first, _)| first <= value)];
    Some(begun.last().is_some_and(|(_, end)| match end {
        Bound::Included(last) => value <= last,
        Bound::Excluded(past) => value < past,
        Bound::Unbounded => true,
    }))
}
