//! The eBPF side: loads the programs, fills the maps, and only then attaches.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use tracing::Level;

use super::pods::RunningPods;
use super::{flow_sweep, map_rows};
use crate::compile::tables::{MapTables, settings};
use crate::files;
use crate::kernel::hooks::{Hook, Role};
use crate::kernel::loader::{self, Loaded};
use crate::kernel::maps::{FLOW_MAPS, Flows, SweptAt, TABLE_MAPS, Tables};
use crate::kernel::system::boot_id;
use crate::model::config::Datapath;
use crate::model::host::Device;
use crate::model::mac::Mac;
use crate::model::paths::PinDir;
use crate::model::plan::{Local, Peer};
use crate::model::problem::Problem;

static SHRINK_FLAGS: LazyLock<u32> = LazyLock::new(loader::shrink_flags);

/// What one pass over the fast path works from.
pub struct Wanted<'a> {
    pub local: &'a Local,
    pub peers: &'a [Peer],
    pub tunnel: &'a Device,
    pub pods: &'a RunningPods,
}

pub struct Applied {
    pub datapath: Datapath,
    pub changes: usize,
    pub problem: Option<Problem>,
}

pub struct FastPath {
    pins: PinDir,
    requested: Option<Datapath>,
    state: State,
}

enum State {
    NotLoaded,
    /// With the reason, if XDP was asked for and did not load.
    Loaded(Option<String>),
    /// The kernel's answer will not change while it runs.
    Unavailable(Problem),
}

impl FastPath {
    pub fn new(pins: PinDir, requested: Option<Datapath>) -> Self {
        Self {
            pins,
            requested,
            state: State::NotLoaded,
        }
    }

    /// Call with the lease store locked, so that no plugin attaches programs before their maps are
    /// filled.
    pub fn apply(&mut self, wanted: &Wanted) -> Result<Applied> {
        let _no_sweep = flow_sweep::EXCLUSION.lock();
        if self.requested == Some(Datapath::Kernel) {
            return self.fall_back(None);
        }
        if !wanted.local.nic.is_ethernet {
            let why = format!("{} is not an Ethernet device", wanted.local.nic.name);
            return self.fall_back(Some(kernel_path(
                why,
                "name an Ethernet device with --iface",
            )));
        }
        if matches!(self.state, State::Loaded(_)) && !self.pins_are_whole() {
            tracing::warn!(
                "pins under {} are gone; loading again",
                self.pins.root().display()
            );
            self.state = State::NotLoaded;
        }
        let is_first = matches!(self.state, State::NotLoaded);
        if is_first {
            self.load()?;
        }
        let xdp_refusal = match &self.state {
            State::Unavailable(problem) => return self.fall_back(Some(problem.clone())),
            State::Loaded(refusal) => refusal.clone(),
            State::NotLoaded => None,
        };

        let (mut tables, mut flows) = (Tables::open(&self.pins)?, Flows::open(&self.pins)?);
        let mut changes = self.fill_peers(&mut tables, wanted.local, wanted.peers)?;
        changes += map_rows::fill_pods(&mut tables, &mut flows, wanted.pods)?;
        if is_first {
            self.stop_other_versions()?;
        }
        let mut hooks = tc_hooks(wanted);
        let mut attached = 0;
        for (position, &(hook, name)) in hooks.iter().enumerate() {
            match hook.attach(name, &self.pins) {
                Ok(is_new) => attached += usize::from(is_new),
                // A kernel that takes no first hook takes none.
                Err(error) if position == 0 && Hook::pinned(&self.pins)?.is_empty() => {
                    let problem = kernel_path(format!("{error:#}"), NEWER_KERNEL);
                    self.state = State::Unavailable(problem.clone());
                    return self.fall_back(Some(problem));
                }
                Err(error) => return Err(error),
            }
        }
        let (datapath, problem) = self.attach_xdp(wanted.local, xdp_refusal, &mut hooks);
        changes += attached + self.remove_all_but(&hooks)?;
        // Flows may have been translated while a hook was missing.
        if is_first || attached > 0 || flows.swept_at.get()? == 0 {
            flow_sweep::sweep(&tables, &mut flows)?;
        }
        Ok(Applied {
            datapath,
            changes,
            problem,
        })
    }

    /// The part that a change of Nodes needs. It takes no lock, since no plugin writes these maps.
    pub fn apply_peers(&self, local: &Local, peers: &[Peer]) -> Result<usize> {
        match (&self.state, Tables::open(&self.pins)) {
            (State::Loaded(_), Ok(mut tables)) => self.fill_peers(&mut tables, local, peers),
            _ => Ok(0),
        }
    }

    fn fill_peers(&self, tables: &mut Tables, local: &Local, peers: &[Peer]) -> Result<usize> {
        let signature = match self.requested {
            Some(Datapath::Xdp) => Some(Mac::xdp_signature(&boot_id()?)),
            _ => None,
        };
        let settings = settings(local, *SHRINK_FLAGS, signature);
        map_rows::fill_peers(tables, settings, &MapTables::of(local, peers))
    }

