//! nftables, read and written over netlink.

pub(crate) mod clause;
pub(crate) mod definition;
mod read;
mod write;

use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

pub(crate) use self::read::markers::markers;
pub use self::read::{ForwardChain, count_rules, counters, forward_chains, generation};
pub(crate) use self::read::{Layout, SetKey, Table};
pub(crate) use self::write::{Member, Transaction, keys};
use super::child;

/// The crate has no types for objects. These are from the kernel's nf_tables.h.
mod object {
    pub const TABLE: u16 = 1;
    pub const NAME: u16 = 2;
    pub const TYPE: u16 = 3;
    pub const DATA: u16 = 4;
    pub const COUNTER: u32 = 1;
    pub const COUNTER_BYTES: u16 = 1;
    pub const COUNTER_PACKETS: u16 = 2;
}

/// nft takes about a tenth of this for the elements of a large cluster.
const TIME_PER_BYTE: Duration = Duration::from_micros(10);

/// Runs `script` through `nft`, and returns what it printed, without counter values. overlay's own
/// programs do not use this.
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
