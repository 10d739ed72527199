//! The pinned maps for policy. They count only as a whole.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, HashMap, IterableMap, LpmTrie, MapData, MapInfo};
use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::policy::{ClassKey, GrantKey, MAX_FLOWS, Permit, PortKey, Subject, pod_slot};
use overlay_common::services::Tuple;

use super::maps::{name_in, open};
use super::service_maps::Keyed;
use super::{bpf, files};
use crate::model::family::Family;
use crate::model::paths::PinDir;

const GATE: &str = "policy_gate";
const PODS: &str = "policy_pods";
const USAGE: &str = "policy_usage";
const DENIALS: &str = "policy_denials";
/// Holds the map that is pinned as [`PERMITS`], once there is one.
const FLOWS: &str = "policy_flows";
const PERMITS: &str = "permits";

pub fn pinned(pins: &PinDir) -> impl Iterator<Item = (String, PathBuf)> {
    let shared = [
        GATE,
        PODS,
        USAGE,
        DENIALS,
        "policy_guards",
        "policy_classes",
        "policy_grants",
        "policy_ports",
        "policy_frags",
    ];
    let twins = Family::ALL.map(|family| [FLOWS, "policy_new"].map(|stem| name_in(family, stem)));
    let names = shared.map(String::from).into_iter().chain(twins.concat());
    names.map(|name| (name.clone(), pins.policy().join(name)))
}

pub fn are_complete(pins: &PinDir) -> bool {
    pinned(pins).all(|(_, path)| path.exists())
}

pub fn slot_of(pod: IpAddr) -> u32 {
    match pod {
        IpAddr::V4(pod) => pod_slot(Ipv4::from(pod)),
        IpAddr::V6(pod) => pod_slot(Ipv6::from(pod)),
    }
}

pub fn narrow(address: Ipv6) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}

pub struct PolicyMaps {
    pub gate: Array<MapData, u64>,
    pub guards: Array<MapData, u64>,
    pub pods: HashMap<MapData, Ipv6, Subject>,
    pub classes: LpmTrie<MapData, ClassKey, u32>,
    pub grants: LpmTrie<MapData, GrantKey, u32>,
    pub ports: LpmTrie<MapData, PortKey, u32>,
}

impl PolicyMaps {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let directory = &pins.policy();
        Ok(Self {
            gate: open(directory, GATE)?,
            guards: open(directory, "policy_guards")?,
            pods: open(directory, PODS)?,
            classes: open(directory, "policy_classes")?,
            grants: open(directory, "policy_grants")?,
            ports: open(directory, "policy_ports")?,
        })
    }

    /// Whether these are still the pinned ones.
    pub fn are_pinned(&self, pins: &PinDir) -> bool {
        let pinned = MapInfo::from_pin(pins.policy().join(GATE)).map(|info| info.id());
        are_complete(pins) && pinned.ok() == self.gate.map().info().ok().map(|info| info.id())
    }
}

/// None unless the maps are whole.
pub fn subjects(pins: &PinDir) -> Result<BTreeMap<IpAddr, Subject>> {
    let mut all = BTreeMap::new();
    if are_complete(pins) {
        bpf::for_each_batch(&open(&pins.policy(), PODS)?, |rows| {
            all.extend(
                rows.into_iter()
                    .map(|(pod, subject)| (narrow(pod), subject)),
            );
            Ok(())
        })?;
    }
    Ok(all)
}

pub fn usage(pins: &PinDir) -> Result<Array<MapData, u64>> {
    open(&pins.policy(), USAGE)
}

/// Each with when it was last denied.
pub fn denials(pins: &PinDir) -> Result<Vec<(Tuple<Ipv6>, u64)>> {
    let mut all = Vec::new();
    bpf::for_each_batch(&open(&pins.policy(), DENIALS)?, |rows| {
        all.extend(rows);
        Ok(())
    })?;
    Ok(all)
}

pub type Permits<A> = HashMap<MapData, <A as Keyed>::Key, Permit>;

fn permits_pin(pins: &PinDir, family: Family) -> PathBuf {
    pins.policy().join(name_in(family, PERMITS))
}

pub fn permits<A: Keyed>(pins: &PinDir) -> Option<Permits<A>> {
    open(&pins.policy(), &name_in(A::FAMILY, PERMITS)).ok()
}

/// An empty one takes 8 MiB, so there is one only while a pod of that family is isolated.
pub fn keep_permits<A: Keyed>(pins: &PinDir, is_needed: bool) -> Result<()> {
    const BPF_F_NO_PREALLOC: u32 = 1;
    let (pin, name) = (permits_pin(pins, A::FAMILY), name_in(A::FAMILY, FLOWS));
    if pin.exists() == is_needed {
        return Ok(());
    }
    if !is_needed {
        files::remove(&pin)?;
        bpf::delete_element(MapData::from_pin(pins.policy().join(name))?.fd().as_fd(), 0);
        return Ok(());
    }
    let mut outer: ArrayOfMaps<MapData, Permits<A>> = open(&pins.policy(), &name)?;
    let permits =
        Permits::<A>::create(MAX_FLOWS, BPF_F_NO_PREALLOC).context("cannot make a map of flows")?;
    outer.set(0, &permits, 0)?;
    Ok(permits.pin(pin)?)
}
