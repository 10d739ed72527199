//! The checkout's directories, and how cargo and the lab are run in it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{process, released, setup, tools};

pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().expect("xtask is inside the workspace")
}

pub fn target_dir() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR")
        .and_then(|directory| std::path::absolute(directory).ok())
        .unwrap_or_else(|| root().join("target"))
}

/// How the host's code is compiled. The eBPF object is the same in both.
#[derive(Clone, Copy)]
pub enum Profile {
    /// What is shipped and measured.
    Release,
    /// For tests: it is linted, checks for overflow, and compiles several times as fast.
    Debug,
}

impl Profile {
    /// Of its directory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::Debug => "debug",
        }
    }

    pub fn directory(self) -> PathBuf {
        target_dir().join(self.name())
    }

    pub fn flag(self) -> &'static str {
        match self {
            Self::Release => "--profile=release",
            Self::Debug => "--profile=dev",
        }
    }
}

pub fn dist_dir() -> PathBuf {
    target_dir().join("dist")
}

pub fn fixtures_dir() -> PathBuf {
    target_dir().join("fixtures")
}

pub fn ebpf_target_dir() -> PathBuf {
    target_dir().join("ebpf")
}

pub fn empty_directory(directory: &Path) -> Result<()> {
    let name = directory.display();
    if directory.exists() {
        fs::remove_dir_all(directory).with_context(|| format!("cannot remove {name}"))?;
    }
    fs::create_dir_all(directory).with_context(|| format!("cannot make {name}"))
}

/// In order.
pub fn file_names(directory: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(directory);
    let mut names = Vec::new();
    for entry in entries.with_context(|| format!("cannot list {}", directory.display()))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// Has `fill` make a directory of the cache, unless it exists. It appears whole or not at all, and
/// other checkouts wait for it.
pub fn make_once(directory: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    fs::create_dir_all(directory.parent().unwrap_or(directory))?;
    let lock = fs::File::create(directory.with_added_extension("lock"))?;
    lock.lock()?;
    if !directory.exists() {
        let partial = directory.with_added_extension("partial");
        empty_directory(&partial)?;
        fill(&partial)?;
        fs::rename(partial, directory)?;
    }
    Ok(())
}

pub fn cargo(verb: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .current_dir(root())
        .arg(verb)
        .env("OVERLAY_EBPF_TARGET_DIR", ebpf_target_dir());
    // `cargo run` describes xtask in these. Some build scripts watch them, and would run again
    // whenever a plain cargo and this one take turns.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// `cargo <verb>` on every crate that runs on the host. Always naming the same crates and profile
/// gives dependencies the same features, so that they compile once.
pub fn cargo_on_host_crates(verb: &str, profile: Profile) -> Command {
    let mut command = cargo_in_profile(verb, profile);
    command.args(["--workspace", "--exclude", "overlay-ebpf"]);
    command
}

pub fn cargo_in_profile(verb: &str, profile: Profile) -> Command {
    let mut command = cargo(verb);
    command
        .arg(profile.flag())
        .arg("--target-dir")
        .arg(target_dir());
    if matches!(profile, Profile::Debug) {
        // clippy compiles our crates, with warnings denied. `cargo clippy` would go through every
        // dependency a second time.
        command
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            .env("CLIPPY_ARGS", "-Dwarnings");
    }
    command
}

/// The words that run a program of the lab as root, with our tools and binaries in reach.
pub fn lab_prefix(profile: Profile) -> Result<Vec<String>> {
    let (mut path, cache, binaries) = (
        tools::search_path(),
        tools::cache_dir(),
        profile.directory(),
    );
    path.push(":");
    path.push(setup::unpacked_programs());
    let (dist, fixtures, released) = (dist_dir(), fixtures_dir(), released::binaries(profile));
    let mut variables = vec![
        ("PATH", path.as_os_str()),
        ("OVERLAY_CACHE_DIR", cache.as_os_str()),
        ("OVERLAY_BIN_DIR", binaries.as_os_str()),
        ("OVERLAY_RELEASED_DIR", released.as_os_str()),
        ("OVERLAY_DIST_DIR", dist.as_os_str()),
        ("OVERLAY_FIXTURES_DIR", fixtures.as_os_str()),
    ];
    let inherited = ["RUST_LOG", "RUST_BACKTRACE"].map(|name| (name, env::var_os(name)));
    for (name, value) in &inherited {
        variables.extend(value.as_deref().map(|value| (*name, value)));
    }
    process::root_prefix("Making network namespaces", &variables)
}
