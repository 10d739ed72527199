//! Someone else's eBPF programs. They are a few instructions each, so they need no compiler.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::bpf_attach_type::{BPF_TCX_INGRESS, BPF_XDP};
use aya_obj::generated::bpf_cmd::{
    self, BPF_LINK_CREATE, BPF_MAP_CREATE, BPF_MAP_LOOKUP_ELEM, BPF_PROG_LOAD,
};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use aya_obj::generated::bpf_prog_type::{BPF_PROG_TYPE_SCHED_CLS, BPF_PROG_TYPE_XDP};
use aya_obj::generated::{BPF_F_AFTER, BPF_F_BEFORE};
use nix::net::if_::if_nametoindex;
use overlay_tests::Namespace;

use crate::frames::TRANSPORT;

#[derive(Clone, Copy)]
pub enum Place {
    /// Of the TC programs at ingress.
    First,
    Last,
    Xdp,
}

/// Counts packets and passes them on, until it is dropped.
pub struct Program {
    counter: OwnedFd,
    _link: OwnedFd,
}

impl Program {
    pub fn counting_all(machine: &Namespace, device: &str, place: Place) -> Self {
        Self::attach(machine, device, place, &[])
    }

    /// Counts the packets whose IP header is not in the linear area.
    pub fn counting_paged(machine: &Namespace, device: &str) -> Self {
        let unless_linear = [
            instruction(0x61, 2, 1, 76, 0),               // r2 = skb->data
            instruction(0x61, 3, 1, 80, 0),               // r3 = skb->data_end
            instruction(0x07, 2, 0, 0, TRANSPORT as i32), // r2 += both headers
            instruction(0xbd, 2, 3, 4, 0),                // if r2 <= r3, skip the counting
        ];
        Self::attach(machine, device, Place::First, &unless_linear)
    }

    pub fn count(&self) -> u64 {
        let (key, mut value) = (0_u32, 0_u64);
        let map = [self.counter.as_raw_fd() as u32, 0];
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe {
            bpf(
                BPF_MAP_LOOKUP_ELEM,
                &[map, halves(&raw const key), halves(&raw mut value)].concat(),
            )
        };
        value
    }

    fn attach(machine: &Namespace, device: &str, place: Place, condition: &[[u8; 8]]) -> Self {
        const NEXT: i32 = -1;
        const XDP_PASS: i32 = 2;
        let (kind, hook, order, verdict) = match place {
            Place::First => (BPF_PROG_TYPE_SCHED_CLS, BPF_TCX_INGRESS, BPF_F_BEFORE, NEXT),
            Place::Last => (BPF_PROG_TYPE_SCHED_CLS, BPF_TCX_INGRESS, BPF_F_AFTER, NEXT),
            Place::Xdp => (BPF_PROG_TYPE_XDP, BPF_XDP, 0, XDP_PASS),
        };
        // SAFETY: these attributes hold no pointer.
        let counter = unsafe { create(BPF_MAP_CREATE, &[BPF_MAP_TYPE_ARRAY as u32, 4, 8, 1]) };
        let count_and_pass = [
            instruction(0x18, 1, 2, 0, counter.as_raw_fd()), // r1 = the counter's address,
            instruction(0, 0, 0, 0, 0),                      // which takes two slots
            instruction(0xb7, 2, 0, 0, 1),                   // r2 = 1
            instruction(0xdb, 1, 2, 0, 0),                   // *r1 += r2, atomically
            instruction(0xb7, 0, 0, 0, verdict),             // r0 = verdict
            instruction(0x95, 0, 0, 0, 0),                   // exit
        ];
        let code = [condition, &count_and_pass].concat();
        let load = [
            [kind as u32, code.len() as u32],
            halves(code.as_ptr()),
            halves(c"MIT".as_ptr()),
        ];
        // SAFETY: the code has that length, and it and the licence outlive the call.
        let program = unsafe { create(BPF_PROG_LOAD, &load.concat()) };
        let _link = machine.run(|| {
            let index = if_nametoindex(device).expect("the device exists");
            // SAFETY: these attributes hold no pointer.
            unsafe {
                create(
                    BPF_LINK_CREATE,
                    &[program.as_raw_fd() as u32, index, hook as u32, order],
                )
            }
        });
        Self { counter, _link }
    }
}

fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> [u8; 8] {
    let ([o0, o1], [v0, v1, v2, v3]) = (offset.to_le_bytes(), value.to_le_bytes());
    [code, from << 4 | to, o0, o1, v0, v1, v2, v3]
}

fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

/// # Safety
/// `attributes` is the start of `bpf_attr` for this command, and the pointers in it are valid.
unsafe fn bpf(command: bpf_cmd, attributes: &[u32]) -> i32 {
    // SAFETY: the size is that of the slice, and the caller vouches for what is in it.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    };
    assert!(result >= 0, "{command:?}: {}", io::Error::last_os_error());
    result as i32
}

/// # Safety
/// As for [`bpf`], with a command that returns a descriptor.
unsafe fn create(command: bpf_cmd, attributes: &[u32]) -> OwnedFd {
    // SAFETY: the descriptor is new, and so ours alone.
    unsafe { OwnedFd::from_raw_fd(bpf(command, attributes)) }
}
