//! QEMU and Debian's kernels, unpacked into the cache. Installing them would add boot entries, and
//! could replace the machine's own QEMU packages.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use super::{find_program, packages, unpacked_programs};
use crate::{process, tools};

const QEMU: &str = "qemu-system-x86_64";

/// Each series, with the package of Debian 12 that depends on its newest build.
const KERNELS: [(&str, &str); 2] = [
    ("6.1", "linux-image-amd64"),
    ("6.12", "linux-image-6.12-amd64"),
];

/// The modules that a guest may load, as paths that they begin with. The rest drive hardware.
const MODULES: [&str; 16] = [
    "arch/x86/crypto",
    "crypto",
    "drivers/net/bonding",
    "drivers/net/dummy.",
    "drivers/net/ifb.",
    "drivers/net/tun.",
    "drivers/net/veth.",
    "drivers/net/vxlan",
    "drivers/net/wireguard",
    "drivers/virtio",
    "fs/9p",
    "fs/fscache",
    "fs/netfs",
    "fs/overlayfs",
    "lib",
    "net",
];

/// Needs busybox.
pub fn ensure() -> Result<()> {
    let directory = tools::cache_dir().join("guests");
    // Side by side, since most of the time goes to decompressing.
    thread::scope(|scope| {
        let kernels = KERNELS.map(|(series, package)| {
            let target = directory.join(series);
            scope.spawn(move || match target.exists() {
                true => Ok(()),
                false => unpack_kernel(series, package, &target).with_context(|| {
                    format!("cannot fetch Linux {series}; docs/kernels.md says how to supply it")
                }),
            })
        });
        if find_program(QEMU).is_none() {
            unpack_qemu(&directory.join("qemu")).context("cannot fetch QEMU")?;
        }
        (kernels.into_iter()).try_for_each(|kernel| kernel.join().expect("no panic"))
    })
}

fn unpack_qemu(root: &Path) -> Result<()> {
    const PARTS: [&str; 4] = [
        "qemu-system-x86",
        "qemu-system-common",
        "qemu-system-data",
        "seabios",
    ];
    let plan = ask_apt(
        "apt-get",
        &["install", "--simulate", "--no-install-recommends", PARTS[0]],
    )?;
    let missing_libraries = (plan.lines())
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .filter(|package| package.starts_with("lib"));
    let wanted: Vec<_> = PARTS.into_iter().chain(missing_libraries).collect();
    packages::apt_extract(root, &wanted)?;

    let launcher = format!(
        r#"#!/bin/sh
root='{}'
export LD_LIBRARY_PATH="$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu"
export QEMU_MODULE_DIR="$root/usr/lib/x86_64-linux-gnu/qemu"
exec "$root/usr/bin/{QEMU}" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@"
"#,
        root.display()
    );
    let path = unpacked_programs().join(QEMU);
    fs::create_dir_all(unpacked_programs())?;
    fs::write(&path, launcher)?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o755))?)
}

/// Leaves `vmlinuz` and `lib/modules/<release>` in `target`.
fn unpack_kernel(series: &str, meta_package: &str, target: &Path) -> Result<()> {
    let dependencies = ask_apt("apt-cache", &["depends", meta_package])?;
    let package = (dependencies.split_whitespace())
        .find(|word| word.starts_with(&format!("linux-image-{series}.")))
        .with_context(|| format!("this machine's {meta_package} is of another series"))?;
    let release = package.trim_start_matches("linux-image-");
    let scratch = target.with_file_name(format!("{series}.partial"));
    packages::apt_extract(&scratch, &[package])?;

    let (kept, modules) = (scratch.join("kept"), format!("lib/modules/{release}"));
    let shipped = [scratch.join(&modules), scratch.join("usr").join(&modules)];
    let shipped = shipped.iter().find(|path| path.exists());
    let shipped = shipped.context("the package has no modules")?;
    let mut compressed = Vec::new();
    for file in files_under(shipped)? {
        let name = file.strip_prefix(shipped)?.to_string_lossy();
        let is_wanted = (name.strip_prefix("kernel/"))
            .is_none_or(|name| MODULES.iter().any(|start| name.starts_with(start)));
        if is_wanted {
            let destination = kept.join(&modules).join(&*name);
            fs::create_dir_all(destination.parent().unwrap_or(&kept))?;
            fs::rename(&file, &destination)?;
            compressed.extend(name.ends_with(".xz").then_some(destination));
        }
    }
    let busybox = find_program("busybox").context("busybox is missing")?;
    if !compressed.is_empty() {
        // Once here, since an emulated processor would take long over it at each boot.
        process::run(Command::new(&busybox).arg("unxz").args(compressed))?;
    }
    let mut depmod = Command::new(&busybox);
    process::run(depmod.args(["depmod", "-b"]).arg(&kept).arg(release))?;
    let image = scratch.join(format!("boot/vmlinuz-{release}"));
    fs::rename(image, kept.join("vmlinuz"))?;
    fs::rename(kept, target)?;
    Ok(fs::remove_dir_all(scratch)?)
}

fn ask_apt(program: &str, arguments: &[&str]) -> Result<String> {
    ensure!(
        packages::has_apt() && env::consts::ARCH == "x86_64",
        "it comes from Debian's packages for x86-64"
    );
    packages::update_package_lists();
    process::output(Command::new(program).env("LC_ALL", "C").args(arguments))
        .with_context(|| format!("`{program} {}` failed", arguments.join(" ")))
}

fn files_under(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?);
        } else {
            files.push(entry.path());
        }
    }
    Ok(files)
}
