//! Copies of packets for `overlayctl trace` and `overlayctl capture`.

/// The taps, by their index in the `taps` map.
pub const TRACE: u32 = 0;
pub const CAPTURE: u32 = 1;

/// The slot of `counters` for the packets that found a tap's ring full.
pub const fn overflow_slot(tap: u32) -> u32 {
    crate::abi::COUNTER_SLOTS as u32 - 1 - tap
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tap {
    /// The coarse time at which it turns itself off, so that a killed reader leaves nothing on.
    /// Zero is off.
    pub until: u64,
    /// How much of each packet to copy.
    pub snap_length: u64,
}

/// Followed by the first `copied` bytes of the frame, as it left the program.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TapEvent {
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    pub outcome: u32,
    pub length: u32,
    pub copied: u32,
    /// One of the constants below.
    pub is_tunnelled: u32,
}

impl TapEvent {
    pub const FRAME: u32 = 0;
    /// The frame has its tunnel headers on.
    pub const IN_VXLAN: u32 = 1;
    /// It has no Ethernet header.
    pub const BARE_IP: u32 = 2;
}

crate::map_types!(Tap = 16, TapEvent = 24);
