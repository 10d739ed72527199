//! Runs other programs, as root where that is needed.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools;

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command
        .status()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        status.success(),
        "{program} failed ({status}); its message is above"
    );
    Ok(())
}

/// What a command prints, if it can be run and succeeds.
pub fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    output.status.success().then_some(text)
}

/// The words to put before a program so that it runs as root, with these variables set.
pub fn root_prefix(purpose: &str, variables: &[(&str, &OsStr)]) -> Result<Vec<String>> {
    let mut words = Vec::new();
    if !nix::unistd::geteuid().is_root() {
        ensure!(
            tools::find_program("sudo").is_some(),
            "{purpose} needs root, and sudo is not installed. Run this command as root"
        );
        words.push("sudo".to_owned());
    }
    // sudo resets the environment, so the variables go on the command line.
    words.push("env".to_owned());
    words.extend(
        variables
            .iter()
            .map(|(name, value)| format!("{name}={}", value.display())),
    );
    Ok(words)
}

pub fn prefixed(prefix: &[String], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).arg(program);
    command
}
