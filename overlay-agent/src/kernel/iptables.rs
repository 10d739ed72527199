//! Runs iptables, for the FORWARD chain: only a rule in that chain can override its policy.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::child;
use super::nft::ForwardChain;
use crate::model::family::Family;

/// A host may have rules in both kinds, and a packet must pass both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backend {
    pub family: Family,
    pub is_legacy: bool,
}

impl Backend {
    /// Those that have a filter table. Merely running iptables on another would create one.
    pub fn in_use(chains: &[ForwardChain]) -> impl Iterator<Item = Self> {
        chains
            .iter()
            .filter_map(Self::owning)
            .chain(Self::legacy_in_use())
    }

    pub fn legacy_in_use() -> impl Iterator<Item = Self> {
        Self::legacy_having("filter")
    }

    pub(crate) fn legacy_having(table: &'static str) -> impl Iterator<Item = Self> {
        let has_table = move |family: &Family| {
            let path = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
            fs::read_to_string(path).is_ok_and(|tables| tables.lines().any(|found| found == table))
        };
        (Family::ALL.into_iter().filter(has_table)).map(|family| Self {
            family,
            is_legacy: true,
        })
    }

    pub fn owning(chain: &ForwardChain) -> Option<Self> {
        let family = chain.family()?;
        (chain.table.ends_with(" filter") && chain.name == "FORWARD").then_some(Self {
            family,
            is_legacy: false,
        })
    }

    pub fn program(self) -> String {
        let kind = if self.is_legacy { "legacy" } else { "nft" };
        format!("{}-{kind}", self.plain_program())
    }

    fn plain_program(self) -> &'static str {
        self.family.pick("iptables", "ip6tables")
    }

    /// The chain's policy and rules, as `-S` prints them.
    pub fn forward_chain(self) -> Result<Vec<String>> {
        Ok(self.run("-S FORWARD")?.lines().map(str::to_owned).collect())
    }

    pub fn run(self, arguments: &str) -> Result<String> {
        // Distributions with one backend install it under the plain name only.
        for program in [&self.program(), self.plain_program()] {
            let mut command = Command::new(program);
            command.args(["--wait", "2"]).args(arguments.split(' '));
            let output = match child::run(command, &[], child::DEADLINE) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other.with_context(|| format!("cannot run {program}"))?,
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
