//! Turns samples into ratios to the baseline, as a table or as JSON.

use std::collections::BTreeMap;
use std::{fmt, fs};

use anyhow::Result;
use serde::Serialize;

use crate::row::Row;
use crate::workload::Workload;

/// Work per CPU-second, one value a round.
pub type Samples = BTreeMap<(Row, Workload), Vec<f64>>;

#[derive(Serialize)]
pub struct Report {
    kernel: String,
    cpu: String,
    rounds: u16,
    sample_millis: u64,
    results: Vec<Cell>,
}

#[derive(Serialize)]
struct Cell {
    row: Row,
    workload: Workload,
    unit: &'static str,
    per_cpu_second: Spread,
    /// To the baseline's sample of the same round.
    ratio: Spread,
    samples: Vec<f64>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Spread {
    lower_quartile: f64,
    median: f64,
    upper_quartile: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let position = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
            below + (above - below) * position.fract()
        };
        Self {
            lower_quartile: quantile(0.25),
            median: quantile(0.5),
            upper_quartile: quantile(0.75),
        }
    }
}

impl Report {
    pub fn new(samples: &Samples, rounds: u16, sample_millis: u64) -> Result<Self> {
        let cell = |(&(row, workload), rates): (&(Row, Workload), &Vec<f64>)| {
            let baseline = &samples[&(Row::BASELINE, workload)];
            Cell {
                row,
                workload,
                unit: workload.unit(),
                per_cpu_second: Spread::of(rates.iter().copied()),
                ratio: Spread::of(rates.iter().zip(baseline).map(|(rate, base)| rate / base)),
                samples: rates.clone(),
            }
        };
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model = |line: &str| Some(line.strip_prefix("model name")?.split_once(": ")?.1.into());
        Ok(Self {
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?
                .trim()
                .to_owned(),
            cpu: cpus
                .lines()
                .find_map(model)
                .unwrap_or_else(|| std::env::consts::ARCH.to_owned()),
            rounds,
            sample_millis,
            results: samples.iter().map(cell).collect(),
        })
    }

    fn table(&self, out: &mut fmt::Formatter, text: fn(&Cell) -> String) -> fmt::Result {
        let rows: Vec<_> = self.results.chunk_by(|a, b| a.row == b.row).collect();
        let mut line = |title: &str, cells: &[Cell], text: fn(&Cell) -> String| {
            write!(out, "{title:<16}")?;
            cells
                .iter()
                .try_for_each(|cell| write!(out, "{:>20}", text(cell)))?;
            writeln!(out)
        };
        line("", rows[0], |cell| cell.workload.title().to_owned())?;
        rows.iter()
            .try_for_each(|cells| line(cells[0].row.title(), cells, text))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            out,
            "\nLinux {}, {}. {} interleaved rounds of {} ms.",
            self.kernel, self.cpu, self.rounds, self.sample_millis
        )?;
        writeln!(
            out,
            "\nAs a multiple of the flannel shape: median (quartiles)\n"
        )?;
        self.table(out, |Cell { ratio, .. }| {
            format!(
                "{:.2} ({:.2}-{:.2})",
                ratio.median, ratio.lower_quartile, ratio.upper_quartile
            )
        })?;
        writeln!(out, "\nPer CPU-second, both ends on one core: median\n")?;
        self.table(out, |cell| match cell.per_cpu_second.median {
            rate if rate >= 1e9 => format!("{:.1}G {}", rate / 1e9, cell.unit),
            rate if rate >= 1e6 => format!("{:.2}M {}", rate / 1e6, cell.unit),
            rate => format!("{:.1}k {}", rate / 1e3, cell.unit),
        })?;
        writeln!(
            out,
            "\nThe wire is a veth, so these are CPU costs, not a NIC's throughput."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate_between_samples() {
        let expected = Spread {
            lower_quartile: 1.75,
            median: 2.5,
            upper_quartile: 3.25,
        };
        assert_eq!(Spread::of([4.0, 1.0, 3.0, 2.0]), expected);
    }

    #[test]
    fn a_slow_round_that_hits_every_row_leaves_the_ratio_alone() {
        let samples = Samples::from([
            ((Row::Flannel, Workload::Udp), vec![100.0, 10.0, 50.0]),
            ((Row::Tc, Workload::Udp), vec![200.0, 20.0, 100.0]),
        ]);
        let report = Report::new(&samples, 3, 250).unwrap();
        assert_eq!(report.results[1].ratio, Spread::of([2.0]));
    }
}
