//! The commands of the `bpf` system call that aya does not expose.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya::Pod;
use aya::maps::{HashMap, IterableMap, MapData};

#[derive(Clone, Copy)]
pub struct Command(libc::c_long);

/// Takes the address of a path.
pub const OBJ_GET: Command = Command(7);
pub const LINK_GET_FD_BY_ID: Command = Command(30);

/// `argument` is the first field of `bpf_attr`. Negative on failure.
fn call(Command(command): Command, argument: u64) -> libc::c_long {
    // SAFETY: these commands write to no memory of ours.
    unsafe { call_with(command, &mut [argument, 0]) }
}

/// `attributes` is the start of `bpf_attr`, as words of eight bytes.
///
/// # Safety
///
/// It must not point at anything that the command writes to.
unsafe fn call_with(command: libc::c_long, attributes: &mut [u64]) -> libc::c_long {
    let size = size_of_val(attributes);
    // SAFETY: the size is the slice's, and the kernel checks what it reads.
    unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size) }
}

/// Two fields of four bytes.
fn word(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

/// Takes a link's program off its hook at once, if it is still there.
pub fn detach_link(link: &OwnedFd) {
    const LINK_DETACH: Command = Command(34);
    call(LINK_DETACH, link.as_raw_fd().cast_unsigned().into());
}

/// Empties a slot of an array of maps, if it can.
pub fn delete_element(map: BorrowedFd, index: u32) {
    const MAP_DELETE_ELEM: libc::c_long = 3;
    let mut attributes = [map.as_raw_fd() as u64, &raw const index as u64];
    // SAFETY: the command only reads the key.
    unsafe { call_with(MAP_DELETE_ELEM, &mut attributes) };
}

/// Calls `visit` with the rows of a hash map, some at a time. Unlike a walk by keys, it does not
/// start again when a row is deleted meanwhile.
pub fn for_each_batch<K: Pod, V: Pod>(
    map: &HashMap<MapData, K, V>,
    mut visit: impl FnMut(Vec<(K, V)>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    const MAP_LOOKUP_BATCH: libc::c_long = 24;
    const ROWS: usize = 1024;
    let fd = map.map().fd().as_fd().as_raw_fd() as u32;
    let (mut keys, mut values) = (Vec::<K>::with_capacity(ROWS), Vec::<V>::with_capacity(ROWS));
    let mut bucket = 0_u64;
    loop {
        let mut attributes = [
            &raw const bucket as u64,
            &raw mut bucket as u64,
            keys.as_mut_ptr() as u64,
            values.as_mut_ptr() as u64,
            word(ROWS as u32, fd),
        ];
        let size = size_of_val(&attributes);
        // SAFETY: aya has checked the sizes of key and value, and each buffer has room for that many.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, MAP_LOOKUP_BATCH, &mut attributes, size) };
        let error = io::Error::last_os_error();
        if result < 0 && error.raw_os_error() != Some(libc::ENOENT) {
            return Err(error.into());
        }
        // SAFETY: the kernel has written as many as it says, and any bytes are a valid `Pod`.
        unsafe {
            keys.set_len(attributes[4] as u32 as usize);
            values.set_len(keys.len());
        }
        visit(keys.drain(..).zip(values.drain(..)).collect())?;
        if result < 0 {
            return Ok(());
        }
    }
}

/// Loads a TC program that uses no map.
pub fn load_classifier(instructions: &[u64]) -> io::Result<OwnedFd> {
    const PROG_LOAD: libc::c_long = 5;
    const SCHED_CLS: u32 = 3;
    let mut attributes = [
        word(SCHED_CLS, instructions.len() as u32),
        instructions.as_ptr() as u64,
        c"Dual MIT/GPL".as_ptr() as u64,
    ];
    // SAFETY: with no log, the command only reads.
    match unsafe { call_with(PROG_LOAD, &mut attributes) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and so ours alone.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

/// Runs a program once on a frame.
pub fn run(program: BorrowedFd, frame: &[u8]) -> io::Result<()> {
    const PROG_TEST_RUN: libc::c_long = 10;
    let mut attributes = [0; 10];
    attributes[..3].copy_from_slice(&[
        program.as_raw_fd() as u64,
        frame.len() as u64,
        frame.as_ptr() as u64,
    ]);
    // SAFETY: with no output buffer, the command writes only to the attributes themselves.
    match unsafe { call_with(PROG_TEST_RUN, &mut attributes) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// For a command that returns a descriptor.
pub fn open(command: Command, argument: u64) -> Option<OwnedFd> {
    // The others return 0, and standard input is never free in a Rust program.
    let fd = Some(call(command, argument)).filter(|&fd| fd > 0)?;
    // SAFETY: the descriptor is new, and so ours alone.
    Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
