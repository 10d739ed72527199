//! The library behind `overlay-agent`, `overlay-cni`, `overlayctl` and `kubectl-overlay`.
//!
//! Data flows one way: [`source`] reads a snapshot, [`compile`] turns it into the desired state
//! without any I/O, and one resource for each kind of kernel state converges on that. `reconcile` is
//! the loop around them. CONTRIBUTING.md has a tour.
//!
//! Without the default feature `node`, only the parts that need no Linux are built.

#![cfg_attr(not(feature = "node"), allow(dead_code, unused_imports))]

pub mod compile;
pub mod desk;
pub mod flags;
mod input;
#[cfg(test)]
mod layers;
pub mod model;
pub mod source;

#[cfg(feature = "node")]
pub mod agent;
#[cfg(feature = "node")]
pub mod cni;
#[cfg(feature = "node")]
mod compat;
#[cfg(feature = "node")]
pub mod ctl;
#[cfg(feature = "node")]
pub mod doctor;
#[cfg(feature = "node")]
pub mod ipam;
#[cfg(feature = "node")]
pub mod kernel;
#[cfg(feature = "node")]
mod logging;
#[cfg(feature = "node")]
pub mod metrics;
#[cfg(feature = "node")]
pub mod probe;
#[cfg(feature = "node")]
pub mod reconcile;
#[cfg(feature = "node")]
mod resource;
#[cfg(feature = "node")]
mod state;
#[cfg(feature = "node")]
mod tasks;

#[cfg(feature = "node")]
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
