//! `cargo xtask manifests`

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::{self, Need};
use crate::{process, tools, workspace};

const HEADER: &str =
    "# Rendered from deploy/chart by `cargo xtask manifests`. See docs/install.md.\n";

pub fn run() -> Result<()> {
    setup::ensure(&[Need::Helm])?;
    let deploy = workspace::root().join("deploy");
    for file in render(&deploy.join("chart"), &deploy)? {
        println!("{}", deploy.join(file).display());
    }
    Ok(())
}

/// Writes the chart's manifests into `directory`, and returns their names.
pub fn render(chart: &Path, directory: &Path) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for (file, uninstall) in [("overlay.yaml", false), ("uninstall.yaml", true)] {
        let mut helm = Command::new("helm");
        helm.env("PATH", tools::search_path())
            .args(["template", "overlay", "--namespace=default"])
            .arg(format!("--set=uninstall={uninstall}"))
            .arg(chart);
        let rendered = process::output(&mut helm)
            .context("the chart does not render; `helm lint deploy/chart` says why")?;
        let lines = (rendered.lines())
            .filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:"));
        let text = lines.fold(HEADER.to_owned(), |text, line| text + line + "\n");
        fs::write(directory.join(file), text)?;
        files.push(file.to_owned());
    }
    Ok(files)
}
