//! `cargo xtask bench`

use anyhow::Result;

use crate::build;
use crate::setup::Need;

pub fn run(options: &[String]) -> Result<()> {
    let needs = [
        Need::EbpfToolchain,
        Need::Lab,
        Need::Kubernetes,
        Need::Benchmark,
    ];
    build::and_run_in_lab(&needs, "overlay-bench", options)
}
