//! Fits a plan to the ways that lead to its peers: which NICs to hook, and how much each way
//! carries. It is a second step because the peers must be known before their routes are looked up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::transports::Abilities;
use crate::model::family::Family;
use crate::model::host::{Device, Host, Way, Ways};
use crate::model::node;
use crate::model::plan::{End, Local, Plan};
use crate::model::problem::Problem;

/// For a node whose address is on loopback, until a peer shows which devices it uses.
const USUAL_MTU: u32 = 1500;
const LOOPBACK: u32 = 1;

/// The largest tunnel packet that probes got through to each address, where they found a limit.
pub type PathMtus = BTreeMap<IpAddr, u32>;

type Devices<'a> = BTreeMap<u32, &'a Device>;

pub fn refine(plan: &mut Plan, host: &Host, ways: &Ways, measured: &PathMtus) {
    refine_within(Abilities::default(), plan, host, ways, measured);
}

pub(super) fn refine_within(
    abilities: Abilities,
    plan: &mut Plan,
    host: &Host,
    ways: &Ways,
    measured: &PathMtus,
) {
    let Some(local) = &mut plan.local else {
        return;
    };
    let devices: Devices = host.devices.iter().map(|d| (d.index, d)).collect();
    if let Some(problem) = dead_nic(local, &devices) {
        plan.problems.push(problem);
        // Every route through it is gone, which says nothing about the peers.
        plan.local = None;
        return;
    }
    let mut used = BTreeSet::new();
    for peer in &mut plan.peers {
        for end in &mut peer.ends {
            let Some(Some(way)) = ways.get(&end.address) else {
                let message = format!(
                    "this host has no route to node {} at {}",
                    peer.name, end.address
                );
                let fix = "add a route, or correct that node's address";
                plan.problems
                    .push(Problem::warning("NoRouteToPeer", message, fix).of_peer(&peer.name));
                continue;
            };
            let on_way = way
                .devices
                .iter()
                .filter_map(|index| devices.get(index).copied());
            let on_way = on_way.filter(|device| device.index != LOOPBACK);
            used.extend(on_way.clone().map(|device| device.index));
            end.kernel_path |= on_way.clone().any(|device| !device.is_ethernet);
            end.link = shared_link(local, end, way, &devices).filter(|_| peer.allows_direct);
            let limits = on_way
                .map(|device| device.mtu)
                .chain(way.mtu)
                .chain(measured.get(&end.address).copied());
            end.mtu = limits
                .map(|outer| inner_mtu(outer, abilities.overhead(end.underlay())))
                .chain(end.mtu)
                .min();
        }
    }
    fit_to_uplinks(local, used, &devices, abilities);
    for end in plan.peers.iter_mut().flat_map(|peer| &mut peer.ends) {
        end.mtu = end.mtu.filter(|&mtu| mtu < local.mtu);
    }
}

fn inner_mtu(outer: u32, overhead: u32) -> u32 {
    outer
        .saturating_sub(overhead)
        .max(Family::V4.smallest_mtu())
}

fn dead_nic(local: &Local, devices: &Devices) -> Option<Problem> {
    let nic = devices
        .get(&local.tunnel().nic.index)
        .filter(|nic| !nic.is_up || !nic.has_carrier)?;
    let state = if nic.is_up {
        "has no carrier"
    } else {
        "is down"
    };
    let fix = "bring it up, and check its cable and switch port";
    Some(Problem::error(
        "InterfaceDown",
        format!("{} {state}", nic.name),
        fix,
    ))
}

fn shared_link(local: &Local, end: &End, way: &Way, devices: &Devices) -> Option<u32> {
    let tunnel = local.tunnel_over(end.underlay())?;
    let [index] = way.devices[..] else {
        return None;
    };
    let is_mutual = local.direct_routing && index == tunnel.nic.index;
    (way.is_on_link && is_mutual && devices.get(&index)?.is_ethernet).then_some(index)
}

fn fit_to_uplinks(
    local: &mut Local,
    mut used: BTreeSet<u32>,
    devices: &Devices,
    abilities: Abilities,
) {
    let smallest = local
        .pod_families()
        .map(Family::smallest_mtu)
        .max()
        .unwrap_or(0);
    // With the address on loopback or a dummy device, the uplinks set the MTU.
    for tunnel in local
        .tunnels
        .iter()
        .filter(|tunnel| !used.contains(&tunnel.nic.index))
    {
        let narrowest = used.iter().map(|index| devices[index].mtu).min();
        let limit = narrowest.or((tunnel.nic.index == LOOPBACK).then_some(USUAL_MTU));
        let limit = limit
            .map(|outer| inner_mtu(outer, abilities.overhead(tunnel.underlay())).max(smallest));
        local.mtu = local.mtu.min(limit.unwrap_or(u32::MAX));
    }
    local
        .annotations
        .insert(node::MTU.into(), local.mtu.to_string());
    // No other device is hooked: there the host's firewall and rp_filter judge tunnel packets.
    used.extend(local.tunnels.iter().map(|tunnel| tunnel.nic.index));
    let uplinks = used.iter().filter_map(|index| devices.get(index));
    let uplinks = uplinks.filter(|device| device.is_ethernet && !device.belongs_to_a_pod_network());
    local.uplinks = uplinks
        .map(|device| (device.index, device.name.clone()))
        .collect();
}
