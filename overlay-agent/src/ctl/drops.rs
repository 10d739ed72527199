//! `overlayctl drops`: what overlay dropped, on either path.

use std::collections::BTreeMap;

use anyhow::Result;
use overlay_common::outcome::{Action, Outcome};
use serde::Serialize;

use super::render::{View, table};
use crate::kernel::nft;
use crate::model::paths::StateDir;
use crate::resource::ruleset::TABLE;

#[derive(Serialize)]
pub struct Drops(Vec<Row>);

#[derive(Serialize)]
struct Row {
    reason: &'static str,
    packets: u64,
    bytes: u64,
    /// How many of `packets` the nftables rules dropped, which `trace` does not see.
    kernel_path_packets: u64,
    meaning: &'static str,
}

impl Drops {
    pub fn read(state: &StateDir) -> Result<Self> {
        let pins = super::saved_status(state)?.pin_dir;
        let by_programs = super::status::counters(&pins)?;
        let by_rules = BTreeMap::from_iter(nft::counters(TABLE).unwrap_or_default());
        let row = |outcome: &Outcome| {
            let fast = &by_programs[outcome.name()];
            let kernel = by_rules.get(outcome.name()).copied().unwrap_or_default();
            Row {
                reason: outcome.name(),
                packets: fast.packets + kernel.packets,
                bytes: fast.bytes + kernel.bytes,
                kernel_path_packets: kernel.packets,
                meaning: outcome.help(),
            }
        };
        let drops = Outcome::ALL
            .iter()
            .filter(|outcome| outcome.action() == Action::Drop);
        Ok(Self(drops.map(row).collect()))
    }
}

impl View for Drops {
    fn text(&self) -> String {
        let rows = self.0.iter().map(|row| {
            let [packets, bytes, kernel] =
                [row.packets, row.bytes, row.kernel_path_packets].map(|n| n.to_string());
            [
                row.reason.into(),
                packets,
                bytes,
                kernel,
                row.meaning.into(),
            ]
        });
        table(
            &["REASON", "PACKETS", "BYTES", "BY NFTABLES", "MEANING"],
            rows,
        )
    }
}
