//! The agent's flags. Each is also an `OVERLAY_*` variable.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};
use overlay_agent::agent::{Encryption, Marks, Options, PolicyMode, ServiceMode};
use overlay_agent::model::config::{Config, Datapath, Masquerade, NicChoice, TunnelChoice, Vni};
use overlay_agent::model::net_conf::NetConf;
use overlay_agent::model::subnet::Subnet;
use regex_lite::Regex;

use crate::flannel::FlannelFlags;
use overlay_agent::flags::{AddressingFlags, ClusterFlags, PathFlags, read_net_conf, read_secret};

const FLANNEL_NET_CONF: &str = "/etc/kube-flannel/net-conf.json";

/// Runs overlay's pod network on this node.
#[derive(Parser)]
#[command(name = "overlay-agent", version)]
pub struct Flags {
    /// This node's name in Kubernetes [default: NODE_NAME, else the host name]
    #[arg(long)]
    node_name: Option<String>,

    #[command(flatten)]
    pub cluster: ClusterFlags,

    #[command(flatten)]
    addressing: AddressingFlags,

    /// The CNI IPAM plugin to use with Calico's blocks
    #[arg(long, default_value = "calico-ipam", value_name = "NAME")]
    ipam_plugin: String,

    /// The interface for VXLAN traffic, by name, address or CIDR; repeatable [default: the one with the
    /// Node's InternalIP]
    #[arg(long, value_delimiter = ',')]
    iface: Vec<String>,

    /// Use the interface whose address or name matches this; repeatable
    #[arg(long, value_name = "REGEX")]
    iface_regex: Vec<Regex>,

    /// Use the interface that has the route to this address
    #[arg(long, value_name = "ADDRESS")]
    iface_can_reach: Option<IpAddr>,

    /// The address that other nodes send VXLAN traffic to [default: the interface's]
    #[arg(long, value_name = "ADDRESS")]
    public_ip: Option<IpAddr>,

    /// As --public-ip, for IPv6
    #[arg(long, value_name = "ADDRESS")]
    public_ipv6: Option<Ipv6Addr>,

    /// Have other nodes send to the Node's ExternalIP, as behind 1:1 NAT
    #[arg(long)]
    advertise_external_ip: bool,

    /// Route directly, without VXLAN, to nodes on the same layer 2 network
    #[arg(long)]
    direct_routing: bool,

    /// How pod-to-pod packets are forwarded
    #[arg(long, value_enum, default_value_t = DatapathFlag::Auto)]
    datapath: DatapathFlag,

    /// Who translates pods' traffic to Services. kube-proxy must run in either case
    #[arg(long, value_enum, default_value_t)]
    services: ServiceMode,

    /// What becomes of NetworkPolicies and ClusterNetworkPolicies
    #[arg(long, value_enum, default_value_t)]
    network_policy: PolicyMode,

    /// Whether pod traffic between nodes is encrypted. Change a running cluster by way of migrate
    #[arg(long, value_enum, default_value_t)]
    encryption: Encryption,

    /// WireGuard's UDP port; over IPv6 it takes the next [default: the one that this node or flannel
    /// on it has announced, else 51820]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..65_535))]
    wireguard_port: Option<u16>,

    /// A file with a preshared key for WireGuard, the same on every node
    #[arg(long, value_name = "FILE")]
    preshared_key_file: Option<PathBuf>,

    /// The VXLAN network identifier, the same on every node [default: flannel's, if it ran on
    /// this node, else 1; 4096 with Calico]
    #[arg(long)]
    vni: Option<Vni>,

    /// The tunnel's UDP port, the same on every node [default: flannel's, if it ran on this
    /// node, else 8472; 4789 with Calico]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,

    /// The MTU between nodes; pods get 50 less, 70 over IPv6, or 80 with encryption
    /// [default: the interface's]
    #[arg(long, value_parser = value_parser!(u32).range(626..=65_535))]
    mtu: Option<u32>,

    /// Masquerade (SNAT) pod traffic that leaves the pod network
    #[arg(long, default_value_t = true)]
    ip_masq: bool,

    /// Destinations that are not masqueraded, and so see pods' own addresses; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    non_masquerade_cidrs: Vec<Subnet>,

    /// Copy a pod's multicast and broadcast packets to the other pods of its node
    #[arg(long)]
    multicast: bool,

