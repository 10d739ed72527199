//! Keeps a copy of the cluster's state on disk, for a start while the API server is down.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::model::cluster::Cluster;
use crate::state::{self, Stored};

/// How long a start waits for the API before it uses the saved copy.
const RESTORE_AFTER: Duration = Duration::from_secs(3);
/// Bounds the disk writes of a busy cluster.
const SAVE_PAUSE: Duration = Duration::from_secs(1);
/// How often the file's modification time is renewed while the API confirms its content.
const TOUCH_PERIOD: Duration = Duration::from_secs(60);

/// Restores the saved copy if the API does not answer, and then keeps it up to date.
pub async fn run(path: PathBuf, cluster: watch::Sender<Cluster>) -> Result<()> {
    let mut changes = cluster.subscribe();
    let has_answer = |cluster: &Cluster| cluster.is_complete() || cluster.nodes.failure.is_some();
    let _ = timeout(RESTORE_AFTER, changes.wait_for(has_answer)).await;
    if !cluster.borrow().is_complete() {
        restore(&path, &cluster);
    }
    let mut was_failing = false;
    loop {
        let encoded = Some(changes.borrow_and_update())
            .filter(|cluster| is_worth_saving(cluster))
            .map(|cluster| (cluster.encode(), cluster.nodes.is_current()));
        if let Some((json, is_current)) = encoded {
            let path = path.clone();
            let saved = spawn_blocking(move || save(&json?, &path, is_current)).await?;
            if let (Err(error), false) = (&saved, was_failing) {
                tracing::warn!(
                    "cannot save the cluster's state: {error:#}; a restart while the API server is \
                     down would use older data. Make the state directory writable"
                );
            }
            was_failing = saved.is_err();
            sleep(SAVE_PAUSE).await;
        }
        let _ = timeout(TOUCH_PERIOD, changes.changed()).await;
    }
}

/// Unknown policies are saved even without current Nodes, or a restart would trust an old list.
fn is_worth_saving(cluster: &Cluster) -> bool {
    cluster.is_complete() && (cluster.nodes.is_current() || cluster.policies.items.is_none())
}

fn restore(path: &Path, cluster: &watch::Sender<Cluster>) {
    match Cluster::load(path) {
        Ok(None) => {}
        Ok(Some(saved)) => {
            let age = state::age(path).unwrap_or_default().as_secs();
            tracing::warn!("no answer from the API server yet; using the data saved {age} s ago");
            cluster.send_modify(|cluster| cluster.restore(saved));
        }
        Err(error) => tracing::warn!("cannot use the saved state of the cluster: {error:#}"),
    }
}

/// The modification time says when the API last confirmed the Nodes.
fn save(json: &[u8], path: &Path, is_current: bool) -> Result<()> {
    let confirmed = match fs::metadata(path) {
        Ok(file) if !is_current => file.modified()?,
        _ => SystemTime::now(),
    };
    Cluster::save_encoded(json, path)?;
    Ok(File::open(path)?.set_modified(confirmed)?)
}