    fn load(&mut self) -> Result<()> {
        let debug_log = tracing::enabled!(target: "overlay_ebpf", Level::DEBUG);
        let mut loaded = match Loaded::new(&self.pins, debug_log) {
            Ok(loaded) => loaded,
            Err(error) if Hook::pinned(&self.pins).is_ok_and(|hooks| !hooks.is_empty()) => {
                anyhow::bail!(Problem::error(
                    "UpgradeFailed",
                    format!("{error:#}; the programs that were running still forward"),
                    "go back to the release that ran before, or pass --datapath kernel",
                ));
            }
            Err(error) => {
                self.state = State::Unavailable(kernel_path(format!("{error:#}"), NEWER_KERNEL));
                return Ok(());
            }
        };
        let mut xdp_refusal = None;
        if self.requested == Some(Datapath::Xdp) {
            let pinned = loaded
                .load_xdp()
                .and_then(|()| loaded.pin(Role::Xdp, &self.pins));
            xdp_refusal = pinned.err().map(|error| format!("{error:#}"));
        }
        for role in Role::TC {
            loaded.pin(role, &self.pins)?;
        }
        if debug_log {
            crate::kernel::program_log::forward(&mut loaded.object)?;
        }
        self.state = State::Loaded(xdp_refusal);
        Ok(())
    }

    fn pins_are_whole(&self) -> bool {
        let (tables, flows) = (self.pins.tables(), self.pins.flows());
        let mut in_tables = TABLE_MAPS.into_iter().chain(Role::TC.map(Role::program));
        in_tables.all(|name| tables.join(name).exists())
            && FLOW_MAPS.iter().all(|name| flows.join(name).exists())
    }

    fn attach_xdp<'a>(
        &self,
        local: &'a Local,
        refusal: Option<String>,
        hooks: &mut Vec<(Hook, &'a str)>,
    ) -> (Datapath, Option<Problem>) {
        if self.requested != Some(Datapath::Xdp) {
            return (Datapath::Tc, None);
        }
        let (ifindex, name) = (local.nic.index, local.nic.name.as_str());
        let hook = Hook {
            ifindex,
            role: Role::Xdp,
        };
        let attach = || {
            hook.attach(name, &self.pins)
                .err()
                .map(|e| format!("{e:#}"))
        };
        let Some(why) = refusal.or_else(attach) else {
            hooks.push((hook, name));
            return (Datapath::Xdp, None);
        };
        let fix = "use a NIC whose driver has native XDP at this MTU and no other XDP program, or \
                   pass --datapath tc";
        let problem = Problem::warning("XdpUnavailable", format!("using TC: {why}"), fix);
        (Datapath::Tc, Some(problem))
    }

    /// Programs with another layout of the flow maps would miss what ours record, so their traffic
    /// takes the kernel path until every hook is swapped.
    fn stop_other_versions(&self) -> Result<()> {
        for (_, path) in files::list(self.pins.root())? {
            if path != self.pins.flows()
                && let Ok(mut swept_at) = SweptAt::open(&path)
            {
                swept_at.stop_fast_path()?;
            }
        }
        Ok(())
    }

    fn remove_all_but(&self, wanted: &[(Hook, &str)]) -> Result<usize> {
        let wanted: BTreeSet<Hook> = wanted.iter().map(|&(hook, _)| hook).collect();
        let mut unwanted = Hook::pinned(&self.pins)?;
        unwanted.retain(|hook| !wanted.contains(hook));
        for hook in &unwanted {
            hook.detach(&self.pins)?;
        }
        for (name, path) in files::list(self.pins.root())? {
            if PinDir::is_versioned(&name)
                && path != self.pins.tables()
                && path != self.pins.flows()
            {
                files::remove(&path)?;
            }
        }
        Ok(unwanted.len())
    }

    fn fall_back(&self, problem: Option<Problem>) -> Result<Applied> {
        Ok(Applied {
            datapath: Datapath::Kernel,
            changes: remove(&self.pins)?,
            problem,
        })
    }
}

const NEWER_KERNEL: &str = "run the agent as root on Linux 6.6 or later, with eBPF allowed";

fn kernel_path(why: String, fix: &str) -> Problem {
    Problem::warning(
        "FastPathUnavailable",
        format!("all pod traffic takes the slower kernel path: {why}"),
        format!("{fix}; or pass --datapath kernel to accept this"),
    )
}

/// Takes the fast path away without losing a packet. Returns the number of hooks that it had.
pub fn remove(pins: &PinDir) -> Result<usize> {
    let mut directories = files::list(pins.root()).unwrap_or_default();
    directories.retain(|(name, _)| PinDir::is_versioned(name));
    // The hooks go one by one, and none may carry a flow that a missing one would have recorded.
    for (_, path) in &directories {
        if let Ok(mut swept_at) = SweptAt::open(path) {
            swept_at.stop_fast_path()?;
        }
    }
    let hooks = Hook::pinned(pins).map_or(0, |hooks| hooks.len());
    if hooks > 0 {
        files::remove(&pins.links())?;
    }
    directories
        .iter()
        .try_for_each(|(_, path)| files::remove(path))?;
    Ok(hooks)
}

/// The exits of the stack come first, so that flows are recorded before any can skip it.
fn tc_hooks<'a>(wanted: &Wanted<'a>) -> Vec<(Hook, &'a str)> {
    let on = |ifindex, role, name: &'a String| (Hook { ifindex, role }, name.as_str());
    let pods = wanted.pods.values().map(|pod| &pod.device);
    let exits = [wanted.tunnel].into_iter().chain(pods.clone());
    let nic = &wanted.local.nic;
    (exits.map(|device| on(device.index, Role::Stack, &device.name)))
        .chain(pods.map(|device| on(device.index, Role::Pod, &device.name)))
        .chain([on(nic.index, Role::Wire, &nic.name)])
        .collect()
}
