//! Compares the map of Service flows with conntrack. On the way it records kube-proxy's flows, which
//! the programs would otherwise give a second backend, and prolongs copies.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use overlay_common::services::{Translation, Tuple, flag};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use super::Round;
use crate::kernel::conntrack::{self, Change, Entry};
use crate::kernel::service_maps::{FlowTable, Keyed};

/// The flows that conntrack agrees with. Digests keep it small.
#[derive(Default)]
pub struct Audit {
    matched: HashSet<u64>,
    hasher: RandomState,
}

impl Audit {
    pub(super) fn make<A: Keyed>(round: &mut Round, table: &mut FlowTable<A>) -> Result<Self> {
        let (mut audit, mut prolonged) = (Self::default(), Vec::new());
        conntrack::for_each_entry::<A>(|entry| {
            let (key, reply) = (
                entry.connection.original.tuple(),
                entry.connection.reply.tuple(),
            );
            if key.to() == reply.from() {
                return;
            }
            let matches = match table.get(key) {
                Some(flow) if flow.state & flag::KUBE_PROXY == 0 => {
                    let matches = flow.on_wire(&key).reversed() == reply;
                    let lifetime = round.lifetime(&(key, flow));
                    if matches && entry.time_left < lifetime - lifetime / 8 {
                        prolonged.push((key, lifetime.as_secs() as u32));
                    }
                    matches
                }
                Some(_) => could_be_taken(&entry),
                None => could_be_taken(&entry) && seed(round, table, key),
            };
            audit.matched.extend(matches.then(|| audit.digest(&key)));
        })?;
        for batch in prolonged.chunks(1024) {
            let change = |&(key, seconds): &(_, u32)| {
                Change::Prolong(key, std::time::Duration::from_secs(seconds.into()))
            };
            // One that has gone meanwhile is missed by the next audit.
            conntrack::apply(&Vec::from_iter(batch.iter().map(change)))?;
        }
        Ok(audit)
    }

    pub fn matches<A: Keyed>(&self, key: &Tuple<A>) -> bool {
        self.matched.contains(&self.digest(key))
    }

    fn digest<A: Keyed>(&self, key: &Tuple<A>) -> u64 {
        let addresses = [key.source, key.destination].map(|address| address.words());
        (self.hasher).hash_one((
            addresses,
            key.source_port,
            key.destination_port,
            key.protocol,
        ))
    }
}

/// Whether its next packet could look like the start of a flow.
fn could_be_taken<A>(entry: &Entry<A>) -> bool {
    match entry.connection.original.protocol {
        PROTOCOL_TCP => !entry.is_assured,
        protocol => protocol == PROTOCOL_UDP,
    }
}

/// True if the flow now has an entry.
fn seed<A: Keyed>(round: &mut Round, table: &mut FlowTable<A>, key: Tuple<A>) -> bool {
    let is_ours_to_take = round.pods.contains_key(&key.source.into())
        && round.frontends.frontends.get(&key.frontend(), 0).is_ok();
    let flow = Translation {
        state: round.began & !flag::ALL | flag::KUBE_PROXY,
        seen: round.began,
        ..Translation::default()
    };
    let is_added = is_ours_to_take && table.add(key, flow);
    round.summary.is_full |= is_ours_to_take && !is_added;
    is_added
}
