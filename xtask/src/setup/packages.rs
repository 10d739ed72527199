//! Installs from the system's packages and from conda-forge.

use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result};

use crate::{process, tools};

pub fn has_apt() -> bool {
    tools::find_program("apt-get").is_some()
}

pub fn apt_install(packages: &[&str]) -> Result<()> {
    static UPDATE: Once = Once::new();
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    let prefix = process::root_prefix(
        &format!("`apt-get install {list}`"),
        &[("DEBIAN_FRONTEND", "noninteractive".as_ref())],
    )?;
    let apt_get = |verb| {
        let mut command = process::prefixed(&prefix, "apt-get");
        // Standard output is kept for results, such as the benchmark's JSON.
        command.args([verb, "-qq", "--yes"]).stdout(io::stderr());
        command
    };
    eprintln!("setup: installing with apt: {list}");
    UPDATE.call_once(|| {
        // One broken source fails the update, though the others may have all that we need.
        if let Err(error) = process::run(&mut apt_get("update")) {
            eprintln!("setup: going on with the package lists at hand: {error}");
        }
    });
    process::run(
        apt_get("install")
            .arg("--no-install-recommends")
            .args(packages),
    )
    .with_context(|| format!("cannot install {list}"))
}

pub fn conda_install(prefix: &Path, packages: &[&str], options: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    let micromamba = tools::find_program("micromamba").with_context(|| {
        format!(
            "micromamba is needed to fetch {list} from conda-forge. Put it on PATH (it is one \
             file: see \"Micromamba Installation\" in mamba's documentation), or install those \
             packages another way, then try again"
        )
    })?;
    eprintln!(
        "setup: installing from conda-forge into {}: {list}",
        prefix.display()
    );
    let exists = prefix.join("conda-meta").is_dir();
    let mut command = Command::new(micromamba);
    command
        .arg(if exists { "install" } else { "create" })
        .args([
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
        ])
        .arg("--root-prefix")
        .arg(tools::cache_dir().join("mamba"))
        .arg("--prefix")
        .arg(prefix)
        .args(options)
        .args(packages)
        .stdout(io::stderr());
    process::run(&mut command).with_context(|| format!("cannot install {list}"))
}
