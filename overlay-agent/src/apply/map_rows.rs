//! Writes the differences between the plan and the maps. Each function returns how many.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use overlay_common::tables::Settings;

use super::pod::map_entry;
use super::pods::RunningPods;
use crate::compile::diff::Diff;
use crate::compile::tables::{MapTables, ipv4};
use crate::kernel::maps::{Flows, Tables, rows, unless_absent};
use crate::kernel::system::coarse_now;

pub fn fill_peers(tables: &mut Tables, settings: Settings, wanted: &MapTables) -> Result<usize> {
    let nodes = Diff::between(&rows(&tables.nodes)?, &wanted.nodes);
    let subnets = Diff::between(&tables.peers.rows()?, &wanted.peers);
    let settings_differ = tables.settings.get(&0, 0)? != settings;
    if settings_differ {
        tables.settings.set(0, settings, 0)?;
    }
    for &(address, value) in &nodes.write {
        let inserted = tables.nodes.insert(address, value, 0);
        inserted.with_context(|| format!("cannot add node {:?} to its map", address.octets))?;
    }
    for &(subnet, peer) in &subnets.write {
        let inserted = tables.peers.insert(subnet, peer);
        inserted.with_context(|| format!("cannot add {subnet} to the map of peers"))?;
    }
    for &(subnet, _) in &subnets.remove {
        tables.peers.remove(subnet)?;
    }
    for (address, _) in &nodes.remove {
        unless_absent(tables.nodes.remove(address))?;
    }
    Ok(nodes.changes() + subnets.changes() + usize::from(settings_differ))
}

pub fn fill_pods(tables: &mut Tables, flows: &mut Flows, pods: &RunningPods) -> Result<usize> {
    let held = rows(&tables.pods)?;
    let wanted: BTreeMap<_, _> = (pods.iter())
        .map(|(&address, pod)| (ipv4(address.0), map_entry(address, &pod.device, &pod.lease)))
        .collect();
    let diff = Diff::between(&held, &wanted);
    for &(address, entry) in &diff.write {
        // This pod has been running with nobody recording its flows.
        if !held.contains_key(&address) {
            flows.spill(address, coarse_now()?)?;
        }
        tables
            .pods
            .insert(address, entry, 0)
            .context("cannot add a pod to its map")?;
    }
    for (address, _) in &diff.remove {
        unless_absent(tables.pods.remove(address))?;
    }
    Ok(diff.changes())
}
