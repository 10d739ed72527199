//! Installs what stable Rust lacks for building eBPF, and the linters.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use super::packages;
use crate::{process, recipe, tools, workspace};

const BPF_LINKER_VERSION: &str = "0.13.0";
/// Each version reads the rustdoc JSON of only a few versions of Rust.
const SEMVER_CHECKS_VERSION: &str = "0.51.0";

pub fn ensure_ebpf_toolchain() -> Result<()> {
    let source = recipe::standard_library_source().context("cannot run rustc")?;
    if !source.join("core").is_dir() {
        install_rust_src(&source)?;
    }
    if process::output(Command::new("bpf-linker").arg("--version")).is_none() {
        install_bpf_linker()?;
    }
    if let Some(tool) = recipe::missing_tool() {
        bail!("{tool} was installed but cannot be found. Is cargo's `bin` directory on PATH?");
    }
    Ok(())
}

pub fn ensure_lints() -> Result<()> {
    for (verb, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if process::output(workspace::cargo(verb).arg("--version")).is_none() {
            add_component(component)?;
        }
    }
    Ok(())
}

fn semver_checks_root() -> PathBuf {
    tools::cache_dir().join(format!("cargo-semver-checks-{SEMVER_CHECKS_VERSION}"))
}

pub fn semver_checks() -> PathBuf {
    semver_checks_root().join("bin/cargo-semver-checks")
}

/// Neither Debian nor conda-forge has it.
pub fn ensure_semver_checks() -> Result<()> {
    if semver_checks().exists() {
        return Ok(());
    }
    let mut install = install_unoptimised("cargo-semver-checks", SEMVER_CHECKS_VERSION);
    process::run(install.arg("--root").arg(semver_checks_root()))
        .context("cannot install cargo-semver-checks")
}

/// For tools that would take far longer to optimise than they ever run.
fn install_unoptimised(name: &str, version: &str) -> Command {
    eprintln!("setup: installing with cargo: {name} {version}");
    let mut install = workspace::cargo("install");
    install
        .args([name, "--version", version, "--locked", "--force"])
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16");
    install
}

fn add_component(name: &str) -> Result<()> {
    eprintln!("setup: installing with rustup: {name}");
    process::run(Command::new("rustup").args(["component", "add", name]))
        .with_context(|| format!("cannot install the Rust component {name}"))
}

fn install_rust_src(library: &Path) -> Result<()> {
    let Err(error) = add_component("rust-src") else {
        return Ok(());
    };
    eprintln!("setup: {error:#}");
    let version = rustc_fact("release")?;
    let prefix = tools::cache_dir().join(format!("rust-src-{version}"));
    packages::conda_install(&prefix, &[&format!("rust-src={version}")], &["--no-deps"])?;
    // Cargo looks for the source in the sysroot only.
    eprintln!(
        "setup: copying the standard library's source to {}",
        library.display()
    );
    fs::create_dir_all(library).with_context(|| format!("cannot make {}", library.display()))?;
    let source = prefix.join("lib/rustlib/src/rust/library/.");
    process::run(Command::new("cp").arg("-R").arg(source).arg(library))
}

/// The linker reads rustc's bitcode, so it is built against the same major version of LLVM.
fn install_bpf_linker() -> Result<()> {
    let version = rustc_fact("LLVM version")?;
    let major = version.split('.').next().unwrap_or(&version);
    if packages::has_apt() && llvm_bin_dir(major).is_none_or(|bin| !has_dev_files(&bin)) {
        packages::apt_install(&[
            &format!("llvm-{major}-dev"),
            &format!("libpolly-{major}-dev"),
        ])?;
    }
    let llvm = llvm_bin_dir(major).with_context(|| {
        format!(
            "bpf-linker needs the development files of LLVM {major}. Install them and put their \
             llvm-config on PATH, or put a ready-made bpf-linker there"
        )
    })?;
    let search_path = tools::search_path();
    let path = env::join_paths([llvm].into_iter().chain(env::split_paths(&search_path)))?;
    let mut install = install_unoptimised("bpf-linker", BPF_LINKER_VERSION);
    install
        .args([
            "--no-default-features",
            "--features",
            &format!("llvm-{major}"),
        ])
        .env("PATH", path);
    process::run(&mut install).context("cannot install bpf-linker")
}

fn llvm_bin_dir(major: &str) -> Option<PathBuf> {
    [&format!("llvm-config-{major}"), "llvm-config"]
        .into_iter()
        .filter_map(|program| {
            process::output(Command::new(program).args(["--version", "--bindir"]))
        })
        .find_map(|output| {
            let (version, directory) = output.trim().split_once('\n')?;
            (version.split('.').next() == Some(major)).then(|| directory.into())
        })
}

/// Debian ships llvm-config apart from the libraries that it describes.
fn has_dev_files(llvm_bin_dir: &Path) -> bool {
    ["../lib/libLLVMCore.a", "../lib/libPolly.a"]
        .iter()
        .all(|library| llvm_bin_dir.join(library).exists())
}

/// The toolchain's own, which reads any processor's programs, unlike the machine's `strip`.
pub fn objcopy() -> Result<Command> {
    let sysroot = process::output(Command::new("rustc").arg("--print=sysroot"));
    let libraries = Path::new(sysroot.context("cannot run rustc")?.trim()).join("lib");
    let own = libraries.join(format!("rustlib/{}/bin/rust-objcopy", rustc_fact("host")?));
    let program = (own.exists().then_some(own))
        .or_else(|| tools::find_program("llvm-objcopy"))
        .context("this Rust has no rust-objcopy; use rustup's, or put llvm-objcopy on PATH")?;
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", libraries);
    Ok(command)
}

/// One line of `rustc -vV`.
pub fn rustc_fact(name: &str) -> Result<String> {
    let facts = process::output(Command::new("rustc").arg("-vV")).context("cannot run rustc")?;
    let value = facts
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value
        .with_context(|| format!("rustc does not tell its {name}"))?
        .to_owned())
}
