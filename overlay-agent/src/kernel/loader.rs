//! Loads the embedded eBPF object, and pins its maps and programs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::{ProgramError, ProgramType, SchedClassifier, Xdp};
use aya::sys::is_program_supported;
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use overlay_common::{services, sweep};

use super::hooks::Role;
use super::{maps, policy_maps, service_maps};
use crate::kernel::files;
use crate::model::family::Family;
use crate::model::marks::Marks;
use crate::model::paths::PinDir;

static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/overlay.bpf.o"));

/// What loading needs from the kernel's BTF. Reading that takes more memory than 5,000 Nodes do, so
/// the agent does it before it lists them.
pub struct KernelTypes {
    loader: Option<EbpfLoader<'static>>,
    /// `BPF_F_ADJ_ROOM_DECAP_L4_UDP`, if the kernel has it. Without it a stripped packet keeps its
    /// tunnel GSO state, which matters only to a pod that forwards the packet.
    pub shrink_flags: u32,
}

impl KernelTypes {
    pub fn read() -> Self {
        const DECAP_L4_UDP: u32 = 1 << 10;
        const NAME: &[u8] = b"\0BPF_F_ADJ_ROOM_DECAP_L4_UDP\0";
        let loader = Some(loader_without_relocations());
        let types = fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
        let shrink_flags = memchr::memmem::find(&types, NAME).map_or(0, |_| DECAP_L4_UDP);
        Self {
            loader,
            shrink_flags,
        }
    }
}

/// aya reads the kernel's BTF whether or not it is wanted.
fn loader_without_relocations() -> EbpfLoader<'static> {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    loader
}

/// Programs that the verifier has accepted, bound to the pinned maps.
pub struct Loaded {
    pub object: Ebpf,
}

impl Loaded {
    /// Loads the TC programs. Maps that are already pinned keep their contents. Running programs
    /// are not touched, so a failure leaves them forwarding.
    pub fn new(types: &mut KernelTypes, pins: &PinDir, debug_log: bool) -> Result<Self> {
        Self::with_marks(types, pins, debug_log, Marks::default(), &Family::ALL, true)
    }

    /// `families` are those that pods have.
    pub(crate) fn with_marks(
        types: &mut KernelTypes,
        pins: &PinDir,
        debug_log: bool,
        marks: Marks,
        families: &[Family],
        has_policy: bool,
    ) -> Result<Self> {
        // Only kernels before 5.11 charge maps to this limit, and a host may refuse to raise it.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        ensure_bpffs(pins.root())?;
        ensure_programs_may_load()?;
        let has_debug_log = u8::from(debug_log);
        let marks = [marks.remap_port, marks.untranslated];
        let unused = Family::ALL
            .into_iter()
            .filter(|family| !families.contains(family));
        let unused = Vec::from_iter(unused.flat_map(service_maps::of_flows));
        let mut loader = types
            .loader
            .take()
            .unwrap_or_else(loader_without_relocations);
        loader.override_global("HAS_DEBUG_LOG", &has_debug_log, true);
        loader.override_global("MARKS", &marks, true);
        if !has_cmpxchg() {
            loader.override_global("HAS_CMPXCHG", &0_u8, true);
        }
        for name in &unused {
            loader.map_max_entries(name, 1);
        }
        let has_room = |&family: &Family| service_maps::has_room_for(pins, family);
        if !(service_maps::are_complete(pins) && families.iter().all(has_room)) {
            files::remove(&pins.services())?;
        }
        // A new family makes us load again only if its maps have no room.
        let has_pods = Family::ALL.map(|it| u8::from(families.contains(&it) || has_room(&it)));
        let has_policy = u8::from(has_policy);
        loader.override_global("HAS_PODS", &has_pods, true);
        loader.override_global("HAS_POLICY", &has_policy, true);
        if !policy_maps::are_complete(pins) {
            files::remove(&pins.policy())?;
        }
        for directory in [pins.tables(), pins.flows(), pins.services(), pins.policy()] {
            fs::create_dir_all(&directory)
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        let newer = maps::NEWER.map(|name| (name.into(), pins.tables().join(name)));
        let paths: Vec<_> = (maps::pinned(pins).chain(newer))
            .chain(service_maps::pinned(pins))
            .chain(policy_maps::pinned(pins))
            .collect();
        for (name, path) in &paths {
            loader.map_pin_path(name, path);
        }
        let object = loader.load(OBJECT).context("cannot create the maps")?;
        #[cfg(target_env = "gnu")]
        // SAFETY: it only gives back free memory, of which aya's parsing leaves megabytes.
        unsafe {
            libc::malloc_trim(0);
        }
        let mut loaded = Self { object };
        let names = Role::TC.map(Role::program);
        for name in names.into_iter().chain([sweep::PROGRAM, services::PROGRAM]) {
            let program: &mut SchedClassifier = loaded.program(name)?.try_into()?;
            program.load().map_err(|error| refused(name, error))?;
        }
        // First of all, since it marks the maps for Services as whole.
        loaded.pin_in(&pins.services(), services::PROGRAM)?;
        Ok(loaded)
    }

    /// Loads and pins the programs for devices without Ethernet headers.
    pub(crate) fn pin_for_ip_devices(&mut self, pins: &PinDir) -> Result<()> {
        for (_, name) in Role::ON_IP_DEVICES {
            let program: &mut SchedClassifier = self.program(name)?.try_into()?;
            program.load().map_err(|error| refused(name, error))?;
            self.pin_in(&pins.tables(), name)?;
        }
        Ok(())
    }

    pub fn load_xdp(&mut self) -> Result<()> {
        self.xdp()?
            .load()
            .map_err(|error| refused(Role::Xdp.program(), error))
    }

    pub fn classifier(&mut self, role: Role) -> Result<&mut SchedClassifier> {
        Ok(self.program(role.program())?.try_into()?)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.program(Role::Xdp.program())?.try_into()?)
    }

