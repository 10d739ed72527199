//! The near end, which takes the samples.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};

use super::{COUNTERS, ECHO, ECHO_ONCE, Remote, SINK, TICKS_PER_SECOND, busy_ticks};
use crate::latency;
use crate::options::{Options, Section};
use crate::report::{Figure, Report, Table};
use crate::statistics::{Spread, interleaved};
use crate::workload::{BULK_WRITE, MESSAGE, Workload, dial, time_each};

const UDP_BURST: usize = 32;

struct Sample {
    work: f64,
    seconds: f64,
    /// Of both machines.
    busy_ticks: u64,
    microseconds_per_step: Vec<f64>,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let remotes = &options.hosts.remote;
    let mut workloads = options.workloads();
    // On a real wire all bulk is wire-sized.
    workloads.retain(|workload| !matches!(workload, Workload::WireBulk | Workload::Flows));
    ensure!(
        !workloads.is_empty(),
        "--remote has the workloads udp, request, connect and bulk"
    );
    // By workload, remote and round.
    let mut samples = Vec::new();
    for &workload in &workloads {
        eprintln!("measuring {}", workload.title());
        samples.push(interleaved(remotes, options.rounds, |remote| {
            let sample = remote.inside(|| remote.sample(workload, options.sample_length()));
            sample.with_context(|| format!("cannot measure {} at {}", remote.name, remote.address))
        })?);
    }

    let rates = |rounds: &[Sample]| Vec::from_iter(rounds.iter().map(|s| s.work / s.seconds));
    let mut tabulate = |title: &str, figure: &dyn Fn(&[Sample], &[Sample]) -> Figure| {
        let columns = (workloads.iter()).map(|w| format!("{} ({})", w.title(), w.unit()));
        let mut table = Table::new(Section::Remote, title, columns);
        for (index, remote) in remotes.iter().enumerate() {
            let figures = samples.iter().map(|all| figure(&all[index], &all[0]));
            table.line(&remote.name, figures);
        }
        report.tables.push(table);
    };
    let title = format!("As a multiple of {}: median (quartiles)", remotes[0].name);
    tabulate(&title, &|own, baseline| {
        Figure::Ratio(Spread::of_ratios(&rates(own), &rates(baseline)))
    });
    tabulate("Per second", &|own, _| {
        Figure::Number(Spread::of(rates(own)).median)
    });
    tabulate("Per CPU-second of both machines", &|own, _| {
        let ticks: u64 = own.iter().map(|sample| sample.busy_ticks).sum();
        let work: f64 = own.iter().map(|sample| sample.work).sum();
        Figure::Number(work * TICKS_PER_SECOND / ticks.max(1) as f64)
    });
    if let Some(requests) = workloads.iter().position(|&w| w == Workload::Request) {
        let title = "A 64-byte TCP round trip";
        let mut table = Table::new(Section::Remote, title, latency::COLUMNS);
        for (remote, rounds) in remotes.iter().zip(samples.swap_remove(requests)) {
            let times = rounds.into_iter().flat_map(|s| s.microseconds_per_step);
            table.line(&remote.name, latency::percentiles(times.collect()));
        }
        report.tables.push(table);
    }
    Ok(())
}

impl Remote {
    fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let enter_and_work = || {
            if let Some(path) = &self.namespace {
                File::open(path)
                    .and_then(|file| Ok(setns(file, CloneFlags::CLONE_NEWNET)?))
                    .with_context(|| format!("cannot enter {}", path.display()))?;
            }
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn sample(&self, workload: Workload, length: Duration) -> Result<Sample> {
        let [datagrams_before, ticks_before] = self.counters()?;
        let start = Instant::now();
        let steps = self.send(workload, length)?;
        let seconds = start.elapsed().as_secs_f64();
        let [datagrams, ticks] = self.counters()?;
        let work = match workload {
            // Only what arrived counts.
            Workload::Udp => datagrams.saturating_sub(datagrams_before) as usize,
            Workload::Bulk => steps.len() * BULK_WRITE * 8,
            _ => steps.len(),
        };
        ensure!(work > 0, "no datagram arrived; is its UDP port open?");
        Ok(Sample {
            work: work as f64,
            seconds,
            busy_ticks: ticks.saturating_sub(ticks_before),
            microseconds_per_step: steps,
        })
    }

    fn send(&self, workload: Workload, length: Duration) -> io::Result<Vec<f64>> {
        match workload {
            Workload::Udp => {
                let any = if self.address.is_ipv4() {
                    "0.0.0.0:0"
                } else {
                    "[::]:0"
                };
                let socket = UdpSocket::bind(any)?;
                socket.connect(self.address)?;
                let send = |_| socket.send(&[0; MESSAGE]).map(drop);
                time_each(length, || (0..UDP_BURST).try_for_each(send))
            }
            Workload::Request => {
                let stream = dial(self.address)?;
                time_each(length, || ask(&stream, ECHO, &mut [0; MESSAGE]))
            }
            Workload::Connect => time_each(length, || {
                let stream = dial(self.address)?;
                ask(&stream, ECHO_ONCE, &mut [0; MESSAGE])?;
                // The server closes first, so TIME_WAIT does not use up this end's ports.
                wait_for_close(stream)
            }),
            Workload::Bulk | Workload::WireBulk | Workload::Flows => {
                let (mut stream, buffer) = (dial(self.address)?, vec![SINK; BULK_WRITE]);
                let writes = time_each(length, || stream.write_all(&buffer))?;
                stream.shutdown(Shutdown::Write)?;
                wait_for_close(stream).map(|()| writes)
            }
        }
    }

    /// The datagrams that the server has received, and both machines' busy ticks.
    fn counters(&self) -> io::Result<[u64; 2]> {
        let mut answer = [[0; 8]; 2];
        ask(&dial(self.address)?, COUNTERS, answer.as_flattened_mut())?;
        let [datagrams, ticks] = answer.map(u64::from_be_bytes);
        Ok([datagrams, ticks.saturating_add(busy_ticks()?)])
    }
}

fn ask(mut stream: &TcpStream, what: u8, answer: &mut [u8]) -> io::Result<()> {
    stream.write_all(&[what; MESSAGE])?;
    stream.read_exact(answer)
}

fn wait_for_close(mut stream: TcpStream) -> io::Result<()> {
    stream.read(&mut [0]).map(drop)
}
