//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum, value_parser};
use serde::Serialize;

use crate::remote::Remote;
use crate::row::{Route, Row};
use crate::workload::Workload;

/// Measures overlay beside set-ups shaped like flannel, Calico and Cilium, and prints Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub struct Options {
    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub sections: Vec<Section>,
    /// The rows to measure beside flannel [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    rows: Vec<Row>,
    /// Which to measure of the ways that the sections send packets [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    routes: Vec<Route>,
    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Also measure the last release, in turns with this build: pod-to-pod, service and nodes
    #[arg(long, conflicts_with = "remote")]
    pub released: bool,
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u16).range(1..=100))]
    pub rounds: u16,
    /// The length of one sample
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(10..=5000))]
    pub millis: u32,
    /// The length of one run of iperf3 or sockperf
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=60))]
    pub tool_seconds: u8,
    /// Run in an emulated Linux 6.12, whose clock counts instructions [default sections: encryption, virtio, netkit]
    #[arg(long, conflicts_with_all = ["remote", "save", "released"])]
    pub guest: bool,
    /// Print JSON, with every sample, in place of Markdown
    #[arg(long)]
    pub json: bool,
    /// Also write figures.md, figures.json and the chart benchmark.svg there
    #[arg(long, value_name = "DIRECTORY")]
    pub save: Option<PathBuf>,
    /// After the rounds, record each row's traffic with perf into a file there
    #[arg(long, value_name = "DIRECTORY", conflicts_with_all = ["remote", "guest"])]
    pub profile: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Scale")]
    pub scale: Scale,
    #[command(flatten, next_help_heading = "Two real hosts")]
    pub hosts: Hosts,
}

#[derive(Args)]
pub struct Scale {
    /// Nodes in the API, and peers in the maps
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(10..=30_000))]
    pub nodes: u32,
    /// How many changes of a Node or an endpoint are timed, and how many heartbeats make a batch
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..=10_000))]
    pub changes: u32,
    /// How long the idle agent is watched; its slowest timer runs every 30 s
    #[arg(long, default_value_t = 31, value_parser = value_parser!(u64).range(1..=3600))]
    pub idle_seconds: u64,
    /// With --released, how often each build starts among the Nodes
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=100))]
    pub starts: u16,
    /// Services in the API and in the maps, each with ten endpoints
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(2..=20_000))]
    pub services: u32,
    /// Connections that one pod holds through a Service
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u32).range(1..=220_000))]
    pub connections: u32,
    /// For how long it opens 5,000 more a second
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..=600))]
    pub churn_seconds: u32,
    /// Namespaces in the API, each with 50 Pods and 5 NetworkPolicies
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(10..=2000))]
    pub namespaces: u32,
    /// Subnets in the nodes file
    #[arg(long, default_value_t = 50_000, value_parser = value_parser!(u32).range(10..=65_000))]
    pub subnets: u32,
    /// Pods on the node where ADD is timed
    #[arg(long, default_value_t = 250, value_parser = value_parser!(u32).range(1..=250))]
    pub pods: u32,
}

#[derive(Args)]
pub struct Hosts {
    /// Be the far end for `--remote`, on this TCP and UDP address
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "remote")]
    pub serve: Option<SocketAddr>,
    /// How long to serve
    #[arg(long, default_value_t = 600)]
    pub serve_seconds: u64,
    /// Measure the way to a `--serve`, from the network namespace at PATH if one is given.
    /// Repeatable; the first is the baseline
    #[arg(long, value_name = "NAME=ADDRESS:PORT[@PATH]", conflicts_with_all = ["sections", "rows"])]
    pub remote: Vec<Remote>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Section {
    /// Between pods on two nodes, through a ClusterIP
    Service,
    /// The same with no Service
    PodToPod,
    /// Between pods on one node
    SameNode,
    /// A node's own traffic, node to pod and to ClusterIP, NodePort, and pod to outside
    Host,
    /// Between pods, on two cores at once
    Cores,
    /// TC and XDP on virtio-net, with --guest
    Virtio,
    /// netkit in place of the pods' veths, with --guest
    Netkit,
    /// Between pods through WireGuard, and many WireGuard peers
    Encryption,
    /// p50 and p99 of a round trip
    Latency,
    /// iperf3 and sockperf, on two cores
    Tools,
    /// How fast a stranger's tunnel packets are dropped
    Refusal,
    /// Nanoseconds per packet and verified instructions
    Programs,
    /// Many Nodes on a real API server
    Nodes,
    /// Many Services on a real API server, for the agent and for kube-proxy
    Services,
    /// Many connections from one pod through a Service
    Connections,
    /// Many Pods and NetworkPolicies on a real API server
    Policies,
    /// Many subnets in a nodes file
    Subnets,
    /// CNI ADD on a full node
    Add,
    #[value(skip)]
    Remote,
}

impl Options {
    pub fn wants(&self, section: Section) -> bool {
        self.sections.is_empty() || self.sections.contains(&section)
    }

    pub fn wants_route(&self, route: Route) -> bool {
        self.wants(route.section()) && chosen(&self.routes).contains(&route)
    }

    /// The baseline comes first.
    pub fn rows(&self) -> Vec<Row> {
        let mut rows = chosen(&self.rows);
        if rows[0] != Row::BASELINE {
            rows.insert(0, Row::BASELINE);
        }
        if self.released {
            rows.extend((!rows.contains(&Row::Tc)).then_some(Row::Tc));
            rows.push(Row::Released);
        }
        rows.extend(rows.contains(&Row::Tc).then_some(Row::Straight));
        rows
    }

    pub fn workloads(&self) -> Vec<Workload> {
        chosen(&self.workloads)
    }

    pub fn sample_length(&self) -> Duration {
        Duration::from_millis(self.millis.into())
    }
}

/// The selected values in their usual order, or all if none was selected.
fn chosen<T: ValueEnum + PartialEq>(selected: &[T]) -> Vec<T> {
    let wanted = |value: &&T| selected.is_empty() || selected.contains(value);
    T::value_variants().iter().filter(wanted).cloned().collect()
}
