//! Installs from the system's packages and from conda-forge.

use std::path::Path;
use std::process::Command;
use std::sync::Once;
use std::{fs, io};

use anyhow::{Context, Result};

use crate::{process, tools};

pub fn has_apt() -> bool {
    tools::find_program("apt-get").is_some()
}

pub fn apt_install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    let mut install = apt_get_as_root("install", &format!("`apt-get install {list}`"))?;
    eprintln!("setup: installing with apt: {list}");
    update_package_lists();
    process::run(install.arg("--no-install-recommends").args(packages))
        .with_context(|| format!("cannot install {list}"))
}

/// Puts the packages' programs in `directory`, and runs none of their scripts.
pub fn apt_unpack(directory: &Path, packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let scratch = directory.with_extension("partial");
    apt_extract(&scratch, packages)?;
    fs::create_dir_all(directory)?;
    for programs in ["bin", "usr/bin"]
        .iter()
        .flat_map(|bin| fs::read_dir(scratch.join(bin)))
    {
        for program in programs {
            let program = program?;
            fs::rename(program.path(), directory.join(program.file_name()))?;
        }
    }
    Ok(fs::remove_dir_all(scratch)?)
}

/// Makes `root` hold the packages' files and nothing else.
pub fn apt_extract(root: &Path, packages: &[&str]) -> Result<()> {
    let list = packages.join(" ");
    eprintln!("setup: unpacking into {}: {list}", root.display());
    update_package_lists();
    // An interrupted run may have left one.
    let _ = fs::remove_dir_all(root);
    fs::create_dir_all(root)?;
    let mut download = Command::new("apt-get");
    download
        .args(["download", "-qq"])
        .args(packages)
        .current_dir(root)
        .stdout(io::stderr());
    process::run(&mut download).with_context(|| format!("cannot download {list}"))?;
    for archive in fs::read_dir(root)?.collect::<io::Result<Vec<_>>>()? {
        let archive = archive.path();
        process::run(Command::new("dpkg").arg("-x").arg(&archive).arg(root))?;
        fs::remove_file(archive)?;
    }
    Ok(())
}

pub fn update_package_lists() {
    static UPDATE: Once = Once::new();
    UPDATE.call_once(|| {
        let update = apt_get_as_root("update", "`apt-get update`");
        // One broken source fails the update, though the others may have all that we need.
        if let Err(error) = update.and_then(|mut command| process::run(&mut command)) {
            eprintln!("setup: going on with the package lists at hand: {error}");
        }
    });
}

fn apt_get_as_root(verb: &str, purpose: &str) -> Result<Command> {
    let prefix = process::root_prefix(purpose, &[("DEBIAN_FRONTEND", "noninteractive".as_ref())])?;
    let mut command = process::prefixed(&prefix, "apt-get");
    // Standard output is kept for results, such as the benchmark's JSON.
    command.args([verb, "-qq", "--yes"]).stdout(io::stderr());
    Ok(command)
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
