//! Fits a plan to the ways that lead to its peers: which NICs to hook, and how much each way
//! carries. It is a second step because the peers must be known before their routes are looked up.

use std::collections::{BTreeMap, BTreeSet};

use super::local::{OVERHEAD, SMALLEST_MTU};
use crate::model::host::{Device, Host, Ways};
use crate::model::node;
use crate::model::plan::Plan;
use crate::model::problem::Problem;

/// For a node whose address is on loopback, until a peer shows which devices it uses.
const USUAL_MTU: u32 = 1500;
const LOOPBACK: u32 = 1;

/// `measured` has the largest tunnel packet that probes got through to a peer, by name.
pub fn refine(plan: &mut Plan, host: &Host, ways: &Ways, measured: &BTreeMap<String, u32>) {
    let Some(local) = &mut plan.local else {
        return;
    };
    let by_index: BTreeMap<u32, &Device> = host.devices.iter().map(|d| (d.index, d)).collect();
    if let Some(nic) = by_index
        .get(&local.nic.index)
        .filter(|nic| !nic.is_up || !nic.has_carrier)
    {
        let state = if nic.is_up {
            "has no carrier"
        } else {
            "is down"
        };
        let fix = "bring it up, and check its cable and switch port";
        plan.problems.push(Problem::error(
            "InterfaceDown",
            format!("{} {state}", nic.name),
            fix,
        ));
        // Every route through it is gone, which says nothing about the peers.
        plan.local = None;
        return;
    }
    let mut used = BTreeSet::new();
    for peer in &mut plan.peers {
        let Some(Some(way)) = ways.get(&peer.endpoint) else {
            let message = format!(
                "this host has no route to node {} at {}",
                peer.name, peer.endpoint
            );
            let fix = "add a route, or correct that node's address";
            (plan.problems)
                .push(Problem::warning("NoRouteToPeer", message, fix).of_peer(&peer.name));
            continue;
        };
        let devices = way.devices.iter().filter_map(|index| by_index.get(index));
        let devices = devices.filter(|device| device.index != LOOPBACK);
        used.extend(devices.clone().map(|device| device.index));
        peer.kernel_path = devices.clone().any(|device| !device.is_ethernet);
        let limits = devices.map(|device| device.mtu).chain(way.mtu);
        let limits = limits.chain(measured.get(&peer.name).copied());
        let inner = limits.map(|outer| outer.saturating_sub(OVERHEAD).max(SMALLEST_MTU));
        peer.mtu = inner.chain(peer.mtu).min();
    }

    // With the address on loopback or a dummy device, the uplinks set the MTU.
    if !used.contains(&local.nic.index) {
        let narrowest = used.iter().map(|index| by_index[index].mtu).min();
        let limit = narrowest.or((local.nic.index == LOOPBACK).then_some(USUAL_MTU));
        let limit = limit.map(|outer| outer.saturating_sub(OVERHEAD).max(SMALLEST_MTU));
        local.mtu = local.mtu.min(limit.unwrap_or(u32::MAX));
        local
            .annotations
            .insert(node::MTU.into(), local.mtu.to_string());
    }
    // No other device is hooked: there the host's firewall and rp_filter judge tunnel packets.
    used.insert(local.nic.index);
    let uplinks = used.iter().filter_map(|index| by_index.get(index));
    let uplinks = uplinks.filter(|device| device.is_ethernet && !device.belongs_to_a_pod_network());
    local.uplinks = uplinks
        .map(|device| (device.index, device.name.clone()))
        .collect();
    for peer in &mut plan.peers {
        peer.mtu = peer.mtu.filter(|&mtu| mtu < local.mtu);
    }
}
