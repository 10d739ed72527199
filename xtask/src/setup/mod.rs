//! `cargo xtask setup`: takes each tool from PATH, else installs it and says so.

pub mod compilers;
pub mod guests;
mod packages;
mod rust;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

pub use self::packages::{conda_install, update_package_lists};
pub use self::rust::{objcopy, rustc_fact, semver_checks};
use crate::tools;

/// A group of tools, so that a command installs only those that it uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    EbpfToolchain,
    Lints,
    Deny,
    SemverChecks,
    Lab,
    Bpftool,
    Inspection,
    Kubernetes,
    Kubelets,
    Helm,
    Packaging,
    Skopeo,
    PublishingTests,
    Busybox,
    Guests,
    Benchmark,
}

pub const FOR_TESTS: &[Need] = &[
    Need::EbpfToolchain,
    Need::Lints,
    Need::Deny,
    Need::Lab,
    Need::Bpftool,
    Need::Inspection,
    Need::Kubernetes,
    Need::Kubelets,
    Need::Helm,
    Need::Packaging,
    Need::Skopeo,
    Need::PublishingTests,
    Need::Busybox,
    Need::Guests,
    Need::Benchmark,
];

pub const FOR_BENCHMARK: &[Need] = &[Need::Lab, Need::Bpftool, Need::Kubernetes, Need::Benchmark];

pub const FOR_DEMO: &[Need] = &[
    Need::EbpfToolchain,
    Need::Lab,
    Need::Bpftool,
    Need::Kubernetes,
];

struct Tool {
    need: Need,
    file: File,
    apt: Option<&'static str>,
    conda: Option<&'static str>,
}

