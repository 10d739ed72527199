//! QEMU and Debian's kernels, unpacked into the cache. Installing them would add boot entries, and
//! could replace the machine's own QEMU packages.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use super::{find_program, packages, unpacked_programs};
use crate::dist::arch::Arch;
use crate::{process, tools};

/// Each series, with the package of Debian 12 that depends on its newest build.
const KERNELS: [(&str, &str); 2] = [
    ("6.1", "linux-image-amd64"),
    ("6.12", "linux-image-6.12-amd64"),
];

/// The modules that a guest may load, as paths that they begin with. The rest drive hardware.
const MODULES: [&str; 19] = [
    "arch/arm64/crypto",
    "arch/x86/crypto",
    "crypto",
    "drivers/net/bonding",
    "drivers/net/dummy.",
    "drivers/net/ifb.",
    "drivers/net/net_failover.",
    "drivers/net/tun.",
    "drivers/net/veth.",
    "drivers/net/virtio_net.",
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
        ensure_qemu(Arch::Amd64)?;
        (kernels.into_iter()).try_for_each(|kernel| kernel.join().expect("no panic"))
    })
}

/// Returns the program that emulates `arch`.
pub fn ensure_qemu(arch: Arch) -> Result<PathBuf> {
    let program = format!("qemu-system-{}", arch.machine());
    let (directory, package) = match arch {
        Arch::Amd64 => ("guests/qemu", "qemu-system-x86"),
        Arch::Arm64 => ("guests/qemu-arm", "qemu-system-arm"),
    };
    match find_program(&program) {
        Some(path) => Ok(path),
        None => unpack_qemu(&program, package, &tools::cache_dir().join(directory))
            .with_context(|| format!("cannot fetch QEMU; put {program} on PATH")),
    }
}

fn unpack_qemu(program: &str, package: &str, root: &Path) -> Result<PathBuf> {
    let parts = [package, "qemu-system-common", "qemu-system-data", "seabios"];
    let plan = ask_apt(
        "apt-get",
        &["install", "--simulate", "--no-install-recommends", package],
    )?;
    let missing_libraries = (plan.lines())
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .filter(|package| package.starts_with("lib"));
    let wanted: Vec<_> = parts.into_iter().chain(missing_libraries).collect();
    packages::apt_extract(root, &wanted)?;

    let launcher = format!(
        r#"#!/bin/sh
root='{}'
export LD_LIBRARY_PATH="$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu"
export QEMU_MODULE_DIR="$root/usr/lib/x86_64-linux-gnu/qemu"
exec "$root/usr/bin/{program}" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@"
"#,
        root.display()
    );
    let path = unpacked_programs().join(program);
    fs::create_dir_all(unpacked_programs())?;
    fs::write(&path, launcher)?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    Ok(path)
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
    keep_kernel(&scratch, release, &scratch.join("kept"))?;
    fs::rename(scratch.join("kept"), target)?;
    Ok(fs::remove_dir_all(scratch)?)
}

/// Moves what a guest needs from an unpacked package into `kept`. Needs busybox.
pub fn keep_kernel(scratch: &Path, release: &str, kept: &Path) -> Result<()> {
    let modules = format!("lib/modules/{release}");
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
            fs::create_dir_all(destination.parent().unwrap_or(kept))?;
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
    process::run(depmod.args(["depmod", "-b"]).arg(kept).arg(release))?;
    let image = scratch.join(format!("boot/vmlinuz-{release}"));
    Ok(fs::rename(image, kept.join("vmlinuz"))?)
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

pub(super) fn files_under(directory: &Path) -> Result<Vec<PathBuf>> {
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
