//! Measures work per second of one core's time.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, panic, thread};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// A thread's CPU clock leaves softirqs out on some kernels. So the meter takes the time that
/// passed, less the time that other tasks kept the thread off its core. Waiting for a lost packet
/// then counts against a row too.
pub struct Meter {
    /// The core's ksoftirqd, whose turns are work for us. A container cannot see it.
    ksoftirqd: Option<PathBuf>,
    counts: Counts,
}

/// Which time it counts.
enum Counts {
    Own,
    All,
    /// Of a machine with one core.
    Busy,
}

impl Meter {
    /// Runs `work` on a thread that is pinned, with those it starts, to the last core; the first
    /// takes most interrupts. Agents must be started outside, or they would share that core.
    pub fn on_one_core<T: Send>(work: impl FnOnce(&Self) -> Result<T> + Send) -> Result<T> {
        let core = allowed_cores()?.pop().context("no core is allowed")?;
        thread::scope(|scope| scope.spawn(|| work(&Self::pin_to(core)?)).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Pins the calling thread.
    pub fn pin_to(core: usize) -> Result<Self> {
        let mut only = CpuSet::new();
        only.set(core)?;
        sched_setaffinity(THIS_THREAD, &only)?;
        let name = format!("ksoftirqd/{core}\n");
        let ksoftirqd = fs::read_dir("/proc")?
            .filter_map(|entry| Some(entry.ok()?.path()))
            .find(|task| fs::read_to_string(task.join("comm")).is_ok_and(|comm| comm == name));
        Ok(Self {
            ksoftirqd,
            counts: Counts::Own,
        })
    }

    /// One that takes all the time that passed, for work that the kernel's own threads do.
    pub fn by_the_clock() -> Self {
        Self {
            ksoftirqd: None,
            counts: Counts::All,
        }
    }

    /// One that leaves out the time that the only core idled, as it does while a device works.
    pub fn while_busy() -> Self {
        Self {
            ksoftirqd: None,
            counts: Counts::Busy,
        }
    }

    /// Repeats `step`, which returns how much work it did, for `length`. Returns work per
    /// CPU-second.
    pub fn rate(
        &self,
        length: Duration,
        mut step: impl FnMut() -> io::Result<usize>,
    ) -> Result<f64> {
        let start = Instant::now();
        let (queued_before, deferred_before) = self.queued_and_deferred()?;
        let mut work = 0;
        while work == 0 || start.elapsed() < length {
            work += step()?;
        }
        let (queued, deferred) = self.queued_and_deferred()?;
        let lost_to_others = (queued - queued_before).saturating_sub(deferred - deferred_before);
        Ok(work as f64 / start.elapsed().saturating_sub(lost_to_others).as_secs_f64())
    }

    /// How long this thread has waited for the core, and how long ksoftirqd has had it.
    fn queued_and_deferred(&self) -> Result<(Duration, Duration)> {
        match self.counts {
            Counts::All => return Ok(Default::default()),
            Counts::Busy => return Ok((idle_time()?, Duration::ZERO)),
            Counts::Own => {}
        }
        let (_, queued) = running_and_queued(Path::new("/proc/thread-self"))?;
        let deferred = self
            .ksoftirqd
            .as_deref()
            .map(running_and_queued)
            .transpose()?;
        Ok((queued, deferred.unwrap_or_default().0))
    }
}

pub fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    Ok(cores.collect())
}

/// /proc/stat has only hundredths of a second.
fn idle_time() -> Result<Duration> {
    let timers = fs::read_to_string("/proc/timer_list")?;
    let rest = timers.split(".idle_sleeptime").nth(1);
    let number = rest.and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
    Ok(Duration::from_nanos(
        number.context("the kernel tells no idle time")?,
    ))
}

fn running_and_queued(task: &Path) -> Result<(Duration, Duration)> {
    let statistics = fs::read_to_string(task.join("schedstat"))
        .context("the benchmark needs a kernel with CONFIG_SCHED_INFO")?;
    let field = |index| -> Result<Duration> {
        let text = statistics
            .split(' ')
            .nth(index)
            .context("schedstat is cut short")?;
        Ok(Duration::from_nanos(text.parse()?))
    };
    Ok((field(0)?, field(1)?))
}
