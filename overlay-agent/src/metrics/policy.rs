//! The metrics of NetworkPolicy. No label names a policy or a pod.

use std::fmt;

use overlay_common::policy::{MAX_FLOWS, Refusal};
use overlay_common::tables::Count;

use super::{AUDITED, Families, Labels};
use crate::kernel::maps::{Tables, name_in};
use crate::model::family::Family;
use crate::model::policy::Direction;
use crate::model::policy::mode::{Mode, TOTALS};

/// Each map's name, entries and capacity.
pub fn map_sizes() -> impl Iterator<Item = (String, f64, f64)> {
    let flows = Family::ALL.into_iter().zip(TOTALS.lock().flows);
    flows.map(|(family, flows)| (name_in(family, "permits"), flows as f64, MAX_FLOWS.into()))
}

pub fn drops(tables: Option<&Tables>) -> [(Labels<'static>, u64); 2] {
    Refusal::ALL.map(|refusal| {
        let count = tables.and_then(|tables| tables.count_in(refusal.slot()).ok());
        (
            vec![("reason", refusal.name())],
            count.unwrap_or_default().packets,
        )
    })
}

pub fn encode(out: &mut Families, by_rules: &[(String, Count)]) -> fmt::Result {
    let totals = *TOTALS.lock();
    out.gauges(
        "policy_mode",
        "1 for this node's mode of NetworkPolicy.",
        Mode::ALL.map(|mode| {
            (
                vec![("mode", mode.name())],
                u8::from(totals.mode == Some(mode)).into(),
            )
        }),
    )?;
    out.gauges(
        "policy_isolated_pods",
        "This node's pods that a policy selects.",
        Direction::BOTH.map(|it| {
            (
                vec![("direction", it.name())],
                totals.isolated_pods[it as usize] as f64,
            )
        }),
    )?;
    out.gauge(
        "policy_closed_pods",
        "Pods that get no traffic, as their rules are unknown or too large.",
        totals.closed_pods as f64,
    )?;
    let audited = by_rules.iter().find(|(name, _)| name == AUDITED);
    out.counters(
        "policy_audited_packets",
        "Packets that policy would have dropped, in audit mode.",
        [(Vec::new(), audited.map_or(0, |(_, count)| count.packets))],
    )
}
