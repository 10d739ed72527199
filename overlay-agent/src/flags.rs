//! The flags that the agent and `overlayctl` share.

use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum, value_parser};

use crate::model::config::{Addressing, SubnetSource};
use crate::model::net_conf::{NetConf, WireGuardConf};
use crate::model::options::Options;
use crate::model::paths::{
    DEFAULT_CNI_BIN_DIR, DEFAULT_CNI_CONF_DIR, DEFAULT_PIN_DIR, DEFAULT_STATE_DIR,
    DEFAULT_SYSCTL_DIR, Paths, PinDir, StateDir,
};
use crate::model::subnet::Subnet;
use crate::model::wireguard::{self, Secret};
use crate::model::{limits, text};
use crate::source::api::Access;
use crate::source::origin::NodeSource;
use crate::source::text_file;

#[derive(Args)]
pub struct ClusterFlags {
    /// The kubeconfig to use [default: the pod's service account, else KUBECONFIG]
    #[arg(
        long,
        env = "OVERLAY_KUBECONFIG",
        alias = "kubeconfig-file",
        value_name = "FILE"
    )]
    kubeconfig: Option<PathBuf>,

    /// The API server's own URL, for when the `kubernetes` Service is not reachable yet
    #[arg(
        long,
        env = "OVERLAY_API_SERVER",
        alias = "kube-api-url",
        value_name = "URL"
    )]
    api_server: Option<String>,

    /// Read Nodes from a saved `kubectl get nodes -o yaml` or `-o json`, not from the API server
    #[arg(
        long,
        env = "OVERLAY_NODES_FILE",
        conflicts_with = "kubeconfig",
        value_name = "FILE"
    )]
    nodes_file: Option<PathBuf>,
}

impl ClusterFlags {
    pub fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.nodes_file.is_some()
    }

    pub fn source(&self) -> NodeSource {
        match &self.nodes_file {
            Some(path) => NodeSource::File(path.clone()),
            None => NodeSource::Api(Access {
                kubeconfig: self.kubeconfig.clone(),
                server: self.api_server.clone(),
            }),
        }
    }
}

#[derive(Args, Clone)]
pub struct AddressingFlags {
    /// The cluster's pod CIDR; repeatable [default: read from the cluster's configuration, else
    /// the nodes' own subnets]
    #[arg(
        long,
        env = "OVERLAY_POD_NETWORK",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    pod_network: Vec<Subnet>,

    /// A Service CIDR, in addition to those read from the cluster; repeatable
    #[arg(
        long,
        env = "OVERLAY_SERVICE_NETWORK",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    service_network: Vec<Subnet>,

    /// Where each node's pod subnets come from
    #[arg(long, env = "OVERLAY_SUBNET_SOURCE", value_enum, default_value_t = SourceFlag::Auto)]
    subnet_source: SourceFlag,

    /// The prefix length of each node's IPv4 subnets with --subnet-source allocate [default: 24,
    /// or up to 29 if the pod network is too small for 1.5 times the current nodes, and at least 8]
    #[arg(long, env = "OVERLAY_BLOCK_SIZE", value_name = "LENGTH", value_parser = value_parser!(u8).range(16..=30))]
    block_size: Option<u8>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SourceFlag {
    /// calico where Calico's IPAM is in use, else node
    Auto,
    /// Each Node's spec.podCIDRs
    Node,
    /// The agents allocate subnets from the pod network; Nodes need no podCIDR
    Allocate,
    /// Calico's IPAM blocks
    Calico,
}

impl AddressingFlags {
    pub fn into_addressing(self) -> Addressing {
        Addressing {
            source: match self.subnet_source {
                SourceFlag::Auto => None,
                SourceFlag::Node => Some(SubnetSource::Node),
                SourceFlag::Allocate => Some(SubnetSource::Allocate),
                SourceFlag::Calico => Some(SubnetSource::Calico),
            },
            pod_networks: self.pod_network,
            service_networks: self.service_network,
            block_prefix: self.block_size,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Directories")]
pub struct PathFlags {
    /// Where the container runtime reads CNI configurations
    #[arg(long, global = true, env = "OVERLAY_CNI_CONF_DIR", default_value = DEFAULT_CNI_CONF_DIR)]
    cni_conf_dir: PathBuf,

    /// Where the container runtime finds CNI plugins
    #[arg(long, global = true, env = "OVERLAY_CNI_BIN_DIR", default_value = DEFAULT_CNI_BIN_DIR)]
    cni_bin_dir: PathBuf,

    /// Where eBPF programs, maps and links are pinned; must be on a BPF file system
    #[arg(long, global = true, env = "OVERLAY_PIN_DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,

    /// Where pods' address leases and the agent's status are kept
    #[arg(long, global = true, env = "OVERLAY_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,

    /// A writable /proc/sys/net, for a container whose own is read-only
    #[arg(long, global = true, env = "OVERLAY_SYSCTL_DIR", default_value = DEFAULT_SYSCTL_DIR)]
    sysctl_dir: PathBuf,
}

impl PathFlags {
    /// The plugin gets some of these, and runs in another directory.
    pub fn into_paths(self) -> Result<Paths> {
        Ok(Paths {
            cni_conf_dir: absolute(self.cni_conf_dir)?,
            cni_bin_dir: absolute(self.cni_bin_dir)?,
            sysctl_dir: self.sysctl_dir,
            pins: PinDir(absolute(self.pin_dir)?),
            state: StateDir(absolute(self.state_dir)?),
        })
    }
}

/// For `overlay-agent`'s `main`; not part of the library.
#[doc(hidden)]
#[cfg(feature = "node")]
pub fn start_logging(level: &str, as_json: bool) -> Result<()> {
    crate::logging::start(level, as_json)
}

/// For `overlay-agent`'s `main`; not part of the library.
#[doc(hidden)]
pub fn read_net_conf(path: &Path, options: &mut Options) -> Result<NetConf> {
    let json = text_file::read_argument(path, limits::CONFIG)?;
    if let Some(conf) = WireGuardConf::parse(&json)? {
        ensure!(
            options.encryption.is_required(),
            "Backend.Type is \"wireguard\", and overlay would send in clear; pass --encryption wireguard"
        );
        ensure!(
            !conf.shares_a_device,
            "overlay cannot talk to Backend.Mode other than \"separate\" with IPv6; move flannel to that first"
        );
        options.wireguard_port = options.wireguard_port.or(conf.port);
        let preshared = conf.preshared_key.map(|text| text.parse()).transpose();
        let preshared = preshared.map_err(|why| anyhow!("Backend.PSK is unusable: {why}"))?;
        options.preshared_key = options.preshared_key.or(preshared);
    }
    NetConf::parse_with(&json, wireguard::BACKEND)
}

/// For `overlay-agent`'s `main`; not part of the library.
#[doc(hidden)]
pub fn read_secret(path: &Path) -> Result<Secret> {
    (text_file::read_argument(path, limits::CONFIG)?.parse()).map_err(anyhow::Error::msg)
}

/// Prints an error on one line, with its causes.
pub fn exit_code(program: &str, result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("{program}: {}", text::message(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}
