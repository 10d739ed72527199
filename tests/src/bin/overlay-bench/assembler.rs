//! The few eBPF instructions that the benchmark's own programs need. They are short and made of a
//! testbed's addresses, so they are assembled on the spot.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction {
    code: u8,
    /// The destination in the low half, on a little-endian machine.
    registers: u8,
    offset: i16,
    constant: u32,
}

pub type Code = Vec<Instruction>;

#[derive(Clone, Copy)]
pub struct Register(pub u8);

pub const RESULT: Register = Register(0);
pub const STACK: Register = Register(10);
const UNUSED: Register = Register(0);

#[derive(Clone, Copy)]
pub enum Width {
    Word = 0x00,
    Half = 0x08,
}

/// An argument of a helper.
#[derive(Clone, Copy)]
pub enum Argument {
    Constant(u32),
    /// A register plus an offset.
    Pointer(Register, i32),
}

fn one(code: u8, to: Register, from: Register, offset: i16, constant: u32) -> Code {
    vec![Instruction {
        code,
        registers: from.0 << 4 | to.0,
        offset,
        constant,
    }]
}

pub fn set(to: Register, value: Argument) -> Code {
    match value {
        Argument::Constant(constant) => one(0xb4, to, UNUSED, 0, constant),
        Argument::Pointer(from, 0) => one(0xbf, to, from, 0, 0),
        Argument::Pointer(from, offset) => {
            let add = one(0x07, to, UNUSED, 0, offset.cast_unsigned());
            [one(0xbf, to, from, 0, 0), add].concat()
        }
    }
}

pub fn mask(register: Register, bits: u32) -> Code {
    one(0x54, register, UNUSED, 0, bits)
}

pub fn load(width: Width, to: Register, base: Register, offset: i16) -> Code {
    one(0x61 | width as u8, to, base, offset, 0)
}

pub fn store(width: Width, base: Register, offset: i16, constant: u32) -> Code {
    one(0x62 | width as u8, base, UNUSED, offset, constant)
}

pub fn if_equal(register: Register, constant: u32, body: &[Code]) -> Code {
    let body = body.concat();
    let skip = one(0x56, register, UNUSED, body.len() as i16, constant);
    [skip, body].concat()
}

pub fn if_at_most(register: Register, limit: Register, body: &[Code]) -> Code {
    let body = body.concat();
    [one(0x2d, register, limit, body.len() as i16, 0), body].concat()
}

pub fn call(helper: u32, arguments: &[Argument]) -> Code {
    let arguments = (1..).zip(arguments);
    let arguments = arguments.flat_map(|(number, &value)| set(Register(number), value));
    arguments
        .chain(one(0x85, UNUSED, UNUSED, 0, helper))
        .collect()
}

pub fn exit() -> Code {
    one(0x95, UNUSED, UNUSED, 0, 0)
}

pub fn exit_with(verdict: u32) -> Code {
    [set(RESULT, Argument::Constant(verdict)), exit()].concat()
}

/// Loads a program and pins it, from where aya can open it.
pub fn pin(kind: bpf_prog_type, code: &Code, path: &str) -> Result<()> {
    // SAFETY: the union is made of integers, for which zero is valid.
    let [mut loading, mut pinning]: [bpf_attr; 2] = unsafe { std::mem::zeroed() };
    loading.__bindgen_anon_3.prog_type = kind as u32;
    loading.__bindgen_anon_3.insn_cnt = code.len() as u32;
    loading.__bindgen_anon_3.insns = code.as_ptr() as u64;
    loading.__bindgen_anon_3.license = c"Dual MIT/GPL".as_ptr() as u64;
    // SAFETY: the code and the licence outlive the call, and the new descriptor is ours alone.
    let program = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &loading).map(|n| OwnedFd::from_raw_fd(n)) };
    let program = program.with_context(|| format!("the kernel refused the program for {path}"))?;
    let name = CString::new(path)?;
    pinning.__bindgen_anon_4.pathname = name.as_ptr() as u64;
    pinning.__bindgen_anon_4.bpf_fd = program.as_raw_fd().cast_unsigned();
    // SAFETY: the name outlives the call.
    let pinned = unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &pinning) };
    (pinned.map(drop)).with_context(|| format!("cannot pin {path}"))
}

/// For hooks that aya does not know. The program stays for as long as the device does.
pub fn attach(program: BorrowedFd, ifindex: u32, hook: bpf_attach_type) -> Result<()> {
    // SAFETY: the union is made of integers, for which zero is valid.
    let mut attaching: bpf_attr = unsafe { std::mem::zeroed() };
    attaching.__bindgen_anon_5.__bindgen_anon_1.target_ifindex = ifindex;
    attaching.__bindgen_anon_5.attach_bpf_fd = program.as_raw_fd().cast_unsigned();
    attaching.__bindgen_anon_5.attach_type = hook as u32;
    // SAFETY: it holds no address.
    let attached = unsafe { bpf(bpf_cmd::BPF_PROG_ATTACH, &attaching) };
    (attached.map(drop)).with_context(|| format!("cannot attach to {hook:?}"))
}

/// # Safety
///
/// The addresses in `attributes` must be valid for `command`.
unsafe fn bpf(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<i32> {
    // The kernel may write a result back.
    let mut copy = *attributes;
    let size = size_of::<bpf_attr>();
    // SAFETY: the size is the union's, and the caller vouches for what it points to.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut copy, size) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
