//! What is pinned on the BPF file system, and what the resources that share it know of it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use parking_lot::Mutex;

use super::{policy, service_flows, stack_flows};
use crate::kernel::files;
use crate::kernel::hooks::{Hook, Role};
use crate::kernel::loader::KernelTypes;
use crate::kernel::maps::{self, SweptAt, Tables};
use crate::model::config::Datapath;
use crate::model::marks::Marks;
use crate::model::paths::PinDir;

pub struct Pinned {
    pub dir: PinDir,
    pub types: Mutex<Option<KernelTypes>>,
    /// `None` in a process that loads nothing.
    pub shrink_flags: Option<u32>,
    /// Whether the pinned programs are the ones that this process loaded.
    pub is_loaded: AtomicBool,
    /// Whether those have replaced all earlier ones, and have the rules that they need.
    pub is_in_service: AtomicBool,
    /// Why this kernel will never take the programs.
    pub refusal: Mutex<Option<String>>,
    /// The hooks that still have an earlier load's program. `None` from a load until they are listed.
    pub outdated: Mutex<Option<BTreeSet<Hook>>>,
    /// Those that this process loads the programs with.
    pub marks: Marks,
    /// Those, and the marks of the programs that ran when it started: they run until ours have
    /// loaded, which may be never.
    pub marks_in_use: Marks,
    /// Whether this process may ever enforce policy. If not, it loads programs that cannot.
    pub has_policy: bool,
    /// Why XDP, if it was asked for, did not load.
    pub xdp_refusal: Mutex<Option<String>>,
    /// Set when flows may have been translated while no program recorded them.
    pub needs_sweep: AtomicBool,
    /// Set when the programs have come to enforce some pod's policies, or have ceased to.
    pub has_other_subjects: AtomicBool,
    /// Still leads to the pins after something is mounted over them.
    opened: Mutex<Option<File>>,
}

impl Pinned {
    pub fn new(dir: PinDir, types: Option<KernelTypes>) -> Self {
        Self {
            dir,
            shrink_flags: types.as_ref().map(|types| types.shrink_flags),
            types: Mutex::new(types),
            is_loaded: AtomicBool::new(false),
            is_in_service: AtomicBool::new(false),
            refusal: Mutex::default(),
            outdated: Mutex::new(Some(BTreeSet::new())),
            marks: Marks::default(),
            marks_in_use: Marks::default(),
            has_policy: false,
            xdp_refusal: Mutex::default(),
            needs_sweep: AtomicBool::new(false),
            has_other_subjects: AtomicBool::new(false),
            opened: Mutex::default(),
        }
    }

    pub fn with_marks(self, marks: Marks) -> Self {
        let running = (self.running_tables()).and_then(|tables| tables.settings.get(&0, 0).ok());
        let earlier = running.map(|settings| Marks::from_note(settings.unused));
        Self {
            marks,
            marks_in_use: marks.or(earlier.unwrap_or(marks)),
            ..self
        }
    }

    /// Those of the pinned `hooks` that still have an earlier load's program. A pod's go with the pod.
    pub fn outdated_among(&self, hooks: &[Hook]) -> BTreeSet<Hook> {
        let mut outdated = self.outdated.lock();
        let outdated = outdated.get_or_insert_with(|| hooks.iter().copied().collect());
        outdated.retain(|hook| hooks.contains(hook));
        outdated.clone()
    }

    /// The hook has this load's program now, or none.
    pub fn note_replaced(&self, hook: Hook) {
        if let Some(outdated) = &mut *self.outdated.lock() {
            outdated.remove(&hook);
        }
    }

    pub fn runs_only_own_programs(&self) -> bool {
        self.is_loaded.load(Ordering::Relaxed)
            && (self.outdated.lock().as_ref()).is_some_and(BTreeSet::is_empty)
    }

    /// Whether all of this release's maps and programs are there.
    pub fn is_complete(&self) -> bool {
        missing_pins(&self.dir).is_empty()
    }

    /// The maps that the running programs read. Until an upgrade has loaded its own programs, those
    /// are an earlier release's. `None` if they are gone, or laid out in a way that we cannot write.
    pub fn running_tables(&self) -> Option<Tables> {
        let current = self.dir.tables();
        let is_earlier = |path: &PathBuf| *path != current && has_programs(path);
        let directory = match has_programs(&current) {
            true => Some(current.clone()).filter(|_| self.is_complete()),
            false => versioned_directories(&self.dir)
                .into_iter()
                .find(is_earlier),
        };
        Tables::open_in(&directory?).ok()
    }

    pub fn hooks(&self) -> Vec<Hook> {
        Hook::pinned(&self.dir).unwrap_or_default()
    }

