//! iperf3 and sockperf, with the client and the server on a core each: a check on the benchmark's
//! own load generator.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use overlay_tests::{Daemon, Offloads};
use serde_json::Value;

use crate::meter::allowed_cores;
use crate::options::{Options, Section};
use crate::report::{Figure, Report, Table};
use crate::testbed::Testbed;
use crate::workload::{Ends, MESSAGE};

const PORT: u16 = 5201;

pub fn measure(testbeds: &[Testbed], options: &Options, report: &mut Report) -> Result<()> {
    let columns = [
        "iperf3 TCP (bits/s)",
        "sockperf TCP round trip, p50 (µs)",
        "p99 (µs)",
    ];
    let mut table = Table::new(Section::Tools, "iperf3 and sockperf on two cores", columns);
    let seconds = options.tool_seconds;
    Testbed::verifying(testbeds, true, || {
        for testbed in testbeds {
            let name = testbed.row.title();
            eprintln!("running iperf3 and sockperf on {name}");
            testbed.set_offloads(Offloads::On);
            let bits = iperf3(&testbed.ends, seconds).context(name)?;
            let [median, tail] = sockperf(&testbed.ends, seconds).context(name)?;
            table.line(name, [bits, median, tail].map(Figure::Number));
        }
        Ok(())
    })?;
    report.tables.push(table);
    Ok(())
}

fn iperf3(ends: &Ends, seconds: u8) -> Result<f64> {
    let address = ends.server.address;
    let output = run(
        ends,
        &format!("iperf3 --server --bind {address} --port {PORT}"),
        &format!("iperf3 --client {address} --port {PORT} --time {seconds} --json"),
    )?;
    let result: Value = serde_json::from_str(&output)?;
    let rate = result["end"]["sum_received"]["bits_per_second"].as_f64();
    rate.with_context(|| format!("iperf3 gave no rate: {output}"))
}

fn sockperf(ends: &Ends, seconds: u8) -> Result<[f64; 2]> {
    let place = format!("--tcp --ip {} --port {}", ends.server.address, PORT + 1);
    let output = run(
        ends,
        &format!("sockperf server {place}"),
        &format!("sockperf ping-pong {place} --time {seconds} --msg-size {MESSAGE} --full-rtt"),
    )?;
    let percentile = |which: &str| {
        let (_, rest) = output.split_once(&format!("percentile {which}.000 ="))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let both = percentile("50").zip(percentile("99"));
    (both.map(Into::into)).with_context(|| format!("sockperf gave no percentiles: {output}"))
}

/// Returns what the client printed.
fn run(ends: &Ends, server: &str, client: &str) -> Result<String> {
    let cores = allowed_cores()?;
    let (first, last) = (cores[0], cores[cores.len() - 1]);
    let mut command = ends.server.command("taskset");
    command.args(["-c", &first.to_string()]);
    command.args(server.split(' '));
    let mut daemon = Daemon::spawn(server, command);
    daemon.wait_for("a listening socket", Duration::from_secs(30), |_| {
        ensure!(!ends.server.sh("ss -Hltn").is_empty(), "none yet");
        Ok(())
    });
    ends.client.try_sh(&format!("taskset -c {last} {client}"))
}
