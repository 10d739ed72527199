//! A target directory for building another version of the product.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{process, workspace};

/// Starts with the checkout's built dependencies, and is removed when dropped. Sharing the
/// checkout's directory would be quicker still, but there cargo takes the other version's crates
/// and the checkout's own for each other.
pub struct ScratchTarget(PathBuf);

impl ScratchTarget {
    /// `built` is the subdirectory of the checkout's target directory to start from.
    pub fn new(name: &str, built: &str) -> Result<Self> {
        let scratch = Self(workspace::target_dir().join("scratch").join(name));
        workspace::empty_directory(scratch.path())?;
        let mut pack = Command::new("tar")
            // This format keeps the exact times that cargo compares.
            .args(["--create", "--format=posix", "--ignore-failed-read"])
            .args(["--exclude=*overlay[-_]*", "--exclude=incremental"])
            .args([built, "ebpf"])
            .current_dir(workspace::target_dir())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run tar")?;
        let archive = pack.stdout.take().context("tar has no output")?;
        let mut unpack = Command::new("tar");
        unpack.arg("--extract").current_dir(scratch.path());
        process::run(unpack.stdin(archive))?;
        // 1 says that a directory changed meanwhile, as when cargo starts another suite.
        let is_copied = matches!(pack.wait()?.code(), Some(0 | 1));
        ensure!(is_copied, "cannot copy the built dependencies");
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn cargo(&self, verb: &str) -> Command {
        let mut command = workspace::cargo(verb);
        command
            .arg("--locked")
            .env("CARGO_TARGET_DIR", &self.0)
            .env("OVERLAY_EBPF_TARGET_DIR", self.0.join("ebpf"))
            // Nothing here is built twice.
            .env("CARGO_INCREMENTAL", "0");
        command
    }
}

impl Drop for ScratchTarget {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