    /// By what is attached.
    pub fn datapath(&self) -> Datapath {
        let hooks = self.hooks();
        let has = |role| hooks.iter().any(|hook| hook.role == role);
        match (has(Role::Wire), has(Role::Xdp)) {
            (false, _) => Datapath::Kernel,
            (true, false) => Datapath::Tc,
            (true, true) => Datapath::Xdp,
        }
    }

    /// Makes the programs of every release hand all packets to the kernel path, until the next
    /// sweep. Those that cannot be told so are detached.
    pub fn stop_forwarding(&self) -> Result<()> {
        if let Some(hidden) = self.hidden() {
            remove(&hidden)?;
            self.opened.lock().take();
        }
        match stop_each(&self.dir)? {
            0 => detach_all(&self.dir).map(drop),
            _ => Ok(()),
        }
    }

    /// Leaves the NIC's packets to the TC program.
    pub fn detach_xdp(&self) -> Result<()> {
        let mut xdp = self
            .hooks()
            .into_iter()
            .filter(|hook| hook.role == Role::Xdp);
        xdp.try_for_each(|hook| hook.detach(&self.dir))
    }

    /// Call once programs are pinned.
    pub fn keep_in_reach(&self) {
        *self.opened.lock() = File::open(self.dir.root()).ok();
    }

    pub fn is_stopped(&self) -> bool {
        let switches = switches(&self.dir);
        let is_off = |switch: &SweptAt| switch.get().is_ok_and(|time| time == 0);
        self.hidden().is_none()
            && switches.iter().all(is_off)
            && (!switches.is_empty() || self.hooks().is_empty())
    }

    /// The pin directory that we last used, if its path now leads elsewhere.
    fn hidden(&self) -> Option<PinDir> {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let opened = self.opened.lock();
        let opened = opened.as_ref()?;
        let is_visible = opened.metadata().map(identity).ok()
            == fs::metadata(self.dir.root()).map(identity).ok();
        (!is_visible).then(|| PinDir(format!("/proc/self/fd/{}", opened.as_raw_fd()).into()))
    }
}

pub fn has_programs(tables: &Path) -> bool {
    (Role::TC.iter()).any(|role| tables.join(role.program()).exists())
}

/// Every map and TC program of this release.
pub fn all_pins(pins: &PinDir) -> impl Iterator<Item = PathBuf> {
    let programs = Role::TC.map(|role| pins.tables().join(role.program()));
    maps::pinned(pins).map(|(_, path)| path).chain(programs)
}

/// The maps and programs that should be pinned and are not.
pub fn missing_pins(pins: &PinDir) -> Vec<PathBuf> {
    all_pins(pins).filter(|path| !path.exists()).collect()
}

/// The directories of maps and programs, of every release.
pub fn versioned_directories(pins: &PinDir) -> Vec<PathBuf> {
    let entries = files::list(pins.root()).unwrap_or_default().into_iter();
    entries
        .filter(|(name, _)| PinDir::is_versioned(name))
        .map(|(_, path)| path)
        .collect()
}

fn switches(pins: &PinDir) -> Vec<SweptAt> {
    (versioned_directories(pins).iter())
        .flat_map(|path| SweptAt::open(path))
        .collect()
}

/// Returns how many releases' programs it reached.
fn stop_each(pins: &PinDir) -> Result<usize> {
    let mut switches = switches(pins);
    (switches.iter_mut()).try_for_each(stack_flows::stop_fast_path)?;
    Ok(switches.len())
}

/// Leaves conntrack all that the kernel path needs to carry the programs' flows.
pub fn give_back_flows(pins: &PinDir) {
    service_flows::give_back(pins);
    policy::flows::give_back(pins);
}

fn detach_all(pins: &PinDir) -> Result<usize> {
    give_back_flows(pins);
    let mut hooks = Hook::pinned(pins).unwrap_or_default();
    hooks.sort_by_key(|hook| hook.role.removal_order());
    hooks.iter().try_for_each(|hook| hook.detach(pins))?;
    Ok(hooks.len())
}

/// Takes the programs and maps away without losing a packet. Returns the number of hooks.
pub fn remove(pins: &PinDir) -> Result<usize> {
    stop_each(pins)?;
    let hooks = detach_all(pins)?;
    for directory in versioned_directories(pins) {
        unpin_programs(&directory)?;
        files::remove(&directory)?;
    }
    Ok(hooks)
}

/// Readers take a program for the sign that its maps are there.
pub fn unpin_programs(tables: &Path) -> Result<()> {
    (Role::TC.iter()).try_for_each(|role| files::remove(&tables.join(role.program())))
}
