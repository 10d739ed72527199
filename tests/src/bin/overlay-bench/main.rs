//! `cargo xtask bench`: overlay beside set-ups shaped like its peers, and at scale.
//! docs/benchmark.md gives the method.

mod assembler;
mod chart;
mod cores;
mod devices;
mod encryption;
mod frames;
mod guest;
mod kube_proxy;
mod latency;
mod made_up;
mod meter;
mod options;
mod outside;
mod pins;
mod policy;
mod profile;
mod programs;
mod refusal;
mod remote;
mod report;
mod row;
mod scale;
mod shapes;
mod statistics;
mod testbed;
mod throughput;
mod workload;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use overlay_tests::{ControlPlane, Fabric};

use crate::kube_proxy::ProxyRules;
use crate::options::{Options, Section};
use crate::report::Report;
use crate::row::{Route, Row};
use crate::testbed::Testbed;

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(address) = options.hosts.serve {
        return remote::serve(address, options.hosts.serve_seconds);
    }
    if options.guest {
        return guest::run(&options);
    }
    let mut report = Report::new(&options)?;
    if let Some(directory) = &options.save {
        // Now, rather than fail after minutes of measuring.
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
    }
    let outcome = match options.hosts.remote.is_empty() {
        true => measure_in_the_lab(&options, &mut report),
        false => remote::measure(&options, &mut report),
    };
    if outcome.is_err() {
        if report.tables.is_empty() {
            return outcome;
        }
        report.note("The run failed, so some sections are missing.");
    }
    report.put_in_order();
    print!("{}", report.render(options.json)?);
    outcome?;
    (options.save.as_deref()).map_or(Ok(()), |directory| save(&report, directory))
}

fn save(report: &Report, directory: &Path) -> Result<()> {
    let mut files = vec![
        ("figures.md", report.render(false)?),
        ("figures.json", report.render(true)?),
    ];
    files.extend(chart::draw(report).map(|svg| ("benchmark.svg", svg)));
    files.into_iter().try_for_each(|(name, text)| {
        let path = directory.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    })
}

fn measure_in_the_lab(options: &Options, report: &mut Report) -> Result<()> {
    // Each pod's namespaces are held by descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let shares_testbeds = [
        Section::PodToPod,
        Section::Cores,
        Section::Latency,
        Section::Tools,
    ]
    .into_iter()
    .any(|section| options.wants(section));
    let mut rows = options.rows();
    if shares_testbeds && rows.contains(&Row::Flowtable) && !shapes::kernel_has_flowtables() {
        rows.retain(|&row| row != Row::Flowtable);
        report.note("This kernel lacks nftables flowtables, so that row is left out.");
    }
    let needs_rules = options.wants(Section::Service)
        || options.wants(Section::Host)
        || shares_testbeds && rows.contains(&Row::KubeProxy);

    // The control plane ends before anything else is measured.
    let mut rules = None;
    if needs_rules || options.wants(Section::Nodes) {
        eprintln!("starting a control plane");
        let fabric = Fabric::new();
        let plane = ControlPlane::start(&fabric);
        rules = needs_rules.then(|| ProxyRules::record(&fabric, &plane));
        if options.wants(Section::Nodes) {
            scale::nodes::measure(&fabric, &plane, options, report)?;
        }
    }

    let build = |route| -> Result<Vec<_>> {
        let rows = rows.iter().filter(|row| row.serves(route));
        rows.map(|&row| Testbed::build(row, route, rules.as_ref(), &options.scale))
            .collect()
    };
    if shares_testbeds {
        let mut testbeds = build(Route::PodToPod)?;
        if options.wants(Section::PodToPod) {
            throughput::measure(Route::PodToPod, &testbeds, options, report)?;
        }
        if options.wants(Section::Cores) {
            cores::measure(&testbeds, options, report)?;
        }
        if options.wants(Section::Latency) {
            latency::measure(&testbeds, options, report)?;
        }
        if options.wants(Section::Tools) {
            testbeds.retain(|testbed| testbed.row.is_checked_by_tools());
            outside::measure(&testbeds, options, report)?;
        }
    }
    for route in [Route::Service, Route::SameNode]
        .into_iter()
        .chain(Route::OF_HOSTS)
    {
        if options.wants_route(route) {
            throughput::measure(route, &build(route)?, options, report)?;
        }
    }

    type Measure = fn(&Options, &mut Report) -> Result<()>;
    let others: [(Section, Measure); 10] = [
        (Section::Encryption, encryption::measure),
        (Section::Virtio, devices::measure_virtio),
        (Section::Netkit, devices::measure_netkit),
        (Section::Refusal, refusal::measure),
        (Section::Programs, programs::measure),
        (Section::Services, scale::services::measure),
        (Section::Connections, scale::connections::measure),
        (Section::Policies, scale::policies::measure),
        (Section::Subnets, scale::subnets::measure),
        (Section::Add, scale::add::measure),
    ];
    (others.into_iter())
        .filter(|&(section, _)| options.wants(section))
        .try_for_each(|(_, measure)| measure(options, report))
}
