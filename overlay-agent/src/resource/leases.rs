//! Keeps the leases in line with the pods that exist: frees the addresses of pods that went without
//! a DEL, as in a power cut, and gives a running pod its lease back if that was lost or damaged.

use std::path::Path;

use anyhow::Result;

use super::pods::{self, KnownLeases, RunningPods};
use super::{
    Context, Drift, Failures, Kind, Postponed, Reaction, Resource, RowDiff, Rows, first_failure,
    note, pod,
};
use crate::ipam::delegate::Call;
use crate::ipam::store::{Exclusive, Store};
use crate::kernel::events::HostChange;
use crate::kernel::netlink::Netlink;
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::diff::Diff;
use crate::model::lease::{Delegate, Lease, PodAddress};
use crate::model::paths::PinDir;

pub static KIND: Kind = Kind {
    locks_pods: true,
    drift: Drift::Never,
    ..Kind::named("the pods' leases")
};

#[derive(Default)]
pub struct Leases;

fn rows(running: &RunningPods) -> Rows<Leases> {
    (running.iter())
        .map(|(&address, pod)| (address, Some(pod.lease.clone())))
        .collect()
}

impl Resource for Leases {
    type Key = PodAddress;
    /// `None` is a damaged file.
    type Value = Option<Lease>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        if cx.desired.local.is_none() {
            return Ok(None);
        }
        Ok(Some(rows(&*cx.pods().await?)))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        cx.store.leases()
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let is_delegated =
            |(_, lease): &(_, Option<Lease>)| cx.desired.delegate.is_some() && lease.is_some();
        let (delegated, remove): (Vec<_>, _) = diff.remove.iter().cloned().partition(is_delegated);
        let own = Diff {
            write: diff.write.clone(),
            remove,
        };
        let mut failures = write_rows(&cx.netlink, &cx.store, &cx.pinned.dir, &own).await;
        cx.unlock_pods();
        // One a run, since each may take until the IPAM plugin's deadline.
        let mut delegated = delegated.into_iter();
        if let (Some((address, Some(lease))), Some(delegate)) =
            (delegated.next(), &cx.desired.delegate)
        {
            note(
                &mut failures,
                &address,
                release(cx, delegate.clone(), address, lease).await,
            );
        }
        failures.extend(delegated.map(|(address, _)| (address, Postponed.into())));
        Ok(failures)
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        cx.has_lost_a_lease()
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }
}

async fn write_rows(
    netlink: &Netlink,
    store: &Store,
    pins: &PinDir,
    diff: &RowDiff<Leases>,
) -> Failures<Leases> {
    let mut failures = Vec::new();
    for (address, lease) in &diff.write {
        let outcome = store.record(*address, &lease.clone().unwrap_or_default());
        let log =
            |(): &()| tracing::warn!("restored the lost lease of the running pod {}", address.0);
        note(&mut failures, address, outcome.inspect(log));
    }
    for (address, _) in &diff.remove {
        note(
            &mut failures,
            address,
            free(*address, netlink, store, pins).await,
        );
    }
    failures
}

async fn free(address: PodAddress, netlink: &Netlink, store: &Store, pins: &PinDir) -> Result<()> {
    pod::remove(address, netlink, store, pins).await?;
    tracing::info!("freed {}, whose pod is gone", address.0);
    Ok(())
}

/// Gives the address back to the IPAM plugin. The lease stays until it has, so that this is retried.
async fn release(
    cx: &Context,
    delegate: Delegate,
    address: PodAddress,
    lease: Lease,
) -> Result<()> {
    let (directories, attachment) = (
        [cx.config.paths.cni_bin_dir.clone()],
        lease.attachment.clone(),
    );
    let released = unblock(move || {
        let call = Call {
            delegate: &delegate,
            directories: &directories,
            attachment: &attachment,
            netns: Path::new(""),
            arguments: "IgnoreUnknown=1",
        };
        call.del()
    });
    released.await.map_err(|error| {
        Code::LeakedLeases.warning(
            format!("cannot release {}, whose pod is gone: {error:#}", address.0),
            "check that the IPAM plugin reaches the API server; the agent keeps retrying",
        )
    })?;
    let _alone = cx.lock_pods().await?;
    free_released(address, &lease, &cx.netlink, &cx.store, &cx.pinned.dir).await
}

/// Call with the store locked. The IPAM plugin may have given the address to a new pod meanwhile.
pub async fn free_released(
    address: PodAddress,
    lease: &Lease,
    netlink: &Netlink,
    store: &Store,
    pins: &PinDir,
) -> Result<()> {
    match store.lease(address).is_none_or(|held| held == *lease) {
        true => free(address, netlink, store, pins).await,
        false => Ok(()),
    }
}

/// The same for a plugin, where no IPAM plugin must be told. Returns the running pods.
pub async fn settle(
    netlink: &Netlink,
    store: &Store,
    _alone: &Exclusive,
    pins: &PinDir,
) -> Result<RunningPods> {
    let running = pods::running(
        pods::devices(netlink).await?,
        store,
        &mut KnownLeases::new(),
    );
    let diff = Diff::between(&store.leases()?, &rows(&running));
    first_failure(write_rows(netlink, store, pins, &diff).await)?;
    Ok(running)
}
