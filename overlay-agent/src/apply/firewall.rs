//! Keeps overlay's nftables table as compiled.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::compile::diff::Diff;
use crate::compile::ruleset::{Element, Ruleset, TABLE};
use crate::kernel::nft;

#[derive(Default)]
pub struct Firewall {
    /// What was last applied, and how nft printed it. nft rewrites rules as it prints them, so
    /// drift shows only against its own earlier output.
    applied: Option<(Ruleset, String)>,
}

pub fn listing() -> Result<String> {
    nft::run(&format!("list table {TABLE}"))
}

pub fn remove() -> Result<()> {
    nft::run(&removal()).map(drop)
}

/// Adding first makes the delete succeed.
fn removal() -> String {
    format!("add table {TABLE}\ndelete table {TABLE}\n")
}

impl Firewall {
    /// Reads the table. If it has drifted, the next [`Self::apply`] writes it whole.
    pub fn is_intact(&mut self) -> bool {
        self.applied
            .take_if(|(_, printed)| !listing().is_ok_and(|now| now == *printed));
        self.applied.is_some()
    }

    /// Returns the number of changes.
    pub fn apply(&mut self, wanted: Ruleset) -> Result<usize> {
        if self
            .applied
            .as_ref()
            .is_some_and(|(applied, _)| *applied == wanted)
        {
            return Ok(0);
        }
        // The listing after this change must not make someone else's damage look like ours.
        self.is_intact();
        let (mut script, held) = match self.applied.take() {
            Some((applied, _)) if applied.definition == wanted.definition => {
                (String::new(), applied.elements)
            }
            // It is all one transaction, so no packet meets a missing table.
            _ => (removal() + &wanted.definition, BTreeMap::new()),
        };
        let diff = Diff::between(&held, &wanted.elements);
        let changes = if script.is_empty() { diff.changes() } else { 1 };
        script += &element_commands("add", &diff.write);
        script += &element_commands("delete", &diff.remove);
        nft::run(&script)?;
        self.applied = Some((wanted, listing()?));
        Ok(changes)
    }
}

fn element_commands(verb: &str, elements: &[(Element, ())]) -> String {
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for (set, text) in elements.iter().map(|(element, ())| element.written()) {
        by_set.entry(set).or_default().push(text);
    }
    let command = |(set, texts): (String, Vec<String>)| {
        format!("{verb} element {TABLE} {set} {{ {} }}\n", texts.join(", "))
    };
    by_set.into_iter().map(command).collect()
}
