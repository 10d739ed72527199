//! Carries out a [`Step`] for many flows at once. A packet may replace any of them meanwhile, so a
//! flag says that conntrack may have a copy from before it is added until after it is deleted.

use std::collections::BTreeMap;

use anyhow::Result;
use overlay_common::services::flag::{COPIED, FOLLOWS_COPY, MAY_HAVE_COPY, REMOVING};

use super::Round;
use crate::kernel::conntrack::{self, Change};
use crate::kernel::service_maps::{FlowTable, Keyed, Row};
use crate::kernel::system::coarse_now;
use crate::model::service_flow::Step;

impl Round<'_> {
    pub(super) fn take<A: Keyed>(
        &mut self,
        step: Step,
        table: &FlowTable<A>,
        mut rows: Vec<Row<A>>,
    ) -> Result<()> {
        if matches!(step, Step::End | Step::Release) {
            rows.iter_mut().for_each(|(_, flow)| flow.seen = u64::MAX);
        }
        match step {
            Step::Keep => {}
            Step::Copy => self.copy(table, &rows)?,
            Step::DeleteCopy => {
                let changed = table.change(&rows, 0, COPIED | FOLLOWS_COPY)?;
                let was_changed = |row: &&Row<A>| changed.iter().any(|other| other.0 == row.0);
                match changed.len() == rows.len() {
                    true => delete_copies(rows.iter())?,
                    false => delete_copies(rows.iter().filter(was_changed))?,
                }
                table.change(&changed, 0, MAY_HAVE_COPY)?;
            }
            Step::Resume => _ = table.change(&rows, 0, FOLLOWS_COPY)?,
            Step::Expire => _ = table.change(&rows, REMOVING, 0)?,
            Step::End => delete_copies(table.change(&rows, REMOVING, 0)?.iter())?,
            Step::Release => {
                // kube-proxy may have it now, with no entry that says so.
                self.gate.ask_for_seeding()?;
                table.change(&rows, REMOVING, 0)?;
            }
        }
        Ok(())
    }

    fn copy<A: Keyed>(&mut self, table: &FlowTable<A>, rows: &[Row<A>]) -> Result<()> {
        let rows = table.change(rows, MAY_HAVE_COPY, COPIED)?;
        // Programs that know nothing of our flows then send the backend's packets to conntrack.
        if let Some(stack) = &mut self.stack {
            let now = coarse_now()?;
            for (key, flow) in &rows {
                if !stack.record(&flow.on_wire(key), now) {
                    stack.spill(key.source.into(), now)?;
                }
            }
        }
        let add = |row @ (key, flow): &Row<A>| Change::Add {
            original: *key,
            translated: flow.on_wire(key),
            timeout: self.lifetime(row),
        };
        let refused = conntrack::apply(&Vec::from_iter(rows.iter().map(add)))?;
        // In the way are an earlier flow's entry, or one that a reply made on the kernel path.
        let replace = |row @ (key, flow): &Row<A>| {
            let reply = flow.on_wire(key).reversed();
            [Change::Delete(*key), Change::Delete(reply), add(row)]
        };
        let again = Vec::from_iter(refused.iter().flat_map(|&(at, _)| replace(&rows[at])));
        let is_addition = |&(at, _): &(usize, _)| matches!(again[at], Change::Add { .. });
        let failed = conntrack::apply(&again)?.into_iter().filter(is_addition);
        let mut failed = BTreeMap::from_iter(failed.map(|(at, error)| (refused[at / 3].0, error)));

        let mut copied = Vec::new();
        for (at, row) in rows.into_iter().enumerate() {
            match failed.remove(&at) {
                Some(error) => self.note_not_copied(error.to_string()),
                None => copied.push(row),
            }
        }
        table.change(&copied, COPIED, 0).map(drop)
    }
}

/// By the reply where that is known, which spares an entry that kube-proxy has made since.
fn delete_copies<'a, A: Keyed>(rows: impl Iterator<Item = &'a Row<A>>) -> Result<()> {
    let delete = |(key, flow): &Row<A>| match flow.state & COPIED {
        0 => Change::Delete(*key),
        _ => Change::Delete(flow.on_wire(key).reversed()),
    };
    let with_copies = rows.filter(|(_, flow)| flow.state & MAY_HAVE_COPY != 0);
    conntrack::apply(&Vec::from_iter(with_copies.map(delete))).map(drop)
}
