//! `cargo xtask soak`

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::setup::{self, Need};
use crate::workspace::{self, Profile};
use crate::{build, process, test};

#[derive(clap::Args)]
pub struct Options {
    /// Fixes the order of the faults [default: from the clock]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How long to go on causing them
    #[arg(long, value_name = "N", default_value_t = 300)]
    seconds: u64,
}

pub fn run(&Options { seed, seconds }: &Options) -> Result<()> {
    let seed = seed.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
    // The prefix ends in the variables that `env` sets.
    let mut prefix = workspace::lab_prefix(Profile::Debug)?;
    prefix.push(format!("OVERLAY_SOAK_SEED={seed}"));
    prefix.push(format!("OVERLAY_SOAK_SECONDS={seconds}"));
    setup::ensure(&[
        Need::EbpfToolchain,
        Need::Lints,
        Need::Lab,
        Need::Kubernetes,
        Need::Bpftool,
        Need::Inspection,
    ])?;
    build::product_and(&[], Profile::Debug)?;
    let mut test = test::cargo_test(&prefix);
    test.args(["--test", "hosts", "--test", "translation"]);
    process::run(test.args(["--", "--nocapture", "soak::"]))
        .with_context(|| format!("the soak failed; repeat it with --seed {seed}"))
}
