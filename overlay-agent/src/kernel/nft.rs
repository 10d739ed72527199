//! Runs `nft`. A script is one transaction: it applies whole or not at all.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

/// Runs `script`, and returns what it printed, without counter values.
pub fn run(script: &str) -> Result<String> {
    let mut child = Command::new("nft")
        .args(["--stateless", "--file", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("nft is not on PATH; install the nftables package"),
            _ => anyhow!("cannot run nft: {error}"),
        })?;
    // nft reads all of its input before it writes, and its own message says why it stopped reading.
    let written = (child.stdin.take().context("nft has no input")?).write_all(script.as_bytes());
    let output = child.wait_with_output().context("cannot wait for nft")?;
    let message = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = message.lines().take(2).map(str::trim).collect();
    ensure!(output.status.success(), "nft failed: {}", lines.join(" "));
    written.context("cannot write to nft")?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
