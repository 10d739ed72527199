//! The same traffic on two cores at once, which shows what the cores have to share.

use std::thread;

use anyhow::Result;

use crate::meter::{Meter, allowed_cores};
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::row::Row;
use crate::statistics::{Spread, interleaved};
use crate::testbed::Testbed;
use crate::workload::Workload;

const TARGET: f64 = 1.8;

pub fn measure(testbeds: &[Testbed], options: &Options, report: &mut Report) -> Result<()> {
    let cores = allowed_cores()?;
    let Some(both) = cores.last_chunk::<2>() else {
        report.note("This machine has one core, so the section on two is left out.");
        return Ok(());
    };
    let mut workloads = options.workloads();
    workloads.retain(|workload| Workload::CLASSIC.contains(workload));
    let is_wanted =
        |it: &&Testbed| matches!(it.row, Row::Flannel | Row::Tc | Row::Policy | Row::Host);
    let testbeds = Vec::from_iter(testbeds.iter().filter(is_wanted));
    let mut lines = vec![Vec::new(); testbeds.len()];
    for &workload in &workloads {
        eprintln!("measuring two cores: {}", workload.title());
        (testbeds.iter()).for_each(|testbed| testbed.set_offloads(workload.offloads()));
        let gains = interleaved(&testbeds, options.rounds, |testbed| {
            let rate = |cores| rate(testbed, workload, cores, options);
            // Each core alone, since the first takes the interrupts.
            let alone = (rate(&both[..1])? + rate(&both[1..])?) / 2.0;
            Ok(rate(both)? / alone)
        })?;
        let gains = Vec::from_iter(gains.into_iter().map(Spread::of));
        let of = |row| Some(gains[testbeds.iter().position(|it| it.row == row)?].median);
        for row in [Row::Tc, Row::Policy] {
            if let Some(gain) = of(row).filter(|_| of(Row::Host) >= Some(TARGET)) {
                let what = format!("Two cores / one, {}: {}", row.title(), workload.title());
                report.target(Section::Cores, what, gain, Bound::AtLeast(TARGET));
            }
        }
        (lines.iter_mut().zip(gains)).for_each(|(line, gain)| line.push(Figure::Ratio(gain)));
    }
    let titles = workloads.iter().map(|workload| workload.title());
    let mut table = Table::new(
        Section::Cores,
        "Pod to pod on two cores, as a multiple of one",
        titles,
    );
    for (testbed, figures) in testbeds.iter().zip(lines) {
        table.line(testbed.row.title(), figures);
    }
    report.tables.push(table);
    Ok(())
}

/// The sum over a thread on each core, each with sockets of its own.
fn rate(testbed: &Testbed, workload: Workload, cores: &[usize], options: &Options) -> Result<f64> {
    let sample = |core| {
        workload.sample(
            &testbed.ends,
            &Meter::pin_to(core)?,
            options.sample_length(),
        )
    };
    let total = thread::scope(|scope| {
        let threads = Vec::from_iter(cores.iter().map(|&core| scope.spawn(move || sample(core))));
        threads
            .into_iter()
            .map(|it| it.join().expect("no panic"))
            .sum()
    });
    if workload.makes_many_flows() {
        testbed.forget_connections();
    }
    total
}
