//! Writes the differences between the plan and the maps. Each function returns how many.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use overlay_common::abi::{MAX_NODES, MAX_PODS, MAX_SUBNETS};
use overlay_common::address::Ipv4;
use overlay_common::tables::{Pod, Settings};

use super::pod::map_entry;
use super::pods::RunningPods;
use crate::compile::diff::Diff;
use crate::compile::tables::{MapTables, ipv4};
use crate::kernel::maps::{Flows, Tables, rows, unless_absent};
use crate::kernel::system::coarse_now;
use crate::model::plan::Local;

pub fn read_peers(tables: &Tables) -> Result<MapTables> {
    Ok(MapTables {
        nodes: rows(&tables.nodes)?,
        peers: tables.peers.rows()?,
    })
}

pub fn fill_peers(
    tables: &mut Tables,
    settings: Settings,
    held: &MapTables,
    wanted: &MapTables,
) -> Result<usize> {
    let nodes = Diff::between(&held.nodes, &wanted.nodes);
    let subnets = Diff::between(&held.peers, &wanted.peers);
    let settings_differ = tables.settings.get(&0, 0)? != settings;
    if settings_differ {
        tables.settings.set(0, settings, 0)?;
    }
    for &(address, value) in &nodes.write {
        let inserted = tables.nodes.insert(address, value, 0);
        inserted.with_context(|| {
            let address = std::net::Ipv4Addr::from(address);
            format!("cannot add {address} to the map of nodes, which holds at most {MAX_NODES}")
        })?;
    }
    for &(subnet, peer) in &subnets.write {
        let inserted = tables.peers.insert(subnet, peer);
        inserted.with_context(|| {
            format!("cannot add {subnet} to the map of peers, which holds at most {MAX_SUBNETS}")
        })?;
    }
    for &(subnet, _) in &subnets.remove {
        tables.peers.remove(subnet)?;
    }
    for (address, _) in &nodes.remove {
        unless_absent(tables.nodes.remove(address))?;
    }
    Ok(nodes.changes() + subnets.changes() + usize::from(settings_differ))
}

/// A pod that is left out can send nothing.
pub fn wanted_pods(local: &Local, pods: &RunningPods) -> BTreeMap<Ipv4, Pod> {
    (pods.iter())
        .filter(|(address, _)| local.gateway_of(address.0).is_some())
        .map(|(&address, pod)| {
            (
                ipv4(address.0),
                map_entry(address, &pod.device, &pod.lease, &local.opt_outs),
            )
        })
        .collect()
}

/// Pods that went are not counted: that is no drift.
pub fn fill_pods(
    tables: &mut Tables,
    flows: &mut Flows,
    wanted: &BTreeMap<Ipv4, Pod>,
) -> Result<usize> {
    let held = rows(&tables.pods)?;
    let diff = Diff::between(&held, wanted);
    for &(address, entry) in &diff.write {
        // This pod has been running with nobody recording its flows.
        if !held.contains_key(&address) {
            flows.spill(address, coarse_now()?)?;
        }
        tables.pods.insert(address, entry, 0).with_context(|| {
            format!("cannot add a pod to its map, which holds at most {MAX_PODS}")
        })?;
    }
    for (address, _) in &diff.remove {
        unless_absent(tables.pods.remove(address))?;
    }
    Ok(diff.write.len())
}
