//! Runs `nft`. A script is one transaction: it applies whole or not at all.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use overlay_common::tables::Count;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::model::family::Family;

/// The size of a netlink message's header.
const HEADER: usize = 16;

/// Runs `script`, and returns what it printed, without counter values.
pub fn run(script: &str) -> Result<String> {
    run_with(&["--stateless", "--file", "-"], script)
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

/// Sends nf_tables one request about the `inet` family.
fn request(kind: libc::c_int, flags: u16, attributes: &[u8]) -> Result<Socket> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    let family = [libc::NFPROTO_INET as u8, 0, 0, 0];
    let length = (HEADER + family.len() + attributes.len()) as u32;
    let flags = NLM_F_REQUEST | flags;
    let parts = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &family,
        attributes,
    ];
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&parts.concat(), 0)?;
    Ok(socket)
}

/// A value that changes with every change to any table. Reading it costs microseconds.
pub fn generation() -> Result<Vec<u8>> {
    let (answer, _) = request(libc::NFT_MSG_GETGEN, 0, &[])?.recv_from_full()?;
    Ok(answer.get(HEADER..).unwrap_or_default().to_vec())
}

/// The rules in an `inet` table. To list them, nft would first fetch every element of its sets.
pub fn count_rules(table: &str) -> Result<usize> {
    const NFTA_RULE_TABLE: u16 = 1;
    let name = table.trim_start_matches("inet ").as_bytes();
    let length = 4 + name.len() + 1;
    let mut attribute = [
        &(length as u16).to_ne_bytes()[..],
        &NFTA_RULE_TABLE.to_ne_bytes(),
        name,
    ]
    .concat();
    attribute.resize(length.next_multiple_of(4), 0);
    let socket = request(libc::NFT_MSG_GETRULE, NLM_F_DUMP, &attribute)?;
    let mut count = 0;
    loop {
        let (answer, _) = socket.recv_from_full()?;
        let mut rest = &answer[..];
        while let Some(&[a, b, c, d, kind, more]) = rest.first_chunk() {
            if u16::from_ne_bytes([kind, more]) < libc::NLMSG_MIN_TYPE as u16 {
                return Ok(count);
            }
            count += 1;
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            rest = rest
                .get(length.max(HEADER).next_multiple_of(4)..)
                .unwrap_or_default();
        }
    }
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
