//! The kubectl plugin's archives, and the manifest that krew installs them by.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use super::arch::Arch;
use super::checksums::sha256;
use super::rootfs::RootFs;
use super::{LICENCES, VERSION};
use crate::build::KUBECTL_PLUGIN;
use crate::workspace;

pub const MANIFEST: &str = "krew-overlay.yaml";

/// `os` is as krew calls it.
#[derive(Clone, Copy)]
pub struct Platform {
    pub os: &'static str,
    pub arch: Arch,
}

/// Those that only their own systems can build for.
pub const FOREIGN: [Platform; 3] = [
    Platform::new("darwin", Arch::Amd64),
    Platform::new("darwin", Arch::Arm64),
    Platform::new("windows", Arch::Amd64),
];

impl Platform {
    const fn new(os: &'static str, arch: Arch) -> Self {
        Self { os, arch }
    }

    pub const fn linux(arch: Arch) -> Self {
        Self::new("linux", arch)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Arch::ALL.map(Self::linux).into_iter().chain(FOREIGN)
    }

    pub fn triple(self) -> String {
        match self.os {
            "darwin" => format!("{}-apple-darwin", self.arch.machine()),
            "windows" => format!("{}-pc-windows-msvc", self.arch.machine()),
            _ => self.arch.triple(),
        }
    }

    pub fn program(self) -> String {
        let suffix = if self.os == "windows" { ".exe" } else { "" };
        format!("{KUBECTL_PLUGIN}{suffix}")
    }

    pub fn archive(self) -> String {
        let (os, machine) = (self.os, self.arch.machine());
        format!("{KUBECTL_PLUGIN}-{VERSION}-{os}-{machine}.tar.gz")
    }

    /// Packs `program` into `directory`, with the licences of any `libraries` that are in it.
    pub fn pack(self, program: &Path, libraries: Option<&Path>, directory: &Path) -> Result<()> {
        let contents = RootFs::new(&directory.join(KUBECTL_PLUGIN))?;
        contents.add(program, &self.program())?;
        // A workflow's artifacts lose their modes.
        let copy = contents.path().join(self.program());
        fs::set_permissions(copy, PermissionsExt::from_mode(0o755))?;
        for name in LICENCES {
            contents.add(&workspace::root().join(name), name)?;
        }
        if let Some(libraries) = libraries {
            contents.add_tree(libraries, "licenses/glibc")?;
        }
        contents.into_tarball(&directory.join(self.archive()))
    }
}

/// Lists the archives that `directory` has. `downloads` goes before each one's name.
pub fn write_manifest(directory: &Path, downloads: &str) -> Result<()> {
    let mut text = format!(
        "apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: overlay
spec:
  version: v{VERSION}
  shortDescription: Check and explain the overlay pod network
  description: |
    Shows the state of every node, finds faults, tests the paths between pods,
    explains a connection, and captures a pod's packets. It needs only a kubeconfig.
  platforms:
"
    );
    for platform in Platform::all() {
        let (Platform { os, arch }, name) = (platform, platform.archive());
        if directory.join(&name).exists() {
            writeln!(
                text,
                r#"    - selector:
        matchLabels:
          os: {os}
          arch: {arch}
      uri: {}
      sha256: "{}"
      bin: {}"#,
                serde_json::Value::from(format!("{downloads}{name}")),
                sha256(&directory.join(&name))?,
                platform.program()
            )?;
        }
    }
    Ok(fs::write(directory.join(MANIFEST), text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workflow_builds_the_plugin_for_each_foreign_platform() {
        let workflow = workspace::root().join(".github/workflows/ci.yaml");
        let workflow = fs::read_to_string(workflow).unwrap();
        let built = (workflow.lines()).filter_map(|line| line.trim().strip_prefix("- target: "));
        assert_eq!(Vec::from_iter(built), FOREIGN.map(Platform::triple));
    }

    #[test]
    fn the_plugin_needs_no_crate_that_is_for_linux() {
        let mut tree = workspace::cargo("tree");
        tree.args(["--locked", "--package", KUBECTL_PLUGIN])
            .args(["--edges=normal", "--prefix=none"]);
        let crates = crate::process::output(&mut tree).unwrap();
        let is_for_linux = |line: &&str| {
            ["aya", "netlink", "nix "]
                .iter()
                .any(|it| line.contains(it))
        };
        assert!(crates.contains("kube-client"));
        assert_eq!(crates.lines().find(is_for_linux), None);
    }
}
