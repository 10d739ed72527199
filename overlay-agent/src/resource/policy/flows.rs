//! Looks after the programs' entries for the flows of isolated pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::policy::{EGRESS, FLOWS_PER_POD, MAX_FLOWS, POD_SLOTS, Permit};
use overlay_common::services::Tuple;
use overlay_common::wire::PROTOCOL_TCP;

use crate::kernel::bpf::for_each_batch;
use crate::kernel::conntrack::{self, Change};
use crate::kernel::maps::unless_absent;
use crate::kernel::policy_maps::{self, permits, slot_of};
use crate::kernel::service_maps::Keyed;
use crate::kernel::system::coarse_now;
use crate::model::paths::PinDir;
use crate::model::service_flow::Timeouts;
use crate::resource::service_flows::timeouts;

#[derive(Default)]
pub struct Summary {
    /// By family.
    pub flows: [usize; 2],
    /// The pods whose new flows are refused.
    pub full: Vec<IpAddr>,
}

/// How long a flow may be idle.
fn lifetime<A>(key: &Tuple<A>, permit: &Permit, timeouts: &Timeouts) -> Duration {
    match (
        key.protocol == u32::from(PROTOCOL_TCP),
        permit.is_answered != 0,
    ) {
        _ if permit.is_closed() => Duration::from_secs(2),
        (true, true) => timeouts.tcp,
        (true, false) => Duration::from_secs(60),
        (false, true) => timeouts.udp_stream,
        (false, false) => timeouts.udp,
    }
}

/// Removes the flows that have ended or whose pod has gone, and counts the rest.
pub fn sweep(pins: &PinDir) -> Result<Summary> {
    let mut counts = BTreeMap::new();
    let swept = [
        sweep_in::<Ipv4>(pins, &mut counts)?,
        sweep_in::<Ipv6>(pins, &mut counts)?,
    ];
    if swept == [None; 2] {
        return Ok(Summary::default());
    }
    let (flows, mut by_slot) = (swept.map(Option::unwrap_or_default), vec![0; POD_SLOTS]);
    counts
        .iter()
        .for_each(|(&pod, count)| by_slot[slot_of(pod) as usize] += count);
    let mut usage = policy_maps::usage(pins)?;
    for &pod in counts.keys() {
        usage.set(slot_of(pod), by_slot[slot_of(pod) as usize], 0)?;
    }
    let is_full = |&pod: &IpAddr| {
        by_slot[slot_of(pod) as usize] >= FLOWS_PER_POD
            || flows[usize::from(pod.is_ipv6())] >= MAX_FLOWS as usize
    };
    let full = counts.into_keys().filter(is_full).collect();
    Ok(Summary { flows, full })
}

fn sweep_in<A: Keyed>(pins: &PinDir, counts: &mut BTreeMap<IpAddr, u64>) -> Result<Option<usize>> {
    let (Some(reader), Some(mut writer)) = (permits::<A>(pins), permits::<A>(pins)) else {
        return Ok(None);
    };
    let (began, timeouts, mut total) = (coarse_now()?, timeouts(), 0);
    let subjects = policy_maps::subjects(pins)?;
    counts.extend(
        subjects
            .keys()
            .filter(|&&pod| A::FAMILY.has(pod))
            .map(|&pod| (pod, 0)),
    );
    for_each_batch(&reader, |rows| {
        for (raw, permit) in rows {
            let key: Tuple<A> = raw.into();
            let (pod, idle) = (
                key.source.into(),
                Duration::from_nanos(began.saturating_sub(permit.seen)),
            );
            let has_pod = (subjects.get(&pod))
                .is_some_and(|it| it.ifindex == permit.ifindex && it.isolated != 0);
            let is_over =
                idle > lifetime(&key, &permit, &timeouts) || !has_pod && permit.seen < began;
            // A new flow may have taken its ports since it was read.
            if is_over && writer.get(&raw, 0).ok() == Some(permit) {
                unless_absent(writer.remove(&raw))?;
            } else {
                *counts.entry(pod).or_default() += 1;
                total += 1;
            }
        }
        Ok(())
    })?;
    Ok(Some(total))
}

/// Tells conntrack who opened each flow, before the programs go and nftables judges them all. A
/// failure must not keep programs attached.
pub fn give_back(pins: &PinDir) {
    if let Err(error) = give_back_in::<Ipv4>(pins).and(give_back_in::<Ipv6>(pins)) {
        tracing::warn!(
            "some connections of isolated pods may stall until their client sends: {error:#}. Fix: \
             load nf_conntrack_netlink"
        );
    }
}

fn give_back_in<A: Keyed>(pins: &PinDir) -> Result<()> {
    let Some(permits) = permits::<A>(pins) else {
        return Ok(());
    };
    let order = |it: &Tuple<A>| {
        (
            it.source,
            it.destination,
            it.source_port,
            it.destination_port,
            it.protocol,
        )
    };
    let (mut flows, timeouts) = (BTreeMap::new(), timeouts());
    for_each_batch(&permits, |rows| {
        for (key, permit) in rows.into_iter().filter(|(_, permit)| !permit.is_closed()) {
            let key: Tuple<A> = key.into();
            let flow = if u32::from(permit.direction) == EGRESS {
                key
            } else {
                key.reversed()
            };
            flows.insert(order(&flow), (flow, lifetime(&key, &permit, &timeouts)));
        }
        Ok(())
    })?;
    // Conntrack takes the first packet that it sees of a flow for the client's.
    let mut mistaken = BTreeSet::new();
    conntrack::for_each::<A>(|connection| {
        flows.remove(&order(&connection.reply.tuple().reversed()));
        if !connection.is_translated() {
            mistaken.insert(order(&connection.reply.tuple()));
        }
    })?;
    let changes = flows.into_iter().flat_map(|(key, (flow, timeout))| {
        let add = Change::Add {
            original: flow,
            translated: flow,
            timeout,
        };
        (mistaken
            .contains(&key)
            .then_some(Change::Delete(flow))
            .into_iter())
        .chain([add])
    });
    conntrack::apply(&Vec::from_iter(changes)).map(drop)
}
