//! The pods on this host. A pod exists for as long as its veth does, which the kernel deletes with
//! the pod's namespace.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Reaction;
use crate::ipam::store::Store;
use crate::kernel::events::HostChange;
use crate::kernel::netlink::Netlink;
use crate::model::host::Device;
use crate::model::lease::{Lease, PodAddress};

#[derive(Clone)]
pub struct RunningPod {
    pub device: Device,
    pub lease: Lease,
}

pub type RunningPods = BTreeMap<PodAddress, RunningPod>;

pub type KnownLeases = BTreeMap<PodAddress, Lease>;

/// The host ends of pods' veths.
pub async fn devices(netlink: &Netlink) -> Result<BTreeMap<PodAddress, Device>> {
    let devices = netlink.devices().await?.into_iter();
    let of_pod = |device: Device| Some((PodAddress::of_host_device(&device)?, device));
    Ok(devices.filter_map(of_pod).collect())
}

/// Each device with its lease: as saved, else as last seen, else as far as its alias tells.
pub fn running(
    devices: BTreeMap<PodAddress, Device>,
    store: &Store,
    known: &mut KnownLeases,
) -> RunningPods {
    let mut earlier = std::mem::take(known);
    let mut running = RunningPods::new();
    for (address, device) in devices {
        let alias = device.alias.as_deref();
        let lease = (store.lease(address))
            .or_else(|| {
                earlier
                    .remove(&address)
                    .filter(|lease| Some(&*lease.alias()) == alias)
            })
            .or_else(|| Lease::from_alias(alias?))
            .unwrap_or_default();
        known.insert(address, lease.clone());
        running.insert(address, RunningPod { device, lease });
    }
    running
}

/// Whether an event may tell of a pod that came, went or was damaged.
pub fn react(change: &HostChange) -> Reaction {
    Reaction::read_back_if(matches!(change, HostChange::PodDevice))
}
