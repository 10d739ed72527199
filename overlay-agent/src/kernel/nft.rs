//! nftables: written by running `nft`, and read over netlink. A script is one transaction: it
//! applies whole or not at all.

mod read;

use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

pub(crate) use self::read::markers::markers;
pub use self::read::{ForwardChain, count_rules, counters, forward_chains, generation};
pub(crate) use self::read::{Layout, SetKey, Table};
use super::child;

/// nft takes about a tenth of this for the elements of a large cluster.
const TIME_PER_BYTE: Duration = Duration::from_micros(10);

/// Runs `script`, and returns what it printed, without counter values.
pub fn run(script: &str) -> Result<String> {
    let mut command = Command::new("nft");
    command.args(["--stateless", "--file", "-"]);
    let deadline = child::DEADLINE + TIME_PER_BYTE * script.len() as u32;
    let output = child::run(command, script.as_bytes(), deadline);
    let output = output.map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("nft is not on PATH; install the nftables package"),
        _ => anyhow!("cannot run nft: {error}"),
    })?;
    let message = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = message.lines().take(2).map(str::trim).collect();
    ensure!(output.status.success(), "nft failed: {}", lines.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
