//! Prometheus metrics. No label names a peer or a pod, so their number does not grow with the
//! cluster. The names are a stable interface.

mod encryption;
mod policy;
mod services;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Add;
use std::time::Duration;

use overlay_common::abi::{MAX_NODES, MAX_PODS, MAX_STACK_FLOWS, MAX_SUBNETS};
use overlay_common::outcome::{Action, Outcome};
use overlay_common::tables::Count;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::ipam::store::Store;
use crate::kernel::maps::{Tables, name_in};
use crate::kernel::nft;
use crate::model::family::Family;
use crate::model::health::{Health, Reach};
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::model::subnet::Subnet;
use crate::resource::policy::denials::AUDITED;
use crate::resource::ruleset::TABLE;
use crate::resource::stack_flows;

/// The classic text format, which every Prometheus and `promtool` read.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Metrics {
    registry: Registry,
    pub passes: PassMetrics,
}

#[derive(Clone)]
pub struct PassMetrics {
    seconds: Histogram,
    errors: Counter,
}

impl PassMetrics {
    pub fn observe(&self, duration: Duration, failed: bool) {
        self.seconds.observe(duration.as_secs_f64());
        self.errors.inc_by(failed.into());
    }
}

impl Metrics {
    pub fn new(
        status: watch::Receiver<Status>,
        health: watch::Receiver<Health>,
        state: StateDir,
    ) -> Self {
        let passes = PassMetrics {
            seconds: Histogram::new(exponential_buckets(0.001, 4.0, 8)),
            errors: Counter::default(),
        };
        let mut registry = Registry::with_prefix("overlay");
        registry.register(
            "reconcile_duration_seconds",
            "Duration of one reconcile pass",
            passes.seconds.clone(),
        );
        registry.register(
            "reconcile_errors",
            "Reconcile passes that failed",
            passes.errors.clone(),
        );
        registry.register_collector(Box::new(AtScrape {
            status,
            health,
            state,
        }));
        Self { registry, passes }
    }

    /// Blocks while it reads maps, files and nftables counters.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a String does not fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

/// Reads the maps and the latest status when Prometheus asks.
#[derive(Debug)]
struct AtScrape {
    status: watch::Receiver<Status>,
    health: watch::Receiver<Health>,
    state: StateDir,
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn family<'l, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        samples: impl IntoIterator<Item = (Labels<'l>, M)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples
            .into_iter()
            .try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }

    fn gauges<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'l>, f64)>,
    ) -> fmt::Result {
        let samples = samples
            .into_iter()
            .map(|(labels, value)| (labels, ConstGauge::new(value)));
        self.family(name, help, MetricType::Gauge, samples)
    }

    fn counters<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'l>, u64)>,
    ) -> fmt::Result {
        let samples = samples
            .into_iter()
            .map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.family(name, help, MetricType::Counter, samples)
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) -> fmt::Result {
        ConstGauge::new(value).encode(self.0.encode_descriptor(
            name,
            help,
            None,
            MetricType::Gauge,
        )?)
    }
}

impl Collector for AtScrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        // What may be slow comes first: while the status is borrowed, the reconciler cannot publish.
        let nft_drops = nft::counters(TABLE).unwrap_or_default();
        let pods = Store::new(&self.state)
            .addresses()
            .unwrap_or_default()
            .len();
        let encryption = encryption::Reading::take(&self.state);
        let (mut out, status) = (Families(encoder), self.status.borrow());
        node_metrics(&mut out, &status, pods)?;
        peer_metrics(&mut out, &status, &self.health.borrow())?;
        encryption.encode(&mut out, &status)?;
        let tables = Tables::open(&status.pin_dir).ok();
        packet_metrics(&mut out, tables.as_ref(), &nft_drops)?;
        policy::encode(&mut out, &nft_drops)?;
        services::encode(&mut out, tables.as_ref())
    }
}

