//! Turns one of the programs' taps on, and reads its packets.

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use aya::maps::perf::{PerfEvent, PerfEventArrayBuffer};
use aya::maps::{Array, MapData, PerfEventArray};
use overlay_common::tap::{CAPTURE, Tap, TapEvent};

use super::maps::open;
use super::system::coarse_now;
use crate::model::paths::{PinDir, StateDir};

/// How long the tap stays on if its reader dies.
const LEASE: Duration = Duration::from_secs(3);
/// For each CPU: 2 MiB with 4 KiB pages.
const BUFFER_PAGES: usize = 512;

pub struct Reader {
    index: u32,
    snap_length: u32,
    taps: Array<MapData, Tap>,
    buffers: Vec<PerfEventArrayBuffer<MapData>>,
    /// A second reader would take the buffers' places in the map.
    _alone: File,
    /// Packets that found a buffer full. The kernel reports them with the next one that fits.
    pub overflowed: u64,
}

impl Reader {
    pub fn open(pins: &PinDir, state: &StateDir, index: u32, snap_length: u32) -> Result<Self> {
        let name = if index == CAPTURE { "capture" } else { "trace" };
        let mut options = File::options();
        let lock = options
            .create(true)
            .append(true)
            .mode(0o600)
            .open(state.tap_lock(name));
        let lock = lock.with_context(|| format!("cannot start a {name}; run as root"))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another `overlayctl {name}` is running on this node; end it first");
        }
        let mut events: PerfEventArray<MapData> = open(&pins.tables(), &format!("{name}_events"))?;
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
        let buffers = cpus
            .into_iter()
            .map(|cpu| events.open(cpu, Some(BUFFER_PAGES)));
        Ok(Self {
            buffers: buffers
                .collect::<Result<_, _>>()
                .context("cannot open a perf buffer")?,
            taps: open(&pins.tables(), "taps")?,
            _alone: lock,
            overflowed: 0,
            index,
            snap_length,
        })
    }

    /// Keeps the tap on for a few seconds more.
    pub fn renew(&mut self) -> Result<()> {
        let until = coarse_now()? + LEASE.as_nanos() as u64;
        let snap_length = self.snap_length.into();
        Ok(self.taps.set(self.index, Tap { until, snap_length }, 0)?)
    }

    pub fn stop(&mut self) {
        // If this fails, the lease runs out.
        let _ = self.taps.set(self.index, Tap::default(), 0);
    }

    /// The packets that have come since the last call, oldest first.
    pub fn drain(&mut self) -> Vec<(TapEvent, Vec<u8>)> {
        let mut packets = Vec::new();
        for buffer in &mut self.buffers {
            buffer.for_each(|record| match record {
                PerfEvent::Sample { head, tail } => packets.extend(split([head, tail].concat())),
                PerfEvent::Lost { count } => self.overflowed += count,
            });
        }
        packets.sort_by_key(|(event, _)| event.time);
        packets
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stop();
    }
}

fn split(mut record: Vec<u8>) -> Option<(TapEvent, Vec<u8>)> {
    let header = record.get(..size_of::<TapEvent>())?;
    // SAFETY: the slice is as long as the event, for which any bytes are valid.
    let event = unsafe { header.as_ptr().cast::<TapEvent>().read_unaligned() };
    record.drain(..size_of::<TapEvent>());
    // The kernel pads records.
    record.truncate(event.copied as usize);
    Some((event, record))
}
