//! `cargo xtask test`

use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::workspace::{self, Profile};
use crate::{build, fixtures, process, recipe, setup};

/// The suites mostly wait on other processes, so this many run side by side.
const LANES: usize = 2;

pub fn run(filters: &[String]) -> Result<()> {
    let prefix = workspace::lab_prefix(Profile::Debug)?;
    setup::ensure(setup::EVERYTHING)?;
    if filters.is_empty() {
        lint()?;
    }
    // `cargo test` alone would not build the binaries that the lab starts.
    let mut build = workspace::cargo_on_host_crates("build", Profile::Debug);
    process::run(build.args(["--bins", "--tests"]))?;
    if may_select_install_tests(filters) {
        build::link_plugin_statically(Profile::Debug)?;
        fixtures::prepare(&Profile::Debug.directory())?;
    }
    if filters.is_empty() {
        run_every_suite(&prefix)
    } else {
        process::run(cargo_test(&prefix).args(filters)).context("tests failed")
    }
}

/// Cargo stays the user's; only the test programs run as root.
pub fn cargo_test(prefix: &[String]) -> Command {
    let runner = format!("target.'cfg(all())'.runner = {prefix:?}");
    let mut tests = workspace::cargo_on_host_crates("test", Profile::Debug);
    tests.args(["--no-fail-fast", "--config", &runner]);
    tests
}

fn run_every_suite(prefix: &[String]) -> Result<()> {
    let waiting = Mutex::new(suites()?.into_iter());
    let failed = Mutex::new(Vec::new());
    let next = || waiting.lock().expect("no panic").next();
    thread::scope(|scope| {
        for _ in 0..LANES {
            scope.spawn(|| {
                while let Some(suite) = next() {
                    if !passes(prefix, &suite) {
                        failed.lock().expect("no panic").push(suite);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().expect("no panic");
    ensure!(
        failed.is_empty(),
        "tests failed; repeat them with `cargo xtask test {}`",
        failed.join(" ")
    );
    Ok(())
}

/// The arguments that select each suite.
fn suites() -> Result<Vec<String>> {
    let mut suites = vec!["--lib --bins".to_owned()];
    for entry in fs::read_dir(workspace::root().join("tests/tests"))? {
        let path = entry?.path();
        suites.extend((path.file_stem()).map(|name| format!("--test={}", name.display())));
    }
    suites.sort();
    Ok(suites)
}

/// Prints the suite's output in one piece.
fn passes(prefix: &[String], suite: &str) -> bool {
    let started = Instant::now();
    match cargo_test(prefix).args(suite.split(' ')).output() {
        Ok(output) => {
            let [log, results] =
                [&output.stderr, &output.stdout].map(|text| String::from_utf8_lossy(text));
            let seconds = started.elapsed().as_secs();
            println!("== {suite} ({seconds} s)\n{log}{results}");
            output.status.success()
        }
        Err(error) => {
            eprintln!("cannot run cargo: {error}");
            false
        }
    }
}

/// Their fixtures take a while to build, which a run of other tests need not wait for.
fn may_select_install_tests(filters: &[String]) -> bool {
    let names_a_target = |filter: &String| {
        ["--test", "--lib", "--bin", "--bins", "--doc"]
            .contains(&filter.split('=').next().unwrap_or(filter))
    };
    !filters.iter().any(names_a_target) || filters.iter().any(|filter| filter.ends_with("install"))
}

fn lint() -> Result<()> {
    const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];
    process::run(workspace::cargo("fmt").args(["--all", "--check"]))
        .context("the code is not formatted; `cargo fmt --all` does that")?;
    let mut ebpf = recipe::cargo("clippy", workspace::root(), &workspace::ebpf_target_dir());
    process::run(ebpf.args(DENY_WARNINGS)).context("clippy objects to the eBPF programs")?;
    let mut host = workspace::cargo_on_host_crates("clippy", Profile::Debug);
    process::run(host.arg("--all-targets").args(DENY_WARNINGS)).context("clippy objects")
}
