//! `cargo xtask bench`

use anyhow::Result;

use crate::setup::{self, Need};
use crate::workspace::Profile;
use crate::{build, process, released};

pub fn run(options: &[String]) -> Result<()> {
    let is_for_real_hosts =
        |option: &String| option.starts_with("--serve") || option.starts_with("--remote");
    let mut needs = vec![Need::EbpfToolchain];
    // A real host is spared the lab's packages, which that mode does not use.
    if !options.iter().any(is_for_real_hosts) {
        needs.extend(setup::FOR_BENCHMARK);
    }
    needs.extend(
        options
            .iter()
            .any(|option| option == "--guest")
            .then_some(Need::Guests),
    );
    let mut bench = build::for_lab(&needs, "overlay-bench")?;
    if options.iter().any(|option| option == "--released") {
        released::build(Profile::Release)?;
    }
    process::run(bench.args(options))
}
