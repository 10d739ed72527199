//! Keeps overlay's nftables table as compiled.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::kernel::nft;
use crate::model::diff::{Diff, patch};
use crate::resource::ruleset::{Element, Ruleset, TABLE};

#[derive(Default)]
pub struct Firewall {
    applied: Option<(Ruleset, Outline)>,
}

/// How nft prints the table. nft rewrites rules as it prints them, so drift shows only against its
/// own earlier output. Elements are only counted, so that a change of Nodes needs no listing.
#[derive(PartialEq, Eq)]
struct Outline {
    rules: String,
    rule_count: usize,
    /// Those that the definition itself has.
    other_elements: usize,
}

/// Listing more elements than this at every change of any table would delay Nodes' changes.
const ALWAYS_LISTED: usize = 1500;

impl Outline {
    fn read(ruleset: &Ruleset) -> Result<Self> {
        let listing = nft::run(&format!("list table {TABLE}"))?;
        let mut pieces = listing.split("elements = {");
        let mut rules = pieces.next().unwrap_or_default().to_owned();
        let mut count = 0;
        for (elements, rest) in pieces.filter_map(|piece| piece.split_once('}')) {
            count += elements.split(',').count();
            rules += rest;
        }
        rules.retain(|character| !character.is_whitespace());
        Ok(Self {
            rules,
            rule_count: nft::count_rules(TABLE)?,
            other_elements: count.wrapping_sub(ruleset.elements.len()),
        })
    }

    fn still_fits(&self, ruleset: &Ruleset, is_thorough: bool) -> Result<bool> {
        Ok(
            match is_thorough || ruleset.elements.len() <= ALWAYS_LISTED {
                true => Self::read(ruleset)? == *self,
                false => nft::count_rules(TABLE)? == self.rule_count,
            },
        )
    }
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
    pub fn is_intact(&mut self, is_thorough: bool) -> bool {
        self.applied.take_if(|(ruleset, outline)| {
            !outline.still_fits(ruleset, is_thorough).unwrap_or(false)
        });
        self.applied.is_some()
    }

    /// Exchanges the elements of a few peers. Returns the number of changes.
    pub fn revise(&mut self, old: &Ruleset, new: Ruleset) -> Result<usize> {
        let diff = Diff::between(&old.elements, &new.elements);
        let (mut held, outline) = self.applied.take().context("the table has drifted")?;
        if diff.changes() > 0 {
            nft::run(&script(&diff))?;
        }
        patch(&mut held.elements, &old.elements, new.elements);
        self.applied = Some((held, outline));
        Ok(diff.changes())
    }

    /// Returns the number of changes.
    pub fn apply(&mut self, wanted: Ruleset) -> Result<usize> {
        if let Some((held, outline)) = self
            .applied
            .take()
            .filter(|(held, _)| held.definition == wanted.definition)
        {
            let diff = Diff::between(&held.elements, &wanted.elements);
            // This fails if the table has drifted, and then it is written whole.
            if diff.changes() == 0 || nft::run(&script(&diff)).is_ok() {
                self.applied = Some((wanted, outline));
                return Ok(diff.changes());
            }
        }
        // It is all one transaction, so no packet meets a missing table.
        let elements = script(&Diff::between(&BTreeMap::new(), &wanted.elements));
        nft::run(&(removal() + &wanted.definition + &elements))?;
        let outline = Outline::read(&wanted)?;
        self.applied = Some((wanted, outline));
        Ok(1)
    }
}

/// Deleting first, since a set of ranges takes none that overlaps another.
fn script(diff: &Diff<Element, ()>) -> String {
    element_commands("delete", &diff.remove) + &element_commands("add", &diff.write)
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
