//! Gathers an image's or an archive's files in a directory.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{process, setup, workspace};

pub struct RootFs(PathBuf);

impl RootFs {
    /// Empties `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        workspace::empty_directory(directory)?;
        Ok(Self(directory.to_owned()))
    }

    /// Makes `directory` hold the archive's files and nothing else.
    pub fn unpack(archive: &Path, directory: &Path) -> Result<Self> {
        let root = Self::new(directory)?;
        let mut tar = Command::new("tar");
        tar.args(["--force-local", "-xf"]).arg(archive);
        process::run(tar.arg("--directory").arg(directory))?;
        Ok(root)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn add(&self, source: &Path, target: &str) -> Result<()> {
        fs::copy(source, self.make_room(target)?)
            .with_context(|| format!("cannot copy {}", source.display()))?;
        Ok(())
    }

    /// Copies a program without its symbols.
    pub fn add_stripped(&self, source: &Path, target: &str) -> Result<()> {
        let mut strip = setup::objcopy()?;
        strip.arg("--strip-all").arg(source);
        process::run(strip.arg(self.make_room(target)?))
    }

    pub fn add_tree(&self, source: &Path, target: &str) -> Result<()> {
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(source.join("."));
        process::run(copy.arg(self.make_room(target)?))
    }

    pub fn link(&self, path: &str, destination: &str) -> Result<()> {
        symlink(destination, self.make_room(path)?)
            .with_context(|| format!("cannot make the link {path}"))
    }

    /// Packs what the directory holds, and removes it.
    pub fn into_tarball(self, archive: &Path) -> Result<()> {
        let members = workspace::file_names(&self.0)?;
        process::run(tar(&self.0, archive).arg("--gzip").args(members))?;
        Ok(fs::remove_dir_all(self.0)?)
    }

    fn make_room(&self, target: &str) -> Result<PathBuf> {
        let target = self.0.join(target);
        fs::create_dir_all(target.parent().unwrap_or(&self.0))?;
        Ok(target)
    }
}

/// Packs the members that the caller adds, with nothing of this machine's users, umask or clock.
pub fn tar(directory: &Path, archive: &Path) -> Command {
    let mut command = Command::new("tar");
    command
        .env_remove("TAR_OPTIONS")
        .env_remove("GZIP")
        .args(["--create", "--format=gnu", "--sort=name", "--mtime=@0"])
        .args(["--mode=u+w,go=rX,a-s", "--owner=0", "--group=0"])
        .args(["--numeric-owner", "--force-local", "--file"])
        .arg(archive)
        .arg("--directory")
        .arg(directory);
    command
}
