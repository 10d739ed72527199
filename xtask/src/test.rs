//! `cargo xtask test`

use std::process::Command;
use std::thread;

use anyhow::{Context, Result};

use crate::setup::{self, Need};
use crate::workspace::{self, Profile};
use crate::{build, fixtures, process, recipe, suites};

pub fn run(filters: &[String]) -> Result<()> {
    let prefix = workspace::lab_prefix(Profile::Debug)?;
    setup::ensure(&[Need::EbpfToolchain, Need::Lints])?;
    if filters.is_empty() {
        process::run(workspace::cargo("fmt").args(["--all", "--check"]))
            .context("the code is not formatted; `cargo fmt --all` does that")?;
    }
    thread::scope(|scope| {
        // The other tools arrive while the compiler works.
        let tools = scope.spawn(|| setup::ensure(setup::EVERYTHING).and_then(|()| lint_ebpf()));
        // `cargo test` alone would not build the binaries that the lab starts.
        let mut build = workspace::cargo_on_host_crates("build", Profile::Debug);
        let built =
            process::run(build.arg("--all-targets")).context("the compiler or clippy objects");
        built.and(tools.join().expect("no panic"))
    })?;
    build::link_plugin_statically(Profile::Debug)?;
    if filters.is_empty() {
        return suites::run_all(&prefix);
    }
    if may_select_install_tests(filters) {
        fixtures::prepare(&Profile::Debug.directory())?;
    }
    process::run(cargo_test(&prefix).args(filters)).context("tests failed")
}

/// Cargo stays the user's; only the test programs run as root.
pub fn cargo_test(prefix: &[String]) -> Command {
    let runner = format!("target.'cfg(all())'.runner = {prefix:?}");
    let mut tests = workspace::cargo_on_host_crates("test", Profile::Debug);
    tests.args(["--no-fail-fast", "--config", &runner]);
    tests
}

/// Their fixtures take a while to build, which a run of other tests need not wait for.
fn may_select_install_tests(filters: &[String]) -> bool {
    let names_a_target = |filter: &String| {
        ["--test", "--lib", "--bin", "--bins", "--doc"]
            .contains(&filter.split('=').next().unwrap_or(filter))
    };
    !filters.iter().any(names_a_target) || filters.iter().any(|filter| filter.ends_with("install"))
}

fn lint_ebpf() -> Result<()> {
    let mut clippy = recipe::cargo("clippy", workspace::root(), &workspace::ebpf_target_dir());
    process::run(clippy.args(["--", "-D", "warnings"]))
        .context("clippy objects to the eBPF programs")
}
