//! Runs every suite of tests, a few side by side.

use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, ensure};

use crate::fixtures;
use crate::test::cargo_test;
use crate::workspace::{self, Profile};

/// The suites often wait on other processes.
const LANES: usize = 2;
const INSTALL: &str = "--test=install";
/// The longest go first, so that the lanes end together.
const LONGEST: [&str; 5] = [
    "--test=kernels",
    INSTALL,
    "--test=families",
    "--test=hosts",
    "--test=subnets",
];
/// Some tests have deadlines that a crowded machine can miss, so a few may try once more, alone.
const MOST_REPEATS: usize = 4;

/// A suite, and those of its tests that failed. With none, it did not get that far.
struct Failure(String, Vec<String>);

pub fn run_all(prefix: &[String]) -> Result<()> {
    let waiting = Mutex::new(list()?.into_iter());
    let next = || waiting.lock().expect("no panic").next();
    let lane = || {
        let mut failures = Vec::new();
        while let Some(suite) = next() {
            if suite == INSTALL {
                fixtures::prepare(&Profile::Debug.directory())?;
            }
            failures.extend(run(prefix, suite, &[])?);
        }
        anyhow::Ok(failures)
    };
    let by_lane = thread::scope(|scope| {
        [(); LANES]
            .map(|()| scope.spawn(lane))
            .map(|lane| lane.join().expect("no panic"))
    });
    let mut failures = Vec::new();
    for of_lane in by_lane {
        failures.extend(of_lane?);
    }
    let may_repeat = failures
        .iter()
        .map(|Failure(_, tests)| tests.len())
        .sum::<usize>()
        <= MOST_REPEATS;
    let mut failed = Vec::new();
    for Failure(suite, tests) in failures {
        if !may_repeat || tests.is_empty() || run(prefix, suite.clone(), &tests)?.is_some() {
            failed.push(suite);
        } else {
            println!(
                "FLAKY: {} failed beside other tests, and passed alone",
                tests.join(", ")
            );
        }
    }
    ensure!(
        failed.is_empty(),
        "tests failed; repeat them with `cargo xtask test {}`",
        failed.join(" ")
    );
    Ok(())
}

/// The arguments that select each suite.
fn list() -> Result<Vec<String>> {
    let mut suites = vec!["--lib".to_owned(), "--bins".to_owned()];
    for entry in fs::read_dir(workspace::root().join("tests/tests"))? {
        suites.extend((entry?.path().file_stem()).map(|name| format!("--test={}", name.display())));
    }
    suites.sort();
    suites.sort_by_key(|suite| {
        LONGEST
            .iter()
            .position(|long| long == suite)
            .unwrap_or(LONGEST.len())
    });
    Ok(suites)
}

/// Runs the suite, or `only` some of it, and prints its output in one piece.
fn run(prefix: &[String], suite: String, only: &[String]) -> Result<Option<Failure>> {
    let (started, mut command) = (Instant::now(), cargo_test(prefix));
    command.arg(&suite);
    if !only.is_empty() {
        command
            .args(["--", "--exact", "--test-threads=1"])
            .args(only);
    }
    let output = command.output()?;
    let [log, results] = [&output.stderr, &output.stdout].map(|text| String::from_utf8_lossy(text));
    println!(
        "== {suite} ({} s)\n{log}{results}",
        started.elapsed().as_secs()
    );
    // Only a suite of the lab is one program, and has deadlines.
    let summary = results
        .rsplit_once("\nfailures:\n")
        .filter(|_| suite.starts_with("--test="));
    let names = summary
        .into_iter()
        .flat_map(|(_, rest)| rest.lines().map_while(|line| line.strip_prefix("    ")));
    let tests = names.map(str::to_owned).collect();
    Ok((!output.status.success()).then_some(Failure(suite, tests)))
}
