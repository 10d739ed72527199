//! The library behind `overlay-agent`, `overlay-cni` and `overlayctl`.
//!
//! Data flows one way: [`source`] reads a snapshot, [`compile`] turns it into a plan without any
//! I/O, and [`apply`] makes the kernel hold the plan. [`reconcile`] is the loop around them.

pub mod agent;
pub mod apply;
pub mod cni;
pub mod compile;
pub mod ctl;
pub mod doctor;
pub mod files;
pub mod flags;
pub mod http;
pub mod ipam;
pub mod kernel;
pub mod metrics;
pub mod model;
pub mod probe;
pub mod reconcile;
mod session;
pub mod source;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
