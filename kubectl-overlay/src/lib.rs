//! `kubectl overlay`. It reads the API server, and runs `overlayctl` in the agents' pods.

mod answers;
mod api;
mod bundle;
mod cli;
mod completions;
mod doctor;
mod exec;
mod explain;
mod findings;
mod fleet;
mod interrupt;
mod mailbox;
mod plan;
mod screen;
mod status;
mod subnets;
mod taps;
mod test;

pub use self::cli::main;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
