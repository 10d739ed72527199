//! `cargo xtask bench`: each datapath beside a flannel-shaped set-up and bare hosts.
//!
//! Each row is two nodes joined by a veth. One pinned thread holds both ends of every connection,
//! so the whole way of a packet, softirqs included, runs in that thread's time. The figures are
//! therefore CPU cost, not a NIC's throughput. Every round samples every row, so that a noisy
//! moment hits all alike, and a ratio only ever compares samples of one round.

mod meter;
mod report;
mod row;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::meter::Meter;
use crate::report::{Report, Samples};
use crate::row::{Row, Testbed};
use crate::workload::Workload;

/// Measures work per CPU-second, as a multiple of the flannel shape.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The rows to measure beside flannel [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    rows: Vec<Row>,
    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    workloads: Vec<Workload>,
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: u16,
    /// The length of one sample
    #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u64).range(10..=5000))]
    millis: u64,
    /// Print JSON, with every sample, in place of the table
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if !options.rows.is_empty() {
        options.rows.push(Row::BASELINE);
    }
    let testbeds: Vec<_> = chosen(&options.rows)
        .into_iter()
        .map(Testbed::build)
        .collect();
    // Only now, or the agents would inherit the pin and share the measured core.
    let meter = Meter::pin_thread()?;
    let mut samples = Samples::new();
    for workload in chosen(&options.workloads) {
        eprintln!("measuring {}", workload.title());
        measure(workload, &testbeds, &meter, &options, &mut samples)?;
    }
    let report = Report::new(&samples, options.rounds, options.millis)?;
    if options.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    Ok(())
}

/// The selected values in their usual order, or all if none was selected.
fn chosen<T: ValueEnum + PartialEq>(selected: &[T]) -> Vec<T> {
    let wanted = |value: &&T| selected.is_empty() || selected.contains(value);
    T::value_variants().iter().filter(wanted).cloned().collect()
}

fn measure(
    workload: Workload,
    testbeds: &[Testbed],
    meter: &Meter,
    options: &Options,
    samples: &mut Samples,
) -> Result<()> {
    let name = |testbed: &Testbed| format!("{} on {}", workload.title(), testbed.row.title());
    let sample = |testbed: &Testbed, length| {
        let rate = workload.sample(&testbed.client, &testbed.server, meter, length);
        rate.with_context(|| name(testbed))
    };
    let length = Duration::from_millis(options.millis);
    let mut before = Vec::new();
    for testbed in testbeds {
        testbed.set_offloads(workload.offloads());
        // Resolves neighbours and warms caches.
        sample(testbed, length / 5)?;
        before.push(testbed.traffic());
    }
    for round in 0..usize::from(options.rounds) {
        // Each round starts one row later, so that no row always runs first.
        for testbed in testbeds.iter().cycle().skip(round).take(testbeds.len()) {
            let rate = sample(testbed, length)?;
            samples
                .entry((testbed.row, workload))
                .or_default()
                .push(rate);
        }
    }
    for (testbed, before) in testbeds.iter().zip(before) {
        testbed
            .verify_path(&before)
            .with_context(|| name(testbed))?;
    }
    Ok(())
}
