//! Runs `nft`. A script is one transaction: it applies whole or not at all.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use overlay_common::tables::Count;
use rtnetlink::packet_core::NLM_F_REQUEST;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::model::family::Family;

/// Runs `script`, and returns what it printed, without counter values.
pub fn run(script: &str) -> Result<String> {
    run_with(&["--stateless", "--file", "-"], script)
}

/// A table as nft prints it. With thousands of elements, leaving them out is many times quicker.
pub fn list_table(table: &str, with_elements: bool) -> Result<String> {
    let arguments = ["--terse", "--stateless", &format!("list table {table}")];
    run_with(&arguments[usize::from(with_elements)..], "")
}

/// The packets and bytes of each named counter in a table.
pub fn counters(table: &str) -> Result<Vec<(String, Count)>> {
    // With --json, a script would have to be JSON too.
    let listing = run_with(&["--json", &format!("list counters table {table}")], "")?;
    let listing: serde_json::Value = serde_json::from_str(&listing)?;
    let read = |entry: &serde_json::Value| {
        let counter = &entry["counter"];
        let (packets, bytes) = counter["packets"].as_u64().zip(counter["bytes"].as_u64())?;
        Some((
            counter["name"].as_str()?.to_owned(),
            Count { packets, bytes },
        ))
    };
    Ok(listing["nftables"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(read)
        .collect())
}

fn run_with(arguments: &[&str], script: &str) -> Result<String> {
    let mut child = Command::new("nft")
        .args(arguments)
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

/// A value that changes with every change to any table. Reading it costs microseconds.
pub fn generation() -> Result<Vec<u8>> {
    const GET_GENERATION: u16 = ((libc::NFNL_SUBSYS_NFTABLES << 8) | libc::NFT_MSG_GETGEN) as u16;
    const HEADER: usize = 16;
    let mut request = [0; HEADER + 4];
    request[..4].copy_from_slice(&(HEADER as u32 + 4).to_ne_bytes());
    request[4..6].copy_from_slice(&GET_GENERATION.to_ne_bytes());
    request[6..8].copy_from_slice(&NLM_F_REQUEST.to_ne_bytes());
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&request, 0)?;
    let (answer, _) = socket.recv_from_full()?;
    Ok(answer.get(HEADER..).unwrap_or_default().to_vec())
}

/// A base chain on the forward hook.
#[derive(Debug, PartialEq, Eq)]
pub struct ForwardChain {
    /// With its family, as in `ip filter`.
    pub table: String,
    pub name: String,
    pub drops_by_default: bool,
}

impl ForwardChain {
    /// `None` if it sees both.
    pub fn family(&self) -> Option<Family> {
        Family::ALL
            .into_iter()
            .find(|family| self.table.starts_with(family.pick("ip ", "ip6 ")))
    }
}

/// Those that see routed packets.
pub fn forward_chains() -> Result<Vec<ForwardChain>> {
    let (mut table, mut name) = ("", "");
    let listing = run("list chains")?;
    let mut chains = Vec::new();
    for line in listing
        .lines()
        .map(|line| line.trim().trim_end_matches(" {"))
    {
        table = line.strip_prefix("table ").unwrap_or(table);
        name = line.strip_prefix("chain ").unwrap_or(name);
        if line.contains(" hook forward ")
            && ["ip ", "ip6 ", "inet "]
                .iter()
                .any(|family| table.starts_with(family))
        {
            chains.push(ForwardChain {
                table: table.to_owned(),
                name: name.to_owned(),
                drops_by_default: line.contains("policy drop"),
            });
        }
    }
    Ok(chains)
}
