//! `cargo xtask demo`

use anyhow::Result;

use crate::build;
use crate::setup::Need;

pub fn run(options: &[String]) -> Result<()> {
    let needs = [Need::EbpfToolchain, Need::Lab, Need::Bpftool];
    build::and_run_in_lab(&needs, "overlay-demo", options)
}
