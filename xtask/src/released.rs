//! The last release, built from git's history. Upgrades, the libraries' API and speed are checked
//! against it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::{PRODUCT, STATIC_PLUGIN};
use crate::scratch::ScratchTarget;
use crate::workspace::{self, Profile};
use crate::{process, tools};

/// Change it at each release.
pub const COMMIT: &str = "a7079cbc6a32a72981b585bb2df662e1764e0b6d";

/// Holds what was made from the release, which never changes.
pub fn cache() -> PathBuf {
    tools::cache_dir().join("released").join(COMMIT)
}

pub fn binaries(profile: Profile) -> PathBuf {
    cache().join(profile.name())
}

/// Fills [`binaries`], unless that was done. It is quickest once the checkout is built.
pub fn build(profile: Profile) -> Result<()> {
    workspace::make_once(&binaries(profile), |directory| {
        eprintln!("building the released commit, {COMMIT:.7}");
        let target = ScratchTarget::new(&format!("released-{}", profile.name()), profile.name())?;
        let source = unpack_source(&target)?;
        let cargo = |verb| {
            let mut command = target.cargo(verb);
            command.current_dir(&source).arg(profile.flag());
            command
        };
        let others = [
            "--package=overlay-agent",
            "--bin=overlay-agent",
            "--bin=overlayctl",
        ];
        process::run(cargo("build").args(others))?;
        process::run(cargo("rustc").args(STATIC_PLUGIN))?;
        for name in PRODUCT {
            let built = target.path().join(profile.name()).join(name);
            fs::copy(built, directory.join(name))?;
        }
        Ok(())
    })
    .context("cannot build the released commit")
}

/// Returns the root of the release's workspace, which goes with `target`.
pub fn unpack_source(target: &ScratchTarget) -> Result<PathBuf> {
    let (archive, source) = (
        target.path().join("source.tar"),
        target.path().join("source"),
    );
    export(COMMIT, &archive)?;
    fs::create_dir(&source)?;
    let mut unpack = Command::new("tar");
    process::run(unpack.arg("-xf").arg(archive).current_dir(&source))?;
    Ok(source)
}

fn export(commit: &str, archive: &Path) -> Result<()> {
    let mut git = Command::new("git");
    git.current_dir(workspace::root())
        .args(["archive", "--output"])
        .arg(archive);
    process::run(git.arg(commit)).with_context(|| {
        format!(
            "this checkout lacks the released commit {commit:.7}. In a shallow clone, run \
             `git fetch --unshallow`; in a copy without history, use `git clone` instead"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_that_the_history_lacks_is_named_with_the_fix() {
        let error = export(&"1".repeat(40), Path::new("/dev/null")).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("1111111.") && text.contains("git fetch --unshallow"));
    }
}
