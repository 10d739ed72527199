//! One real agent, and then the real kube-proxy, among thousands of Services on a real API server.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use overlay_tests::{Agent, Api, ControlPlane, Fabric, KubeProxy, Node, NodeSpec, ProxyMode};

use super::{PATIENCE, map_mebibytes, peak_rss_mebibytes, poll, side_by_side};
use crate::made_up::{self, ENDPOINTS};
use crate::options::{Options, Scale, Section};
use crate::pins::Frontends;
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::Distribution;

const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(50);
/// Slow changes must not hold up the run.
const TIME_FOR_CHANGES: Duration = Duration::from_secs(30);
const COLUMNS: [&str; 5] = [
    "start until all is programmed (s)",
    "peak RSS (MiB)",
    "a changed endpoint, p50 (ms)",
    "p99 (ms)",
    "changes timed",
];

struct Cluster<'a> {
    api: Api,
    fabric: &'a Fabric,
    plane: &'a ControlPlane,
    scale: &'a Scale,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let scale = &options.scale;
    eprintln!("creating {} Services", scale.services);
    let fabric = Fabric::new();
    let plane = ControlPlane::start(&fabric);
    let api = Api::open(&fabric, &plane);
    made_up::house(&fabric);
    api.create_node(&made_up::node_of_all_pods().to_json())?;
    side_by_side(scale.services, |index| {
        api.create_service(&made_up::service(index, 0))
    })?;
    let cluster = Cluster {
        api,
        fabric: &fabric,
        plane: &plane,
        scale,
    };

    let (services, endpoints) = (scale.services, scale.services * ENDPOINTS);
    let title = format!("{services} Services with {endpoints} endpoints on a real API server");
    let mut table = Table::new(Section::Services, title, COLUMNS);
    cluster.measure_agent(&mut table, report)?;
    let proxies = [
        (ProxyMode::Nftables, NodeSpec::birch()),
        (ProxyMode::Iptables, NodeSpec::cedar()),
    ];
    for (version, (mode, spec)) in (2..).zip(proxies) {
        let name = format!("kube-proxy, {}", format!("{mode:?}").to_lowercase());
        match cluster.measure_proxy(mode, &spec, version)? {
            Some(figures) => table.line(name, figures),
            None => report.note(&format!("{name}, had written no rules after {PATIENCE:?}.")),
        }
    }
    report.tables.push(table);
    Ok(())
}

fn line(seconds: f64, rss: f64, delays: &Distribution) -> Vec<Figure> {
    let numbers = [seconds, rss, delays.median(), delays.quantile(0.99)].map(Figure::Number);
    [&numbers[..], &[Figure::Count(delays.count() as u64)]].concat()
}

impl Cluster<'_> {
    fn join(&self, spec: &NodeSpec) -> Result<Node> {
        self.api.create_node(&spec.to_json())?;
        Ok(self.fabric.add_node(spec))
    }

    /// The milliseconds from each request's start until `mark` of its Service has changed.
    fn time_changes<T: PartialEq>(
        &self,
        version: u32,
        pause: Duration,
        mark: impl Fn(u32) -> T,
    ) -> Result<Distribution> {
        let (deadline, mut delays) = (Instant::now() + TIME_FOR_CHANGES, Vec::new());
        for index in (0..self.changed()).take_while(|_| Instant::now() < deadline) {
            let ([_, slice], earlier) = (made_up::service(index, version), mark(index));
            let start = Instant::now();
            self.api.replace_slice(&slice)?;
            let seconds = poll(start, pause, || mark(index) != earlier);
            ensure!(seconds.is_some(), "a change never took effect");
            delays.extend(seconds.map(|seconds| seconds * 1e3));
            sleep(PAUSE_BETWEEN_CHANGES);
        }
        Ok(Distribution::of(delays))
    }

    /// So many of the first Services get a change.
    fn changed(&self) -> u32 {
        self.scale.changes.min(self.scale.services / 2)
    }

    fn measure_agent(&self, table: &mut Table, report: &mut Report) -> Result<()> {
        eprintln!("measuring an agent among them");
        let node = self.join(&NodeSpec::alder())?;
        let source = ["--kubeconfig", self.plane.install_agent_kubeconfig(&node)];
        let without = Agent::start(&node, &[&source[..], &["--services", "off"]].concat());
        let (rss_without, maps_without) =
            (peak_rss_mebibytes(&without.process)?, map_mebibytes(&node)?);
        drop(without);
        node.try_overlayctl(&["uninstall"])?;

        let (start, agent) = (Instant::now(), Agent::spawn(&node, &source));
        let all = || (0..self.scale.services).map(made_up::cluster_ip);
        let seconds = poll(start, Duration::from_millis(10), || {
            node.run(Frontends::open)
                .is_ok_and(|map| all().rev().all(|address| map.is_taken(address)))
        });
        let Some(seconds) = seconds else {
            anyhow::bail!("the agent did not program every Service:\n{}", agent.log());
        };
        let map = node.run(Frontends::open)?;
        let before = Vec::from_iter(all().map(|address| map.get(address)));
        ensure!(
            before
                .iter()
                .flatten()
                .all(|row| row.count == u64::from(ENDPOINTS))
        );
        let delays = self.time_changes(1, Duration::from_micros(250), |index| {
            map.get(made_up::cluster_ip(index))
        })?;
        let rewritten = all()
            .zip(before)
            .filter(|&(address, row)| map.get(address) != row);
        let others = (rewritten.count() - delays.count()) as f64;
        // The peak may come when the agent reads its maps back, which it does each minute.
        sleep(
            (2 * Duration::from_secs(self.scale.idle_seconds) + Duration::from_secs_f64(seconds))
                .saturating_sub(start.elapsed()),
        );
        let rss = peak_rss_mebibytes(&agent.process)?;
        table.line("overlay", line(seconds, rss, &delays));
        let maps = map_mebibytes(&node)? - maps_without;
        report.note(&format!(
            "{} Services take {maps:.1} MiB more of maps.",
            self.scale.services
        ));
        for (name, value, most) in [
            (COLUMNS[0], seconds, 5.0),
            (
                "peak RSS above that with --services off (MiB)",
                rss - rss_without,
                40.0,
            ),
            (
                "a changed endpoint until it is in the map, p99 (ms)",
                delays.quantile(0.99),
                50.0,
            ),
            ("other Services that changes rewrote", others, 0.0),
        ] {
            let what = format!("{} Services: {name}", self.scale.services);
            report.target(Section::Services, what, value, Bound::AtMost(most));
        }
        Ok(())
    }

    /// Its memory leaves out the tools that it runs, and the kernel's.
    fn measure_proxy(
        &self,
        mode: ProxyMode,
        spec: &NodeSpec,
        version: u32,
    ) -> Result<Option<Vec<Figure>>> {
        const SYNCED_AT: &str =
            r#"kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}"#;
        const PAUSE: Duration = Duration::from_millis(20);
        eprintln!("measuring kube-proxy in {mode:?} mode among them");
        let node = self.join(spec)?;
        let (start, proxy) = (Instant::now(), KubeProxy::spawn(self.plane, &node, mode));
        let synced_at = || proxy.metric(SYNCED_AT).unwrap_or(0.0);
        let Some(seconds) = poll(start, 5 * PAUSE, || synced_at() > 0.0) else {
            return Ok(None);
        };
        let delays = self.time_changes(version, PAUSE, |_| synced_at())?;
        Ok(Some(line(
            seconds,
            peak_rss_mebibytes(&proxy.process)?,
            &delays,
        )))
    }
}
