//! Static builds of the reference CNI plugins, which the agent gives to a host that lacks them.
//! Debian's own builds are dynamic.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::arch::Arch;
use super::debian;
use super::rootfs::RootFs;
use crate::setup::{self, compilers};
use crate::{process, tools, workspace};

/// Each one's directory in the source ends in its name.
const PLUGINS: [&str; 3] = ["meta/bandwidth", "main/loopback", "meta/portmap"];
const CONDA_VERSION: &str = "1.3.0";
const SOURCE: &str = "golang-github-containernetworking-plugins";
const LIBRARIES: &str =
    "golang-github-containernetworking-plugins-dev,golang-github-mattn-go-shellwords-dev";
const MODULE: &str = "github.com/containernetworking/plugins";

/// Holds `bin`, `licenses` and `version`, and Debian's records of what was compiled in.
pub struct CniPlugins(PathBuf);

impl CniPlugins {
    pub fn fetch(arch: Arch) -> Result<Self> {
        let directory = match arch {
            Arch::Amd64 => {
                let cached = tools::cache_dir().join(format!("cni-plugins/{CONDA_VERSION}"));
                workspace::make_once(&cached, download).map(|()| cached)
            }
            Arch::Arm64 => debian::cached(&format!("{arch},{SOURCE}"), |to| compile(arch, to)),
        };
        (directory.map(Self)).with_context(|| format!("cannot get the CNI plugins for {arch}"))
    }

    pub fn programs(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn licences(&self) -> PathBuf {
        self.0.join("licenses")
    }

    pub fn version(&self) -> Result<String> {
        Ok(fs::read_to_string(self.0.join("version"))?)
    }

    pub fn debian_packages(&self) -> Result<Vec<debian::Package>> {
        match self.0.join(debian::RECORDS).exists() {
            true => debian::packages(&self.0),
            false => Ok(Vec::new()),
        }
    }
}

fn download(directory: &Path) -> Result<()> {
    let (kept, prefix) = (
        RootFs::new(directory)?,
        directory.with_added_extension("conda"),
    );
    let _ = fs::remove_dir_all(&prefix);
    let package = format!("cni-plugins={CONDA_VERSION}");
    setup::conda_install(&prefix, &[&package], &["--no-deps", "--platform=linux-64"])?;
    for name in PLUGINS.iter().filter_map(|path| path.rsplit('/').next()) {
        kept.add_stripped(&prefix.join("lib/cni").join(name), &format!("bin/{name}"))?;
    }
    // conda leaves a package's licences where it unpacked it, and records that place.
    let records = prefix.join("conda-meta");
    let record = (workspace::file_names(&records)?.into_iter())
        .find(|name| name.starts_with("cni-plugins-"))
        .context("conda has no record of the package")?;
    let record: Value = serde_json::from_slice(&fs::read(records.join(record))?)?;
    let unpacked = record["extracted_package_dir"].as_str();
    let unpacked = Path::new(unpacked.context("conda does not say where the licences are")?);
    kept.add_tree(&unpacked.join("info/licenses"), "licenses")?;
    fs::write(directory.join("version"), CONDA_VERSION)?;
    Ok(fs::remove_dir_all(prefix)?)
}

/// From Debian's source package. Its package of libraries has all but the plugins' own directories.
fn compile(arch: Arch, directory: &Path) -> Result<()> {
    let (kept, root) = (
        RootFs::new(directory)?,
        directory.with_added_extension("source"),
    );
    compilers::ensure()?;
    debian::extract(arch, LIBRARIES, Some(SOURCE), &root)?;
    let archive = (workspace::file_names(&root)?.into_iter())
        .find(|name| name.contains(".orig.tar"))
        .context("the source package has no upstream archive")?;
    let go_path = root.join("usr/share/gocode");
    let module = go_path.join("src").join(MODULE);
    let mut unpack = Command::new("tar");
    unpack.args(["--strip-components=1", "--skip-old-files", "-xf"]);
    process::run(unpack.arg(root.join(archive)).current_dir(&module))?;

    let version = debian::package(&root, &format!("{SOURCE}-dev"))?.version;
    let version = version.split(['+', '-']).next().unwrap_or(&version);
    let mut go = Command::new(compilers::go_root().join("bin/go"));
    go.env_clear()
        .envs([("GOOS", "linux"), ("GOARCH", arch.name()), ("GOENV", "off")])
        .envs([("CGO_ENABLED", "0"), ("GO111MODULE", "off")])
        .envs([("GOPATH", go_path), ("GOCACHE", root.join("go-cache"))])
        .current_dir(&module)
        .args(["build", "-trimpath", "-buildvcs=false"])
        .arg(format!(
            "-ldflags=-s -w -X {MODULE}/pkg/utils/buildversion.BuildVersion=v{version}"
        ))
        .arg("-o")
        .arg(directory.join("bin/"))
        .args(PLUGINS.map(|path| format!("./plugins/{path}")));
    process::run(&mut go)?;

    kept.add(&module.join("LICENSE"), "licenses/LICENSE")?;
    kept.add(&compilers::go_root().join("LICENSE"), "licenses/go")?;
    for debian::Package { name, .. } in debian::packages(&root)? {
        let notice = root.join(format!("usr/share/doc/{name}/copyright"));
        kept.add(&notice, &format!("licenses/{name}"))?;
    }
    kept.add_tree(&root.join(debian::RECORDS), debian::RECORDS)?;
    fs::write(directory.join("version"), version)?;
    Ok(fs::remove_dir_all(root)?)
}
