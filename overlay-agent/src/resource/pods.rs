//! Brings the leases in line with the pods that exist. A pod exists for as long as its veth does,
//! which the kernel deletes with the pod's namespace.

use std::collections::BTreeMap;

use anyhow::Result;

use super::pod;
use crate::ipam::store::{Exclusive, Store};
use crate::kernel::netlink::Netlink;
use crate::model::host::Device;
use crate::model::lease::{Lease, PodAddress};
use crate::model::paths::PinDir;

pub struct RunningPod {
    pub device: Device,
    pub lease: Lease,
}

pub type RunningPods = BTreeMap<PodAddress, RunningPod>;

/// The host ends of pods' veths.
pub async fn devices(netlink: &Netlink) -> Result<BTreeMap<PodAddress, Device>> {
    let devices = netlink.devices().await?.into_iter();
    let of_pod = |device: Device| Some((PodAddress::of_host_device(&device)?, device));
    Ok(devices.filter_map(of_pod).collect())
}

/// Frees the addresses of pods that went without a DEL, as in a power cut, and gives a running pod
/// its lease back if that was lost or damaged.
pub async fn settle(
    netlink: &Netlink,
    store: &Store,
    _alone: &Exclusive,
    pins: &PinDir,
) -> Result<RunningPods> {
    let mut leases = store.leases()?;
    let mut running = RunningPods::new();
    for (address, device) in devices(netlink).await? {
        let lease = match leases.remove(&address).flatten() {
            Some(lease) => lease,
            None => {
                let lease = device
                    .alias
                    .as_deref()
                    .and_then(Lease::from_alias)
                    .unwrap_or_default();
                store.record(address, &lease)?;
                tracing::warn!("restored the lost lease of the running pod {}", address.0);
                lease
            }
        };
        running.insert(address, RunningPod { device, lease });
    }
    for address in leases.into_keys() {
        pod::remove(address, netlink, store, pins).await?;
        tracing::info!("freed {}, whose pod is gone", address.0);
    }
    Ok(running)
}
