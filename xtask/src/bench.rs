//! `cargo xtask bench`

use anyhow::Result;

use crate::build;
use crate::setup::Need;

pub fn run(options: &[String]) -> Result<()> {
    let is_for_real_hosts =
        |option: &String| option.starts_with("--serve") || option.starts_with("--remote");
    let mut needs = vec![Need::EbpfToolchain];
    // A real host is spared the lab's packages, which that mode does not use.
    if !options.iter().any(is_for_real_hosts) {
        needs.extend([Need::Lab, Need::Kubernetes, Need::Benchmark]);
    }
    build::and_run_in_lab(&needs, "overlay-bench", options)
}
