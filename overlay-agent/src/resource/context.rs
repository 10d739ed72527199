//! What resources work with.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;

use super::pinned::Pinned;
use super::pods::{self, KnownLeases, RunningPods};
use crate::ipam::store::{Busy, Exclusive, Store};
use crate::kernel::netlink::Netlink;
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::config::Config;
use crate::model::desired::{Desired, Feature};
use crate::model::footprint::Footprint;
use crate::model::options::Options;
use crate::model::plan::Local;
use crate::model::problem::Problem;
use crate::model::wireguard::Secret;
use crate::state::Stored;

/// How long new pods may be held up while the agent waits for running plugins.
const LOCK_DEADLINE: Duration = Duration::from_secs(5);
/// The same once that has failed, so that one hung plugin does not keep all others out.
const LOCK_DEADLINE_WHEN_BUSY: Duration = Duration::from_millis(200);

/// This host, for as long as the agent runs.
pub struct Machine {
    pub config: Config,
    pub options: Options,
    pub netlink: Netlink,
    pub store: Store,
    pub pinned: Arc<Pinned>,
    /// Set in a process that only looks at what an agent wrote.
    pub is_observer: bool,
    /// Set by a resource that has changed what compile reads.
    pub is_snapshot_outdated: AtomicBool,
    /// With encryption, once the host has been read.
    pub private_key: Mutex<Option<Secret>>,
    latest: Mutex<Arc<Desired>>,
    /// These two outlast a wipe of the state directory.
    known_footprint: Mutex<Footprint>,
    known_leases: Mutex<KnownLeases>,
    is_lock_busy: AtomicBool,
}

/// The running pods. No plugin adds or removes one while this lives.
pub struct Pods {
    running: RunningPods,
    _lock: Option<Exclusive>,
}

impl std::ops::Deref for Pods {
    type Target = RunningPods;

    fn deref(&self) -> &RunningPods {
        &self.running
    }
}

/// Takes the lock when first awaited, and holds it until the last clone is dropped.
#[derive(Clone)]
pub struct PodListing(Shared<BoxFuture<'static, Result<Arc<Pods>, Problem>>>);

impl Machine {
    pub fn new(config: Config, pinned: Arc<Pinned>) -> Result<Self> {
        Ok(Self {
            netlink: Netlink::open()?,
            store: Store::new(&config.paths.state),
            config,
            options: Options::default(),
            pinned,
            is_observer: false,
            is_snapshot_outdated: AtomicBool::new(false),
            private_key: Mutex::default(),
            latest: Mutex::default(),
            known_footprint: Mutex::default(),
            known_leases: Mutex::default(),
            is_lock_busy: AtomicBool::new(false),
        })
    }

    /// Newer than a [`Context`]'s if that has waited.
    pub fn latest(&self) -> Arc<Desired> {
        self.latest.lock().clone()
    }

    pub fn set_desired(&self, desired: Desired) {
        *self.latest.lock() = Arc::new(desired);
    }

    /// As saved, or as last seen if its file is gone or damaged.
    pub fn footprint(&self) -> Footprint {
        let mut known = self.known_footprint.lock();
        if let Ok(Some(saved)) = Footprint::load(&self.config.paths.state.footprint()) {
            *known = saved;
        }
        known.clone()
    }

    /// Whether a pod that was running when last seen has no lease file.
    pub fn has_lost_a_lease(&self) -> bool {
        let saved = BTreeSet::from_iter(self.store.addresses().unwrap_or_default());
        (self.known_leases.lock().keys()).any(|pod| !saved.contains(&pod.0))
    }

    /// What each feature does when it may not go on.
    pub fn fall_back(&self, feature: Feature) -> Result<()> {
        match feature {
            // The programs stay attached, and hand their packets to the kernel path.
            Feature::Forwarding => self.pinned.stop_forwarding(),
            Feature::Xdp => self.pinned.detach_xdp(),
        }
    }

    pub fn pod_listing(self: &Arc<Self>) -> PodListing {
        let machine = self.clone();
        let list = async move {
            machine
                .lock_pods()
                .await
                .map(Arc::new)
                .map_err(pods_problem)
        };
        PodListing(list.boxed().shared())
    }

    pub async fn lock_pods(&self) -> Result<Pods> {
        let deadline = match self.is_lock_busy.load(Ordering::Relaxed) {
            true => LOCK_DEADLINE_WHEN_BUSY,
            false => LOCK_DEADLINE,
        };
        let store = Store::new(&self.config.paths.state);
        let lock = unblock(move || store.exclude(deadline)).await;
        self.is_lock_busy.store(lock.is_err(), Ordering::Relaxed);
        let _lock = Some(lock?);
        let devices = pods::devices(&self.netlink).await?;
        let running = pods::running(devices, &self.store, &mut self.known_leases.lock());
        Ok(Pods { running, _lock })
    }
}

fn pods_problem(error: anyhow::Error) -> Problem {
    match error.is::<Busy>() {
        true => Code::PluginHangs.warning(
            "the agent cannot repair pods, because an overlay-cni process does not finish",
            "find the process with `lslocks` on the node, and end it",
        ),
        false => super::converge::failure("pods", error),
    }
}

/// One run of one resource.
pub struct Context {
    machine: Arc<Machine>,
    pub desired: Arc<Desired>,
    /// How often forwarding had been stopped when this run was allowed to start.
    pub stops: u64,
    pods: Mutex<Option<PodListing>>,
}

impl std::ops::Deref for Context {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Context {
    pub fn new(machine: &Arc<Machine>, pods: Option<PodListing>) -> Self {
        Self {
            machine: machine.clone(),
            desired: machine.latest(),
            stops: super::stack_flows::stops(),
            pods: Mutex::new(pods),
        }
    }

    /// For a caller that has the lock, or only looks.
    pub fn with_pods(machine: &Arc<Machine>, running: RunningPods) -> Self {
        let pods = Arc::new(Pods {
            running,
            _lock: None,
        });
        Self::new(machine, Some(PodListing(ready(Ok(pods)).boxed().shared())))
    }

    /// A copy for another thread.
    pub fn without_pods(&self) -> Self {
        Self {
            machine: self.machine.clone(),
            desired: self.desired.clone(),
            stops: self.stops,
            pods: Mutex::default(),
        }
    }

    /// For a resource that wants no rows without it.
    pub fn local(&self) -> Result<&Local> {
        (self.desired.local.as_ref()).ok_or_else(|| anyhow::anyhow!("this node has no subnet yet"))
    }

    /// Keeps plugins out from now until this run ends, so wait for nothing slow after it.
    pub async fn pods(&self) -> Result<Arc<Pods>> {
        let listing = self.pods.lock().clone();
        Ok(listing.expect("the resource's kind locks pods").0.await?)
    }

    /// Lets plugins go on before this run ends.
    pub fn unlock_pods(&self) {
        self.pods.lock().take();
    }
}
