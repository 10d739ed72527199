//! Turns one of the programs' taps on, and reads its packets. Any number of processes may do so at
//! once, and none waits for another.

mod ring;
mod roster;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, ArrayOfMaps, MapData};
use overlay_common::tap::{CAPTURE, Tap, TapEvent, overflow_slot};

use self::ring::Ring;
use self::roster::Roster;
use super::maps::{TAP_RINGS, Tables, open};
use super::system::coarse_now;
use super::{bpf, files};
use crate::model::paths::{PinDir, StateDir};

/// How long the tap stays on if its readers die.
const LEASE: Duration = Duration::from_secs(3);

pub struct Reader {
    index: u32,
    snap_length: u32,
    pins: PinDir,
    roster: Roster,
    maps: Maps,
    /// Packets that found the ring full, as of the last [`Self::drain`].
    pub overflowed: u64,
}

struct Maps {
    taps: Array<MapData, Tap>,
    rings: MapData,
    ring: Ring,
    tables: Tables,
    /// The programs' count, at the last look.
    overflowed: u64,
}

impl Reader {
    pub fn open(pins: &PinDir, state: &StateDir, index: u32, snap_length: u32) -> Result<Self> {
        let mut roster = Roster::open(state, name(index))?;
        roster.join(snap_length)?;
        Ok(Self {
            maps: Maps::open(pins, index)?,
            pins: pins.clone(),
            overflowed: 0,
            roster,
            index,
            snap_length,
        })
    }

    /// Keeps the tap on for a few seconds more.
    pub fn renew(&mut self) -> Result<()> {
        self.roster.join(self.snap_length)?;
        // The agent may have made its maps anew. While there are none, there are no packets either.
        if !self.maps.ring.is_at(&ring_path(&self.pins, self.index))
            && let Ok(maps) = Maps::open(&self.pins, self.index)
        {
            self.maps = maps;
        }
        let until = coarse_now()? + LEASE.as_nanos() as u64;
        // A second look, so as not to undo what a reader that has just come has written.
        let mut written = None;
        while let Some(longest) = Some(self.roster.longest()?).filter(|&it| Some(it) != written) {
            let snap_length = longest.into();
            (self.maps.taps).set(self.index, Tap { until, snap_length }, 0)?;
            written = Some(longest);
        }
        Ok(())
    }

    /// The last reader turns the tap off and frees the ring. What is in it can still be drained.
    pub fn stop(&mut self) {
        // If any of this fails, the lease runs out.
        self.roster.leave(|| {
            let _ = self.maps.taps.set(self.index, Tap::default(), 0);
            let _ = files::remove(&ring_path(&self.pins, self.index));
            bpf::delete_element(self.maps.rings.fd().as_fd(), self.index);
        });
    }

    /// The packets that have come since the last call, oldest first.
    pub fn drain(&mut self) -> Vec<(TapEvent, Vec<u8>)> {
        let maps = &mut self.maps;
        let records = (maps.ring).drain(size_of::<TapEvent>() + self.snap_length as usize);
        let mut packets = Vec::from_iter(records.into_iter().filter_map(split));
        if let Ok(count) = maps.tables.count_in(overflow_slot(self.index)) {
            self.overflowed += count.packets - maps.overflowed;
            maps.overflowed = count.packets;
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

impl Maps {
    fn open(pins: &PinDir, index: u32) -> Result<Self> {
        let directory = pins.tables();
        let mut rings: ArrayOfMaps<MapData> = open(&directory, TAP_RINGS)?;
        let (tables, taps) = (Tables::open(pins)?, open(&directory, "taps")?);
        let ring = Ring::open(&ring_path(pins, index), name(index))?;
        rings.set(index, ring.map(), 0)?;
        Ok(Self {
            rings: MapData::from_pin(directory.join(TAP_RINGS))?,
            overflowed: tables.count_in(overflow_slot(index))?.packets,
            taps,
            ring,
            tables,
        })
    }
}

fn name(index: u32) -> &'static str {
    if index == CAPTURE { "capture" } else { "trace" }
}

/// Taking the ring out of `tap_rings` would need CAP_SYS_ADMIN. In this directory, the pin goes
/// with the maps.
fn ring_path(pins: &PinDir, index: u32) -> PathBuf {
    pins.tables().join(format!("{}_ring", name(index)))
}

fn split(mut record: Vec<u8>) -> Option<(TapEvent, Vec<u8>)> {
    let header = record.get(..size_of::<TapEvent>())?;
    // SAFETY: the slice is as long as the event, for which any bytes are valid.
    let mut event = unsafe { header.as_ptr().cast::<TapEvent>().read_unaligned() };
    record.drain(..size_of::<TapEvent>());
    // Records come in a few fixed sizes.
    record.truncate(event.copied as usize);
    event.copied = record.len() as u32;
    Some((event, record))
}
