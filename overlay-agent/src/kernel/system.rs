//! Facts about the running kernel.

use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let text = fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}; mount /proc"));
    Ok(text?.trim().to_owned())
}

/// By the clock as it is set now.
pub(crate) fn boot_time() -> Result<SystemTime> {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).context("cannot read the clock")?;
    Ok(SystemTime::now() - Duration::from(uptime))
}

/// The clock that the programs stamp flows with, in nanoseconds.
pub fn coarse_now() -> Result<u64> {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).context("cannot read the clock")?;
    Ok(Duration::from(now).as_nanos() as u64)
}

/// A time later than every stamp made before this call.
pub(crate) fn next_tick() -> Result<u64> {
    let called = coarse_now()?;
    loop {
        match coarse_now()? {
            now if now > called => return Ok(now),
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}
