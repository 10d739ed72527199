//! The time of single round trips, with both ends on one core.

use anyhow::{Context, Result};
use overlay_tests::Offloads;

use crate::meter::Meter;
use crate::options::{Options, Section};
use crate::report::{Figure, Report, Table};
use crate::statistics::{Distribution, interleaved};
use crate::testbed::Testbed;
use crate::workload;

pub fn measure(testbeds: &[Testbed], options: &Options, report: &mut Report) -> Result<()> {
    eprintln!("measuring latency");
    for testbed in testbeds {
        testbed.set_offloads(Offloads::On);
    }
    let sample = |testbed: &Testbed| {
        workload::round_trips(&testbed.ends, options.sample_length() / 2)
            .context(testbed.row.title())
    };
    let samples = Testbed::verifying(testbeds, true, || {
        Meter::on_one_core(|_| interleaved(testbeds, options.rounds, sample))
    })?;
    let title = "A 64-byte TCP round trip on one core";
    let mut table = Table::new(Section::Latency, title, COLUMNS);
    for (testbed, rounds) in testbeds.iter().zip(samples) {
        table.line(testbed.row.title(), percentiles(rounds.concat()));
    }
    report.tables.push(table);
    Ok(())
}

pub const COLUMNS: [&str; 2] = ["p50 (µs)", "p99 (µs)"];

pub fn percentiles(microseconds: Vec<f64>) -> [Figure; 2] {
    let times = Distribution::of(microseconds);
    [0.5, 0.99].map(|share| Figure::Number(times.quantile(share)))
}
