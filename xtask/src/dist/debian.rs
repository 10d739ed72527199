//! Unpacks Debian's packages for either processor. They are those of one suite, whatever the
//! building machine runs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Context, Result};

use super::arch::Arch;
use crate::{process, setup, tools, workspace};

pub const SUITE: &str = "bookworm";
/// Holds a file for each package. Scanners look there in an image that has no dpkg.
pub const RECORDS: &str = "var/lib/dpkg/status.d";
/// Each part of the suite, and its archive.
const ARCHIVES: [(&str, &str); 3] = [
    ("", "http://deb.debian.org/debian"),
    ("-updates", "http://deb.debian.org/debian"),
    ("-security", "http://deb.debian.org/debian-security"),
];
/// An older copy is fetched again, for Debian's security updates.
const MAX_AGE: Duration = Duration::from_hours(7 * 24);

pub struct Package {
    pub name: String,
    pub version: String,
    pub architecture: String,
}

/// A directory of the cache, which `fill` makes unless a recent one is there.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cached = tools::cache_dir().join(SUITE).join(name);
    let made = fs::metadata(&cached).and_then(|metadata| metadata.modified());
    if made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > MAX_AGE)) {
        // Another thread may have found it stale too.
        let stale = cached.with_added_extension("stale");
        if fs::rename(&cached, &stale).is_ok() {
            fs::remove_dir_all(stale)?;
        }
    }
    workspace::make_once(&cached, |directory| {
        fill(directory)?;
        // Unpacking gives it a package's date.
        Ok(fs::File::open(directory)?.set_modified(SystemTime::now())?)
    })?;
    Ok(cached)
}

/// Makes `root` hold the packages and what they depend on. The archives of a `source` package are
/// left at its top.
pub fn extract(arch: Arch, packages: &str, source: Option<&str>, root: &Path) -> Result<()> {
    eprintln!("setup: unpacking with mmdebstrap, for {arch}: {packages}");
    workspace::empty_directory(root)?;
    // No package's script is run, so a user needs no chroot.
    let mode = match nix::unistd::geteuid().is_root() {
        true => "--mode=root",
        false => "--mode=chrootless",
    };
    let mut mmdebstrap = Command::new("mmdebstrap");
    mmdebstrap
        .env("PATH", tools::search_path())
        .args(["--variant=extract", mode, "--skip=chroot/mount"])
        .args(["--architectures", arch.name(), "--include", packages])
        .arg(format!(
            r#"--extract-hook=set -e; cd "$1"; mkdir -p {RECORDS}
            for deb in var/cache/apt/archives/*.deb; do
                dpkg-deb --field "$deb" > "{RECORDS}/$(dpkg-deb --field "$deb" Package)"
            done"#
        ));
    let mut sources = sources("deb");
    if let Some(source) = source {
        mmdebstrap.arg(format!(
            r#"--extract-hook=cd "$1" &&
            APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get source -qq --download-only {source}"#
        ));
        sources.extend(self::sources("deb-src"));
    }
    mmdebstrap.arg(SUITE).arg(root).args(sources);
    process::run(mmdebstrap.stdout(io::stderr()))
        .with_context(|| format!("cannot fetch Debian {SUITE}'s {packages} for {arch}"))
}

/// Every part of the suite, from this machine's own mirror where it has one.
fn sources(kind: &str) -> Vec<String> {
    setup::update_package_lists();
    let sources = ARCHIVES.map(|(part, archive)| {
        let mut apt = Command::new("apt-get");
        apt.args(["indextargets", "--format=$(REPO_URI)"])
            .args(["Origin: Debian", "Component: main"])
            .arg(format!("Codename: {SUITE}{part}"));
        let mirrors = process::output(&mut apt).unwrap_or_default();
        let mirror = mirrors.lines().next().unwrap_or(archive);
        format!("{kind} {mirror} {SUITE}{part} main")
    });
    sources.to_vec()
}

/// Those that were unpacked into `root`, by name.
pub fn packages(root: &Path) -> Result<Vec<Package>> {
    let names = workspace::file_names(&root.join(RECORDS))?;
    names.iter().map(|name| package(root, name)).collect()
}

pub fn package(root: &Path, name: &str) -> Result<Package> {
    let record = fs::read_to_string(root.join(RECORDS).join(name))
        .with_context(|| format!("{} lacks the package {name}", root.display()))?;
    let field = |field: &str| {
        let value = record.lines().find_map(|line| line.strip_prefix(field));
        (value.map(str::to_owned)).with_context(|| format!("the package {name} has no {field}"))
    };
    Ok(Package {
        name: name.to_owned(),
        version: field("Version: ")?,
        architecture: field("Architecture: ")?,
    })
}
