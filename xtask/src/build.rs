//! `cargo xtask build`

use anyhow::Result;

use crate::process;
use crate::setup::{self, Need};
use crate::workspace::{self, Profile};

pub const PRODUCT: [&str; 3] = ["overlay-agent", "overlay-cni", "overlayctl"];

pub fn run() -> Result<()> {
    setup::ensure(&[Need::EbpfToolchain])?;
    product_and(&[], Profile::Release)?;
    for binary in PRODUCT {
        println!("{}", Profile::Release.directory().join(binary).display());
    }
    Ok(())
}

/// Builds the product and one of the lab's programs as the user, then runs that program as root.
pub fn and_run_in_lab(needs: &[Need], program: &str, options: &[String]) -> Result<()> {
    let prefix = workspace::lab_prefix(Profile::Release)?;
    setup::ensure(needs)?;
    product_and(&[program], Profile::Release)?;
    process::run(
        process::prefixed(&prefix, Profile::Release.directory().join(program)).args(options),
    )
}

pub fn product_and(others: &[&str], profile: Profile) -> Result<()> {
    let binaries = PRODUCT
        .iter()
        .chain(others)
        .flat_map(|name| ["--bin", name]);
    process::run(workspace::cargo_on_host_crates("build", profile).args(binaries))?;
    link_plugin_statically(profile)
}

/// The plugin runs on hosts with any C library, or none. The flag reaches only its own crate, so
/// nothing else is compiled again.
pub fn link_plugin_statically(profile: Profile) -> Result<()> {
    let mut rustc = workspace::cargo_in_profile("rustc", profile);
    rustc
        .args(["--package=overlay-agent", "--bin=overlay-cni"])
        .args(["--", "-Ctarget-feature=+crt-static"]);
    process::run(&mut rustc)
}
