//! Work per CPU-second of each row and workload, and the targets for it.

use anyhow::{Context, Result};
use serde::Serialize;

use crate::meter::Meter;
use crate::options::Options;
use crate::profile;
use crate::report::{Bound, Figure, Report, Table};
use crate::row::{Route, Row};
use crate::statistics::{Spread, interleaved};
use crate::testbed::Testbed;
use crate::workload::Workload;

/// The least multiple of a baseline that a row is to reach, in [`Workload::CLASSIC`]'s order.
#[rustfmt::skip]
const TARGETS: [(Route, Row, Row, &[f64]); 24] = [
    (Route::Encrypted, Row::Wireguard, Row::FlannelWireguard, &[1.2, 1.0, 1.0, 1.0, 1.0]),
    (Route::PodToPod, Row::Tc, Row::Flannel, &[2.2, 2.0, 2.0, 1.8, 1.25]),
    (Route::PodToPod, Row::Tc, Row::Cilium, &[1.4, 1.35, 1.3, 1.3, 1.1]),
    (Route::PodToPod, Row::Tc, Row::KubeProxy, &[1.0, 1.0, 1.0, 0.9]),
    (Route::PodToPod, Row::Direct, Row::Tc, &[1.0; 5]),
    (Route::PodToPod, Row::Tc, Row::Released, &[0.97; 5]),
    (Route::Service, Row::Tc, Row::Flannel, &[2.0, 1.9, 1.8, 1.6, 1.0]),
    (Route::Service, Row::Tc, Row::Straight, &[0.92, 0.92, 0.85, 0.92]),
    (Route::Service, Row::Services, Row::Tc, &[0.95; 4]),
    (Route::PodToPod, Row::Policy, Row::Tc, &[0.9, 0.9, 0.8, 0.9]),
    (Route::PodToPod, Row::ManyRules, Row::Policy, &[0.9; 4]),
    (Route::PodToPod, Row::Unselected, Row::Tc, &[0.98; 4]),
    (Route::Service, Row::Policy, Row::Flannel, &[2.0, 1.9, 1.7, 1.6, 1.2]),
    (Route::PodToPod, Row::Tc, Row::Host, &[0.78, 0.78, 0.78, 0.85, 0.85]),
    (Route::PodToPod, Row::Kernel, Row::Flannel, &[1.0; 5]),
    (Route::Service, Row::Kernel, Row::Flannel, &[1.0; 5]),
    (Route::PodToPod, Row::Xdp, Row::Flannel, &[1.0; 5]),
    (Route::SameNode, Row::Tc, Row::Cilium, &[1.0; 4]),
    (Route::NodeToNode, Row::Tc, Row::Flannel, &[0.97; 5]),
    (Route::NodeToNode, Row::Policy, Row::Flannel, &[0.97; 5]),
    (Route::NodeToPod, Row::Tc, Row::Flannel, &[1.0; 5]),
    (Route::NodeToService, Row::Tc, Row::Flannel, &[1.0; 5]),
    (Route::NodePort, Row::Tc, Row::Flannel, &[1.0; 5]),
    (Route::ToOutside, Row::Tc, Row::Flannel, &[1.0; 5]),
];

/// Rows that are also shown as a multiple of another than the flannel shape.
const PAIRS: [(Row, Row); 15] = [
    (Row::Tc, Row::Host),
    (Row::Xdp, Row::Tc),
    (Row::Netkit, Row::Tc),
    (Row::Policy, Row::Tc),
    (Row::ManyRules, Row::Policy),
    (Row::Unselected, Row::Tc),
    (Row::Tc, Row::Straight),
    (Row::Services, Row::Tc),
    (Row::Tc, Row::Released),
    (Row::Tc, Row::Cilium),
    (Row::Tc, Row::KubeProxy),
    (Row::Direct, Row::Tc),
    (Row::Direct, Row::FlannelDirect),
    (Row::Ipv6, Row::FlannelIpv6),
    (Row::Peers, Row::Tc),
];

#[derive(Serialize)]
pub struct Series {
    pub route: Route,
    pub row: Row,
    pub workload: Workload,
    unit: &'static str,
    per_cpu_second: Spread,
    /// To the flannel shape.
    pub ratio: Spread,
    samples: Vec<f64>,
}

pub fn measure(
    route: Route,
    testbeds: &[Testbed],
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let mut workloads = options.workloads();
    workloads.retain(|workload| workload.suits(route));
    if workloads.is_empty() {
        return Ok(());
    }
    let mut results = Results(Vec::new());
    for &workload in &workloads {
        eprintln!("measuring {}: {}", route.title(), workload.title());
        let samples = sample(route, workload, testbeds, options).context(workload.title())?;
        for (testbed, rates) in testbeds.iter().zip(&samples) {
            results.0.push(Series {
                route,
                row: testbed.row,
                workload,
                unit: workload.unit(),
                per_cpu_second: Spread::of(rates.clone()),
                ratio: Spread::of_ratios(rates, &samples[0]),
                samples: rates.clone(),
            });
        }
    }
    report.note("These are CPU costs, not a NIC's throughput.");
    results.tabulate(route, testbeds, &workloads, report);
    results.judge(route, options.scale.nodes, report);
    report.results.extend(results.0);
    Ok(())
}

