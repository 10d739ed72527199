//! The library behind `overlay-agent`, `overlay-cni` and `overlayctl`.
//!
//! Data flows one way: [`source`] reads a snapshot, [`compile`] turns it into a plan without any
//! I/O, and [`apply`] makes the kernel hold the plan. [`reconcile`] is the loop around them.

pub mod agent;
pub mod cni;
mod compat;
pub mod compile;
pub mod ctl;
pub mod doctor;
pub mod flags;
pub mod ipam;
pub mod kernel;
mod logging;
pub mod metrics;
pub mod model;
pub mod probe;
pub mod reconcile;
mod resource;
pub mod source;
mod state;
mod tasks;

pub use self::compat::{apply, files, http};

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
