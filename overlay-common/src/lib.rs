//! What the eBPF programs and user space must agree on: map layouts, packet headers and the names
//! of outcomes. Everything here also compiles for the host, where it is tested.

#![cfg_attr(not(test), no_std)]

pub mod abi;
pub mod address;
#[doc(hidden)]
pub mod blocks;
pub mod checksum;
pub mod ecn;
pub mod flows;
pub mod ip;
pub mod outcome;
#[doc(hidden)]
pub mod policy;
#[doc(hidden)]
pub mod services;
#[doc(hidden)]
pub mod sweep;
pub mod tables;
pub mod tap;
pub mod wire;

/// Declares types that go in maps, with their size as proof that no padding hides in them.
macro_rules! map_types {
    ($($type:ty = $size:literal),+ $(,)?) => {$(
        const _: () = assert!(size_of::<$type>() == $size);
        #[cfg(feature = "user")]
        // SAFETY: the type is `repr(C)` and made of integers, so any bytes are a valid value.
        unsafe impl aya::Pod for $type {}
    )+};
}
pub(crate) use map_types;
