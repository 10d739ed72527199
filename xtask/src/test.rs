//! `cargo xtask test`

use anyhow::{Context, Result};

use crate::{build, fixtures, process, recipe, setup, workspace};

pub fn run(filters: &[String]) -> Result<()> {
    let prefix = workspace::lab_prefix()?;
    setup::ensure(setup::EVERYTHING)?;
    if filters.is_empty() {
        lint()?;
    }
    // `cargo test` alone would not build the binaries that the lab starts.
    process::run(workspace::cargo_on_host_crates("build").args(["--bins", "--tests"]))?;
    if may_select_install_tests(filters) {
        build::link_plugin_statically()?;
        fixtures::prepare(&workspace::release_dir())?;
    }
    // Cargo stays the user's; only the test programs run as root.
    let runner = format!("target.'cfg(all())'.runner = {prefix:?}");
    let mut tests = workspace::cargo_on_host_crates("test");
    tests
        .args(["--no-fail-fast", "--config", &runner])
        .args(filters);
    process::run(&mut tests).context("tests failed")
}

/// Their fixtures take a while to build, which a run of other tests need not wait for.
fn may_select_install_tests(filters: &[String]) -> bool {
    let names_a_target = |filter: &String| {
        ["--test", "--lib", "--bin", "--doc"].contains(&filter.split('=').next().unwrap_or(filter))
    };
    !filters.iter().any(names_a_target) || filters.iter().any(|filter| filter.ends_with("install"))
}

fn lint() -> Result<()> {
    const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];
    process::run(workspace::cargo("fmt").args(["--all", "--check"]))
        .context("the code is not formatted; `cargo fmt --all` does that")?;
    let mut ebpf = recipe::cargo("clippy", workspace::root(), &workspace::ebpf_target_dir());
    process::run(ebpf.args(DENY_WARNINGS)).context("clippy objects to the eBPF programs")?;
    let mut host = workspace::cargo_on_host_crates("clippy");
    process::run(host.arg("--all-targets").args(DENY_WARNINGS)).context("clippy objects")
}
