//! Writes records without ever blocking for long. O_NONBLOCK would not do, as the shell and other
//! processes share it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};

use crate::model::text::printable;

/// How long one flush may go on.
const TURN: Duration = Duration::from_millis(50);

pub struct Output {
    file: File,
    is_regular: bool,
    records: VecDeque<Vec<u8>>,
    /// How much of the first is written.
    offset: usize,
    written: u64,
    /// When the queue last moved, or began.
    moved_at: Instant,
    /// When a pipe or terminal last took something.
    read_at: Instant,
    is_closed: bool,
}

impl Output {
    pub fn stdout() -> Result<Self> {
        Self::new(io::stdout().as_fd().try_clone_to_owned()?.into())
    }

    pub fn new(file: File) -> Result<Self> {
        Ok(Self {
            is_regular: file.metadata()?.is_file(),
            file,
            records: VecDeque::new(),
            offset: 0,
            written: 0,
            moved_at: Instant::now(),
            read_at: Instant::now(),
            is_closed: false,
        })
    }

    /// For a few bytes that are no record.
    pub(super) fn begin(&mut self, preamble: &[u8]) -> Result<()> {
        match self.file.write_all(preamble) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => other.context("cannot write the output"),
        }
    }

    pub(super) fn push(&mut self, records: Vec<Vec<u8>>) {
        if self.records.is_empty() {
            self.moved_at = Instant::now();
        }
        self.records.extend(records);
    }

    /// Writes what the reader will take. With nothing to write, it still notices that one has gone.
    pub(super) fn flush(&mut self) -> Result<()> {
        let began = Instant::now();
        while !self.is_closed && began.elapsed() < TURN {
            let patience = if self.records.is_empty() { 0 } else { 10 };
            let events = events(self.file.as_fd(), PollFlags::POLLOUT, patience);
            self.is_closed = events.intersects(PollFlags::POLLERR | PollFlags::POLLHUP);
            if self.records.is_empty() || events != PollFlags::POLLOUT {
                break;
            }
            match self.write_some() {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.is_closed = true,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                other => other.context("cannot write the output")?,
            }
        }
        if self.is_closed {
            self.records.clear();
        }
        Ok(())
    }

    fn write_some(&mut self) -> io::Result<()> {
        let rest = &self.records[0][self.offset..];
        // That is all the room that a pipe promises when it is ready.
        let most = match self.is_regular {
            true => rest.len(),
            false => rest.len().min(libc::PIPE_BUF),
        };
        self.offset += self.file.write(&rest[..most])?;
        self.moved_at = Instant::now();
        if !self.is_regular {
            self.read_at = self.moved_at;
        }
        if self.offset == self.records[0].len() {
            self.records.pop_front();
            (self.offset, self.written) = (0, self.written + 1);
        }
        Ok(())
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    pub(super) fn unwritten(&self) -> usize {
        self.records.len()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn blocked_for(&self) -> Duration {
        match self.records.is_empty() {
            true => Duration::ZERO,
            false => self.moved_at.elapsed(),
        }
    }

    /// How long there has been no sign of a reader. A file gives none.
    pub(super) fn unread_for(&self) -> Duration {
        self.read_at.elapsed()
    }
}

/// Writes a line on standard error, unless that is as blocked or closed as the output may be.
pub fn say(line: &str) {
    let mut stderr = io::stderr();
    if events(stderr.as_fd(), PollFlags::POLLOUT, 2000) == PollFlags::POLLOUT {
        let _ = stderr.write_all(format!("{}\n", printable(line)).as_bytes());
    }
}

/// Empty if nothing happens in that time, or a signal comes first.
pub(super) fn events(fd: BorrowedFd, wanted: PollFlags, milliseconds: u16) -> PollFlags {
    let mut watched = [PollFd::new(fd, wanted)];
    let happened = poll(&mut watched, milliseconds).ok();
    (happened.and_then(|_| watched[0].revents())).unwrap_or(PollFlags::empty())
}
