//! `cargo xtask fixtures`: what the tests of installation start from. It is built here, as the user,
//! since tests run as root.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::dist::arch::Arch;
use crate::dist::image::{Image, Layer};
use crate::dist::node::{self, Binaries};
use crate::dist::rootfs::RootFs;
use crate::scratch::ScratchTarget;
use crate::setup::{self, Need};
use crate::workspace::{self, Profile};
use crate::{build, dist, process};

/// A later release, as far as its maps go: each layout has a higher version, and a map of each kind
/// has wider values. An edit names a file of overlay-common and the text that it follows.
const NEXT_RELEASE: [(&str, &str, Edit); 6] = [
    ("abi.rs", "TABLES_VERSION: u32 = ", Edit::Raise(1)),
    ("abi.rs", "FLOWS_VERSION: u32 = ", Edit::Raise(1)),
    ("tables.rs", "struct Route<A> {", Edit::Insert(NEW_FIELD)),
    (
        "flows.rs",
        "struct Dials<A = Ipv4> {",
        Edit::Insert(NEW_FIELD),
    ),
    ("flows.rs", "Dials = ", Edit::Raise(16)),
    ("flows.rs", "Dials<Ipv6> = ", Edit::Raise(16)),
];
const NEW_FIELD: &str = "pub added: [u64; 2],";

enum Edit {
    Insert(&'static str),
    Raise(u32),
}

impl Edit {
    fn apply(&self, text: &str, place: &str) -> Option<String> {
        let (before, after) = text.split_once(place)?;
        let after = match self {
            Self::Insert(addition) => format!("{addition}{after}"),
            Self::Raise(step) => {
                let (number, rest) = after.split_at(after.find(|c: char| !c.is_ascii_digit())?);
                format!("{}{rest}", number.parse::<u32>().ok()? + step)
            }
        };
        Some(format!("{before}{place}{after}"))
    }
}

pub fn run() -> Result<()> {
    setup::ensure(&[
        Need::EbpfToolchain,
        Need::Kubelets,
        Need::Packaging,
        Need::Helm,
    ])?;
    if let Some(binaries) = dist::prebuilt() {
        return prepare(&binaries);
    }
    build::product_and(&[], Profile::Release)?;
    prepare(&Profile::Release.directory())
}

pub fn prepare(binaries: &Path) -> Result<()> {
    let directory = workspace::fixtures_dir();
    let binaries = Binaries::prebuilt(binaries, Arch::host())?;
    let arch = binaries.arch;
    // Each half keeps about one core busy.
    thread::scope(|scope| {
        let next = scope.spawn(|| write_next_image(&directory));
        dist::package(&[binaries], &[])?;
        write_workload_image(&directory, arch)?;
        next.join().expect("no panic")
    })
}

fn write_workload_image(directory: &Path, arch: Arch) -> Result<()> {
    let workload = RootFs::new(&directory.join("workload"))?;
    // The machine's own busybox may need a C library.
    workload.add_tree(&dist::base::fetch(arch)?, "")?;
    let busybox = setup::find_program("busybox").context("busybox is missing")?;
    workload.add(&busybox, "usr/bin/busybox")?;
    for applet in ["hostname", "httpd", "sh", "sleep", "wget"] {
        workload.link(&format!("usr/bin/{applet}"), "busybox")?;
    }
    // With this command it is the runtime's pause image too.
    let image = Image::pack(&workload, arch, &["sleep", "3600"], Layer::Plain)?;
    image.save("workload:test", &directory.join("workload-image.tar"))
}

fn write_next_image(directory: &Path) -> Result<()> {
    let binaries = Binaries::prebuilt(&install_next_release(directory)?, None)?;
    let next = node::image_files(&binaries, &directory.join("next-rootfs"))?;
    let image = Image::pack(&next, binaries.arch, &["overlay-agent"], Layer::Plain)?;
    image.save("overlay:next", &directory.join("next-image.tar"))
}

/// Builds by `cargo install --git`, so that one build serves to test both that and upgrades.
fn install_next_release(directory: &Path) -> Result<PathBuf> {
    let source = directory.join("overlay-next");
    let commit = commit_next_release(&source)?;
    let root = directory.join("next");
    if fs::read_to_string(root.join(".crates.toml")).is_ok_and(|record| record.contains(&commit)) {
        return Ok(root.join("bin"));
    }
    let target = ScratchTarget::new("next", Profile::Debug.name())?;
    let mut install = target.cargo("install");
    install
        .args(["overlay-agent", "--debug", "--git"])
        .arg(format!("file://{}", source.display()))
        .arg("--root")
        .arg(&root);
    process::run(&mut install).context("cannot install the next release")?;
    Ok(root.join("bin"))
}

/// The same source gives the same commit, whose id this returns.
fn commit_next_release(directory: &Path) -> Result<String> {
    let copy = RootFs::new(directory)?;
    for product in ["overlay-agent", "overlay-common", "overlay-ebpf"] {
        copy.add_tree(&workspace::root().join(product), product)?;
    }
    // The lock file needs the other members, but a change to their code should cause no build.
    for member in ["kubectl-overlay", "tests", "xtask"] {
        fs::create_dir_all(directory.join(member).join("src"))?;
        fs::write(directory.join(member).join("src/lib.rs"), "")?;
        fs::write(directory.join(member).join("src/main.rs"), "")?;
    }
    for file in [
        "Cargo.toml",
        "Cargo.lock",
        "kubectl-overlay/Cargo.toml",
        "tests/Cargo.toml",
        "xtask/Cargo.toml",
    ] {
        fs::copy(workspace::root().join(file), directory.join(file))?;
    }
    for (file, place, edit) in NEXT_RELEASE {
        let path = directory.join("overlay-common/src").join(file);
        let edited = edit
            .apply(&fs::read_to_string(&path)?, place)
            .with_context(|| {
                format!(
                    "overlay-common/src/{file} no longer has `{place}`; update {}",
                    file!()
                )
            })?;
        fs::write(path, edited)?;
    }
    process::run(git(directory).args(["init", "--quiet"]))?;
    process::run(git(directory).args(["add", "--all"]))?;
    process::run(git(directory).args(["commit", "--quiet", "--message=The next release"]))?;
    let commit = process::output(git(directory).args(["rev-parse", "HEAD"]));
    Ok(commit.context("git names no commit")?.trim().to_owned())
}

fn git(directory: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(directory)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        // A hook that runs the tests has these set to the checkout's own.
        .env_remove("GIT_DIR")
        .env_remove("GIT_WORK_TREE")
        .env_remove("GIT_INDEX_FILE");
    for role in ["AUTHOR", "COMMITTER"] {
        git.env(format!("GIT_{role}_NAME"), "xtask")
            .env(format!("GIT_{role}_EMAIL"), "xtask@localhost")
            .env(format!("GIT_{role}_DATE"), "2000-01-01T00:00:00Z");
    }
    git
}
