//! Where overlay keeps things on a host.

use std::path::{Path, PathBuf};

use overlay_common::abi::{FLOWS_VERSION, TABLES_VERSION};
use overlay_common::{policy, services};
use serde::{Deserialize, Serialize};

pub const DEFAULT_CNI_CONF_DIR: &str = "/etc/cni/net.d";
pub const DEFAULT_CNI_BIN_DIR: &str = "/opt/cni/bin";
pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/overlay";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/overlay";
pub const DEFAULT_SYSCTL_DIR: &str = "/proc/sys/net";

pub const PLUGIN_NAME: &str = "overlay-cni";

#[derive(Clone, Debug)]
pub struct Paths {
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub sysctl_dir: PathBuf,
    pub pins: PinDir,
    pub state: StateDir,
}

impl Paths {
    /// Runtimes use the first file by name, and this sorts before flannel's and Calico's.
    pub fn cni_conf(&self) -> PathBuf {
        self.cni_conf_dir.join("05-overlay.conflist")
    }

    pub fn plugin(&self) -> PathBuf {
        self.cni_bin_dir.join(PLUGIN_NAME)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateDir(pub PathBuf);

impl StateDir {
    pub fn leases(&self) -> PathBuf {
        self.0.join("leases")
    }

    /// What the plugin needs to serve pods.
    pub fn pod_setup(&self) -> PathBuf {
        self.0.join("pod-setup.json")
    }

    pub(crate) fn settings(&self) -> PathBuf {
        self.0.join("settings.json")
    }

    /// Each frontend, and who translates it.
    pub(crate) fn services(&self) -> PathBuf {
        self.0.join("services.json")
    }

    /// The mode, and the namespaces whose pods start closed.
    pub(crate) fn policy(&self) -> PathBuf {
        self.0.join("policy.json")
    }

    /// How each peer is reached, unless all are by VXLAN or directly.
    pub(crate) fn transports(&self) -> PathBuf {
        self.0.join("transports.json")
    }

    /// This node's private key.
    pub(crate) fn wireguard_key(&self) -> PathBuf {
        self.0.join("wireguard-key.json")
    }

    pub(crate) fn rejected_conflist(&self) -> PathBuf {
        self.0.join("rejected.conflist")
    }

    pub fn status(&self) -> PathBuf {
        self.0.join("status.json")
    }

    /// What overlay changed on the host, and what it took over.
    pub fn footprint(&self) -> PathBuf {
        self.0.join("footprint.json")
    }

    /// The last known cluster, for a start without the API.
    pub fn cluster(&self) -> PathBuf {
        self.0.join("cluster.json")
    }

    /// What the probes found.
    pub fn health(&self) -> PathBuf {
        self.0.join("health.json")
    }

    /// Locked by each running `overlayctl trace` or `capture`.
    pub fn tap_lock(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.lock"))
    }

    /// Everything that overlay keeps here, but for the files that release 0.1.0 did not have.
    pub fn contents(&self) -> [PathBuf; 9] {
        [
            self.leases(),
            self.pod_setup(),
            self.status(),
            self.cluster(),
            self.health(),
            self.agent_lock(),
            self.tap_lock("trace"),
            self.tap_lock("capture"),
            self.footprint(),
        ]
    }

    /// Locked for as long as an agent runs.
    pub fn agent_lock(&self) -> PathBuf {
        self.0.join("agent.lock")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinDir(pub PathBuf);

impl PinDir {
    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The programs, and the maps that user space fills.
    pub fn tables(&self) -> PathBuf {
        self.0.join(format!("tables-v{TABLES_VERSION}"))
    }

    /// The maps that the programs fill.
    pub fn flows(&self) -> PathBuf {
        self.0.join(format!("flows-v{FLOWS_VERSION}"))
    }

    /// The maps for Services. By this name release 0.1.0 removes them once its own programs run, so
    /// no later upgrade finds flows that have moved on since.
    pub(crate) fn services(&self) -> PathBuf {
        self.0
            .join(format!("flows-v{}-services", services::VERSION))
    }

    /// The maps for policy, which release 0.1.0 removes likewise.
    pub(crate) fn policy(&self) -> PathBuf {
        self.0.join(format!("flows-v{}-policy", policy::VERSION))
    }

    /// Whether `name` is the tables or flows directory of any release.
    pub fn is_versioned(name: &str) -> bool {
        name.starts_with("tables-v") || name.starts_with("flows-v")
    }

    /// Attachments. They have no version: an upgrade swaps the program inside each.
    pub fn links(&self) -> PathBuf {
        self.0.join("links")
    }
}
