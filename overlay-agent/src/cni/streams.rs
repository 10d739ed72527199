//! Stands between the runtime and rscni, which reads any amount of standard input and quotes bad
//! values raw in its errors. It uses descriptors 0 and 1 directly, so those are swapped.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write, stdin, stdout};
use std::os::fd::AsFd;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{dup2_stdin, dup2_stdout};
use rscni_plugin::error::Error;
use rscni_plugin::types::ErrorResult;

use crate::input;
use crate::model::{limits, text};

/// Runs `plugin` on bounded input, and prints its result. False if it printed an error instead.
pub fn run(plugin: impl FnOnce() -> Result<(), Error>) -> bool {
    let outcome = with_swapped_streams(plugin).unwrap_or_else(|error| {
        Err(match error.kind() {
            ErrorKind::FileTooLarge => Error::FailedToDecode(format!(
                "cannot read the network configuration on standard input: {error}; check the \
                 file in the CNI configuration directory, and the pod's hostPorts"
            )),
            _ => Error::IOFailure(format!("cannot use standard input and output: {error}")),
        })
    });
    let Err(error) = outcome else {
        return true;
    };
    // The kubelet copies both into the pod's events.
    let [message, details] = [error.msg(), error.details()].map(text::message);
    let escaped = Error::Custom(u32::from(&error), message, details);
    let answer = ErrorResult::new(super::NEWEST, &escaped);
    let _ = serde_json::to_writer(stdout(), &answer);
    false
}

fn with_swapped_streams(
    plugin: impl FnOnce() -> Result<(), Error>,
) -> io::Result<Result<(), Error>> {
    let has_input = |verb: String| ["ADD", "DEL", "CHECK", "STATUS", "GC"].contains(&&*verb);
    if env::var("CNI_COMMAND").is_ok_and(has_input) {
        let original = stdin().as_fd().try_clone_to_owned()?;
        let mut copy = memory_file()?;
        copy.write_all(&input::read_open(original.into(), limits::CNI_CONFIG)?)?;
        copy.rewind()?;
        dup2_stdin(copy)?;
    }
    let (original, mut printed) = (stdout().as_fd().try_clone_to_owned()?, memory_file()?);
    dup2_stdout(&printed)?;
    let outcome = plugin();
    dup2_stdout(original)?;
    if outcome.is_ok() {
        printed.rewind()?;
        io::copy(&mut printed, &mut stdout())?;
        stdout().flush()?;
    }
    Ok(outcome)
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("overlay-cni", MFdFlags::MFD_CLOEXEC)?.into())
}