fn node_metrics(out: &mut Families, status: &Status, pods: usize) -> fmt::Result {
    let datapath = status
        .datapath
        .map_or("none".into(), |datapath| datapath.to_string());
    let labels = vec![
        ("version", status.agent_version.as_str()),
        ("datapath", &datapath),
    ];
    out.gauges(
        "info",
        "The agent's version and the datapath in use.",
        [(labels, 1.0)],
    )?;
    out.gauge(
        "ready",
        "1 if this node can serve pods.",
        u8::from(status.is_ready()).into(),
    )?;

    let mut problems = BTreeMap::<&str, f64>::new();
    for problem in &status.problems {
        *problems.entry(&problem.code).or_default() += 1.0;
    }
    let problems = problems
        .into_iter()
        .map(|(code, count)| (vec![("code", code)], count));
    out.gauges("problems", "Current problems, by code.", problems)?;
    let repairs = ConstCounter::new(
        status
            .last_repair
            .as_ref()
            .map_or(0, |repair| repair.number),
    );
    let help = "Times that the agent restored state that something else had changed.";
    repairs.encode(
        out.0
            .encode_descriptor("repairs", help, None, MetricType::Counter)?,
    )?;

    let own = status.local.iter().flat_map(|local| &local.subnets);
    let capacity = status
        .local
        .as_ref()
        .map_or(0, |local| local.pod_capacity());
    out.gauge(
        "pod_addresses_used",
        "Addresses leased on this node.",
        pods as f64,
    )?;
    out.gauge(
        "pod_addresses_capacity",
        "Addresses that this node's subnets hold.",
        capacity as f64,
    )?;
    let subnets = own.chain(status.peers.iter().flat_map(|peer| &peer.subnets));
    let pool = Subnet::primary(
        status
            .local
            .as_ref()
            .map_or(&[], |local| &local.networks.pods),
    );
    // With two families, IPv4 is the one that runs out.
    let family = status
        .local
        .as_ref()
        .and_then(|local| local.pod_families().next());
    let addresses = |s: &Subnet| {
        if Some(s.family()) == family {
            2_f64.powi(s.host_bits().into())
        } else {
            0.0
        }
    };
    let [given, size]: [f64; 2] = [
        subnets.clone().map(addresses).fold(0.0, f64::add),
        pool.iter().map(addresses).fold(0.0, f64::add),
    ];
    out.gauge(
        "pod_network_addresses_used",
        "Addresses in all nodes' subnets.",
        given,
    )?;
    out.gauge(
        "pod_network_addresses_capacity",
        "Addresses in the pod network; 0 if its range is unknown.",
        size,
    )?;

    let mut maps = services::map_sizes();
    maps.extend(policy::map_sizes());
    for family in Family::ALL {
        let local = status.local.as_ref();
        let own = local
            .and_then(|local| local.tunnel_over(family))
            .into_iter()
            .count();
        let ends = status.peers.iter().flat_map(|peer| &peer.ends);
        let pods = if local.is_some_and(|local| local.has_pods_in(family)) {
            pods
        } else {
            0
        };
        let rows = [
            (
                "peers",
                subnets
                    .clone()
                    .filter(|subnet| subnet.family() == family)
                    .count(),
                MAX_SUBNETS,
            ),
            (
                "nodes",
                own + ends.filter(|end| end.underlay() == family).count(),
                MAX_NODES,
            ),
            ("pods", pods, MAX_PODS),
            (
                "stack_flows",
                stack_flows::recorded_flows(family),
                MAX_STACK_FLOWS,
            ),
        ];
        maps.extend(
            rows.map(|(stem, used, most)| (name_in(family, stem), used as f64, most as f64)),
        );
    }
    let entries = maps
        .iter()
        .map(|(map, used, _)| (vec![("map", map.as_str())], *used));
    out.gauges("map_entries", "Entries in each eBPF map.", entries)?;
    let capacities = maps
        .iter()
        .map(|(map, _, most)| (vec![("map", map.as_str())], *most));
    out.gauges(
        "map_capacity",
        "Maximum entries of each eBPF map.",
        capacities,
    )
}

fn peer_metrics(out: &mut Families, status: &Status, health: &Health) -> fmt::Result {
    let peers = status.peers.iter();
    let peers = peers.map(|peer| health.of(&peer.name));
    let count = |reach| peers.clone().filter(|peer| peer.reach == reach).count() as f64;
    let by_health = Reach::ALL.map(|reach| (vec![("health", reach.name())], count(reach)));
    out.gauges(
        "peers",
        "Routed peers, by what the probes found.",
        by_health,
    )?;
    let narrow = peers.clone().filter(|peer| peer.path_mtu.is_some()).count();
    out.gauge(
        "peers_narrow",
        "Peers whose path MTU is below the NIC's MTU.",
        narrow as f64,
    )?;
    let slowest = peers
        .filter_map(|peer| peer.round_trip_micros)
        .max()
        .unwrap_or(0);
    out.gauge(
        "peer_round_trip_max_seconds",
        "The slowest peer's last round trip.",
        f64::from(slowest) / 1e6,
    )
}

fn packet_metrics(
    out: &mut Families,
    tables: Option<&Tables>,
    nft_drops: &[(String, Count)],
) -> fmt::Result {
    let count = |outcome| {
        tables
            .and_then(|tables| tables.count(outcome).ok())
            .unwrap_or_default()
    };
    let counts: Vec<_> = Outcome::ALL
        .iter()
        .map(|&outcome| (outcome, count(outcome)))
        .collect();
    let with = |actions: &'static [Action]| {
        counts
            .iter()
            .filter(move |(o, _)| actions.contains(&o.action()))
    };
    let path = |outcome: &Outcome| {
        vec![
            ("path", outcome.action().name()),
            ("reason", outcome.name()),
        ]
    };
    let reason = |outcome: &Outcome| vec![("reason", outcome.name())];
    let carried = with(&[Action::Fast, Action::Kernel]);
    out.counters(
        "packets",
        "Packets that the eBPF programs forwarded or passed to the kernel.",
        carried.clone().map(|(o, c)| (path(o), c.packets)),
    )?;
    out.counters(
        "bytes",
        "Bytes that the eBPF programs forwarded or passed to the kernel.",
        carried.map(|(o, c)| (path(o), c.bytes)),
    )?;
    out.counters(
        "drops",
        "Packets that the eBPF programs dropped.",
        (with(&[Action::Drop]).map(|(o, c)| (reason(o), c.packets))).chain(policy::drops(tables)),
    )?;
    let by_rules = nft_drops
        .iter()
        .filter(|(name, _)| name != AUDITED)
        .map(|(name, count)| (vec![("reason", name.as_str())], count.packets));
    out.counters(
        "kernel_path_drops",
        "Packets that overlay's nftables rules dropped.",
        by_rules,
    )?;
    out.counters(
        "notes",
        "Datapath events that neither forwarded nor dropped a packet.",
        with(&[Action::Note]).map(|(o, c)| (reason(o), c.packets)),
    )
}
