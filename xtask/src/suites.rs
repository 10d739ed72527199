//! Runs suites of tests, a few side by side. A test that fails is not run again.

use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, ensure};

use crate::test::cargo_test;
use crate::workspace::{self, Profile};
use crate::{fixtures, released};

/// Unit tests and packet tests.
pub const QUICK: [&str; 3] = ["--test=datapath", "--lib", "--bins"];
const BENCH: &str = "--test=bench";
const INSTALL: &str = "--test=install";
const KERNELS: &str = "--test=kernels";
const POLICY: &str = "--test=policy";
const STRAIN: &str = "--test=strain";
const UPGRADE: &str = "--test=upgrade";
/// Those that mostly wait for deadlines, and so get a lane beside the busy ones.
const IDLE: [&str; 1] = [STRAIN];
/// Those that run the last release's binaries.
const WITH_RELEASE: [&str; 6] = [BENCH, "--test=cni", KERNELS, POLICY, STRAIN, UPGRADE];
/// The longest go first, so that the lanes end together. Building for a suite counts as its time.
const LONGEST: [&str; 13] = [
    KERNELS,
    INSTALL,
    "--test=families",
    "--test=translation",
    POLICY,
    "--test=hosts",
    "--test=subnets",
    UPGRADE,
    "--test=doctor",
    "--test=dropin",
    "--test=e2e",
    "--test=services",
    BENCH,
];

/// The arguments that select each suite.
pub fn all() -> Result<Vec<String>> {
    let mut suites = vec!["--lib".to_owned(), "--bins".to_owned()];
    for entry in fs::read_dir(workspace::root().join("tests/tests"))? {
        suites.extend((entry?.path().file_stem()).map(|name| format!("--test={}", name.display())));
    }
    suites.sort();
    suites.sort_by_key(|suite| {
        let place = LONGEST.iter().position(|long| long == suite);
        place.unwrap_or(LONGEST.len())
    });
    Ok(suites)
}

pub fn run(prefix: &[String], suites: &[impl AsRef<str>]) -> Result<()> {
    let (idle, busy): (Vec<_>, Vec<_>) =
        (suites.iter().map(AsRef::as_ref)).partition(|suite| IDLE.contains(suite));
    let [idle, busy] = [idle, busy].map(|suites| Mutex::new(suites.into_iter()));
    let failed = thread::scope(|scope| {
        let lanes = [&busy, &busy, &idle].map(|waiting| {
            let next = || waiting.lock().expect("no panic").next();
            let suites = std::iter::from_fn(next);
            let failure = |suite| Some((suite, run_one(prefix, suite).err()?));
            scope.spawn(move || Vec::from_iter(suites.filter_map(failure)))
        });
        lanes.map(|lane| lane.join().expect("no panic")).concat()
    });
    // The end of a long log is what people read, and what a CI service keeps.
    for (suite, output) in &failed {
        println!("== {suite} failed\n{}", causes(output));
    }
    ensure!(
        failed.is_empty(),
        "tests failed; their output is above. To run those suites alone: cargo xtask test {}",
        Vec::from_iter(failed.iter().map(|&(suite, _)| suite)).join(" ")
    );
    Ok(())
}

/// Builds what the suites among these arguments of `cargo test` start from.
pub fn prepare(arguments: &[impl AsRef<str>]) -> Result<()> {
    if may_select(arguments, INSTALL) {
        fixtures::prepare(&Profile::Debug.directory())?;
    }
    if WITH_RELEASE
        .iter()
        .any(|suite| may_select(arguments, suite))
    {
        released::build(Profile::Debug)?;
    }
    Ok(())
}

fn may_select(arguments: &[impl AsRef<str>], suite: &str) -> bool {
    let words = || arguments.iter().flat_map(|word| word.as_ref().split('='));
    let names_a_target = |word| ["--test", "--lib", "--bin", "--bins", "--doc"].contains(&word);
    !words().any(names_a_target) || words().any(|word| suite.strip_prefix("--test=") == Some(word))
}

/// Prints the suite's output in one piece, and returns it if the suite fails.
fn run_one(prefix: &[String], suite: &str) -> Result<(), String> {
    let started = Instant::now();
    let outcome = prepare(&[suite]).and_then(|()| Ok(cargo_test(prefix).arg(suite).output()?));
    let text = match &outcome {
        Ok(output) => String::from_utf8_lossy(&[&*output.stderr, &output.stdout].concat()).into(),
        Err(error) => format!("cannot start the suite: {error:#}"),
    };
    println!("== {suite} ({} s)\n{text}", started.elapsed().as_secs());
    let has_passed = outcome.is_ok_and(|output| output.status.success());
    has_passed.then_some(()).ok_or(text)
}

/// The start of each panic's message, without the daemons' logs around it.
fn causes(output: &str) -> String {
    const LINES: usize = 12;
    const COLUMNS: usize = 400;
    let panics = output.split("\nthread ").skip(1).flat_map(|panic| {
        let ends = ["---- ", "note: ", "stack backtrace:", "failures:"];
        let is_message = move |line: &&str| !ends.iter().any(|end| line.starts_with(end));
        panic.lines().take_while(is_message).take(LINES)
    });
    panics.map(|line| format!("{line:.COLUMNS$}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a warm cache, a suite that is missing from the list would pass.
    #[test]
    fn every_suite_that_runs_the_last_release_has_it_built() {
        let mut grep = std::process::Command::new("grep");
        grep.args(["-rlE", r"\bReleased\b|--released"])
            .current_dir(workspace::root().join("tests/tests"));
        let files = crate::process::output(&mut grep).unwrap();
        let suites = files
            .lines()
            .filter_map(|file| file.split(['/', '.']).next());
        let suites = std::collections::BTreeSet::from_iter(suites.map(|it| format!("--test={it}")));
        assert_eq!(Vec::from_iter(suites), WITH_RELEASE);
    }

    #[test]
    fn the_causes_of_a_failure_are_its_panics_alone() {
        let output = "test a ... FAILED\n\nthread 'a' panicked at a.rs:1:2:\nleft: 1\nright: 2\n\
                      ---- log of overlay-agent on alder ----\nINFO ready\n\
                      thread 'b' panicked at b.rs:3:4:\nno route\nstack backtrace:\n 0: main\n";
        assert_eq!(
            causes(output),
            "'a' panicked at a.rs:1:2:\nleft: 1\nright: 2\n'b' panicked at b.rs:3:4:\nno route\n"
        );
    }

    #[test]
    fn fixtures_are_built_only_for_arguments_that_can_reach_their_suite() {
        for (arguments, expected) in [
            (&["--test=install"][..], true),
            (&["--test", "lab", "--test", "install"], true),
            (&["some_test"], true),
            (&["--test", "hosts", "uninstall"], false),
            (&["--lib"], false),
        ] {
            assert_eq!(may_select(arguments, INSTALL), expected, "{arguments:?}");
        }
    }
}
