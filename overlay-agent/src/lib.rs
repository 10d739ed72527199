//! The library behind `overlay-agent`, `overlay-cni` and `overlayctl`.
//!
//! Data flows one way: [`source`] reads a snapshot, [`compile`] turns it into the desired state
//! without any I/O, and one resource for each kind of kernel state converges on that. [`reconcile`] is
//! the loop around them. CONTRIBUTING.md has a tour.

pub mod agent;
pub mod cni;
mod compat;
pub mod compile;
pub mod ctl;
pub mod doctor;
pub mod flags;
pub mod ipam;
pub mod kernel;
#[cfg(test)]
mod layers;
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
