//! The metrics of Services. No label names one.

use std::fmt;

use overlay_common::services::{Event, MAX_FLOWS, MAX_FRONTENDS};

use super::Families;
use crate::kernel::maps::{Tables, name_in};
use crate::model::family::Family;
use crate::model::limits::BACKENDS;
use crate::model::service_totals::TOTALS;

/// Each map's name, entries and capacity.
pub fn map_sizes() -> Vec<(String, f64, f64)> {
    let totals = *TOTALS.lock();
    let flows = (Family::ALL.into_iter().zip(totals.flows))
        .map(|(family, flows)| (name_in(family, "nat_flows"), flows, MAX_FLOWS));
    let lists = [
        ("frontends".into(), totals.frontends, MAX_FRONTENDS),
        ("backends".into(), totals.backends, BACKENDS),
    ];
    (lists.into_iter().chain(flows))
        .map(|(name, used, most)| (name, used as f64, most as f64))
        .collect()
}

pub fn encode(out: &mut Families, tables: Option<&Tables>) -> fmt::Result {
    let totals = *TOTALS.lock();
    out.gauge(
        "services_translating",
        "1 if eBPF takes new flows to Services.",
        u8::from(totals.is_translating).into(),
    )?;
    let frontends = [
        ("ebpf", totals.frontends),
        ("kube-proxy", totals.frontends_left_to_kube_proxy),
    ];
    out.gauges(
        "service_frontends",
        "Addresses and ports of Services, by who translates them.",
        frontends.map(|(by, count)| (vec![("by", by)], count as f64)),
    )?;
    let count = |event: Event| {
        let count = tables.and_then(|tables| tables.count_in(event.slot()).ok());
        count.unwrap_or_default().packets
    };
    let directions = [("request", Event::Sent), ("reply", Event::Replied)];
    out.counters(
        "service_packets",
        "Packets to and from Services that eBPF translated.",
        directions.map(|(direction, event)| (vec![("direction", direction)], count(event))),
    )?;
    let flows = Event::ALL.iter().filter_map(|&event| {
        let by = match event {
            Event::Opened => "ebpf",
            _ => event.is_hand_off().then_some("kube-proxy")?,
        };
        Some((vec![("by", by), ("reason", event.name())], count(event)))
    });
    out.counters(
        "service_flows",
        "New flows to frontends that are in the eBPF maps, by who got them and why.",
        flows,
    )
}
