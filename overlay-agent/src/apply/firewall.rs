//! Keeps overlay's nftables table as compiled.

use anyhow::Result;

use crate::compile::diff::Diff;
use crate::compile::ruleset::{NODES_SET, Ruleset, TABLE};
use crate::kernel::nft;
use crate::model::subnet::listed;

#[derive(Default)]
pub struct Firewall {
    /// What was last applied, and how nft printed it. nft rewrites rules as it prints them, so
    /// drift shows only against its own earlier output.
    applied: Option<(Ruleset, String)>,
}

impl Firewall {
    /// Returns the number of changes.
    pub fn apply(&mut self, wanted: Ruleset) -> Result<usize> {
        let list = || nft::run(&format!("list table {TABLE}"));
        let intact = self.applied.take().filter(|(applied, listing)| {
            applied.definition == wanted.definition && list().is_ok_and(|now| now == *listing)
        });
        let (mut script, held) = match intact {
            Some((applied, listing)) if applied == wanted => {
                self.applied = Some((applied, listing));
                return Ok(0);
            }
            Some((applied, _)) => (String::new(), applied.nodes),
            None => {
                // Adding first makes the delete succeed. It is all one transaction, so no packet
                // meets a missing table.
                let definition = &wanted.definition;
                let script = format!("add table {TABLE}\ndelete table {TABLE}\n{definition}");
                (script, Default::default())
            }
        };
        let diff = Diff::between(&held, &wanted.nodes);
        let changes = diff.changes() + usize::from(!script.is_empty());
        for (verb, rows) in [("add", diff.write), ("delete", diff.remove)] {
            if !rows.is_empty() {
                let addresses = listed(rows.iter().map(|(address, ())| address));
                script += &format!("{verb} element {TABLE} {NODES_SET} {{ {addresses} }}\n");
            }
        }
        nft::run(&script)?;
        self.applied = Some((wanted, list()?));
        Ok(changes)
    }
}
