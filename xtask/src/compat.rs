//! `cargo xtask compat`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::scratch::ScratchTarget;
use crate::setup::{self, Need};
use crate::{process, released, workspace};

const LIBRARIES: [&str; 2] = ["overlay-agent", "overlay-common"];
/// Its own target directory, since dependencies build differently with unstable features allowed.
const TARGET: &str = "compat";
/// Those that cargo-semver-checks itself would give.
const RUSTDOC_FLAGS: &str = "-Zunstable-options --output-format=json --cap-lints=allow \
                             --document-private-items --document-hidden-items";

/// cargo-semver-checks could describe both versions itself, but it would ignore the lock file, and
/// build the dependencies and the eBPF toolchain's `core` for each version.
pub fn run() -> Result<()> {
    setup::ensure(&[Need::EbpfToolchain, Need::SemverChecks])?;
    let target = workspace::target_dir().join(TARGET);
    let current = describe(workspace::cargo("doc"), &target)?;
    let baseline = describe_release()?;
    let mut failed = Vec::new();
    for library in LIBRARIES {
        let mut check = Command::new(setup::semver_checks());
        // With equal versions before 1.0, it would otherwise allow any change.
        check
            .args(["semver-checks", "--release-type=minor"])
            .arg("--baseline-rustdoc")
            .arg(baseline.join(file_name(library)))
            .arg("--current-rustdoc")
            .arg(current.join(file_name(library)));
        eprintln!("== {library}");
        if !check.status()?.success() {
            failed.push(library);
        }
    }
    ensure!(
        failed.is_empty(),
        "a program written against {:.7} may not build with {}; the reasons are above. Keep \
         each old item, as a re-export or a wrapper",
        released::COMMIT,
        failed.join(" and ")
    );
    Ok(())
}

/// Returns the directory that has each library's API as rustdoc's JSON.
fn describe(mut cargo_doc: Command, target: &Path) -> Result<PathBuf> {
    cargo_doc
        .args(["--lib", "--no-deps", "--all-features"])
        .args(LIBRARIES.map(|library| format!("--package={library}")))
        .arg("--target-dir")
        .arg(target)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", RUSTDOC_FLAGS);
    process::run(&mut cargo_doc).context("rustdoc cannot describe the libraries")?;
    Ok(target.join("doc"))
}

fn describe_release() -> Result<PathBuf> {
    // Both descriptions must be in one version of the format.
    let cached = released::cache().join(format!("api-{}", setup::rustc_fact("release")?));
    workspace::make_once(&cached, |directory| {
        let scratch = ScratchTarget::new("released-api", TARGET)?;
        let mut cargo_doc = scratch.cargo("doc");
        cargo_doc.current_dir(released::unpack_source(&scratch)?);
        let described = describe(cargo_doc, &scratch.path().join(TARGET))?;
        for name in LIBRARIES.map(file_name) {
            fs::copy(described.join(&name), directory.join(&name))?;
        }
        Ok(())
    })?;
    Ok(cached)
}

fn file_name(library: &str) -> String {
    format!("{}.json", library.replace('-', "_"))
}