    /// Makes a loaded program the one that the agent and the plugin attach from now on.
    pub fn pin(&mut self, role: Role, pins: &PinDir) -> Result<()> {
        // It removes what this role's program records, and the two must be of one build.
        if role == Role::Stack {
            self.pin_in(&pins.tables(), sweep::PROGRAM)?;
        }
        self.pin_in(&pins.tables(), role.program())
    }

    fn pin_in(&mut self, directory: &Path, name: &str) -> Result<()> {
        let (path, draft) = (directory.join(name), directory.join("draft"));
        files::remove(&draft)?;
        self.program(name)?.pin(&draft)?;
        fs::rename(&draft, &path).with_context(|| format!("cannot pin {}", path.display()))
    }

    fn program(&mut self, name: &str) -> Result<&mut aya::programs::Program> {
        let program = self.object.program_mut(name);
        program.with_context(|| format!("the eBPF object has no {name}"))
    }
}

/// Whether the kernel can compile an atomic compare-and-swap.
fn has_cmpxchg() -> bool {
    let is_old = |version| version < KernelVersion::new(5, 18, 0);
    !(cfg!(target_arch = "aarch64") && KernelVersion::current().is_ok_and(is_old))
}

/// Where they may not, aya's own probes fail, and it would blame whatever it tried next.
fn ensure_programs_may_load() -> Result<()> {
    let refusal = "the kernel loads no TC program";
    let is_supported = is_program_supported(ProgramType::SchedClassifier).context(refusal)?;
    ensure!(is_supported, Unsupported(refusal.into()));
    Ok(())
}

/// The verifier's log runs to thousands of lines, of which the last few give the cause.
fn refused(name: &str, error: ProgramError) -> anyhow::Error {
    let is_final = is_lasting(&error);
    let cause = match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            tracing::debug!("the verifier's log for {name}:\n{log}");
            let is_cause = |line: &&str| !line.starts_with("verification time");
            let lines: Vec<&str> = log.lines().take_while(is_cause).collect();
            let last = &lines[lines.len().saturating_sub(3)..];
            format!("{io_error} {}", last.join("; "))
        }
        other => other.to_string(),
    };
    let message = format!("the kernel refused {name}: {}", cause.trim());
    match is_final {
        true => Unsupported(message).into(),
        false => anyhow!(message),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unsupported(String);

/// Whether loading again is pointless, since the kernel lacks a feature or its verifier objects. A
/// lack of memory, of a right or of a mount can end while the agent runs.
pub(crate) fn is_unsupported(error: &anyhow::Error) -> bool {
    let is_from_aya = error.is::<aya::EbpfError>() || error.is::<ProgramError>();
    error.is::<Unsupported>() || is_from_aya && is_lasting(error.as_ref())
}

fn is_lasting(error: &(dyn std::error::Error + 'static)) -> bool {
    use libc::{E2BIG, EACCES, EINVAL, ENOSYS, EOPNOTSUPP};
    let mut numbers = anyhow::Chain::new(error)
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
    numbers.any(|number| [ENOSYS, EOPNOTSUPP, EINVAL, EACCES, E2BIG].contains(&number))
}

/// Mounts the BPF file system on its usual place, if the host has not.
pub fn ensure_bpffs(pin_root: &Path) -> Result<()> {
    const USUAL_MOUNT: &str = "/sys/fs/bpf";
    let is_bpffs = || {
        let nearest = pin_root.ancestors().find_map(|path| statfs(path).ok());
        nearest.is_some_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
    };
    if !is_bpffs() && pin_root.starts_with(USUAL_MOUNT) {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(
            Some("bpf"),
            USUAL_MOUNT,
            Some("bpf"),
            flags,
            Some("mode=0700"),
        )
        .with_context(|| format!("cannot run `mount -t bpf bpf {USUAL_MOUNT}`"))?;
        tracing::info!("mounted the BPF file system on {USUAL_MOUNT}");
    }
    let shown = pin_root.display();
    ensure!(
        is_bpffs(),
        "{shown} is not on a BPF file system; mount one there, or change --pin-dir"
    );
    Ok(())
}
