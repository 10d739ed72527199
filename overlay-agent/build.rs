//! Builds the eBPF object that the agent embeds.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use object::build::elf::{Builder, SectionData};

#[path = "../overlay-ebpf/recipe.rs"]
mod recipe;

fn main() {
    if env::var_os("CARGO_FEATURE_NODE").is_none() {
        return;
    }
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
        copy_without_dwarf(&object, &out_dir.join("overlay.bpf.o"))
            .map_err(|error| format!("cannot copy {}: {error}", object.display()))
    });
    if let Err(message) = copied {
        eprintln!("error: {message}");
        process::exit(1);
    }
}

/// The linker needs DWARF to make BTF, and leaves it in. It is most of the object, and aya would
/// parse its relocations at each start.
fn copy_without_dwarf(from: &Path, to: &Path) -> Result<(), Box<dyn Error>> {
    let (whole, mut stripped) = (fs::read(from)?, Vec::new());
    let mut object = Builder::read(&*whole)?;
    for section in &mut object.sections {
        section.delete = [&b".debug_"[..], b".rel.debug_"]
            .iter()
            .any(|prefix| section.name.starts_with(prefix));
    }
    // LLVM keeps the sections' names with the symbols', and this writer keeps them apart.
    let names = object.sections.add();
    (names.name, names.sh_type) = (".shstrtab".into(), object::elf::SHT_STRTAB);
    names.data = SectionData::SectionString;
    object.write(&mut stripped)?;
    Ok(fs::write(to, stripped)?)
}
