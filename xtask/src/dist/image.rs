//! A one-layer image for one processor. The same files give the same bytes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::arch::Arch;
use super::checksums::sha256;
use super::rootfs::{RootFs, tar};
use crate::process;

const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin";
const CONFIG: &str = "config.json";

#[derive(Clone, Copy)]
pub enum Layer {
    Gzipped,
    /// Quicker to write and to import.
    Plain,
}

impl Layer {
    fn file_name(self) -> &'static str {
        match self {
            Self::Gzipped => "layer.tar.gz",
            Self::Plain => "layer.tar",
        }
    }
}

/// Its parts lie beside the root that it was made from, until it is dropped.
pub struct Image {
    pub arch: Arch,
    pub form: Layer,
    parts: RootFs,
}

impl Image {
    pub fn pack(root: &RootFs, arch: Arch, command: &[&str], form: Layer) -> Result<Self> {
        let parts = RootFs::new(&root.path().with_added_extension("parts"))?;
        let layer = parts.path().join(Layer::Plain.file_name());
        process::run(tar(root.path(), &layer).arg("."))?;
        let config = json!({
            "architecture": arch.name(),
            "os": "linux",
            "config": {"Env": [format!("PATH={PATH}")], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer)?)]},
        });
        fs::write(parts.path().join(CONFIG), config.to_string())?;
        if matches!(form, Layer::Gzipped) {
            let mut gzip = Command::new("gzip");
            process::run(gzip.env_remove("GZIP").arg("--no-name").arg(&layer))?;
        }
        Ok(Self { arch, form, parts })
    }

    pub fn layer(&self) -> PathBuf {
        self.parts.path().join(self.form.file_name())
    }

    pub fn config(&self) -> PathBuf {
        self.parts.path().join(CONFIG)
    }

    /// In the format of `docker save`, which ctr, Docker and Podman import.
    pub fn save(&self, tag: &str, archive: &Path) -> Result<()> {
        let layer = self.form.file_name();
        let manifest = json!([{"Config": CONFIG, "RepoTags": [tag], "Layers": [layer]}]);
        let parts = self.parts.path();
        fs::write(parts.join("manifest.json"), manifest.to_string())?;
        process::run(tar(parts, archive).args(["manifest.json", CONFIG, layer]))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.parts.path());
    }
}
