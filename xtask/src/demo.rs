//! `cargo xtask demo`

use anyhow::Result;

use crate::{build, process, setup};

pub fn run(options: &[String]) -> Result<()> {
    process::run(build::for_lab(setup::FOR_DEMO, "overlay-demo")?.args(options))
}
