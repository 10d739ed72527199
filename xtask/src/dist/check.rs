//! `cargo xtask dist --check`: runs a release's files in a virtual machine with no network device.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::arch::Arch;
use super::image::Image;
use super::rootfs::RootFs;
use super::{debian, node};
use crate::setup::{self, Need, guests};
use crate::{process, workspace};

const SERIES: &str = "6.12";
const PASSED: &str = "The release works.";
const TIME_LIMIT: &str = "20m";

pub fn run(image: &Image) -> Result<()> {
    let arch = image.arch;
    setup::ensure(&[Need::Busybox])?;
    let qemu = guests::ensure_qemu(arch)?;
    let system = debian::cached(&format!("{arch},guest-{SERIES}"), |to| fetch(arch, to))?;
    let scratch = RootFs::new(&workspace::target_dir().join("check"))?;
    let initramfs = scratch.path().join("initramfs");
    write_initramfs(image, &system, &initramfs)?;

    let (machine, console) = match arch {
        Arch::Amd64 => (["-machine", "pc", "-cpu", "qemu64"], "ttyS0"),
        // The first ARMv8, so that an instruction of a later one is found out.
        Arch::Arm64 => (["-machine", "virt", "-cpu", "cortex-a53"], "ttyAMA0"),
    };
    eprintln!("dist: starting Linux {SERIES} for {arch}");
    let mut guest = Command::new("timeout");
    guest
        .args(["--foreground", TIME_LIMIT])
        .arg(qemu)
        .args(machine)
        // The guest's clock counts its instructions, so a busy machine expires no deadline.
        .args([
            "-accel",
            "tcg",
            "-icount",
            "shift=0,sleep=off",
            "-m",
            "1536",
        ])
        .args(["-nodefaults", "-nic", "none", "-display", "none"])
        .args(["-no-reboot", "-serial", "stdio", "-append"])
        .arg(format!(
            "console={console} quiet panic=-1 norandmaps mitigations=off cryptomgr.notests"
        ))
        .arg("-kernel")
        .arg(system.join("vmlinuz"))
        .arg("-initrd")
        .arg(initramfs)
        .stderr(Stdio::inherit());
    let output = guest.output().context("cannot run QEMU")?;
    let console = String::from_utf8_lossy(&output.stdout).replace('\r', "");
    eprint!("{console}");
    ensure!(
        output.status.success() && console.contains(PASSED),
        "the {arch} build failed its check (QEMU: {}); the guest's console is above",
        output.status
    );
    Ok(fs::remove_dir_all(scratch.path())?)
}

/// Leaves a kernel, its modules and busybox in `directory`.
fn fetch(arch: Arch, directory: &Path) -> Result<()> {
    let whole = directory.with_added_extension("whole");
    let packages = format!("busybox-static,linux-image-{SERIES}-{arch}");
    debian::extract(arch, &packages, None, &whole)?;
    let files = workspace::file_names(&whole.join("boot"))?;
    let release = files.iter().find_map(|name| name.strip_prefix("vmlinuz-"));
    let release = release.context("the package has no kernel")?;
    guests::keep_kernel(&whole, release, directory)?;
    fs::rename(whole.join("bin/busybox"), directory.join("busybox"))?;
    Ok(fs::remove_dir_all(whole)?)
}

/// It has no C library outside /image, so only static programs run.
fn write_initramfs(image: &Image, system: &Path, archive: &Path) -> Result<()> {
    let root = RootFs::new(&archive.with_extension("root"))?;
    root.add_tree(&system.join("lib"), "lib")?;
    root.add(&system.join("busybox"), "busybox")?;
    let tarball = workspace::dist_dir().join(node::tarball_name(image.arch));
    RootFs::unpack(&tarball, &root.path().join("tarball"))?;
    RootFs::unpack(&image.layer(), &root.path().join("image"))?;
    let init = root.path().join("init");
    fs::write(&init, include_str!("check.sh"))?;
    fs::set_permissions(init, PermissionsExt::from_mode(0o755))?;
    let mut pack = Command::new(setup::find_program("busybox").context("busybox is missing")?);
    pack.args(["sh", "-c", "find . | cpio -o -H newc -R 0:0"]);
    process::run((pack.current_dir(root.path())).stdout(fs::File::create(archive)?))
}
