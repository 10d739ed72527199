//! Builds static binaries for either processor. Of the building machine, they depend only on the
//! version of Rust.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::arch::Arch;
use super::debian::{self, Package};
use crate::build::PACKAGES;
use crate::setup::compilers;
use crate::{process, recipe, workspace};

/// glibc and not musl, whose allocator is slow, and has none of the settings that the agent uses.
const LIBRARIES: [&str; 2] = ["libc6-dev", "libgcc-12-dev"];

/// Returns the binaries' directory, and the C libraries that are in them.
pub fn build(arch: Arch) -> Result<(PathBuf, Vec<Package>)> {
    compilers::ensure()?;
    let packages = LIBRARIES.join(",");
    let sysroot = debian::cached(&format!("{arch},{packages}"), |directory| {
        debian::extract(arch, &packages, None, directory)
    })?;
    let libraries = LIBRARIES.map(|name| debian::package(&sysroot, name));
    let libraries: Vec<_> = libraries.into_iter().collect::<Result<_>>()?;

    let (triple, target_dir) = (arch.triple(), workspace::target_dir().join("static"));
    let c_flags = [
        format!("--target={triple}"),
        format!("--sysroot={}", sysroot.display()),
    ];
    let nss = target_dir.join(format!("nss-{arch}.o"));
    fs::create_dir_all(&target_dir)?;
    let mut clang = Command::new(compilers::llvm("clang"));
    clang.args(&c_flags).args(["-O2", "-fPIC", "-c", "-o"]);
    process::run((clang.arg(&nss)).arg(workspace::root().join("xtask/src/dist/nss.c")))?;

    let mut flags = vec![
        "-Ctarget-feature=+crt-static".to_owned(),
        format!("-Clinker={}", compilers::llvm("clang").display()),
        format!("-Clink-arg=--ld-path={}", compilers::linker().display()),
        format!("-Clink-arg={}", nss.display()),
    ];
    flags.extend(c_flags.iter().map(|flag| format!("-Clink-arg={flag}")));
    // Only so that cargo builds again after a security update.
    let versions = libraries.iter().map(|library| &library.version);
    flags.extend(versions.map(|version| format!("--cfg=linked={version:?}")));
    flags.extend(path_remappings(&target_dir)?);

    let mut cargo = workspace::cargo("build");
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.contains("CFLAGS") || text.starts_with("CARGO_PROFILE_") {
            cargo.env_remove(name);
        }
    }
    cargo
        .args(["--locked", "--release", "--bins", "--target", &triple])
        .args(PACKAGES.map(|name| format!("--package={name}")))
        // The eBPF programs need the standard library's source anyway, so no target is installed.
        .arg("-Zbuild-std")
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("--target-dir")
        .arg(&target_dir)
        .env("OVERLAY_EBPF_TARGET_DIR", target_dir.join("ebpf"))
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env(format!("CC_{triple}"), compilers::llvm("clang"))
        .env(format!("AR_{triple}"), compilers::llvm("llvm-ar"))
        .env("CC_SHELL_ESCAPED_FLAGS", "1")
        .env(format!("CFLAGS_{triple}"), shell_words(&c_flags));
    process::run(&mut cargo).with_context(|| format!("cannot build for {arch}"))?;
    Ok((target_dir.join(triple).join("release"), libraries))
}

fn shell_words(words: &[String]) -> String {
    let quoted = (words.iter()).map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    Vec::from_iter(quoted).join(" ")
}

/// Panic messages and BTF hold the paths of source files. The last rule that matches applies.
fn path_remappings(target_dir: &Path) -> Result<Vec<String>> {
    let cargo_home = (env::var_os("CARGO_HOME").map(PathBuf::from))
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's directory; set CARGO_HOME")?;
    let library = recipe::standard_library_source().context("cannot run rustc")?;
    let mut places = vec![
        (workspace::root().to_owned(), "."),
        (target_dir.to_owned(), "target"),
        (library, "library"),
    ];
    // Each mirror of crates.io has a directory of its own.
    let registries = cargo_home.join("registry/src");
    let names = workspace::file_names(&registries).unwrap_or_default();
    places.extend(names.iter().map(|name| (registries.join(name), "crates")));
    let flags =
        (places.iter()).map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    Ok(flags.collect())
}
