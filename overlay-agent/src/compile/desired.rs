//! From a snapshot to what the kernel should hold. It takes two stages, because the peers must be
//! known before the host's routes to them can be looked up.

use std::net::IpAddr;
use std::sync::Arc;

use super::encryption::Keys;
use super::revision::{Fingerprints, Revision};
use super::transports::{self, Abilities, Chosen};
use super::underlay::{self, PathMtus};
use super::{compile_within, local};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, SubnetSource};
use crate::model::desired::{Desired, Feature};
use crate::model::host::{Host, Ways};
use crate::model::installation::{Setting, use_kernel_path_here};
use crate::model::lease::Delegate;
use crate::model::opt_out::OptOuts;
use crate::model::plan::{Peer, Plan};
use crate::model::tables::MANY_PEERS;
use crate::model::transport::Remote;

/// What the sources know of this host.
#[derive(Default)]
pub struct Snapshot {
    pub host: Host,
    /// Calico's IPAM plugin, as the host configures it.
    pub delegate: Option<Delegate>,
    pub routes: Ways,
    pub path_mtus: PathMtus,
    pub keys: Keys,
}

/// A plan that has not been fitted to the host's routes.
pub struct Unrouted {
    plan: Plan,
    abilities: Abilities,
    chosen: Chosen,
    opt_outs: Option<OptOuts>,
    fingerprints: Fingerprints,
    /// Where `plan` has only the peers that changed: all of them.
    all_peers: Option<Vec<Arc<Remote>>>,
}

fn compile(
    abilities: Abilities,
    config: &Config,
    cluster: &Cluster,
    snapshot: &Snapshot,
) -> (Plan, Chosen) {
    let (own, Snapshot { host, keys, .. }) = (&config.node_name, snapshot);
    let mut plan = compile_within(abilities, config, cluster, host);
    let chosen = transports::choose(&mut plan, own, abilities, keys, cluster, host);
    (plan, chosen)
}

impl Unrouted {
    pub fn whole(config: &Config, cluster: &Cluster, snapshot: &Snapshot) -> Self {
        let abilities = Abilities::of(&config.node_name, snapshot.keys.encryption, cluster);
        let (plan, chosen) = compile(abilities, config, cluster, snapshot);
        Self {
            opt_outs: (cluster.is_complete() || cluster.policies.has_answered())
                .then(|| local::opt_outs(cluster)),
            fingerprints: match plan.peers.len() > MANY_PEERS {
                true => Fingerprints::of(cluster, &snapshot.path_mtus),
                false => Fingerprints::default(),
            },
            plan,
            abilities,
            chosen,
            all_peers: None,
        }
    }

    /// Compiles only the Nodes that changed, if they are a few among many. `before` came from the
    /// same host, and from a cluster with those fingerprints.
    pub fn revised(
        config: &Config,
        cluster: &Cluster,
        snapshot: &Snapshot,
        before: &Desired,
        fingerprints: &Fingerprints,
    ) -> Option<Self> {
        // Changing one node may settle a dispute between two.
        (before.local.is_some() && before.has_independent_peers()).then_some(())?;
        let revision = Revision::find_among(
            &config.node_name,
            &before.peers,
            fingerprints,
            cluster,
            &snapshot.path_mtus,
        )?;
        let abilities = Abilities::of(&config.node_name, snapshot.keys.encryption, cluster);
        let (plan, chosen) = compile(abilities, config, &revision.excerpt, snapshot);
        let mut peers = before.peers.clone();
        revision
            .merge_into(&plan.peers, &mut peers, cluster)
            .then(|| Self {
                plan,
                abilities,
                chosen,
                opt_outs: before.opt_outs.clone(),
                fingerprints: revision.fingerprints,
                all_peers: Some(peers),
            })
    }

    /// The source and destination of each route that [`Self::finish`] needs.
    pub fn lookups(&self) -> impl Iterator<Item = (IpAddr, IpAddr)> {
        let ends = self.plan.peers.iter().flat_map(|peer| &peer.ends);
        ends.filter_map(|end| {
            let tunnel = self.plan.local.as_ref()?.tunnel_over(end.underlay())?;
            Some((tunnel.nic.address, end.address))
        })
    }

    /// `None` if a revision turns out to touch more than its own peers.
    pub fn finish(
        mut self,
        snapshot: &Snapshot,
        before: &Desired,
    ) -> Option<(Desired, Fingerprints)> {
        underlay::refine_within(
            self.abilities,
            &mut self.plan,
            &snapshot.host,
            &snapshot.routes,
            &snapshot.path_mtus,
        );
        transports::drop_unlinked(&mut self.plan, &self.chosen);
        let Chosen {
            own: transports,
            peers: mut choices,
        } = self.chosen;
        let Plan {
            local,
            peers,
            mut problems,
            needs_tunnel_address,
        } = self.plan;
        let mut features = local
            .as_ref()
            .map(|local| Feature::of(local.datapath))
            .unwrap_or_default();
        if let Some(local) = local
            .as_ref()
            .filter(|local| local.uplinks.is_empty() && !features.is_empty())
        {
            features.clear();
            problems.push(Code::FastPathUnavailable.warning(
                format!(
                    "all pod traffic takes the slower kernel path: {} is not an Ethernet device",
                    local.tunnel().nic.name
                ),
                format!(
                    "to accept this, {}; or with the NAME of an Ethernet device, {}",
                    use_kernel_path_here(),
                    Setting::Iface.fix("NAME")
                ),
            ));
        }
        if !transports.has_vxlan() {
            features.remove(&Feature::Xdp);
        }
        let share = |peer: Peer| {
            let choice = choices.remove(&peer.name).unwrap_or_default();
            let remote = Remote { peer, choice };
            match (before.peers).binary_search_by(|other| other.name.cmp(&remote.name)) {
                Ok(place) if *before.peers[place] == remote => before.peers[place].clone(),
                // A clone has no spare capacity, which would double its size.
                _ => Arc::new(remote.clone()),
            }
        };
        let mut peers = Vec::from_iter(peers.into_iter().map(share));
        peers.shrink_to_fit();
        if let Some(mut all) = self.all_peers {
            let is_same_node = (&local, &transports) == (&before.local, &before.transports);
            (is_same_node && problems.iter().all(|problem| problem.peer.is_none())).then_some(())?;
            for peer in peers {
                let key = |remote: &Remote| remote.choice.offer.as_ref().map(|offer| offer.key);
                if key(&peer).is_some() && all.iter().any(|other| key(other) == key(&peer)) {
                    return None;
                }
                let place = all
                    .binary_search_by(|other| other.name.cmp(&peer.name))
                    .ok()?;
                all[place] = peer;
            }
            (peers, problems) = (all, before.problems.clone());
            problems.retain(|problem| Some(problem) != before.overruled_by.as_ref());
        }
        let uses_calico = local
            .as_ref()
            .is_some_and(|local| local.subnet_source == SubnetSource::Calico);
        let desired = Desired {
            delegate: snapshot
                .delegate
                .clone()
                .filter(|_| uses_calico || needs_tunnel_address),
            local,
            peers,
            transports,
            opt_outs: self.opt_outs,
            features,
            overruled_by: None,
            needs_tunnel_address,
            problems,
        };
        Some((desired, self.fingerprints))
    }
}
