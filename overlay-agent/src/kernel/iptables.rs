//! Runs iptables, for the FORWARD chain: only a rule in that chain can override its policy.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::nft::ForwardChain;

/// A host may have rules in both, and a packet must pass both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    /// Those that have a filter table. Merely running iptables on another would create one.
    pub fn in_use(chains: &[ForwardChain]) -> Vec<Self> {
        let nft = chains.iter().any(Self::owns);
        [
            nft.then_some(Self::Nft),
            Self::legacy_is_in_use().then_some(Self::Legacy),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    pub fn legacy_is_in_use() -> bool {
        let tables = fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
        tables.lines().any(|table| table == "filter")
    }

    pub fn owns(chain: &ForwardChain) -> bool {
        chain.table == "ip filter" && chain.name == "FORWARD"
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Nft => "iptables-nft",
            Self::Legacy => "iptables-legacy",
        }
    }

    /// The chain's policy and rules, as `-S` prints them.
    pub fn forward_chain(self) -> Result<Vec<String>> {
        Ok(self.run("-S FORWARD")?.lines().map(str::to_owned).collect())
    }

    pub fn run(self, arguments: &str) -> Result<String> {
        // Distributions with one backend install it under the plain name only.
        for program in [self.program(), "iptables"] {
            let mut command = Command::new(program);
            let output = match command
                .args(["--wait", "2"])
                .args(arguments.split(' '))
                .output()
            {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other?,
            };
            let message = String::from_utf8_lossy(&output.stderr);
            ensure!(
                output.status.success(),
                "{program} {arguments}: {}",
                message.trim()
            );
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        bail!("{} is not on PATH", self.program())
    }
}
