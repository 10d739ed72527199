//! Opens files without ever waiting for long, since nobody watches an agent start.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Opening a FIFO would otherwise wait for a writer.
pub fn open_at_once(path: &Path) -> io::Result<File> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    File::options()
        .read(true)
        .custom_flags(flags.bits())
        .open(path)
}

/// Opens a file that is only there to be locked, and makes it if need be.
pub fn open_lock(path: &Path, mode: u32) -> io::Result<File> {
    // Locking needs no writing, so the agent goes on in a directory that is read-only.
    super::open(path).or_else(|_| {
        let mut options = File::options();
        options.create(true).append(true).mode(mode);
        options.custom_flags(libc::O_NONBLOCK).open(path)
    })
}

pub fn open_patiently(path: &Path, patience: Duration) -> io::Result<File> {
    let file = open_at_once(path)?;
    let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
    if poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], timeout)? == 0 {
        let why = format!("nothing was written to it within {} s", patience.as_secs());
        return Err(io::Error::new(ErrorKind::TimedOut, why));
    }
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(file)
}
