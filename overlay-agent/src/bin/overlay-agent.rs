use std::io::{IsTerminal, stderr};
use std::net::{IpAddr, SocketAddr};
use std::path::{PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser, ValueEnum};
use overlay_agent::agent::{self, NodeSource};
use overlay_agent::model::config::{Config, Datapath, NicChoice, Vni};
use overlay_agent::model::paths::{
    DEFAULT_CNI_BIN_DIR, DEFAULT_CNI_CONF_DIR, DEFAULT_PIN_DIR, DEFAULT_STATE_DIR, Paths, PinDir,
    StateDir,
};
use overlay_agent::model::subnet::Subnet;
use regex_lite::Regex;
use tracing_subscriber::EnvFilter;

/// Runs overlay's pod network on this node.
#[derive(Parser)]
#[command(name = "overlay-agent", version)]
struct Flags {
    /// This node's name in Kubernetes [default: NODE_NAME, else the host name]
    #[arg(long, env = "OVERLAY_NODE_NAME")]
    node_name: Option<String>,

    /// How to reach the API server [default: in-cluster, else KUBECONFIG]
    #[arg(long, env = "OVERLAY_KUBECONFIG")]
    kubeconfig: Option<PathBuf>,

    /// A saved `kubectl get nodes -o yaml` or `-o json` to follow in place of an API server
    #[arg(long, env = "OVERLAY_NODES_FILE", conflicts_with = "kubeconfig")]
    nodes_file: Option<PathBuf>,

    /// A range that pods' addresses come from; repeatable [default: the nodes' subnets]
    #[arg(
        long,
        env = "OVERLAY_POD_NETWORK",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    pod_network: Vec<Subnet>,

    /// Where each node's subnets come from
    #[arg(long, env = "OVERLAY_SUBNET_SOURCE", value_enum, default_value_t = SubnetSourceFlag::Auto)]
    subnet_source: SubnetSourceFlag,

    /// The NIC for tunnel packets, by name, address or CIDR; repeatable [default: the one with the
    /// Node's InternalIP]
    #[arg(long, env = "OVERLAY_IFACE", value_delimiter = ',')]
    iface: Vec<String>,

    /// The NIC whose address or name matches; repeatable
    #[arg(long, env = "OVERLAY_IFACE_REGEX", value_name = "REGEX")]
    iface_regex: Vec<Regex>,

    /// The NIC that has the route to this address
    #[arg(long, env = "OVERLAY_IFACE_CAN_REACH", value_name = "ADDRESS")]
    iface_can_reach: Option<IpAddr>,

    /// What carries pod-to-pod packets
    #[arg(long, env = "OVERLAY_DATAPATH", value_enum, default_value_t = DatapathFlag::Auto)]
    datapath: DatapathFlag,

    /// The VXLAN network identifier, the same on every node
    #[arg(long, env = "OVERLAY_VNI", default_value_t = Vni::DEFAULT)]
    vni: Vni,

    /// The tunnel's UDP port, the same on every node
    #[arg(long, env = "OVERLAY_PORT", default_value_t = 8472, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,

    /// Give packets that leave the pod network the node's address
    #[arg(
        long,
        env = "OVERLAY_IP_MASQ",
        default_value_t = true,
        default_missing_value = "true"
    )]
    #[arg(action = ArgAction::Set, num_args = 0..=1, value_parser = BoolishValueParser::new())]
    ip_masq: bool,

    /// Where to serve /healthz and /readyz
    #[arg(long, env = "OVERLAY_HTTP_ADDRESS", default_value = "127.0.0.1:9473")]
    http_address: SocketAddr,

    /// error, warn, info or debug, or a filter such as info,overlay_ebpf=debug
    #[arg(long, env = "OVERLAY_LOG_LEVEL", default_value = "info")]
    log_level: String,

    /// Where the container runtime reads CNI configurations
    #[arg(long, env = "OVERLAY_CNI_CONF_DIR", default_value = DEFAULT_CNI_CONF_DIR)]
    cni_conf_dir: PathBuf,

    /// Where the container runtime finds CNI plugins
    #[arg(long, env = "OVERLAY_CNI_BIN_DIR", default_value = DEFAULT_CNI_BIN_DIR)]
    cni_bin_dir: PathBuf,

    /// Where to pin programs, maps and links; on a BPF file system
    #[arg(long, env = "OVERLAY_PIN_DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,

    /// Where to keep leases and status
    #[arg(long, env = "OVERLAY_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum SubnetSourceFlag {
    /// The same as node
    Auto,
    /// Each Node's spec.podCIDRs
    Node,
}

#[derive(Clone, Copy, ValueEnum)]
enum DatapathFlag {
    /// The fastest that works: tc, else kernel
    Auto,
    /// eBPF at the TC hooks
    Tc,
    /// As tc, but native XDP strips the tunnel headers
    Xdp,
    /// The kernel's VXLAN device, with no eBPF
    Kernel,
}

fn default_node_name() -> Result<String> {
    if let Some(name) = std::env::var("NODE_NAME")
        .ok()
        .filter(|name| !name.is_empty())
    {
        return Ok(name);
    }
    let host = nix::unistd::gethostname().context("the host has no name; pass --node-name")?;
    // The kubelet registers under the host name in lower case.
    Ok(host.to_string_lossy().to_lowercase())
}

fn run(flags: Flags) -> Result<()> {
    let level = &flags.log_level;
    let filter = EnvFilter::try_new(level)
        .with_context(|| format!("--log-level {level:?} is no filter; try info or debug"))?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(stderr().is_terminal())
        .with_writer(stderr)
        .init();

    let config = Config {
        node_name: flags.node_name.map_or_else(default_node_name, Ok)?,
        pod_networks: flags.pod_network,
        nic: NicChoice {
            names: flags.iface,
            patterns: flags.iface_regex,
            can_reach: flags.iface_can_reach,
        },
        datapath: match flags.datapath {
            DatapathFlag::Auto => None,
            DatapathFlag::Tc => Some(Datapath::Tc),
            DatapathFlag::Xdp => Some(Datapath::Xdp),
            DatapathFlag::Kernel => Some(Datapath::Kernel),
        },
        vni: flags.vni,
        port: flags.port,
        masquerade: flags.ip_masq,
        // The plugin gets some of these, and runs in another directory.
        paths: Paths {
            cni_conf_dir: flags.cni_conf_dir,
            cni_bin_dir: flags.cni_bin_dir,
            pins: PinDir(absolute(flags.pin_dir)?),
            state: StateDir(absolute(flags.state_dir)?),
        },
    };
    let kubeconfig = flags.kubeconfig;
    let source = (flags.nodes_file).map_or(NodeSource::Api { kubeconfig }, NodeSource::File);
    agent::block_on(agent::run(config, source, flags.http_address))?
}

fn main() -> ExitCode {
    match run(Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("overlay-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
