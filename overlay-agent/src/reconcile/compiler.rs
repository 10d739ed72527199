//! Keeps the snapshot of the host, and compiles it with the cluster.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use tokio::sync::watch;

use super::Inputs;
use crate::compile::desired::{Snapshot, Unrouted};
use crate::compile::encryption::{self, Keys};
use crate::compile::host_rules::{self, Marked};
use crate::compile::other_policies;
use crate::compile::revision::Fingerprints;
use crate::model::desired::Desired;
use crate::model::host::Host;
use crate::model::host_rules::HostRules;
use crate::model::policy::mode::PolicyMode;
use crate::model::steering::TunnelPacket;
use crate::model::transport::SavedTransports;
use crate::model::wireguard::{Encryption, PublicKey};
use crate::resource::{Machine, wireguard_key};
use crate::source::{self, calico, handshakes};

pub struct Compiler {
    pub inputs: Inputs,
    pub host_rules: watch::Receiver<HostRules>,
    pub handshakes: watch::Receiver<BTreeSet<PublicKey>>,
    snapshot: Snapshot,
    /// Whether a mark gives a packet another route, as far as that was looked up.
    detours: HashMap<(TunnelPacket, u32), bool>,
    /// Of what the last result came from; `None` once the host has been read again.
    fingerprints: Option<Fingerprints>,
}

impl Compiler {
    pub fn new(machine: &Machine, inputs: Inputs, host_rules: watch::Receiver<HostRules>) -> Self {
        let (options, mut saved) = (
            &machine.options,
            SavedTransports::read(&machine.config.paths.state),
        );
        (saved.peers)
            .retain(|_, choice| choice.is_encrypted() && options.encryption == Encryption::Migrate);
        let keys = Keys {
            encryption: options.encryption,
            port: options.wireguard_port,
            encrypted: saved.peers.into_keys().collect(),
            ..Keys::default()
        };
        Self {
            inputs,
            host_rules,
            handshakes: handshakes::follow(options.encryption),
            snapshot: Snapshot {
                keys,
                ..Snapshot::default()
            },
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
        self.read_key(machine)
    }

    /// It waits for this node's Node, which tells whether peers know a key that is on the host.
    fn read_key(&mut self, machine: &Machine) -> Result<()> {
        let announced = {
            let cluster = self.inputs.cluster.borrow();
            (cluster.node(&machine.config.node_name)).map(|own| encryption::offer_of(own, &cluster))
        };
        if let Some(announced) = announced.filter(|_| machine.options.encryption != Encryption::Off)
        {
            let key = wireguard_key::find_or_make(machine, announced.map(|offer| offer.key))?;
            self.snapshot.keys.own = Some(key);
        }
        Ok(())
    }

    fn remember_encrypted(&mut self, desired: &Desired) {
        if desired.local.is_some() && desired.transports.encryption == Encryption::Migrate {
            let encrypted = desired
                .peers
                .iter()
                .filter(|peer| peer.choice.is_encrypted());
            let keys = &mut self.snapshot.keys;
            // One whose key is unusable for now is not routed, and must not come back in clear.
            let refused = desired
                .problems
                .iter()
                .filter_map(|problem| problem.peer.as_ref());
            let refused = refused.filter(|name| keys.encrypted.contains(*name));
            keys.encrypted = (encrypted.map(|peer| &peer.name).chain(refused))
                .cloned()
                .collect();
        }
    }

    pub async fn compile(&mut self, machine: &Machine) -> Desired {
        let mut desired = self.compile_plan(machine).await;
        self.remember_encrypted(&desired);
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
        let proven = self.handshakes.borrow_and_update().clone();
        if std::mem::replace(&mut self.snapshot.keys.proven, proven) != self.snapshot.keys.proven {
            self.fingerprints = None;
        }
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