enum File {
    Program(&'static str),
    /// Its Debian package would start a service or rebuild the initramfs, so it is only unpacked.
    UnpackedProgram(&'static str),
    CniPlugin(&'static str),
    /// As the image has it. Debian's are older, and linked dynamically.
    StaticCniPlugin(&'static str),
    /// An absolute path.
    Data(&'static str),
}

const KUBERNETES_SERVER: &str = "kubernetes-server=1.34.3";

const KUBERNETES_NODE: &str = "kubernetes-node=1.34.3";

const TOOLS: &[Tool] = &[
    Tool::conda(Need::Deny, "cargo-deny", "cargo-deny=0.19"),
    Tool::apt(Need::Lab, "ip", "iproute2"),
    Tool::apt(Need::Lab, "ethtool", "ethtool"),
    Tool::apt(Need::Lab, "nft", "nftables"),
    Tool::apt(Need::Lab, "iptables", "iptables"),
    Tool::apt(Need::Lab, "ping", "iputils-ping"),
    Tool {
        need: Need::Lab,
        file: File::CniPlugin("portmap"),
        apt: Some("containernetworking-plugins"),
        conda: Some("cni-plugins"),
    },
    Tool::apt(Need::Bpftool, "bpftool", "bpftool"),
    Tool::apt(Need::Inspection, "tshark", "tshark"),
    Tool::apt(Need::Inspection, "conntrack", "conntrack"),
    Tool::unpacked(Need::Inspection, "promtool", "prometheus"),
    Tool::apt(Need::Kubernetes, "openssl", "openssl"),
    // Debian's etcd would start a service on the machine.
    Tool::conda(Need::Kubernetes, "etcd", "etcd"),
    Tool::conda(Need::Kubernetes, "kube-apiserver", KUBERNETES_SERVER),
    Tool::conda(
        Need::Kubernetes,
        "kube-controller-manager",
        KUBERNETES_SERVER,
    ),
    Tool::conda(Need::Kubernetes, "kube-proxy", KUBERNETES_NODE),
    Tool::conda(Need::Kubernetes, "kubectl", "kubernetes-client=1.34.3"),
    Tool::conda(Need::Kubelets, "kube-scheduler", KUBERNETES_SERVER),
    Tool::conda(Need::Kubelets, "kubelet", KUBERNETES_NODE),
    Tool::apt(Need::Kubelets, "runc", "runc"),
    Tool::apt(Need::Kubelets, "git", "git"),
    Tool::unpacked(Need::Kubelets, "containerd", "containerd"),
    Tool::unpacked(Need::Kubelets, "busybox", "busybox-static"),
    Tool::unpacked(Need::Busybox, "busybox", "busybox-static"),
    Tool::unpacked(Need::Guests, "busybox", "busybox-static"),
    Tool::apt(Need::Guests, "ipset", "ipset"),
    Tool::apt(Need::Lab, "wg", "wireguard-tools"),
    Tool::apt(Need::Benchmark, "conntrack", "conntrack"),
    Tool::apt(Need::Benchmark, "iperf3", "iperf3"),
    Tool::apt(Need::Benchmark, "sockperf", "sockperf"),
    Tool::conda(Need::Helm, "helm", "kubernetes-helm"),
    Tool::apt(Need::Packaging, "readelf", "binutils"),
    Tool::apt(Need::Packaging, "mmdebstrap", "mmdebstrap"),
    Tool {
        need: Need::Packaging,
        // Ubuntu lacks it, and mmdebstrap checks Debian's packages with it.
        file: File::Data("/usr/share/keyrings/debian-archive-keyring.gpg"),
        apt: Some("debian-archive-keyring"),
        conda: None,
    },
    Tool {
        need: Need::Kubelets,
        file: File::StaticCniPlugin("bandwidth"),
        apt: None,
        conda: Some("cni-plugins=1.3.0"),
    },
    Tool::apt(Need::Skopeo, "skopeo", "skopeo"),
    Tool::unpacked(Need::PublishingTests, "docker-registry", "docker-registry"),
    Tool::conda(Need::PublishingTests, "actionlint", "actionlint=1.7"),
];

impl Tool {
    const fn apt(need: Need, program: &'static str, package: &'static str) -> Self {
        Self {
            need,
            file: File::Program(program),
            apt: Some(package),
            conda: None,
        }
    }

    const fn unpacked(need: Need, program: &'static str, package: &'static str) -> Self {
        Self {
            file: File::UnpackedProgram(program),
            ..Self::apt(need, program, package)
        }
    }

    const fn conda(need: Need, program: &'static str, package: &'static str) -> Self {
        Self {
            need,
            file: File::Program(program),
            apt: None,
            conda: Some(package),
        }
    }

    fn name(&self) -> &'static str {
        let (File::Program(name)
        | File::UnpackedProgram(name)
        | File::CniPlugin(name)
        | File::StaticCniPlugin(name)
        | File::Data(name)) = self.file;
        name
    }

    fn is_missing(&self) -> bool {
        match self.file {
            File::Program(name) => tools::find_program(name).is_none(),
            File::CniPlugin(name) => tools::find_cni_plugin(name).is_none(),
            File::UnpackedProgram(name) => find_program(name).is_none(),
            File::StaticCniPlugin(name) => {
                !tools::conda_prefix().join("lib/cni").join(name).exists()
            }
            File::Data(path) => !Path::new(path).exists(),
        }
    }
}

/// Holds the programs of the Debian packages that were unpacked and not installed.
pub fn unpacked_programs() -> PathBuf {
    tools::cache_dir().join("debian/bin")
}

/// As [`tools::find_program`], and among the unpacked programs too.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let unpacked = unpacked_programs().join(name);
    tools::find_program(name).or_else(|| unpacked.is_file().then_some(unpacked))
}

/// Installs whatever of `needs` is missing. It prints nothing if nothing is.
pub fn ensure(needs: &[Need]) -> Result<()> {
    let missing = || {
        TOOLS
            .iter()
            .filter(|tool| needs.contains(&tool.need) && tool.is_missing())
    };
    let (mut from_apt, mut from_conda, mut by_hand) = (Vec::new(), Vec::new(), Vec::new());
    let mut to_unpack = Vec::new();
    for tool in missing() {
        match (tool.apt.filter(|_| packages::has_apt()), tool.conda) {
            (Some(package), _) if matches!(tool.file, File::UnpackedProgram(_)) => {
                to_unpack.push(package);
            }
            (Some(package), _) => from_apt.push(package),
            (None, Some(package)) => from_conda.push(package),
            (None, None) => by_hand.push(tool.name()),
        }
    }
    ensure!(
        by_hand.is_empty(),
        "this machine has no apt. Install these with its package manager, then try again: {}",
        by_hand.join(", ")
    );
    for list in [&mut from_apt, &mut to_unpack, &mut from_conda] {
        list.sort_unstable();
        list.dedup();
    }
    packages::apt_install(&from_apt)?;
    packages::apt_unpack(&unpacked_programs(), &to_unpack)?;
    packages::conda_install(&tools::conda_prefix(), &from_conda, &[])?;
    if let Some(tool) = missing().next() {
        bail!(
            "{} is still missing after its package was installed",
            tool.name()
        );
    }
    if needs.contains(&Need::Guests) {
        guests::ensure()?;
    }
    if needs.contains(&Need::EbpfToolchain) {
        rust::ensure_ebpf_toolchain()?;
    }
    if needs.contains(&Need::Lints) {
        rust::ensure_lints()?;
    }
    if needs.contains(&Need::SemverChecks) {
        rust::ensure_semver_checks()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::workspace;

    /// The tests install every tool, so running a command there would not show that it lacks one.
    #[test]
    fn each_command_installs_the_tools_that_its_source_names() {
        let lab = workspace::root().join("tests/src");
        let program = |name| guests::files_under(&lab.join("bin").join(name)).unwrap();
        let mut lacking = Vec::new();
        for (needs, files) in [
            (FOR_BENCHMARK, program("overlay-bench")),
            (FOR_DEMO, program("overlay-demo")),
            (&[Need::Guests], vec![lab.join("guest.rs")]),
        ] {
            // Every command that runs the lab has its basic tools.
            let installs = |tool: &Tool| tool.need == Need::Lab || needs.contains(&tool.need);
            for file in files {
                let source = fs::read_to_string(&file).unwrap();
                for name in TOOLS.iter().map(Tool::name) {
                    let is_run = [' ', '"'].map(|end| source.contains(&format!("\"{name}{end}")));
                    let is_there = (TOOLS.iter()).any(|tool| tool.name() == name && installs(tool));
                    if is_run.contains(&true) && !is_there {
                        lacking.push(format!("{name} in {}", file.display()));
                    }
                }
            }
        }
        assert!(lacking.is_empty(), "not installed: {lacking:#?}");
    }
}
