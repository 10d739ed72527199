//! Reads input up to a limit, whatever stands in a file's place.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

#[cfg(feature = "node")]
pub use self::on_node::open_lock;
#[cfg(feature = "node")]
use self::on_node::{open_at_once, open_patiently};
use crate::model::limits::Size;

#[cfg(feature = "node")]
mod on_node;

/// At a desk, whoever waits for a pipe can press Ctrl-C.
#[cfg(not(feature = "node"))]
fn open_patiently(path: &Path, _: Duration) -> io::Result<File> {
    open_at_once(path)
}

#[cfg(not(feature = "node"))]
fn open_at_once(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Refuses a FIFO, a device or a directory.
pub fn open(path: &Path) -> io::Result<File> {
    let file = open_at_once(path)?;
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

pub fn read(path: &Path, limit: Size) -> io::Result<Vec<u8>> {
    read_open(open(path)?, limit)
}

pub fn read_text(path: &Path, limit: Size) -> io::Result<String> {
    String::from_utf8(read(path, limit)?).map_err(io::Error::other)
}

/// For a path on a command line, which may be a pipe. It waits up to `patience` for the first byte.
pub fn read_file_or_pipe(path: &Path, limit: Size, patience: Duration) -> io::Result<Vec<u8>> {
    read_open(open_patiently(path, patience)?, limit)
}

/// Reads to the end. It never reserves more than `limit`, and refuses a larger regular file unread.
pub fn read_open(mut file: File, limit: Size) -> io::Result<Vec<u8>> {
    const SMALLEST_STEP: usize = 1 << 12;
    let mut expected = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    let mut bytes = Vec::new();
    while expected.max(bytes.len()) <= limit.0 {
        // One byte more than expected tells whether that was the end.
        let step = expected.max(SMALLEST_STEP).min(limit.0 - bytes.len()) + 1;
        bytes.try_reserve_exact(step)?;
        if file.by_ref().take(step as u64).read_to_end(&mut bytes)? < step {
            return Ok(bytes);
        }
        expected = bytes.len();
    }
    let why = format!("it is larger than the limit of {limit}");
    Err(io::Error::new(ErrorKind::FileTooLarge, why))
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use nix::sys::stat::Mode;

    use super::*;

    const LIMIT: Size = Size(1 << 16);

    #[test]
    fn a_file_or_pipe_is_read_up_to_the_limit_and_no_further() {
        let directory = tempfile::tempdir().unwrap();
        let [file, pipe] = ["file", "pipe"].map(|name| directory.path().join(name));
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        for length in [1, 4096, 4097, LIMIT.0, LIMIT.0 + 1] {
            let content = vec![b'x'; length];
            fs::write(&file, &content).unwrap();
            let piped = thread::scope(|scope| {
                scope.spawn(|| fs::write(&pipe, &content).unwrap());
                read_file_or_pipe(&pipe, LIMIT, Duration::from_secs(60))
            });
            let expected = match length <= LIMIT.0 {
                true => Ok(content),
                false => Err("it is larger than the limit of 64 KiB".to_owned()),
            };
            for result in [read(&file, LIMIT), piped] {
                assert_eq!(result.map_err(|error| error.to_string()), expected);
            }
        }
    }

    #[test]
    fn a_fifo_with_no_writer_and_an_endless_device_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let (pipe, zero) = (directory.path().join("pipe"), Path::new("/dev/zero"));
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        for path in [&pipe, zero, directory.path()] {
            let error = read(path, LIMIT).unwrap_err();
            assert_eq!(error.to_string(), "it is not a regular file");
        }
        let piped = |path| read_file_or_pipe(path, LIMIT, Duration::from_millis(10));
        assert_eq!(piped(&pipe).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(piped(zero).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }
}
