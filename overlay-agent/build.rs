//! Builds the eBPF object that the agent embeds.

use std::path::PathBuf;
use std::{env, fs, process};

#[path = "../overlay-ebpf/recipe.rs"]
mod recipe;

fn main() {
    let directory = |name| PathBuf::from(env::var_os(name).expect("cargo sets it"));
    let (workspace, out_dir) = (
        directory("CARGO_MANIFEST_DIR").join(".."),
        directory("OUT_DIR"),
    );
    for input in ["overlay-ebpf", "overlay-common"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    // The outer cargo holds the lock on its own target directory, so this build needs another.
    // `cargo xtask` names one, to share it between builds.
    let target_dir =
        env::var_os("OVERLAY_EBPF_TARGET_DIR").map_or_else(|| out_dir.join("ebpf"), PathBuf::from);
    let copied = recipe::build(&workspace, &target_dir).and_then(|object| {
        fs::copy(&object, out_dir.join("overlay.bpf.o"))
            .map_err(|error| format!("cannot copy {}: {error}", object.display()))
    });
    if let Err(message) = copied {
        eprintln!("error: {message}");
        process::exit(1);
    }
}
