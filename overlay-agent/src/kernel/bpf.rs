//! The commands of the `bpf` system call that aya does not expose, and that take one argument.

use std::os::fd::{FromRawFd, OwnedFd};

#[derive(Clone, Copy)]
pub struct Command(libc::c_long);

/// Takes the address of a path.
pub const OBJ_GET: Command = Command(7);
pub const LINK_GET_FD_BY_ID: Command = Command(30);
/// Takes a descriptor.
pub const LINK_DETACH: Command = Command(34);

/// `argument` is the first field of `bpf_attr`. Negative on failure.
pub fn call(Command(command): Command, argument: u64) -> libc::c_long {
    let attributes = [argument, 0];
    // SAFETY: these commands write to no memory of ours, and the kernel checks what it reads.
    unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            &raw const attributes,
            size_of_val(&attributes),
        )
    }
}

/// For a command that returns a descriptor.
pub fn open(command: Command, argument: u64) -> Option<OwnedFd> {
    // The others return 0, and standard input is never free in a Rust program.
    let fd = Some(call(command, argument)).filter(|&fd| fd > 0)?;
    // SAFETY: the descriptor is new, and so ours alone.
    Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
