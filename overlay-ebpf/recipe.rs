//! How the eBPF object is built. `overlay-agent`'s build script and `cargo xtask` both include this
//! file, so that `cargo install` and `cargo xtask build-ebpf` cannot disagree.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "bpfel-unknown-none";

/// Builds the object under `target_dir` and returns its path.
pub fn build(workspace: &Path, target_dir: &Path) -> Result<PathBuf, String> {
    if let Some(tool) = missing_tool() {
        return Err(format!(
            "the eBPF programs need {tool}, which is not installed. \
             Install it with `cargo xtask setup`, in a checkout of overlay"
        ));
    }
    let status = cargo("rustc", workspace, target_dir)
        .args(["--crate-type", "cdylib"])
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(
            "the eBPF programs did not build; the compiler's message is above. If it is about \
             LLVM or bpf-linker, `cargo xtask setup` installs the matching versions"
                .to_owned(),
        );
    }
    Ok(target_dir.join(TARGET).join("ebpf/liboverlay_ebpf.so"))
}

/// `cargo <verb>` on the eBPF crate, for the BPF target.
pub fn cargo(verb: &str, workspace: &Path, target_dir: &Path) -> Command {
    let arch = env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_else(|_| env::consts::ARCH.to_owned());
    // A build that keeps its machine's paths out of the agent keeps them out of the BTF too.
    let outer = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let remappings = (outer.split('\x1f')).filter(|flag| flag.starts_with("--remap-path-prefix="));
    let own_flags = [
        &format!("--cfg=bpf_target_arch=\"{arch}\""),
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
        // Otherwise short moves and fills become calls that loop over bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
        "-Ctarget-cpu=v3",
    ];
    let rustflags = Vec::from_iter(own_flags.into_iter().chain(remappings));
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .current_dir(workspace)
        .args([verb, "--package", "overlay-ebpf", "--profile", "ebpf"])
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir)
        // `core` is not shipped for BPF, and building it is still an unstable cargo feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
        // Under `cargo clippy`, the outer run's wrapper would lint in place of building.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_INCREMENTAL");
    command
}

/// The first part of the eBPF toolchain that this machine lacks.
pub fn missing_tool() -> Option<&'static str> {
    let linker = Command::new("bpf-linker").arg("--version").output();
    if !linker.is_ok_and(|output| output.status.success()) {
        return Some("bpf-linker");
    }
    let has_source = standard_library_source().is_some_and(|path| path.join("core").is_dir());
    (!has_source).then_some("the standard library's source (rust-src)")
}

/// Where rustup puts the `rust-src` component.
pub fn standard_library_source() -> Option<PathBuf> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = Command::new(rustc).args(["--print", "sysroot"]).output();
    let sysroot = String::from_utf8(output.ok()?.stdout).ok()?;
    Some(Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library"))
}
