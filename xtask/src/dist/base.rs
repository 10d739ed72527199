//! The image's files that come from Debian: iptables, and the C library that it needs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::arch::Arch;
use super::debian::{self, SUITE};
use super::rootfs::RootFs;
use crate::process;

/// netbase has /etc/protocols, and base-files the licences that copyright notices refer to. Only
/// prebuilt binaries need libgcc.
const PACKAGES: &str = "base-files,iptables,libgcc-s1,netbase";
/// The rest is manuals, apt's state, and the building machine's host name and resolver.
const KEPT: [&str; 8] = [
    "etc/os-release",
    "etc/protocols",
    "lib",
    "lib64",
    "usr/lib",
    "usr/sbin",
    "usr/share/common-licenses",
    debian::RECORDS,
];

/// The directory of those files, from the cache if they are there.
pub fn fetch(arch: Arch) -> Result<PathBuf> {
    debian::cached(&format!("{arch},{PACKAGES}"), |directory| {
        let whole = directory.with_added_extension("whole");
        debian::extract(arch, PACKAGES, None, &whole)?;
        keep_needed(arch, &whole, directory)?;
        Ok(fs::remove_dir_all(whole)?)
    })
}

fn keep_needed(arch: Arch, whole: &Path, kept: &Path) -> Result<()> {
    // 8 MB of character sets.
    fs::remove_dir_all(whole.join(format!("usr/lib/{}-linux-gnu/gconv", arch.machine())))?;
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
pub fn ensure_starts(root: &RootFs, arch: Arch, program: &str) -> Result<()> {
    let libraries = (root.path()).join(format!("lib/{}-linux-gnu", arch.machine()));
    let loader = (fs::read_dir(&libraries)?.flatten())
        .find(|file| file.file_name().to_string_lossy().starts_with("ld-linux"))
        .context("the image has no dynamic loader")?;
    let mut start = Command::new(loader.path());
    start.arg("--library-path").arg(libraries);
    start.arg(root.path().join(program)).arg("--help");
    process::run(start.stdout(Stdio::null())).with_context(|| {
        format!(
            "{program} does not start with Debian {SUITE}'s C library. Unset OVERLAY_BIN_DIR, \
             and `cargo xtask dist` builds one that needs none"
        )
    })
}
