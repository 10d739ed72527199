//! From a snapshot to what the kernel should hold. It takes two stages, because the peers must be
//! known before the host's routes to them can be looked up.

use std::net::IpAddr;
use std::sync::Arc;

use super::revision::{Fingerprints, Revision};
use super::underlay::{self, PathMtus};
use super::{compile, local};
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, SubnetSource};
use crate::model::desired::{Desired, Feature};
use crate::model::host::{Host, Ways};
use crate::model::lease::Delegate;
use crate::model::opt_out::OptOuts;
use crate::model::plan::{Peer, Plan};
use crate::model::tables::MANY_PEERS;

/// What the sources know of this host.
#[derive(Default)]
pub struct Snapshot {
    pub host: Host,
    /// Calico's IPAM plugin, as the host configures it.
    pub delegate: Option<Delegate>,
    pub routes: Ways,
    pub path_mtus: PathMtus,
}

/// A plan that has not been fitted to the host's routes.
pub struct Unrouted {
    plan: Plan,
    opt_outs: Option<OptOuts>,
    fingerprints: Fingerprints,
    /// Where `plan` has only the peers that changed: all of them.
    all_peers: Option<Vec<Arc<Peer>>>,
}

impl Unrouted {
    pub fn whole(config: &Config, cluster: &Cluster, snapshot: &Snapshot) -> Self {
        let plan = compile(config, cluster, &snapshot.host);
        Self {
            opt_outs: (cluster.is_complete() || cluster.policies.has_answered())
                .then(|| local::opt_outs(cluster)),
            fingerprints: match plan.peers.len() > MANY_PEERS {
                true => Fingerprints::of(cluster, &snapshot.path_mtus),
                false => Fingerprints::default(),
            },
            plan,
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
        let (plan, mut peers) = (
            compile(config, &revision.excerpt, &snapshot.host),
            before.peers.clone(),
        );
        revision
            .merge_into(&plan.peers, &mut peers, cluster)
            .then(|| Self {
                plan,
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
        underlay::refine(
            &mut self.plan,
            &snapshot.host,
            &snapshot.routes,
            &snapshot.path_mtus,
        );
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
                "name an Ethernet device with --iface; or pass --datapath kernel to accept this",
            ));
        }
        let share = |peer: Peer| match before
            .peers
            .binary_search_by(|other| other.name.cmp(&peer.name))
        {
            Ok(place) if *before.peers[place] == peer => before.peers[place].clone(),
            // A clone has no spare capacity, which would double its size.
            _ => Arc::new(peer.clone()),
        };
        let mut peers = Vec::from_iter(peers.into_iter().map(share));
        peers.shrink_to_fit();
        if let Some(mut all) = self.all_peers {
            (local == before.local && problems.iter().all(|problem| problem.peer.is_none()))
                .then_some(())?;
            for peer in peers {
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
            opt_outs: self.opt_outs,
            features,
            overruled_by: None,
            needs_tunnel_address,
            problems,
        };
        Some((desired, self.fingerprints))
    }
}
