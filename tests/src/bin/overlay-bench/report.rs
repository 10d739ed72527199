//! What was measured, as Markdown or as JSON.

use std::{env, fmt, fs, thread};

use anyhow::Result;
use serde::Serialize;

use crate::options::{Options, Section};
use crate::statistics::Spread;
use crate::throughput::Series;

#[derive(Serialize)]
pub struct Report {
    command: String,
    pub kernel: String,
    pub cpu: String,
    cores: usize,
    rounds: u16,
    sample_millis: u32,
    notes: Vec<String>,
    pub targets: Vec<Target>,
    pub tables: Vec<Table>,
    pub results: Vec<Series>,
}

#[derive(Serialize)]
pub struct Table {
    section: Section,
    title: String,
    columns: Vec<String>,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    name: String,
    figures: Vec<Figure>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Figure {
    Count(u64),
    /// Shown to three digits, with k, M or G.
    Number(f64),
    Ratio(Spread),
}

#[derive(Serialize)]
pub struct Target {
    section: Section,
    what: String,
    measured: f64,
    bound: Bound,
    met: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Report {
    pub fn new(options: &Options) -> Result<Self> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model = |line: &str| Some(line.strip_prefix("model name")?.split_once(": ")?.1.into());
        let command = ["cargo xtask bench".to_owned()].into_iter();
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        Ok(Self {
            command: Vec::from_iter(command.chain(env::args().skip(1))).join(" "),
            kernel: kernel.trim().to_owned(),
            cpu: (cpus.lines().find_map(model)).unwrap_or_else(|| env::consts::ARCH.to_owned()),
            cores: thread::available_parallelism()?.get(),
            rounds: options.rounds,
            sample_millis: options.millis,
            notes: Vec::new(),
            targets: Vec::new(),
            tables: Vec::new(),
            results: Vec::new(),
        })
    }

    pub fn note(&mut self, text: &str) {
        if !self.notes.iter().any(|note| note == text) {
            self.notes.push(text.to_owned());
        }
    }

    pub fn target(&mut self, section: Section, what: impl ToString, measured: f64, bound: Bound) {
        self.targets.push(Target {
            section,
            what: what.to_string(),
            measured,
            bound,
            met: bound.admits(measured),
        });
    }

    /// Sections are measured in whatever order lets them share a set-up.
    pub fn put_in_order(&mut self) {
        self.targets.sort_by_key(|target| target.section);
        self.tables.sort_by_key(|table| table.section);
    }

    pub fn render(&self, as_json: bool) -> Result<String> {
        Ok(match as_json {
            true => serde_json::to_string_pretty(self)? + "\n",
            false => self.to_string(),
        })
    }
}

impl Bound {
    fn admits(self, measured: f64) -> bool {
        match self {
            Self::AtLeast(bound) => measured >= bound,
            Self::AtMost(bound) => measured <= bound,
        }
    }
}

impl Table {
    pub fn new(
        section: Section,
        title: impl ToString,
        columns: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        Self {
            section,
            title: title.to_string(),
            columns: columns.into_iter().map(|name| name.to_string()).collect(),
            lines: Vec::new(),
        }
    }

    pub fn line(&mut self, name: impl ToString, figures: impl IntoIterator<Item = Figure>) {
        self.lines.push(Line {
            name: name.to_string(),
            figures: figures.into_iter().collect(),
        });
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Count(count) => write!(out, "{count}"),
            Self::Number(0.0) => write!(out, "0"),
            Self::Number(number) => {
                let scales = [(1e9, "G"), (1e6, "M"), (1e4, "k")];
                let (scaled, suffix) = match scales.iter().find(|(from, _)| number >= *from) {
                    Some(&(_, "k")) => (number / 1e3, "k"),
                    Some(&(scale, suffix)) => (number / scale, suffix),
                    None => (number, ""),
                };
                let decimals = usize::from(scaled < 10.0) + usize::from(scaled < 100.0);
                write!(out, "{scaled:.decimals$}{suffix}")
            }
            Self::Ratio(ratio) => write!(
                out,
                "{:.2} ({:.2}-{:.2})",
                ratio.median, ratio.lower_quartile, ratio.upper_quartile
            ),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            out,
            "`{}` on Linux {}, {}, {} cores; {} interleaved rounds of {} ms.",
            self.command, self.kernel, self.cpu, self.cores, self.rounds, self.sample_millis
        )?;
        (self.notes.iter()).try_for_each(|note| writeln!(out, "{note}"))?;
        for table in &self.tables {
            let lines = table.lines.iter().map(|line| {
                let figures = line.figures.iter().map(Figure::to_string);
                [line.name.clone()].into_iter().chain(figures).collect()
            });
            markdown(out, &table.title, &table.columns, lines)?;
        }
        if self.targets.is_empty() {
            return Ok(());
        }
        let lines = self.targets.iter().map(|target| {
            let bound = match target.bound {
                Bound::AtLeast(bound) => format!("at least {bound}"),
                Bound::AtMost(bound) => format!("at most {bound}"),
            };
            let verdict = if target.met { "met" } else { "**missed**" };
            let measured = Figure::Number(target.measured).to_string();
            vec![target.what.clone(), measured, bound, verdict.to_owned()]
        });
        let met = self.targets.iter().filter(|target| target.met).count();
        let title = format!("Targets: {met} of {} met", self.targets.len());
        let columns = ["measured", "target", "verdict"].map(String::from);
        markdown(out, &title, &columns, lines)
    }
}

/// Padded, so that it reads well on a terminal too. Each line begins with its name.
fn markdown(
    out: &mut fmt::Formatter,
    title: &str,
    columns: &[String],
    lines: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let head = [&[String::new()], columns].concat();
    let mut lines: Vec<_> = [head].into_iter().chain(lines).collect();
    let widths: Vec<_> = (0..=columns.len())
        .map(|column| lines.iter().map(move |line| line[column].chars().count()))
        .map(|widths| widths.fold(3, usize::max))
        .collect();
    let mut rule: Vec<_> = (widths.iter().map(|width| "-".repeat(width - 1) + ":")).collect();
    rule[0] = "-".repeat(widths[0]);
    lines.insert(1, rule);
    writeln!(out, "\n### {title}\n")?;
    for line in lines {
        write!(out, "| {:1$} |", line[0], widths[0])?;
        for (cell, width) in line.iter().zip(&widths).skip(1) {
            write!(out, " {cell:>width$} |")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 1.234, 56.78, 4321.0, 65_432.0, 1.5e6, 23.45e9]
            .map(|number| Figure::Number(number).to_string());
        assert_eq!(
            shown,
            ["0", "1.23", "56.8", "4321", "65.4k", "1.50M", "23.4G"]
        );
    }

    #[test]
    fn a_figure_that_is_no_number_meets_no_target() {
        for bound in [Bound::AtLeast(1.0), Bound::AtMost(1.0)] {
            assert!(bound.admits(1.0) && !bound.admits(f64::NAN));
        }
        assert!(!Bound::AtLeast(1.0).admits(0.999) && !Bound::AtMost(1.0).admits(1.001));
    }
}
