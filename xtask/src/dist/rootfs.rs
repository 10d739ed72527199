//! Gathers an image's files in a directory.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{process, workspace};

pub struct RootFs(PathBuf);

impl RootFs {
    /// Empties `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        workspace::empty_directory(directory)?;
        Ok(Self(directory.to_owned()))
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
        self.add(source, target)?;
        process::run(Command::new("strip").arg(self.0.join(target)))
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

    fn make_room(&self, target: &str) -> Result<PathBuf> {
        let target = self.0.join(target);
        fs::create_dir_all(target.parent().unwrap_or(&self.0))?;
        Ok(target)
    }
}
