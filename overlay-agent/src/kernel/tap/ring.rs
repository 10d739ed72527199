//! A pinned ring buffer that several processes read, each from a position of its own.
//!
//! The kernel knows of one reader, and overwrites nothing from that one's position on. We keep that
//! position half a ring behind the fastest reader, which leaves the others that much to catch up on.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, MapInfo};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use aya_obj::generated::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_DISCARD_BIT, BPF_RINGBUF_HDR_SZ};

const BYTES: usize = 8 << 20;
const HEADER: usize = BPF_RINGBUF_HDR_SZ as usize;

pub struct Ring {
    map: MapData,
    id: u32,
    /// Begins with the position that the kernel heeds.
    consumer: Mapping,
    /// A page that begins with the kernel's own position, and then the data twice over.
    producer: Mapping,
    position: u64,
}

impl Ring {
    /// The first reader makes it, so that it takes no memory while nobody watches.
    pub fn open(path: &Path, name: &str) -> Result<Self> {
        let map = MapData::from_pin(path).or_else(|_| {
            let kind = BPF_MAP_TYPE_RINGBUF as u32;
            let shape = aya_obj::Map::new_from_params(kind, 0, 0, BYTES as u32, 0);
            let new = MapData::create(shape, name, None)
                .context("cannot make a ring buffer; that needs CAP_BPF")?;
            // Another reader may have been quicker.
            let pinned = new.pin(path);
            (MapData::from_pin(path).or_else(|_| pinned.map(|()| new)))
                .with_context(|| format!("cannot pin {}", path.display()))
        })?;
        let info = map.info()?;
        ensure!(
            info.max_entries() as usize == BYTES,
            "{} is of another release; end that release's `overlayctl {name}`, or delete the file",
            path.display()
        );
        // SAFETY: it only returns a number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let unmappable = "cannot map a ring buffer";
        let consumer = Mapping::new(&map, 0, page, libc::PROT_WRITE).context(unmappable)?;
        let producer = Mapping::new(&map, page, page + 2 * BYTES, 0).context(unmappable)?;
        let mut ring = Self {
            id: info.id(),
            position: 0,
            map,
            consumer,
            producer,
        };
        ring.move_to(ring.end());
        Ok(ring)
    }

    pub fn map(&self) -> &MapData {
        &self.map
    }

    pub fn is_at(&self, path: &Path) -> bool {
        MapInfo::from_pin(path).is_ok_and(|info| info.id() == self.id)
    }

    /// Up to `most` bytes of each new record. A reader that was left behind skips to the end.
    pub fn drain(&mut self, most: usize) -> Vec<Vec<u8>> {
        let (mut records, end) = (Vec::new(), self.end());
        while self.position < end {
            let offset = self.producer.length - 2 * BYTES + self.position as usize % BYTES;
            // SAFETY: it is in the first copy of the data, and records are aligned to 8 bytes.
            let (start, header) = unsafe {
                let start = self.producer.start.add(offset);
                (start, (*start.cast::<AtomicU32>()).load(Acquire))
            };
            let flags = BPF_RINGBUF_BUSY_BIT | BPF_RINGBUF_DISCARD_BIT;
            let length = ((header & !flags) as usize).min(BYTES - HEADER);
            let mut record = vec![0; length.min(most)];
            // SAFETY: the second copy holds what wraps around. If the kernel is writing to these
            // bytes, they are thrown away below.
            unsafe { start.add(HEADER).copy_to(record.as_mut_ptr(), record.len()) };
            fence(Acquire);
            if self.consumer.position().load(SeqCst) > self.position {
                self.move_to(self.end());
                break;
            }
            if header & BPF_RINGBUF_BUSY_BIT != 0 {
                break;
            }
            if header & BPF_RINGBUF_DISCARD_BIT == 0 {
                records.push(record);
            }
            self.move_to(self.position + (HEADER + length).next_multiple_of(HEADER) as u64);
        }
        records
    }

    fn end(&self) -> u64 {
        self.producer.position().load(Acquire)
    }

    fn move_to(&mut self, position: u64) {
        self.position = position;
        let kept_from = position.saturating_sub(BYTES as u64 / 2);
        self.consumer.position().fetch_max(kept_from, SeqCst);
    }
}

struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: it is shared with other processes anyway, and tied to no thread.
unsafe impl Send for Mapping {}
// SAFETY: the only write is atomic.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(map: &MapData, offset: usize, length: usize, rights: i32) -> io::Result<Self> {
        let (fd, rights) = (map.fd().as_fd().as_raw_fd(), libc::PROT_READ | rights);
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping replaces nothing.
        match unsafe { libc::mmap(anywhere, length, rights, libc::MAP_SHARED, fd, offset as _) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self {
                start: start.cast(),
                length,
            }),
        }
    }

    fn position(&self) -> &AtomicU64 {
        // SAFETY: it is the start of a page, which stays mapped for as long as `self` lives.
        unsafe { &*self.start.cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any more.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
