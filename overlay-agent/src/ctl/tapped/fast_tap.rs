//! The packets that the programs copy, and how many of those that they counted never came.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};

use super::packet::Packet;
use crate::ctl::counters;
use crate::kernel::maps::Tables;
use crate::kernel::tap::Reader;
use crate::model::family::Family;
use crate::model::paths::{PinDir, StateDir};

pub struct FastTap {
    index: u32,
    reader: Reader,
    tables: Tables,
    /// By the programs' counters, at the start and at the stop.
    counted: [u64; 2],
    seen: u64,
}

impl FastTap {
    /// Turns it on.
    pub fn open(pins: &PinDir, state: &StateDir, index: u32, snap_length: u32) -> Result<Self> {
        let mut tap = Self {
            reader: Reader::open(pins, state, index, snap_length + Family::V6.overhead())?,
            tables: Tables::open(pins)?,
            counted: [0; 2],
            seen: 0,
            index,
        };
        tap.renew()?;
        tap.counted = [tap.count()?; 2];
        Ok(tap)
    }

    pub fn renew(&mut self) -> Result<()> {
        self.reader.renew()
    }

    pub fn drain(&mut self) -> Result<Vec<Packet>> {
        let (copies, boot) = (self.reader.drain(), boot_time()?);
        self.seen += copies.len() as u64;
        let packet = |(event, bytes)| Packet::new(&event, bytes, boot);
        Ok(copies.into_iter().filter_map(packet).collect())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.counted[1] = self.count()?;
        self.reader.stop();
        Ok(())
    }

    /// Of the whole node, since it is not known whose they were.
    pub fn lost(&self) -> u64 {
        let [before, after] = self.counted;
        ((after - before).saturating_sub(self.seen)).max(self.reader.overflowed)
    }

    fn count(&self) -> Result<u64> {
        let tapped = counters::all().filter(|counter| counter.tap == Some(self.index));
        (tapped.map(|counter| Ok(self.tables.count_in(counter.slot)?.packets))).sum()
    }
}

/// A reply may follow its request by a microsecond, and be timed by the other clock. Any delay
/// between reading the two makes the result too late, so the earliest of a few is the best.
fn boot_time() -> Result<SystemTime> {
    let reading = || {
        let uptime = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
        anyhow::Ok(SystemTime::now() - uptime)
    };
    Ok(reading()?.min(reading()?).min(reading()?))
}
