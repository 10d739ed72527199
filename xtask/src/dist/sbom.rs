//! Lists what a release is made of, as CycloneDX.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::VERSION;
use super::arch::Arch;
use super::cni_plugins::CniPlugins;
use super::debian::{self, Package};
use crate::setup::{self, compilers};
use crate::{process, workspace};

pub fn file_name() -> String {
    format!("overlay-{VERSION}.cdx.json")
}

/// Components by their package URL.
#[derive(Default)]
pub struct Sbom(BTreeMap<String, Value>);

impl Sbom {
    /// The crates that are compiled into `package` for a target.
    pub fn add_crates(&mut self, package: &str, triple: &str) -> Result<()> {
        let mut tree = workspace::cargo("tree");
        tree.args(["--locked", "--package", package, "--target", triple])
            .args(["--edges=normal,no-proc-macro", "--prefix=none"])
            .args(["--color=never", "--format={p}|{l}|"])
            .stderr(Stdio::inherit());
        let lines = process::output(&mut tree).context("cannot list the crates")?;
        for line in lines.lines() {
            let (name, version, licence) =
                parse_crate(line).with_context(|| format!("`cargo tree` printed {line:?}"))?;
            let purl = format!("pkg:cargo/{name}@{}", escape(version));
            self.add(purl, name, version, Some(&licence));
        }
        let rust = setup::rustc_fact("release")?;
        let purl = format!("pkg:generic/rust-std@{rust}");
        self.add(purl, "rust-std", &rust, Some("MIT OR Apache-2.0"));
        Ok(())
    }

    /// Their licences are prose, under /usr/share/doc in the image.
    pub fn add_debian(&mut self, packages: &[Package]) {
        for package in packages {
            let (name, version) = (&package.name, &package.version);
            let purl = format!(
                "pkg:deb/debian/{}@{}?arch={}&distro={}",
                escape(name),
                escape(version),
                package.architecture,
                debian::SUITE
            );
            self.add(purl, name, version, None);
        }
    }

    pub fn add_cni_plugins(&mut self, arch: Arch) -> Result<()> {
        const MODULE: &str = "github.com/containernetworking/plugins";
        let plugins = CniPlugins::fetch(arch)?;
        let version = format!("v{}", plugins.version()?);
        let purl = format!("pkg:golang/{MODULE}@{version}?goarch={arch}");
        self.add(purl, MODULE, &version, Some("Apache-2.0"));
        let compiled_in = plugins.debian_packages()?;
        if !compiled_in.is_empty() {
            self.add_debian(&compiled_in);
            let purl = format!("pkg:golang/stdlib@{}?goarch={arch}", compilers::GO_VERSION);
            self.add(purl, "stdlib", compilers::GO_VERSION, Some("BSD-3-Clause"));
        }
        Ok(())
    }

    /// It has no date or serial number, so that the same release gives the same bytes.
    pub fn write(self, directory: &Path) -> Result<()> {
        let document = json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.5",
            "version": 1,
            "metadata": {"component": {"type": "application", "name": "overlay", "version": VERSION}},
            "components": Vec::from_iter(self.0.into_values()),
        });
        let text = format!("{document:#}\n");
        Ok(fs::write(directory.join(file_name()), text)?)
    }

    fn add(&mut self, purl: String, name: &str, version: &str, licence: Option<&str>) {
        let mut component = json!({
            "type": "library", "bom-ref": purl, "purl": purl, "name": name, "version": version,
        });
        if let Some(licence) = licence.filter(|licence| !licence.is_empty()) {
            component["licenses"] = json!([{"expression": licence}]);
        }
        self.0.insert(purl, component);
    }
}

fn escape(text: &str) -> String {
    text.replace('+', "%2B")
}

/// The name, the version, and the licence as an SPDX expression.
fn parse_crate(line: &str) -> Option<(&str, &str, String)> {
    let mut words = line.split([' ', '|']);
    let (name, version) = (words.next()?, words.next()?.strip_prefix('v')?);
    let choices = line.rsplit('|').nth(1)?.split('/').map(str::trim);
    Some((name, version, Vec::from_iter(choices).join(" OR ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_is_read_without_its_path_and_with_an_spdx_licence() {
        for (line, licence) in [
            ("a v1.0.0|MIT OR Zlib|", "MIT OR Zlib"),
            ("a v1.0.0|MIT / Zlib| (*)", "MIT OR Zlib"),
            ("a v1.0.0 (/home/x y|z/a)|MIT/Zlib|", "MIT OR Zlib"),
            ("a v1.0.0||", ""),
        ] {
            assert_eq!(parse_crate(line), Some(("a", "1.0.0", licence.into())));
        }
    }
}
