//! Anonymous network, mount and UTS namespaces, and ways to work inside them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::sethostname;
use serde_json::Value;

use crate::brief::Brief;
use crate::tools;

/// Tests and WireGuard bind these. An earlier socket that was given one would still hold it.
const CHOSEN_PORTS: &str = "40000-40015,41000-41015,42000-42015,43000-43015,44000-44015,\
                            45000-45015,51820-51821";

/// A machine of the lab: its own network stack, host name, `/sys` and `/run`.
///
/// Clones share it. It ends when the last clone, socket and process in it has gone.
#[derive(Clone)]
pub struct Namespace(Arc<Handles>);

struct Handles {
    name: String,
    net: File,
    mount: File,
    uts: File,
}

impl Handles {
    fn enter(&self) -> nix::Result<()> {
        setns(&self.net, CloneFlags::CLONE_NEWNET)?;
        setns(&self.uts, CloneFlags::CLONE_NEWUTS)?;
        setns(&self.mount, CloneFlags::CLONE_NEWNS)
    }
}

impl Namespace {
    /// A namespace with nothing but a loopback device, which is up.
    pub fn new(name: &str) -> Self {
        let handles = on_own_thread(|| unshare_thread(name))
            .unwrap_or_else(|error| panic!("cannot make the namespace {name}: {error:#}"));
        let namespace = Self(Arc::new(handles));
        namespace.sh("ip link set lo up");
        namespace.set_net_sysctl("ipv4/ip_local_reserved_ports", CHOSEN_PORTS);
        namespace
    }

    /// This machine's files with another network stack, such as that of a container.
    pub fn with_network(&self, name: &str, net: File) -> Self {
        let share = |handle: &File| handle.try_clone().expect("a second handle on a namespace");
        Self(Arc::new(Handles {
            name: name.to_owned(),
            net,
            mount: share(&self.0.mount),
            uts: share(&self.0.uts),
        }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Runs `work` inside. Sockets that it opens stay there, whichever thread uses them later.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            // A thread that shares its root directory with others cannot change mount namespace.
            unshare(CloneFlags::CLONE_FS)
                .and_then(|()| self.0.enter())
                .unwrap_or_else(|error| panic!("cannot enter {}: {error}", self.name()));
            work()
        })
    }

    /// A command that runs inside, with a clean environment. It is killed when the thread that
    /// spawns it ends, so hand one that must run for longer to [`crate::Daemon`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", tools::search_path())
            .env("HOME", "/run");
        let handles = Arc::clone(&self.0);
        let prepare = move || {
            handles.enter()?;
            Ok(set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: the closure makes only system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        command
    }

    /// Runs a shell script, which stops at its first failing line, and returns what it printed.
    pub fn try_sh(&self, script: &str) -> Result<String> {
        (Brief::new(self, "sh").args(["-ec", script]).stdout(""))
            .with_context(|| format!("on {}: `{script}`", self.name()))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(output) => output,
            Err(error) => panic!("{error:#}"),
        }
    }

    /// Runs a script that prints JSON, such as `ip -j route`.
    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        let output = self.sh(script);
        serde_json::from_str(&output)
            .unwrap_or_else(|error| panic!("`{script}` printed no JSON ({error}): {output}"))
    }

    /// Sets a sysctl of this network stack, named by its path under `/proc/sys/net`.
    pub fn set_net_sysctl(&self, key: &str, value: &str) {
        self.run(|| fs::write(Path::new("/proc/sys/net").join(key), value))
            .unwrap_or_else(|error| panic!("cannot set {key} on {}: {error}", self.name()));
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let path = path.as_ref();
        self.run(|| fs::read_to_string(path))
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        self.run(|| path.exists())
    }

    /// The names in a directory, sorted.
    pub fn list(&self, directory: impl AsRef<Path>) -> io::Result<Vec<String>> {
        let directory = directory.as_ref();
        self.run(|| {
            let mut names = fs::read_dir(directory)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect::<io::Result<Vec<_>>>()?;
            names.sort();
            Ok(names)
        })
    }

    /// Replaces a file atomically, making its directories. Only `/run` is the namespace's own,
    /// and on a node also `/etc`, `/opt` and `/var/lib`.
    pub fn write(&self, path: impl AsRef<Path>, contents: &str) {
        let path = path.as_ref();
        self.run(|| {
            let directory = path.parent().unwrap_or(path);
            fs::create_dir_all(directory)?;
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(contents.as_bytes())?;
            file.persist(path).map(drop).map_err(io::Error::from)
        })
        .unwrap_or_else(|error| panic!("cannot write {path:?} on {}: {error}", self.name()));
    }

    /// Names the network namespace to `ip link ... netns` and to `mount --bind`.
    pub fn net_path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.net.as_raw_fd()).into()
    }
}

pub(crate) fn cannot_start(command: &Command) -> String {
    let program = command.get_program().display();
    format!("cannot start {program} (`cargo xtask setup` installs the lab's tools)")
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}

fn unshare_thread(name: &str) -> Result<Handles> {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS)
        .context("the lab needs root, which `cargo xtask` gets through sudo")?;
    // First, so that no later mount propagates to the machine.
    change_mount(None, "/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    sethostname(name)?;
    mount_new("sysfs", "/sys", "")?;
    mount_new("tmpfs", "/run", "mode=755")?;
    // Only the network's sysctls are ours. The rest belong to the machine, and become read-only.
    for directory in ["/proc/sys", "/proc/sys/net"] {
        change_mount(Some(directory), directory, MsFlags::MS_BIND)?;
    }
    let read_only = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    change_mount(None, "/proc/sys", read_only)?;
    let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
    Ok(Handles {
        name: name.to_owned(),
        net: open("net")?,
        mount: open("mnt")?,
        uts: open("uts")?,
    })
}

/// Mounts a new file system in the calling thread's namespace.
pub(crate) fn mount_new(kind: &str, target: &str, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .with_context(|| format!("cannot mount {kind} on {target}"))
}

pub(crate) fn change_mount(source: Option<&str>, target: &str, flags: MsFlags) -> Result<()> {
    mount(source, target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot mount {target} with {flags:?}"))
}
