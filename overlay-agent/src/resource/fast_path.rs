//! The eBPF side: loads the programs, fills the maps, and only then attaches.

use std::collections::BTreeMap;

use anyhow::Result;
use tracing::Level;

use super::changes::Changes;
use super::pods::RunningPods;
use super::tunnel::Indexes;
use super::{map_rows, pod, stack_flows};
use crate::kernel::files;
use crate::kernel::hooks::{Hook, Role, has_tcx};
use crate::kernel::loader::{KernelTypes, Loaded};
use crate::kernel::maps::{self, Flows, SweptAt, Tables};
use crate::kernel::program_log;
use crate::model::config::Datapath;
use crate::model::mac::Mac;
use crate::model::paths::PinDir;
use crate::model::plan::Local;
use crate::model::problem::Problem;
use crate::model::tables::{MapTables, settings};

const NEWER_KERNEL: &str = "run the agent as root on Linux 5.13 or later, with eBPF allowed";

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
    pins: PinDir,
    types: KernelTypes,
    state: State,
    /// As last attached.
    hooks: Hooks,
}

enum State {
    NotLoaded,
    Loaded {
        /// Why XDP, if it was asked for, did not load.
        xdp_refusal: Option<String>,
    },
    /// The kernel's answer will not change while it runs.
    Unavailable(Problem),
}

impl FastPath {
    pub fn new(pins: PinDir) -> Self {
        Self {
            pins,
            types: KernelTypes::read(),
            state: State::NotLoaded,
            hooks: Hooks::new(),
        }
    }

    /// Call with the lease store locked, so that no plugin attaches programs before their maps are
    /// filled.
    pub fn apply(&mut self, wanted: &Wanted, changes: &mut Changes) -> Result<InUse> {
        let _no_sweep = stack_flows::EXCLUSION.lock();
        let local = wanted.local;
        if local.datapath == Some(Datapath::Kernel) {
            return self.fall_back(None, changes);
        }
        if local.uplinks.is_empty() {
            let why = format!("{} is not an Ethernet device", local.tunnel().nic.name);
            let problem = kernel_path(why, "name an Ethernet device with --iface");
            return self.fall_back(Some(problem), changes);
        }
        let is_fresh = match self.state {
            State::NotLoaded => true,
            State::Loaded { .. } => !missing_pins(&self.pins).is_empty(),
            State::Unavailable(_) => false,
        };
        if is_fresh {
            self.state = self.load(local)?;
        }
        if let State::Unavailable(problem) = &self.state {
            return self.fall_back(Some(problem.clone()), changes);
        }

        let (mut tables, mut flows) = (Tables::open(&self.pins)?, Flows::open(&self.pins)?);
        if is_fresh {
            changes.note("pinned eBPF programs and maps", 1);
            changes.note("eBPF maps", self.apply_peers(local, None, wanted.maps)?);
            stop_fast_paths(&self.pins, |path| path != self.pins.flows())?;
        }
        let pods = map_rows::wanted_pods(local, wanted.pods);
        let mut unseen = map_rows::fill_pods(&mut tables, &mut flows, &pods)?;
        changes.note("eBPF maps", unseen);

        let is_off = flows.swept_at.get()? == 0;
        let mut hooks = tc_hooks(local, wanted.tunnels, wanted.pods);
        match self.attach_tc(&hooks, is_off) {
            Ok(attached) => {
                changes.note("pinned eBPF attachments", attached);
                unseen += attached;
            }
            // A kernel that takes no first hook takes none.
            Err(error) if is_fresh && is_off => {
                let problem = kernel_path(format!("{error:#}"), NEWER_KERNEL);
                self.state = State::Unavailable(problem.clone());
                return self.fall_back(Some(problem), changes);
            }
            Err(error) => return Err(error),
        }
        let in_use = self.attach_xdp(local, &mut hooks, changes);
        self.remove_all_but(&hooks)?;
        self.hooks = hooks;
        // Flows may have been translated while a hook or a pod's entry was missing.
        if is_fresh || is_off || unseen > 0 {
            stack_flows::sweep(&tables, &mut flows)?;
        }
        Ok(in_use)
    }

