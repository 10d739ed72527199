//! The image's files that come from Debian: the C library and iptables. They are those of one
//! suite, whatever the building machine runs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};

use super::rootfs::RootFs;
use crate::{process, setup, tools, workspace};

const SUITE: &str = "bookworm";
/// netbase has /etc/protocols, and base-files the licences that copyright notices refer to.
const PACKAGES: &str = "base-files,iptables,libgcc-s1,netbase";
/// The rest is manuals, apt's state, and the building machine's host name and resolver.
const KEPT: [&str; 6] = [
    "etc/protocols",
    "lib",
    "lib64",
    "usr/lib",
    "usr/sbin",
    "usr/share/common-licenses",
];
/// An older copy is fetched again, for Debian's security updates.
const MAX_AGE: Duration = Duration::from_hours(7 * 24);

/// The directory of those files, from the cache if they are there.
pub fn fetch() -> Result<PathBuf> {
    let cached = tools::cache_dir().join(format!("image-base/{SUITE},{PACKAGES}"));
    let made = fs::metadata(&cached).and_then(|metadata| metadata.modified());
    if made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > MAX_AGE)) {
        fs::remove_dir_all(&cached)?;
    }
    workspace::make_once(&cached, |directory| {
        let whole = directory.with_added_extension("whole");
        workspace::empty_directory(&whole)?;
        extract(&whole).with_context(|| format!("cannot fetch Debian {SUITE}'s {PACKAGES}"))?;
        keep_needed(&whole, directory)?;
        Ok(fs::remove_dir_all(whole)?)
    })?;
    Ok(cached)
}

fn extract(directory: &Path) -> Result<()> {
    eprintln!("setup: unpacking with mmdebstrap: {PACKAGES}");
    // No package's script is run, so a user needs no chroot.
    let mode = match nix::unistd::geteuid().is_root() {
        true => "--mode=root",
        false => "--mode=chrootless",
    };
    let mut mmdebstrap = Command::new("mmdebstrap");
    mmdebstrap
        .env("PATH", tools::search_path())
        .args(["--variant=extract", mode, "--include", PACKAGES, SUITE])
        .arg(directory)
        .args(configured_sources())
        .stdout(io::stderr());
    process::run(&mut mmdebstrap)
}

/// This machine's own mirrors of the suite. With none, mmdebstrap uses Debian's.
fn configured_sources() -> Vec<String> {
    setup::update_package_lists();
    let suites = ["", "-updates", "-security"].map(|part| format!("Codename: {SUITE}{part}"));
    let sources = suites.iter().filter_map(|suite| {
        let mut apt = Command::new("apt-get");
        apt.args(["indextargets", "--format=deb $(REPO_URI) $(CODENAME) main"])
            .args(["Origin: Debian", "Component: main", suite]);
        Some(process::output(&mut apt)?.lines().next()?.to_owned())
    });
    sources.collect()
}

fn keep_needed(whole: &Path, kept: &Path) -> Result<()> {
    // 8 MB of character sets.
    fs::remove_dir_all(whole.join(format!("usr/lib/{}-linux-gnu/gconv", env::consts::ARCH)))?;
    let mut paths = KEPT.map(PathBuf::from).to_vec();
    for package in fs::read_dir(whole.join("usr/share/doc"))? {
        paths.push(package?.path().strip_prefix(whole)?.join("copyright"));
    }
    // Only some architectures have lib64.
    paths.retain(|path| whole.join(path).exists());
    let mut copy = Command::new("cp");
    copy.current_dir(whole).args(["-R", "--parents"]);
    process::run(copy.args(paths).arg(kept))
}

/// A program that was linked against a later C library than the suite's would fail on every node.
pub fn ensure_starts(root: &RootFs, program: &str) -> Result<()> {
    let libraries = (root.path()).join(format!("lib/{}-linux-gnu", env::consts::ARCH));
    let loader = (fs::read_dir(&libraries)?.flatten())
        .find(|file| file.file_name().to_string_lossy().starts_with("ld-linux"))
        .context("the image has no dynamic loader")?;
    let mut start = Command::new(loader.path());
    start.arg("--library-path").arg(libraries);
    start.arg(root.path().join(program)).arg("--help");
    process::run(start.stdout(std::process::Stdio::null())).with_context(|| {
        format!(
            "{program} does not start with Debian {SUITE}'s C library. Build on that release, \
             for example with deploy/Containerfile"
        )
    })
}
