//! The packaged chart, and the manifests that it renders.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::VERSION;
use super::rootfs::RootFs;
use crate::{manifests, workspace};

const OWN_REPOSITORY: &str = "\n  repository: overlay\n";

pub fn file_name() -> String {
    format!("overlay-{VERSION}.tgz")
}

/// Writes the checkout's chart and its manifests into `directory`, and returns their names.
pub fn package(directory: &Path) -> Result<Vec<String>> {
    let source = workspace::root().join("deploy/chart");
    let description = fs::read_to_string(source.join("Chart.yaml"))?;
    for line in ["version", "appVersion"].map(|key| format!("{key}: {VERSION}")) {
        ensure!(
            description.lines().any(|found| found == line),
            "deploy/chart/Chart.yaml must say `{line}`, as Cargo.toml does"
        );
    }
    let contents = RootFs::new(&directory.join("chart"))?;
    contents.add_tree(&source, "overlay")?;
    pack(contents, directory)
}

/// Makes the chart and the manifests in `directory` name the image in `repository`.
pub fn point_at(directory: &Path, repository: &str) -> Result<()> {
    let contents = RootFs::unpack(&directory.join(file_name()), &directory.join("chart"))?;
    let path = contents.path().join("overlay/values.yaml");
    let values = fs::read_to_string(&path)?;
    let (before, after) = (values.split_once(OWN_REPOSITORY))
        .with_context(|| format!("the chart's values lack `{}`", OWN_REPOSITORY.trim()))?;
    let values = format!("{before}\n  repository: {repository}\n{after}");
    fs::write(path, values)?;
    pack(contents, directory).map(drop)
}

/// `helm package` would put the time into the archive.
fn pack(contents: RootFs, directory: &Path) -> Result<Vec<String>> {
    let chart = directory.join(file_name());
    contents.into_tarball(&chart)?;
    let mut names = manifests::render(&chart, directory)?;
    names.push(file_name());
    Ok(names)
}