fn sample(
    route: Route,
    workload: Workload,
    testbeds: &[Testbed],
    options: &Options,
) -> Result<Vec<Vec<f64>>> {
    Meter::on_one_core(|meter| {
        let meter = match route {
            Route::Encrypted => &Meter::by_the_clock(),
            Route::OverVirtio => &Meter::while_busy(),
            _ => meter,
        };
        let sample = |testbed: &Testbed, length| {
            let rate = workload.sample(&testbed.ends, meter, length);
            if workload.makes_many_flows() {
                testbed.forget_connections();
            }
            rate.context(testbed.row.title())
        };
        let length = options.sample_length();
        for testbed in testbeds {
            testbed.set_offloads(workload.offloads());
            // Resolves neighbours and warms caches, as opening the flows does anyway.
            if workload != Workload::Flows {
                sample(testbed, length / 5)?;
            }
        }
        let samples = Testbed::verifying(testbeds, workload.is_one_connection(), || {
            interleaved(testbeds, options.rounds, |testbed| sample(testbed, length))
        })?;
        if let Some(directory) = &options.profile {
            for testbed in testbeds {
                let subject = (route, workload, testbed.row);
                profile::record(directory, subject, || sample(testbed, length))?;
            }
        }
        Ok(samples)
    })
}

/// Of one route, by workload and then by row.
struct Results(Vec<Series>);

impl Results {
    fn of(&self, row: Row) -> impl Iterator<Item = &Series> {
        self.0.iter().filter(move |series| series.row == row)
    }

    fn ratios(&self, row: Row, baseline: Row) -> impl Iterator<Item = (Workload, Spread)> {
        let pairs = self.of(row).zip(self.of(baseline));
        pairs.map(|(own, base)| (own.workload, Spread::of_ratios(&own.samples, &base.samples)))
    }

    fn tabulate(&self, route: Route, testbeds: &[Testbed], of: &[Workload], report: &mut Report) {
        let (section, name) = (route.section(), route.title());
        let titles = || of.iter().map(|workload| workload.title());
        let title = format!("{name}, as a multiple of the flannel shape: median (quartiles)");
        let mut ratios = Table::new(section, title, titles());
        let with_units = of.iter().map(|w| format!("{} ({})", w.title(), w.unit()));
        let mut rates = Table::new(section, format!("{name}, per CPU-second"), with_units);
        for row in testbeds.iter().map(|testbed| testbed.row) {
            ratios.line(row.title(), self.of(row).map(|s| Figure::Ratio(s.ratio)));
            let medians = self.of(row).map(|series| series.per_cpu_second.median);
            rates.line(row.title(), medians.map(Figure::Number));
        }
        report.tables.extend([ratios, rates]);

        let has = |row| self.of(row).next().is_some();
        let mut pairs = PAIRS.to_vec();
        pairs.retain(|&(row, baseline)| has(row) && has(baseline));
        if !pairs.is_empty() {
            let mut table = Table::new(section, format!("{name}, other ratios"), titles());
            for (row, baseline) in pairs {
                let ratios = self.ratios(row, baseline);
                let name = format!("{} / {}", row.title(), baseline.title());
                table.line(name, ratios.map(|(_, ratio)| Figure::Ratio(ratio)));
            }
            report.tables.push(table);
        }
    }

    fn judge(&self, route: Route, peers: u32, report: &mut Report) {
        for (_, row, baseline, bounds) in TARGETS.into_iter().filter(|target| target.0 == route) {
            for (workload, ratio) in self.ratios(row, baseline) {
                let mut bounds = Workload::CLASSIC.iter().zip(bounds);
                if let Some((_, &bound)) = bounds.find(|&(&each, _)| each == workload) {
                    let (way, own, base) = (route.title(), row.title(), baseline.title());
                    let what = format!("{way}, {own} / {base}: {}", workload.title());
                    report.target(route.section(), what, ratio.median, Bound::AtLeast(bound));
                }
            }
        }
        let mut costs = self.ratios(Row::Tc, Row::Peers);
        if let Some((_, cost)) = costs.find(|&(workload, _)| workload == Workload::Udp) {
            let what = format!("Cost of a 64-byte UDP packet, {peers} more peers / none");
            report.target(route.section(), what, cost.median, Bound::AtMost(1.05));
        }
    }
}