    /// Accept pod traffic in an iptables FORWARD chain whose policy is DROP
    #[arg(long, default_value_t = true)]
    iptables_forward_rules: bool,

    /// The two bits of the packet mark (fwmark) that overlay may use
    #[arg(long, default_value_t, value_name = "MASK")]
    mark_mask: Marks,

    /// Probe other nodes for reachability and path MTU
    #[arg(long, default_value_t = true)]
    peer_probes: bool,

    /// flannel's net-conf.json; flags override it [default: /etc/kube-flannel/net-conf.json, if
    /// it exists]
    #[arg(long, value_name = "FILE")]
    net_config_path: Option<PathBuf>,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, default_value = "127.0.0.1:9473")]
    http_address: SocketAddr,

    /// error, warn, info or debug, or a filter such as info,overlay_ebpf=debug
    #[arg(long, default_value = "info")]
    pub log_level: String,

    /// The format of log lines
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    #[command(flatten)]
    paths: PathFlags,

    #[command(flatten, next_help_heading = "flannel compatibility")]
    flannel: FlannelFlags,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum DatapathFlag {
    /// The fastest that works: tc, else kernel
    Auto,
    /// eBPF at the TC hooks
    Tc,
    /// As tc, but incoming VXLAN is decapsulated by XDP in the NIC's driver
    Xdp,
    /// The kernel's VXLAN device, with no eBPF
    Kernel,
}

impl Flags {
    pub fn http_address(&self) -> SocketAddr {
        self.flannel.health_address().unwrap_or(self.http_address)
    }

    fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.marks = self.mark_mask;
        options.non_masquerade = Subnet::union(self.non_masquerade_cidrs.iter().copied());
        options.multicast = self.multicast;
        options.services = self.services;
        options.network_policy = self.network_policy;
        options.encryption = self.encryption;
        options.wireguard_port = self.wireguard_port;
        if let Some(path) = &self.preshared_key_file {
            let unusable = || format!("cannot use {} as --preshared-key-file", path.display());
            options.preshared_key = Some(read_secret(path).with_context(unusable)?);
        }
        Ok(options)
    }

    pub fn into_settings(self) -> Result<(Config, Options)> {
        self.flannel.refuse_unsupported()?;
        let mut options = self.options()?;
        let net_conf = self.net_conf(&mut options)?;
        let mut addressing = self.addressing.into_addressing();
        if addressing.pod_networks.is_empty() {
            addressing.pod_networks = net_conf.networks;
        }
        addressing.block_prefix = addressing
            .block_prefix
            .or(net_conf.subnet_len.filter(|&n| n <= 30));
        let (vni, port, mtu) = (self.vni, self.port, self.mtu);
        let config = Config {
            node_name: self.node_name.map_or_else(default_node_name, Ok)?,
            addressing,
            ipam_plugin: self.ipam_plugin,
            nic: NicChoice {
                names: self.iface,
                patterns: self.iface_regex,
                can_reach: self.iface_can_reach,
            },
            public_ips: self
                .public_ipv6
                .map(IpAddr::V6)
                .into_iter()
                .chain(self.public_ip)
                .collect(),
            advertise_external_ip: self.advertise_external_ip,
            direct_routing: self.direct_routing || net_conf.direct_routing,
            datapath: match self.datapath {
                DatapathFlag::Auto => None,
                DatapathFlag::Tc => Some(Datapath::Tc),
                DatapathFlag::Xdp => Some(Datapath::Xdp),
                DatapathFlag::Kernel => Some(Datapath::Kernel),
            },
            tunnel: TunnelChoice { vni, port, mtu }.or(net_conf.tunnel),
            masquerade: match (self.ip_masq, self.flannel.ip_masq_fully_random_disable) {
                (false, _) => Masquerade::Off,
                (true, true) => Masquerade::SamePorts,
                (true, false) => Masquerade::RandomPorts,
            },
            forward_rules: self.iptables_forward_rules,
            peer_probes: self.peer_probes,
            paths: self.paths.into_paths()?,
        };
        Ok((config, options))
    }

    fn net_conf(&self, options: &mut Options) -> Result<NetConf> {
        let default = Some(Path::new(FLANNEL_NET_CONF)).filter(|path| path.exists());
        let Some(path) = self.net_config_path.as_deref().or(default) else {
            return Ok(NetConf::default());
        };
        read_net_conf(path, options)
            .with_context(|| format!("cannot use {} as --net-config-path", path.display()))
    }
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
