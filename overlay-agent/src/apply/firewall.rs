//! Keeps overlay's nftables table as compiled.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::compile::diff::Diff;
use crate::compile::ruleset::{Element, Ruleset, TABLE};
use crate::kernel::nft;

#[derive(Default)]
pub struct Firewall {
    applied: Option<(Ruleset, Outline)>,
}

/// How nft prints the table. nft rewrites rules as it prints them, so drift shows only against its
/// own earlier output. Elements are only counted, so that a change of Nodes needs no listing.
struct Outline {
    rules: String,
    /// Those that the definition itself has.
    other_elements: usize,
}

/// Counting more elements than this at every change of any table would delay Nodes' changes.
const ALWAYS_COUNTED: usize = 1500;

impl Outline {
    fn read(ruleset: &Ruleset) -> Result<Self> {
        let other_elements = count_elements()?.wrapping_sub(ruleset.elements.len());
        Ok(Self {
            rules: rules()?,
            other_elements,
        })
    }

    fn still_fits(&self, ruleset: &Ruleset, is_thorough: bool) -> Result<bool> {
        let elements = ruleset.elements.len();
        let counts = is_thorough || elements <= ALWAYS_COUNTED;
        Ok(rules()? == self.rules
            && (!counts || count_elements()? == elements.wrapping_add(self.other_elements)))
    }
}

pub fn rules() -> Result<String> {
    nft::list_table(TABLE, false)
}

fn count_elements() -> Result<usize> {
    let listing = nft::list_table(TABLE, true)?;
    let sets = listing
        .split("elements = {")
        .skip(1)
        .filter_map(|rest| rest.split_once('}'));
    Ok(sets.map(|(elements, _)| elements.split(',').count()).sum())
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
