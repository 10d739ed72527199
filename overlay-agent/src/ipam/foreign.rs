//! The addresses of pods that another network started. Leases outlive their pods, and not every
//! network keeps any, so the host's routes have the first word.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use nix::net::if_::{Interface, if_indextoname, if_nameindex, if_nametoindex};

use super::host_local::HostLocal;
use super::store::Exclusive;
use crate::kernel::netlink::Netlink;
use crate::kernel::occupancy::Destination;
use crate::kernel::routes::Target;
use crate::kernel::runtime::block_on_own_thread;
use crate::kernel::system::boot_time;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::{Attachment, PodAddress};
use crate::model::subnet::Subnet;

/// Long enough for the kernel to ask twice.
const ANSWER_PATIENCE: Duration = Duration::from_millis(1500);

pub struct ForeignPods<'a> {
    host: &'a Netlink,
    networks: Vec<HostLocal>,
}

impl<'a> ForeignPods<'a> {
    pub fn on(host: &'a Netlink) -> Result<Self> {
        let networks = HostLocal::all()?;
        Ok(Self { host, networks })
    }

    pub async fn may_have(&self, address: PodAddress) -> bool {
        let mut holders = (self.networks.iter()).filter(|network| network.holds(address));
        match self.host.destination(address.0).await {
            Destination::Host => true,
            Destination::Link(_) | Destination::Gateway => holders.next().is_some(),
            // A reboot took the pod's route or bridge, unless the bridge is only down.
            Destination::Nowhere => {
                holders.any(HostLocal::is_flannels) && if_nametoindex(FLANNEL_BRIDGE).is_ok()
            }
        }
    }

    /// The leases from before this boot whose bridge has been made again. A clock that was set late
    /// makes a running pod's lease look as old, so each address is also asked for on the bridge.
    pub async fn abandoned(&self, subnets: &[Subnet]) -> Result<Vec<IpAddr>> {
        let (booted, mut suspects) = (boot_time()?, Vec::new());
        for network in &self.networks {
            for address in network.leased_before(booted)? {
                if subnets.iter().any(|subnet| subnet.contains(address))
                    && let Destination::Link(bridge) = self.host.destination(address).await
                {
                    suspects.push((bridge, address));
                }
            }
        }
        self.host.silent(suspects, ANSWER_PATIENCE).await
    }

    /// Spares a lease that was written since [`Self::abandoned`] looked.
    pub fn free(&self, abandoned: &[IpAddr], _alone: &Exclusive) -> Result<()> {
        let booted = boot_time()?;
        for network in &self.networks {
            let old = network.leased_before(booted)?.into_iter();
            old.filter(|address| abandoned.contains(address))
                .try_for_each(|address| network.free(PodAddress(address)))?;
        }
        Ok(())
    }
}

/// The leases in these subnets of networks other than flannel's, each with the device that leads to
/// its pod. One that no route leads to is from before a reboot.
pub fn routed_leases(subnets: &[Subnet]) -> Result<Vec<(PodAddress, Attachment, String)>> {
    let mut leases = Vec::new();
    for network in HostLocal::all()? {
        if !network.is_flannels() && network.draws_on(subnets) {
            leases.extend(network.leases()?);
        }
    }
    if leases.is_empty() {
        return Ok(Vec::new());
    }
    block_on_own_thread(async || {
        let (host, mut routed) = (Netlink::open()?, Vec::new());
        for (address, attachment) in leases {
            if let Destination::Host | Destination::Link(_) = host.destination(address.0).await
                && let Some((index, _)) = host.way_to(address.0).await
                && let Ok(device) = if_indextoname(index)
            {
                routed.push((address, attachment, device.to_string_lossy().into_owned()));
            }
        }
        Ok(routed)
    })?
}

/// The addresses that are routed to Calico's veths, each with its device. calico-ipam keeps no leases
/// on the host.
pub fn calico_pods() -> Result<Vec<(PodAddress, String)>> {
    let named = |it: &Interface| (it.index(), it.name().to_string_lossy().into_owned());
    let mut devices = Vec::from_iter(if_nameindex()?.iter().map(named));
    devices.retain(|(_, name)| name.starts_with("cali"));
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    block_on_own_thread(async || {
        let (host, mut pods) = (Netlink::open()?, Vec::new());
        for (index, name) in devices {
            for (to, target) in host.routes_through(index).await.unwrap_or_default() {
                if target == Target::Device(index) && to.host_bits() == 0 {
                    pods.push((PodAddress(to.first()), name.clone()));
                }
            }
        }
        Ok(pods)
    })?
}
