//! CHECK and STATUS. Neither changes anything.

use std::net::IpAddr;

use anyhow::{Result, bail};
use rscni_plugin::error::Error;

use super::Fault;
use super::remove::addresses_of;
use super::request::Request;
use crate::kernel::maps::Tables;
use crate::model::family::Family;
use crate::model::lease::{Lease, PodAddress};
use crate::resource::{pinned, pod};

pub async fn status(request: &Request) -> Result<()> {
    request
        .setup()
        .map_err(Error::PluginNotAvailableLimitedConnectivity)?;
    Ok(())
}

pub async fn check(request: &Request) -> Result<()> {
    let attachment = request.attachment()?;
    let mut lock = request.store.share()?;
    lock.yield_turn();
    let Some(&first) = addresses_of(request, &attachment).await?.first() else {
        bail!(Error::NotExist(format!(
            "container {} has no lease for {}; call ADD",
            attachment.container_id, attachment.ifname
        )));
    };
    let Some(previous) = &request.args.config().prev_result else {
        let why = "CHECK needs prevResult; pass the result of ADD";
        bail!(Error::InvalidNetworkConfig(why.into()));
    };
    let lease = Lease {
        attachment,
        ..request.store.lease(first).unwrap_or_default()
    };
    for address in lease.addresses(first) {
        let defect = match previous.ips.iter().any(|ip| ip.address.addr() == address) {
            true => defect(request, &lease, first, address).await?,
            false => Some("is not in prevResult"),
        };
        if let Some(defect) = defect {
            let message = format!("the pod with address {address} {defect}");
            bail!(Fault::CheckFailed.error(message, "delete the pod, so that it is made again"))
        }
    }
    Ok(())
}

async fn defect(
    request: &Request,
    lease: &Lease,
    first: PodAddress,
    address: IpAddr,
) -> Result<Option<&'static str>> {
    let sandbox = request.sandbox()?.netlink;
    let mut devices = sandbox.devices().await?.into_iter();
    let inside = devices.find(|device| device.name == lease.attachment.ifname && device.is_up);
    let outside = request.host.device(&first.host_device()).await?;
    let (Some(inside), Some(outside)) = (inside, outside.filter(|device| device.is_up)) else {
        return Ok(Some("has a veth that is gone or down"));
    };
    if !inside.addresses.iter().any(|held| held.ip() == address) {
        return Ok(Some("has lost its address"));
    }
    // It may lead through another interface.
    if !sandbox.has_default_route(Family::of(address)).await? {
        return Ok(Some("has lost its default route"));
    }
    if !pod::is_routed_from_host(&request.host, address, &outside).await? {
        return Ok(Some("has no route from the host"));
    }
    let pins = request.pins();
    // As in ADD, a node that lacks a pin starts its pods on the kernel path.
    if let (Ok(tables), []) = (Tables::open(&pins), &pinned::missing_pins(&pins)[..]) {
        let entry = tables.pods.get(address);
        if entry.is_none_or(|entry| entry.ifindex != outside.index)
            || !pod::hooks(&outside, lease).all(|hook| hook.is_pinned(&pins))
        {
            return Ok(Some("is not on the fast path"));
        }
    }
    Ok(None)
}
