//! The agent's dealings with the API server, and its memory of them for when there is none.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::StreamExt;
use nix::sys::socket::{SockaddrIn, SockaddrIn6, SockaddrStorage, getpeername, getsockname};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{claims, node_status};
use crate::kernel::files;
use crate::model::cluster::Cluster;
use crate::model::config::{Config, SubnetSource};
use crate::model::status::Status;
use crate::source::api::{self, Access, Interest};
use crate::source::changes::{self, HostChange};
use crate::state;
use crate::state::Stored;

/// How long a start waits for the API before it uses the saved table.
const RESTORE_AFTER: Duration = Duration::from_secs(3);
/// Bounds the disk writes of a busy cluster.
const SAVE_PAUSE: Duration = Duration::from_secs(1);
/// How often the saved table's date is moved on while the API confirms it.
const TOUCH_PERIOD: Duration = Duration::from_secs(60);

pub async fn start(
    access: Access,
    config: &Config,
    cluster: watch::Sender<Cluster>,
    status: &watch::Receiver<Status>,
) -> Result<()> {
    let mut client = api::connect(&access).await?;
    let mut address_changes = changes::subscribe(&changes::ADDRESSES)?;
    tokio::spawn(remember(config.paths.state.cluster(), cluster.clone()));
    let (config, status) = (config.clone(), status.clone());
    tokio::spawn(async move {
        let mut announced = BTreeSet::new();
        loop {
            let source = config.addressing.source;
            let mut tasks = api::follow(
                &client,
                Interest::Agent(&config.node_name, source),
                &cluster,
            );
            if source == Some(SubnetSource::Allocate) {
                tasks.spawn(claims::run(client.clone(), config.clone(), cluster.clone()));
            }
            // A connection from an address that the host has lost hangs, and reports nothing.
            let cut_off = async {
                while let Some(change) = address_changes.next().await {
                    if matches!(change, HostChange::AddressRemoved(lost) if is_connected_from(lost))
                    {
                        return;
                    }
                }
                std::future::pending().await
            };
            let publish = node_status::publish(
                client.clone(),
                status.clone(),
                cluster.subscribe(),
                &mut announced,
            );
            tokio::select! {
                () = publish => return,
                () = cut_off => tracing::info!("this host's address changed; connecting to the API again"),
            }
            client = api::connect(&access).await.unwrap_or(client);
        }
    });
    Ok(())
}

/// Whether one of this process's connections has that local address.
fn is_connected_from(address: IpAddr) -> bool {
    let descriptors = files::list("/proc/self/fd".as_ref()).unwrap_or_default();
    let mut descriptors = descriptors.iter().filter_map(|(name, _)| name.parse().ok());
    descriptors.any(|fd| {
        let is_from = getsockname::<SockaddrIn>(fd).is_ok_and(|local| local.ip() == address)
            || getsockname::<SockaddrIn6>(fd).is_ok_and(|local| local.ip() == address);
        is_from && getpeername::<SockaddrStorage>(fd).is_ok()
    })
}

/// Restores the last known table if the API does not answer, and then keeps it saved.
async fn remember(path: PathBuf, cluster: watch::Sender<Cluster>) {
    let mut changes = cluster.subscribe();
    let has_answer = |cluster: &Cluster| cluster.is_complete() || cluster.nodes.failure.is_some();
    let _ = timeout(RESTORE_AFTER, changes.wait_for(has_answer)).await;
    if !cluster.borrow().is_complete() {
        match Cluster::load(&path) {
            Ok(None) => {}
            Ok(Some(saved)) => {
                let age = state::age(&path).unwrap_or_default().as_secs();
                tracing::warn!("the API does not answer; using the table saved {age} s ago");
                cluster.send_modify(|cluster| cluster.restore(saved));
            }
            Err(error) => tracing::warn!("cannot restore the last known table: {error:#}"),
        }
    }
    let mut was_failing = false;
    loop {
        let current = Some(changes.borrow_and_update())
            .filter(|cluster| cluster.is_complete() && cluster.nodes.is_current())
            .map(|cluster| cluster.encode());
        if let Some(current) = current {
            let path = path.clone();
            let save = move || {
                Cluster::save_encoded(&current?, &path)?;
                anyhow::Ok(File::open(&path)?.set_modified(SystemTime::now())?)
            };
            let saved = tokio::task::spawn_blocking(save).await;
            let failure = saved.ok().and_then(Result::err);
            if let (Some(error), false) = (&failure, was_failing) {
                tracing::warn!("a start without the API would have an old table: {error:#}");
            }
            was_failing = failure.is_some();
            sleep(SAVE_PAUSE).await;
        }
        let _ = timeout(TOUCH_PERIOD, changes.changed()).await;
    }
}
