//! Keeps the snapshot of the host, and compiles it with the cluster.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use tokio::sync::watch;

use super::Inputs;
use crate::compile::desired::{Snapshot, Unrouted};
use crate::compile::host_rules::{self, Marked};
use crate::compile::other_policies;
use crate::compile::revision::Fingerprints;
use crate::model::desired::Desired;
use crate::model::host::Host;
use crate::model::host_rules::HostRules;
use crate::model::policy::mode::PolicyMode;
use crate::model::steering::TunnelPacket;
use crate::resource::Machine;
use crate::source::{self, calico};

pub struct Compiler {
    pub inputs: Inputs,
    pub host_rules: watch::Receiver<HostRules>,
    snapshot: Snapshot,
    /// Whether a mark gives a packet another route, as far as that was looked up.
    detours: HashMap<(TunnelPacket, u32), bool>,
    /// Of what the last result came from; `None` once the host has been read again.
    fingerprints: Option<Fingerprints>,
}

impl Compiler {
    pub fn new(inputs: Inputs, host_rules: watch::Receiver<HostRules>) -> Self {
        Self {
            inputs,
            host_rules,
            snapshot: Snapshot::default(),
            detours: HashMap::new(),
            fingerprints: None,
        }
    }

    /// On failure the last reading stays.
    pub async fn read_host(&mut self, machine: &Machine) -> Result<()> {
        let host = source::host(&machine.netlink, &machine.config).await?;
        let footprint = machine.footprint();
        self.snapshot.host = Host { footprint, ..host };
        self.snapshot.delegate = Some(calico::delegate(&machine.config));
        self.snapshot.routes.clear();
        self.detours.clear();
        self.fingerprints = None;
        Ok(())
    }

    pub async fn compile(&mut self, machine: &Machine) -> Desired {
        let mut desired = self.compile_plan(machine).await;
        let rules = self.host_rules.borrow_and_update().clone();
        let marked = host_rules::marked(&desired, &rules);
        let rerouted = self.first_rerouted(machine, &marked).await;
        host_rules::obey(&mut desired, &rules, rerouted);
        if machine.options.network_policy != PolicyMode::Off {
            desired
                .problems
                .retain(|problem| !other_policies::is_of_enforced_kind(problem));
        }
        desired
    }

    async fn first_rerouted<'a>(
        &mut self,
        machine: &Machine,
        all: &'a [Marked<'a>],
    ) -> Option<&'a Marked<'a>> {
        for marked in all {
            let Some(packet) = marked.packet else {
                return Some(marked);
            };
            let is_rerouted = match self.detours.entry((packet, marked.mark)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(entry) => {
                    *entry.insert(machine.netlink.is_rerouted(packet, marked.mark).await)
                }
            };
            if is_rerouted {
                return Some(marked);
            }
        }
        None
    }

    async fn compile_plan(&mut self, machine: &Machine) -> Desired {
        let (config, before) = (&machine.config, machine.latest());
        self.snapshot.path_mtus = self.inputs.path_mtus.borrow_and_update().clone();
        loop {
            let unrouted = {
                let (cluster, snapshot) = (self.inputs.cluster.borrow_and_update(), &self.snapshot);
                (self.fingerprints.take())
                    .and_then(|prints| {
                        Unrouted::revised(config, &cluster, snapshot, &before, &prints)
                    })
                    .unwrap_or_else(|| Unrouted::whole(config, &cluster, snapshot))
            };
            for (source, address) in unrouted.lookups() {
                if let Entry::Vacant(entry) = self.snapshot.routes.entry(address) {
                    entry.insert(machine.netlink.way_between(source, address).await);
                }
            }
            // Only a revision can fail, and with no fingerprints the next turn compiles the whole.
            if let Some((desired, fingerprints)) = unrouted.finish(&self.snapshot, &before) {
                self.fingerprints = Some(fingerprints);
                return desired;
            }
        }
    }
}