    /// The part that a change of Nodes needs. It takes no lock, since no plugin writes these maps.
    /// Without `held`, it reads what the maps hold.
    pub fn apply_peers(
        &self,
        local: &Local,
        held: Option<&MapTables>,
        wanted: &MapTables,
    ) -> Result<usize> {
        let (State::Loaded { .. }, Ok(mut tables)) = (&self.state, Tables::open(&self.pins)) else {
            return Ok(0);
        };
        let running = tables.settings.get(&0, 0)?;
        let signature = match local.datapath {
            // Frames that bear it may be on their way.
            Some(Datapath::Xdp) if running.uses_xdp() => Some(Mac(running.xdp_signature.octets)),
            Some(Datapath::Xdp) => Some(Mac::xdp_signature()?),
            _ => None,
        };
        let settings = settings(local, self.types.shrink_flags, signature);
        let read;
        let held = match held {
            Some(held) => held,
            None => {
                read = map_rows::read_peers(&tables)?;
                &read
            }
        };
        map_rows::fill_peers(&mut tables, settings, held, wanted)
    }

    /// No event tells of a deleted pin or a detached link, so this looks, cheaply.
    pub fn is_intact(&self) -> bool {
        let is_live = |(hook, _): (&Hook, &String)| hook.is_attached(&self.pins);
        !matches!(self.state, State::Loaded { .. })
            || missing_pins(&self.pins).is_empty() && self.hooks.iter().all(is_live)
    }

    fn load(&mut self, local: &Local) -> Result<State> {
        let debug_log = tracing::enabled!(target: "overlay_ebpf", Level::DEBUG);
        let mut loaded = match Loaded::new(&mut self.types, &self.pins, debug_log) {
            Ok(loaded) => loaded,
            Err(error) if Hook::pinned(&self.pins).is_ok_and(|hooks| !hooks.is_empty()) => {
                anyhow::bail!(Problem::error(
                    "UpgradeFailed",
                    format!("{error:#}; the programs that were running still forward"),
                    "go back to the release that ran before, or pass --datapath kernel",
                ));
            }
            Err(error) => {
                return Ok(State::Unavailable(kernel_path(brief(&error), NEWER_KERNEL)));
            }
        };
        let mut xdp_refusal = None;
        if local.datapath == Some(Datapath::Xdp) {
            let pinned = loaded
                .load_xdp()
                .and_then(|()| loaded.pin(Role::Xdp, &self.pins));
            xdp_refusal = pinned.err().map(|error| format!("{error:#}"));
        }
        for role in Role::TC {
            loaded.pin(role, &self.pins)?;
        }
        if debug_log {
            program_log::forward(&mut loaded.object)?;
        }
        if !has_tcx() {
            tracing::info!("attaching with clsact, since this kernel has no tcx");
        }
        Ok(State::Loaded { xdp_refusal })
    }

