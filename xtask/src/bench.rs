//! `cargo xtask bench`

use anyhow::Result;

use crate::build;
use crate::setup::Need;

pub fn run(options: &[String]) -> Result<()> {
    build::and_run_in_lab(&[Need::EbpfToolchain, Need::Lab], "overlay-bench", options)
}
