//! Who reads a tap. Each reader holds a shared lock on one byte of a file, at the offset of its snap
//! length, and the kernel drops that lock however the reader ends.

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::model::paths::StateDir;

/// For the last reader to finish clearing up.
const PATIENCE: Duration = Duration::from_secs(10);
/// As the length of a range.
const TO_THE_END: u32 = 0;

pub struct Roster {
    file: File,
    /// The snap length, while this reader is on it.
    own: Option<u32>,
}

impl Roster {
    pub fn open(state: &StateDir, name: &str) -> Result<Self> {
        let mut options = File::options();
        options.read(true).append(true).create(true).mode(0o600);
        let file = (options.open(state.tap_lock(name)))
            .with_context(|| format!("cannot start a {name}; run as root"))?;
        // Release 0.1.0 shares the tap with nobody, and takes this other kind of lock.
        if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
            bail!("an earlier release's `overlayctl {name}` is running on this node; end it first");
        }
        Ok(Self { file, own: None })
    }

    pub fn join(&mut self, snap_length: u32) -> Result<()> {
        let began = Instant::now();
        while self.own.is_none() {
            match self.lock(F_RDLCK, snap_length, 1) {
                Ok(()) => self.own = Some(snap_length),
                Err(Errno::EAGAIN) if began.elapsed() < PATIENCE => sleep(PATIENCE / 1000),
                Err(error) => bail!("cannot share the tap: {error}; `lslocks` shows who has it"),
            }
        }
        Ok(())
    }

    /// The longest snap length that any reader wants.
    pub fn longest(&self) -> Result<u32> {
        let mut longest = self.own.unwrap_or(0);
        loop {
            let mut above = range(F_WRLCK, longest.saturating_add(1), TO_THE_END);
            fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut above))?;
            match u32::try_from(above.l_start) {
                Ok(other) if i32::from(above.l_type) != F_UNLCK && other > longest => {
                    longest = other
                }
                _ => return Ok(longest),
            }
        }
    }

    /// Runs `clear_up` if no reader is left. None can join meanwhile.
    pub fn leave(&mut self, clear_up: impl FnOnce()) {
        // Unlocking comes first, or two that leave together would each see the other.
        if self.own.take().is_some()
            && self.lock(F_UNLCK, 0, TO_THE_END).is_ok()
            && self.lock(F_WRLCK, 0, TO_THE_END).is_ok()
        {
            clear_up();
            let _ = self.lock(F_UNLCK, 0, TO_THE_END);
        }
    }

    fn lock(&self, kind: i32, start: u32, length: u32) -> nix::Result<()> {
        let range = range(kind, start, length);
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&range)).map(drop)
    }
}

fn range(kind: i32, start: u32, length: u32) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start.into(),
        l_len: length.into(),
        l_pid: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_snap_length_counts_and_only_the_last_reader_clears_up() {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir(directory.path().into());
        let [mut short, mut long, mut twin, killed] = [100, 900, 900, 5000].map(|snap_length| {
            let mut roster = Roster::open(&state, "trace").unwrap();
            roster.join(snap_length).unwrap();
            roster
        });
        assert_eq!(short.longest().unwrap(), 5000);
        // Closing the file would leave the lock to any child that another test is starting.
        killed.lock(F_UNLCK, 0, TO_THE_END).unwrap();
        long.leave(|| panic!("two are left"));
        assert_eq!(short.longest().unwrap(), 900);
        twin.leave(|| panic!("one is left"));
        assert_eq!(short.longest().unwrap(), 100);
        let mut calls = 0;
        short.leave(|| calls += 1);
        short.leave(|| calls += 1);
        assert_eq!(calls, 1);
    }

    #[test]
    fn release_0_1_0_and_this_one_keep_each_other_out() {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir(directory.path().into());
        let earlier = File::create(state.tap_lock("trace")).unwrap();
        earlier.try_lock().unwrap();
        let refusal = Roster::open(&state, "trace").err().unwrap().to_string();
        assert!(refusal.contains("earlier release"), "{refusal}");
        earlier.unlock().unwrap();
        let _roster = Roster::open(&state, "trace").unwrap();
        assert!(earlier.try_lock().is_err());
    }
}
