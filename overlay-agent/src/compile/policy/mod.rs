//! Compiles policies into the rows that both datapaths look up. A change of one remote pod costs the
//! same among any number.

mod classes;
pub mod explain;
mod grants;
pub mod plan;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use overlay_common::policy::NO_CLASS;

use self::classes::Classes;
use self::grants::Grants;
use self::plan::Plan;
use crate::model::policy::Holder;
use crate::model::policy::rows::{Changes, Row, Rows};

#[derive(Default)]
pub struct Compiler {
    plan: Arc<Plan>,
    classes: Classes,
    grants: Grants,
    has_new_plan: bool,
    rows: Rows,
    changes: Changes,
}

impl Compiler {
    pub fn set_plan(&mut self, plan: Arc<Plan>) {
        let has_other_terms = self.classes.adopt(&plan, &self.plan);
        self.changes.needs_pause |= has_other_terms || plan.changes_rules_of(&self.plan);
        (self.plan, self.has_new_plan) = (plan, true);
    }

    /// A remote pod or a Node has come, changed or gone.
    pub fn replace_peer(&mut self, old: Option<Arc<Holder>>, new: Option<Arc<Holder>>) {
        self.classes.replace_peer(old, new);
    }

    pub fn set_by_ebpf(&mut self, pods: impl IntoIterator<Item = IpAddr>) {
        let first = Row::ByEbpf([0; 4].into());
        let old = Vec::from_iter(self.rows.range(first..).map(|(&row, _)| (row, None)));
        let new = pods.into_iter().map(|pod| (Row::ByEbpf(pod), Some(0)));
        for (row, value) in old.into_iter().chain(new) {
            self.changes.set(&mut self.rows, row, value);
        }
    }

    pub fn compile(&mut self) {
        let has_other_classes =
            (self.classes).compile(&self.plan, &mut self.rows, &mut self.changes);
        if std::mem::take(&mut self.has_new_plan) || has_other_classes {
            let diff =
                self.grants
                    .compile(&self.plan, &self.classes, &mut self.changes.needs_pause);
            self.changes.apply(&mut self.rows, diff);
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The pods that get no flows in some direction, because their rules do not fit.
    pub fn oversized(&self) -> &[String] {
        &self.grants.oversized
    }
}

/// Gives each value a number, which stays for as long as the value does.
struct Numbers<T> {
    by_value: HashMap<T, u32>,
    last: u32,
}

impl<T> Default for Numbers<T> {
    fn default() -> Self {
        Self {
            by_value: HashMap::new(),
            last: NO_CLASS,
        }
    }
}

impl<T: Clone + Eq + Hash> Numbers<T> {
    fn of(&mut self, value: &T) -> u32 {
        if let Some(&number) = self.by_value.get(value) {
            return number;
        }
        self.last += 1;
        self.by_value.insert(value.clone(), self.last);
        self.last
    }
}
