//! `cargo xtask demo`

use anyhow::Result;

use crate::setup::Need;
use crate::{build, process};

pub fn run(options: &[String]) -> Result<()> {
    let needs = [
        Need::EbpfToolchain,
        Need::Lab,
        Need::Bpftool,
        Need::Kubernetes,
    ];
    process::run(build::for_lab(&needs, "overlay-demo")?.args(options))
}
