//! DEL and GC. Both succeed where there is nothing left to remove.

use std::collections::BTreeMap;

use anyhow::Result;

use super::is_timeout;
use super::request::Request;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::LOCK_DEADLINE;
use crate::model::lease::{Attachment, Lease, PodAddress};
use crate::resource::{leases, pod, pods};

pub async fn del(request: &Request) -> Result<()> {
    let attachment = request.attachment()?;
    let mut lock = request.store.share()?;
    let addresses = addresses_of(request, &attachment).await?;
    lock.yield_turn();
    let is_ours = !addresses.is_empty();
    remove_all(request, addresses).await?;
    // The runtime sends the DEL of an earlier network's pods to the network that runs now.
    let had_lease = HostLocal::release_everywhere(&attachment)?;
    if had_lease && !is_ours {
        remove_foreign_veth(request, &attachment).await?;
    }
    // The IPAM plugin may be slow.
    drop(lock);
    request.release_delegated(&attachment)
}

async fn remove_foreign_veth(request: &Request, attachment: &Attachment) -> Result<()> {
    // If the namespace is gone, so is the veth.
    if let Ok(sandbox) = request.sandbox()
        && let Some(device) = sandbox.netlink.device(&attachment.ifname).await?
    {
        sandbox.netlink.delete_link(&device).await?;
    }
    Ok(())
}

/// Removes every pod that is gone, or that the runtime does not list.
pub async fn gc(request: &Request) -> Result<()> {
    let Request { host, store, .. } = request;
    let (lock, pins) = (store.exclude(LOCK_DEADLINE)?, request.pins());
    // An absent list says nothing about running pods; an empty one says that none is wanted.
    let valid = request.args.config().valid_attachments.as_ref();
    let is_unwanted = |Lease { attachment, .. }: &Lease| {
        valid.is_some_and(|valid| {
            !(valid.iter()).any(|kept| {
                kept.container_id == attachment.container_id && kept.ifname == attachment.ifname
            })
        })
    };
    if !request.has_delegate() {
        let mut running = leases::settle(host, store, &lock, &pins).await?;
        running.retain(|_, pod| is_unwanted(&pod.lease));
        return remove_all(request, running.into_keys().collect()).await;
    }
    let mut unwanted = store.leases()?;
    for (address, pod) in pods::running(pods::devices(host).await?, store, &mut BTreeMap::new()) {
        match is_unwanted(&pod.lease) {
            true => unwanted.insert(address, Some(pod.lease)),
            false => unwanted.remove(&address),
        };
    }
    // The IPAM plugin may be slow. Each lease stays until it has answered, so that this is retried.
    drop(lock);
    let mut outcome = Ok(());
    for (address, lease) in unwanted {
        let free = async {
            lease
                .iter()
                .try_for_each(|lease| request.release_delegated(&lease.attachment))?;
            let _alone = store.exclude(LOCK_DEADLINE)?;
            leases::free_released(address, &lease.unwrap_or_default(), host, store, &pins).await
        };
        match free.await {
            Err(error) if is_timeout(&error) => return Err(error),
            freed => outcome = outcome.and(freed),
        }
    }
    outcome
}

/// By the leases, or by the veths' aliases if no lease names the attachment.
pub async fn addresses_of(request: &Request, attachment: &Attachment) -> Result<Vec<PodAddress>> {
    let mut leases = request.store.leases()?;
    leases.retain(|_, lease| lease.as_ref().is_some_and(|l| l.attachment == *attachment));
    if !leases.is_empty() {
        return Ok(leases.into_keys().collect());
    }
    let mut devices: BTreeMap<_, _> = pods::devices(&request.host).await?;
    devices.retain(|_, device| {
        device
            .alias
            .as_deref()
            .and_then(Lease::from_alias)
            .is_some_and(|lease| lease.attachment == *attachment)
    });
    Ok(devices.into_keys().collect())
}

/// Goes on after a failure, and returns the first.
async fn remove_all(request: &Request, addresses: Vec<PodAddress>) -> Result<()> {
    let pins = request.pins();
    let mut outcome = Ok(());
    for address in addresses {
        outcome = outcome.and(pod::remove(address, &request.host, &request.store, &pins).await);
    }
    outcome
}
