//! Translates Services, on two threads beside the reconciler: a change of endpoints must wait neither
//! for a change of Nodes nor for a walk of the flows.

mod flows;
mod frontends;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::failing::Failing;
use super::supervisor::Supervisor;
use crate::compile::service_table::ServiceTable;
use crate::kernel::runtime::block_on;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::paths::Paths;
use crate::model::problem::Problem;
use crate::model::services::{Reason, Sources};
use crate::model::status::Status;
use crate::resource::pinned::Pinned;
use crate::resource::service_flows;

/// What the two threads share.
pub struct Services {
    paths: Paths,
    pinned: Arc<Pinned>,
    cluster: watch::Sender<Cluster>,
    /// Why this agent never translates, if it does not.
    disabled: Option<Reason>,
    table: Mutex<ServiceTable>,
    /// Whether a backend that the table lacks is really gone.
    is_table_current: AtomicBool,
    /// When the last frontend was added to the maps.
    newest_frontend: AtomicU64,
    /// Locked while the gate is opened.
    is_leaving: Mutex<bool>,
}

impl Services {
    /// `sources` is an error if this agent never translates.
    pub fn start(
        tasks: &mut Supervisor,
        paths: &Paths,
        pinned: &Arc<Pinned>,
        sources: Result<watch::Receiver<Sources>, Reason>,
        cluster: watch::Sender<Cluster>,
        status: watch::Receiver<Status>,
    ) -> Result<Arc<Self>> {
        let services = Arc::new(Self {
            paths: paths.clone(),
            pinned: pinned.clone(),
            cluster,
            disabled: sources.as_ref().err().copied(),
            table: Mutex::default(),
            is_table_current: AtomicBool::new(false),
            newest_frontend: AtomicU64::new(0),
            is_leaving: Mutex::new(false),
        });
        let (wake, woken) = sync_channel(1);
        let shared = services.clone();
        tasks.spawn_thread("Services", move || {
            block_on(frontends::run(&shared, sources.ok(), status, wake)).flatten()
        })?;
        let shared = services.clone();
        tasks.spawn_thread("Service flows", move || flows::run(&shared, &woken))?;
        Ok(services)
    }

    /// The next agent may be of a release that knows nothing of our flows.
    pub fn leave(&self) {
        *self.is_leaving.lock() = true;
        service_flows::give_back(&self.paths.pins);
    }

    /// Shows or ends the problem that has this code.
    fn report(&self, code: Code, words: Option<(String, &str)>) {
        let problem = words.map(|(message, fix)| code.warning(message, fix));
        let is_own = |problem: &Problem| problem.code == code.name();
        (self.cluster).send_if_modified(|cluster| cluster.replace_problems(is_own, problem));
    }
}
