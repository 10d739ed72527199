//! `SHA256SUMS`, which is also the list of a release's files.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process;

pub const FILE: &str = "SHA256SUMS";

pub fn sha256(file: &Path) -> Result<String> {
    let input = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    let line = process::output(Command::new("sha256sum").stdin(input));
    let digest = line.as_deref().and_then(|line| line.split(' ').next());
    Ok(digest.context("cannot run sha256sum")?.to_owned())
}

pub fn write(directory: &Path, names: &[String]) -> Result<()> {
    let line = |name| Ok(format!("{}  {name}\n", sha256(&directory.join(name))?));
    let text: String = names.iter().map(line).collect::<Result<_>>()?;
    Ok(fs::write(directory.join(FILE), text)?)
}

/// The names of the release's files, once each is found unchanged.
pub fn verify(directory: &Path) -> Result<Vec<String>> {
    let list = directory.join(FILE);
    let text = fs::read_to_string(&list)
        .with_context(|| format!("cannot read {}; run `cargo xtask dist`", list.display()))?;
    let name = |line: &str| {
        let (digest, name) = (line.split_once("  "))
            .filter(|(_, name)| !name.contains('/'))
            .with_context(|| format!("{} has the bad line {line:?}", list.display()))?;
        ensure!(
            sha256(&directory.join(name))? == digest,
            "{name} has changed since `cargo xtask dist` made it; run that again"
        );
        Ok(name.to_owned())
    };
    text.lines().map(name).collect()
}
