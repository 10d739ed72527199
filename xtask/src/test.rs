//! `cargo xtask test`

use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result};

use crate::setup::{self, Need};
use crate::workspace::{self, Profile};
use crate::{build, process, recipe, suites, tools};

const GUEST_FILTER: &str = "OVERLAY_GUEST_TEST";

#[derive(clap::Args)]
pub struct Options {
    /// Only the lints, the unit tests and the packet tests
    #[arg(long, conflicts_with = "filters")]
    quick: bool,
    /// Also the slow tests in the emulated kernels, which add about ten minutes
    #[arg(long, conflicts_with = "quick")]
    full: bool,
    /// Passed to `cargo test`, such as a name or `--test lab`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filters: Vec<String>,
}

pub fn run(
    Options {
        quick,
        full,
        filters,
    }: &Options,
) -> Result<()> {
    let mut prefix = workspace::lab_prefix(Profile::Debug)?;
    // An empty filter selects every test of the guests.
    let in_guests = env::var(GUEST_FILTER).ok().or(full.then(String::new));
    prefix.extend(in_guests.map(|filter| format!("{GUEST_FILTER}={filter}")));
    setup::ensure(&[Need::EbpfToolchain, Need::Lints])?;
    if filters.is_empty() {
        process::run(workspace::cargo("fmt").args(["--all", "--check"]))
            .context("the code is not formatted; `cargo fmt --all` does that")?;
    }
    let needs = match quick {
        true => &[Need::Deny, Need::Lab, Need::Bpftool],
        false => setup::FOR_TESTS,
    };
    thread::scope(|scope| {
        // The other tools arrive while the compiler works.
        let tools = scope.spawn(|| {
            setup::ensure(needs)?;
            lint_ebpf()?;
            check_dependencies()
        });
        // `cargo test` alone would not build the binaries that the lab starts.
        let mut build = workspace::cargo_on_host_crates("build", Profile::Debug);
        let built = process::run(build.args(["--all-targets", "--keep-going"]))
            .context("the compiler or clippy objects");
        built.and(tools.join().expect("no panic"))
    })?;
    if *quick {
        return suites::run(&prefix, &suites::QUICK);
    }
    build::link_plugin_statically(Profile::Debug)?;
    if filters.is_empty() {
        return suites::run(&prefix, &suites::all()?);
    }
    suites::prepare(filters)?;
    process::run(cargo_test(&prefix).args(filters)).context("tests failed")
}

/// Cargo stays the user's; only the test programs run as root.
pub fn cargo_test(prefix: &[String]) -> Command {
    let runner = format!("target.'cfg(all())'.runner = {prefix:?}");
    let mut tests = workspace::cargo_on_host_crates("test", Profile::Debug);
    tests.args(["--no-fail-fast", "--config", &runner]);
    tests
}

fn lint_ebpf() -> Result<()> {
    let mut clippy = recipe::cargo("clippy", workspace::root(), &workspace::ebpf_target_dir());
    process::run(clippy.args(["--", "-D", "warnings"]))
        .context("clippy objects to the eBPF programs")
}

fn check_dependencies() -> Result<()> {
    let mut deny = workspace::cargo("deny");
    deny.env("PATH", tools::search_path()).args([
        "--workspace",
        "check",
        "licenses",
        "bans",
        "sources",
    ]);
    process::run(&mut deny).context("a dependency breaks a rule of deny.toml")
}
