//! Writes the differences between the plan and the maps. Each function returns how many. A row that
//! does not fit holds up no other, and no removal that would make room for it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use overlay_common::abi::{MAX_NODES, MAX_SUBNETS};
use overlay_common::tables::{Pod, Settings};

use super::pod::{add_to_map, map_entry};
use super::pods::RunningPods;
use crate::kernel::maps::{Flows, Tables};
use crate::kernel::system::coarse_now;
use crate::model::diff::Diff;
use crate::model::plan::Local;
use crate::model::tables::MapTables;

pub fn read_peers(tables: &Tables) -> Result<MapTables> {
    Ok(MapTables {
        nodes: tables.nodes.rows()?,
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
    let mut outcome = Ok(());
    for &(address, value) in &nodes.write {
        outcome = outcome.and(tables.nodes.insert(address, value).with_context(|| {
            format!("cannot add {address} to the map of nodes, which holds at most {MAX_NODES}")
        }));
    }
    for &(subnet, peer) in &subnets.write {
        outcome = outcome.and(tables.peers.insert(subnet, peer).with_context(|| {
            format!("cannot add {subnet} to the map of peers, which holds at most {MAX_SUBNETS}")
        }));
    }
    for &(subnet, _) in &subnets.remove {
        tables.peers.remove(subnet)?;
    }
    for &(address, _) in &nodes.remove {
        tables.nodes.remove(address)?;
    }
    outcome.map(|()| nodes.changes() + subnets.changes() + usize::from(settings_differ))
}

/// An address that is left out can send nothing.
pub fn wanted_pods(local: &Local, pods: &RunningPods) -> BTreeMap<IpAddr, Pod> {
    let rows = pods.iter().flat_map(|(&first, pod)| {
        let entry = map_entry(first, &pod.device, &pod.lease, &local.opt_outs);
        pod.lease
            .addresses(first)
            .map(move |address| (address, entry))
    });
    rows.filter(|&(address, _)| local.gateway_of(address).is_some())
        .collect()
}

/// Pods that went are not counted: that is no drift.
pub fn fill_pods(
    tables: &mut Tables,
    flows: &mut Flows,
    wanted: &BTreeMap<IpAddr, Pod>,
) -> Result<usize> {
    let held = tables.pods.rows()?;
    let diff = Diff::between(&held, wanted);
    let mut outcome = Ok(());
    for &(address, entry) in &diff.write {
        // This pod has been running with nobody recording its flows.
        if !held.contains_key(&address) {
            flows.spill(address, coarse_now()?)?;
        }
        outcome = outcome.and(add_to_map(tables, address, entry));
    }
    for &(address, _) in &diff.remove {
        tables.pods.remove(address)?;
    }
    outcome.map(|()| diff.write.len())
}
