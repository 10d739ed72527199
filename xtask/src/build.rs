//! `cargo xtask build`

use std::process::Command;

use anyhow::Result;

use crate::process;
use crate::setup::{self, Need};
use crate::workspace::{self, Profile};

pub const PRODUCT: [&str; 3] = ["overlay-agent", "overlay-cni", "overlayctl"];
/// It runs on the operator's machine, and is not in the image.
pub const KUBECTL_PLUGIN: &str = "kubectl-overlay";
/// Those whose binaries are shipped.
pub const PACKAGES: [&str; 2] = ["overlay-agent", KUBECTL_PLUGIN];
/// Arguments of `cargo rustc`. The flag reaches only the plugin's own crate, so nothing else is
/// compiled again.
pub const STATIC_PLUGIN: [&str; 4] = [
    "--package=overlay-agent",
    "--bin=overlay-cni",
    "--",
    "-Ctarget-feature=+crt-static",
];

pub fn run() -> Result<()> {
    setup::ensure(&[Need::EbpfToolchain])?;
    product_and(&[], Profile::Release)?;
    for binary in PRODUCT.into_iter().chain([KUBECTL_PLUGIN]) {
        println!("{}", Profile::Release.directory().join(binary).display());
    }
    Ok(())
}

/// Builds the product and one of the lab's programs as the user. Returns the command that runs that
/// program as root.
pub fn for_lab(needs: &[Need], program: &str) -> Result<Command> {
    let prefix = workspace::lab_prefix(Profile::Release)?;
    setup::ensure(needs)?;
    product_and(&[program], Profile::Release)?;
    Ok(process::prefixed(
        &prefix,
        Profile::Release.directory().join(program),
    ))
}

pub fn product_and(others: &[&str], profile: Profile) -> Result<()> {
    let binaries = PRODUCT
        .iter()
        .chain(&[KUBECTL_PLUGIN])
        .chain(others)
        .flat_map(|name| ["--bin", name]);
    process::run(workspace::cargo_on_host_crates("build", profile).args(binaries))?;
    link_plugin_statically(profile)
}

/// The plugin runs on hosts with any C library, or none.
pub fn link_plugin_statically(profile: Profile) -> Result<()> {
    process::run(workspace::cargo_in_profile("rustc", profile).args(STATIC_PLUGIN))
}
