//! Writes a one-layer image in the format of `docker save`, which ctr, Docker and Podman import.
//! The same files give the same bytes.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::rootfs::RootFs;
use crate::process;

const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin";

pub enum Layer {
    Gzipped,
    /// Quicker to write and to import.
    Plain,
}

pub fn write(
    root: &RootFs,
    tag: &str,
    command: &[&str],
    form: Layer,
    archive: &Path,
) -> Result<()> {
    let parts = RootFs::new(&archive.with_extension("parts"))?;
    let layer = parts.path().join("layer.tar");
    process::run(tar(root.path(), &layer).arg("."))?;
    let digest = sha256(&layer)?;
    let layer_name = match form {
        Layer::Plain => "layer.tar",
        Layer::Gzipped => {
            process::run(Command::new("gzip").arg("--no-name").arg(&layer))?;
            "layer.tar.gz"
        }
    };

    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let config = format!(
        r#"{{
  "architecture": "{architecture}",
  "os": "linux",
  "config": {{"Env": ["PATH={PATH}"], "Cmd": {command:?}}},
  "rootfs": {{"type": "layers", "diff_ids": ["sha256:{digest}"]}}
}}"#
    );
    let manifest = format!(
        r#"[{{"Config": "config.json", "RepoTags": ["{tag}"], "Layers": ["{layer_name}"]}}]"#
    );
    fs::write(parts.path().join("config.json"), config)?;
    fs::write(parts.path().join("manifest.json"), manifest)?;
    let members = ["manifest.json", "config.json", layer_name];
    process::run(tar(parts.path(), archive).args(members))?;
    Ok(fs::remove_dir_all(parts.path())?)
}

/// Packs the members that the caller adds, with nothing of this machine's users, umask or clock.
pub fn tar(directory: &Path, archive: &Path) -> Command {
    let mut command = Command::new("tar");
    command
        .args(["--create", "--sort=name", "--mtime=@0", "--mode=u+w,go=rX"])
        .args(["--owner=0", "--group=0", "--numeric-owner", "--file"])
        .arg(archive)
        .arg("--directory")
        .arg(directory);
    command
}

fn sha256(file: &Path) -> Result<String> {
    let line = process::output(Command::new("sha256sum").arg(file));
    let digest = line.as_deref().and_then(|line| line.split(' ').next());
    Ok(digest.context("cannot run sha256sum")?.to_owned())
}
