//! What the agent asks of the program `overlay_sweep`, which it runs by `BPF_PROG_TEST_RUN`. The
//! system call for maps cannot compare and write in one step, and the program can.
//!
//! The agent and the program always come from one build, so this is no stable interface.

pub const PROGRAM: &str = "overlay_sweep";

/// A packet leaves alone a flow's stamp that is younger than this, in nanoseconds. So a stamp may
/// be this much older than its flow's last packet.
pub const RENEWAL_PERIOD: u64 = 250_000_000;

/// The stamp of a flow that is being removed. No packet may renew it.
pub const TOMBSTONE: u64 = u64::MAX;

/// The most keys that may follow a [`Request`].
pub const BATCH: usize = 32;

/// What the program returns when it has done as asked.
pub const DONE: u32 = 0;

/// The start of the program's input.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Zeros, where the kernel expects an Ethernet header.
    pub padding: [u8; 16],
    /// One of the constants below.
    pub verb: u32,
    pub slot: u32,
    pub time: u64,
}

impl Request {
    /// Removes each IPv4 flow whose key follows, if its stamp is before `time`.
    pub const REMOVE_V4: u32 = 1;
    /// The same for IPv6.
    pub const REMOVE_V6: u32 = 2;
    /// Raises `slot` of the map `spills` to `time`.
    pub const SPILL: u32 = 3;
}

crate::map_types!(Request = 32);
