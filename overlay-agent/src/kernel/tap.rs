//! Turns one of the programs' taps on, and reads its packets.

use std::fs::{File, TryLockError};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use aya::maps::{Array, ArrayOfMaps, Map, MapData, RingBuf};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use overlay_common::tap::{CAPTURE, Tap, TapEvent, overflow_slot};

use super::bpf;
use super::maps::{TAP_RINGS, Tables, open};
use super::system::coarse_now;
use crate::model::paths::{PinDir, StateDir};

/// How long the tap stays on if its reader dies.
const LEASE: Duration = Duration::from_secs(3);
/// The reader makes the ring, so that it takes no memory while nobody watches.
const RING_BYTES: u32 = 4 << 20;

pub struct Reader {
    index: u32,
    snap_length: u32,
    taps: Array<MapData, Tap>,
    rings: MapData,
    ring: RingBuf<MapData>,
    tables: Tables,
    overflowed_before: u64,
    /// A second reader would take the ring's place in the map.
    _alone: File,
    /// Packets that found the ring full, as of the last [`Self::drain`].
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
        let mut rings: ArrayOfMaps<MapData, RingBuf<MapData>> = open(&pins.tables(), TAP_RINGS)?;
        let shape = aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, RING_BYTES, 0);
        let ring = MapData::create(shape, name, None)
            .and_then(|ring| RingBuf::try_from(Map::RingBuf(ring)))
            .context("cannot make a ring buffer; that needs CAP_BPF")?;
        let tables = Tables::open(pins)?;
        rings.set(index, &ring, 0)?;
        Ok(Self {
            rings: MapData::from_pin(pins.tables().join(TAP_RINGS))?,
            ring,
            overflowed_before: tables.count_in(overflow_slot(index))?.packets,
            tables,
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
        // A flood would refill the ring as fast as it is read.
        let mut room = RING_BYTES as usize;
        while let Some(record) = self.ring.next() {
            packets.extend(split(&record));
            room = room.saturating_sub(record.len());
            if room == 0 {
                break;
            }
        }
        if let Ok(count) = self.tables.count_in(overflow_slot(self.index)) {
            self.overflowed = count.packets - self.overflowed_before;
        }
        packets.sort_by_key(|(event, _)| event.time);
        packets
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stop();
        bpf::delete_element(self.rings.fd().as_fd(), self.index);
    }
}

fn split(record: &[u8]) -> Option<(TapEvent, Vec<u8>)> {
    let (header, bytes) = record.split_at_checked(size_of::<TapEvent>())?;
    // SAFETY: the slice is as long as the event, for which any bytes are valid.
    let event = unsafe { header.as_ptr().cast::<TapEvent>().read_unaligned() };
    // Records come in a few fixed sizes.
    Some((event, bytes.get(..event.copied as usize)?.into()))
}
