//! The eBPF resources, run once each and in order.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use anyhow::Result;

use super::map_rows;
use crate::kernel::hooks::Hook;
use crate::kernel::loader::KernelTypes;
use crate::kernel::runtime::block_on_own_thread;
use crate::model::config::{Config, Datapath};
use crate::model::desired::Desired;
use crate::model::paths::{self, Paths, PinDir, StateDir};
use crate::model::plan::Local;
use crate::model::problem::{Problem, Severity};
use crate::model::tables::MapTables;
use crate::resource::changes::Changes;
use crate::resource::converge::{Converge, Run, Tracked};
use crate::resource::forwarding::Forwarding;
pub use crate::resource::hooks::tc_hooks;
use crate::resource::old_pins::OldPins;
use crate::resource::pinned::Pinned;
pub use crate::resource::pinned::{missing_pins, remove};
use crate::resource::pod_map::PodMap;
use crate::resource::pods::RunningPods;
use crate::resource::programs::{self, Programs};
use crate::resource::tunnel_devices::Indexes;
use crate::resource::{Context, Machine, hooks, settings_map};

/// Each hook, with its device's name.
pub type Hooks = BTreeMap<Hook, String>;

/// What one pass over the fast path works from.
pub struct Wanted<'a> {
    pub local: &'a Local,
    pub maps: &'a MapTables,
    pub tunnels: &'a Indexes,
    pub pods: &'a RunningPods,
}

/// The datapath in use, and why if it is not the one that was asked for.
#[derive(Clone)]
pub struct InUse {
    pub datapath: Datapath,
    pub problem: Option<Problem>,
}

pub struct FastPath {
    pinned: AssertUnwindSafe<Arc<Pinned>>,
    /// As last attached.
    hooks: Vec<Hook>,
}

impl FastPath {
    pub fn new(pins: PinDir) -> Self {
        Self {
            pinned: AssertUnwindSafe(Arc::new(Pinned::new(pins, Some(KernelTypes::read())))),
            hooks: Vec::new(),
        }
    }

    pub(crate) fn into_pinned(self) -> Arc<Pinned> {
        self.pinned.0
    }

    /// Call with the lease store locked.
    pub fn apply(&mut self, wanted: &Wanted, changes: &mut Changes) -> Result<InUse> {
        let problem = block_on_own_thread(async || self.converge(wanted, changes).await)??;
        self.hooks = self.pinned.hooks();
        let datapath = self.pinned.datapath();
        Ok(InUse { datapath, problem })
    }

    async fn converge(
        &self,
        wanted: &Wanted<'_>,
        changes: &mut Changes,
    ) -> Result<Option<Problem>> {
        let paths = Paths {
            cni_conf_dir: paths::DEFAULT_CNI_CONF_DIR.into(),
            cni_bin_dir: paths::DEFAULT_CNI_BIN_DIR.into(),
            sysctl_dir: paths::DEFAULT_SYSCTL_DIR.into(),
            pins: self.pinned.dir.clone(),
            state: StateDir(paths::DEFAULT_STATE_DIR.into()),
        };
        let machine = Machine::new(
            Config::with_paths(String::new(), paths),
            self.pinned.clone(),
        )?;
        let (local, mut warning) = (wanted.local, None);
        let mut datapath = local.datapath;
        if local.uplinks.is_empty() && datapath.replace(Datapath::Kernel) != Some(Datapath::Kernel)
        {
            warning = Some(programs::unavailable("the NIC is not an Ethernet device"));
        }
        machine.set_desired(Desired::running(local.clone(), Vec::new(), datapath));
        let machine = Arc::new(machine);
        let resources: [&dyn Converge; 5] = [
            &Tracked::<Programs>::default(),
            &Tracked::<PodMap>::default(),
            &Tracked::<hooks::Hooks>::default(),
            &Tracked::<OldPins>::default(),
            &Tracked::<Forwarding>::default(),
        ];
        for (index, resource) in resources.into_iter().enumerate() {
            let cx = Context::with_pods(&machine, wanted.pods.clone());
            let report = resource.converge(&cx, Run::once()).await;
            changes.note(resource.kind().name, report.changes);
            if let Some(problem) = report.failures.into_iter().next() {
                anyhow::ensure!(problem.severity == Severity::Warning, problem);
                warning = Some(problem);
            }
            if !report.state.is_in_place() {
                break;
            }
            if index == 0 {
                changes.note("eBPF maps", self.apply_peers(local, None, wanted.maps)?);
            }
        }
        Ok(warning)
    }

    /// The part that a change of Nodes needs. Without `held`, it reads what the maps hold.
    pub fn apply_peers(
        &self,
        local: &Local,
        held: Option<&MapTables>,
        wanted: &MapTables,
    ) -> Result<usize> {
        let Some(mut tables) = self.pinned.running_tables() else {
            return Ok(0);
        };
        let settings = settings_map::wanted(local, &tables, &self.pinned)?;
        settings_map::make_way_for(&settings, &self.pinned)?;
        let read = held
            .is_none()
            .then(|| map_rows::read_peers(&tables))
            .transpose()?;
        let held = held.or(read.as_ref()).expect("one of the two is there");
        map_rows::fill_peers(&mut tables, settings, held, wanted)
    }

    /// Whether every pin and link that [`Self::apply`] left is still there.
    pub fn is_intact(&self) -> bool {
        self.hooks.is_empty()
            || self.pinned.is_complete()
                && self
                    .hooks
                    .iter()
                    .all(|hook| hook.is_attached(&self.pinned.dir))
    }
}