    /// Returns how many hooks had no program of ours.
    fn attach_tc(&self, hooks: &Hooks, fast_path_is_off: bool) -> Result<usize> {
        // A device that was made again during a pass got its link under the old one's index, and
        // the kernel takes no second link of a program.
        for hook in Hook::pinned(&self.pins)? {
            if hook.has_strayed(&self.pins) {
                hook.detach(&self.pins)?;
            }
        }
        // While packets skip the stack, its exits must record first. While none do, the entries go
        // first: their marks keep the exits from recording direct flows.
        let mut ordered: Vec<_> = hooks.iter().collect();
        ordered.sort_by_key(|(hook, _)| hook.role.is_exit() == fast_path_is_off);
        let mut attached = 0;
        for (hook, name) in ordered {
            match hook.attach(name, &self.pins) {
                Ok(is_new) => attached += usize::from(is_new),
                // A pod's namespace may go at any moment, and its veth with it.
                Err(_) if nix::net::if_::if_nametoindex(name.as_str()).is_err() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(attached)
    }

    fn attach_xdp(&self, local: &Local, hooks: &mut Hooks, changes: &mut Changes) -> InUse {
        let mut in_use = InUse {
            datapath: Datapath::Tc,
            problem: None,
        };
        let (Some(Datapath::Xdp), State::Loaded { xdp_refusal }) = (local.datapath, &self.state)
        else {
            return in_use;
        };
        for (&ifindex, name) in &local.uplinks {
            let hook = Hook {
                ifindex,
                role: Role::Xdp,
            };
            let attach = || {
                hook.attach(name, &self.pins)
                    .map_err(|error| format!("{error:#}"))
            };
            match xdp_refusal.clone().map_or_else(attach, Err) {
                Ok(is_new) => {
                    changes.note("pinned eBPF attachments", is_new.into());
                    hooks.insert(hook, name.clone());
                    in_use.datapath = Datapath::Xdp;
                }
                Err(why) => {
                    let fix = "use a NIC whose driver has native XDP at this MTU and no other XDP \
                               program, or pass --datapath tc";
                    let message = format!("using TC on {name}: {why}");
                    in_use.problem = Some(Problem::warning("XdpUnavailable", message, fix));
                }
            }
        }
        in_use
    }

    fn remove_all_but(&self, wanted: &Hooks) -> Result<()> {
        for hook in Hook::pinned(&self.pins)? {
            if !wanted.contains_key(&hook) {
                hook.detach(&self.pins)?;
            }
        }
        let mut directories = versioned_directories(&self.pins).into_iter();
        let current = [self.pins.tables(), self.pins.flows()];
        directories.try_for_each(|path| {
            if current.contains(&path) {
                Ok(())
            } else {
                files::remove(&path)
            }
        })
    }

    fn fall_back(&mut self, problem: Option<Problem>, changes: &mut Changes) -> Result<InUse> {
        if matches!(self.state, State::Loaded { .. }) {
            self.state = State::NotLoaded;
        }
        changes.note("pinned eBPF attachments", remove(&self.pins)?);
        let datapath = Datapath::Kernel;
        Ok(InUse { datapath, problem })
    }
}

/// aya repeats a cause at each level.
fn brief(error: &anyhow::Error) -> String {
    match error.chain().skip(1).last() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

fn kernel_path(why: String, fix: &str) -> Problem {
    Problem::warning(
        "FastPathUnavailable",
        format!("all pod traffic takes the slower kernel path: {why}"),
        format!("{fix}; or pass --datapath kernel to accept this"),
    )
}

/// The maps and programs that should be pinned and are not.
pub fn missing_pins(pins: &PinDir) -> Vec<std::path::PathBuf> {
    let programs = Role::TC.map(|role| pins.tables().join(role.program()));
    let all = maps::pinned(pins).map(|(_, path)| path).chain(programs);
    all.filter(|path| !path.exists()).collect()
}

/// The directories of maps and programs, of every release.
fn versioned_directories(pins: &PinDir) -> Vec<std::path::PathBuf> {
    let entries = files::list(pins.root()).unwrap_or_default().into_iter();
    entries
        .filter(|(name, _)| PinDir::is_versioned(name))
        .map(|(_, path)| path)
        .collect()
}

/// Hooks are swapped or removed one by one. Programs that would then miss what the others record
/// hand all their traffic to the kernel path first.
fn stop_fast_paths(pins: &PinDir, applies_to: impl Fn(&std::path::Path) -> bool) -> Result<()> {
    for path in versioned_directories(pins)
        .iter()
        .filter(|path| applies_to(path))
    {
        if let Ok(mut swept_at) = SweptAt::open(path) {
            swept_at.stop_fast_path()?;
        }
    }
    Ok(())
}

/// Takes the fast path away without losing a packet. Returns the number of hooks that it had.
pub fn remove(pins: &PinDir) -> Result<usize> {
    stop_fast_paths(pins, |_| true)?;
    let mut hooks = Hook::pinned(pins).unwrap_or_default();
    // XDP goes before the TC program that delivers what it strips.
    hooks.sort_by_key(|hook| hook.role != Role::Xdp);
    hooks.iter().try_for_each(|hook| hook.detach(pins))?;
    versioned_directories(pins)
        .iter()
        .try_for_each(|path| files::remove(path))?;
    Ok(hooks.len())
}

pub fn tc_hooks(local: &Local, tunnels: &Indexes, pods: &RunningPods) -> Hooks {
    let mut hooks = Hooks::new();
    let mut add = |ifindex, role, name: &String| hooks.insert(Hook { ifindex, role }, name.clone());
    for tunnel in &local.tunnels {
        if let Some(&ifindex) = tunnels.get(&tunnel.underlay()) {
            add(ifindex, Role::Stack, &tunnel.device);
        }
    }
    for (&ifindex, name) in &local.uplinks {
        add(ifindex, Role::Wire, name);
        if local.direct_routing {
            add(ifindex, Role::Direct, name);
        }
    }
    for pod in pods.values() {
        let name = &pod.device.name;
        hooks.extend(pod::hooks(&pod.device, &pod.lease).map(|hook| (hook, name.clone())));
    }
    hooks
}
