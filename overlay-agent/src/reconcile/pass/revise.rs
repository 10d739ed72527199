//! The pass for a change of a few Nodes among many: it compiles and writes only those.

use super::{Inputs, Reconciler};
use crate::compile::compile;
use crate::compile::revision::Revision;
use crate::model::diff::patch;
use crate::model::plan::{Local, Peer};
use crate::model::status::Status;
use crate::model::tables::{MANY_PEERS, MapTables, TunnelTables};
use crate::resource::changes::Changes;
use crate::resource::ruleset::Ruleset;
use crate::resource::tunnel;

impl Reconciler {
    /// Brings the last pass's status up to date. `None` calls for a whole pass.
    pub async fn revise(&mut self, mut status: Status, inputs: &mut Inputs) -> Option<Status> {
        let total_before = status.peers.len();
        // Changing one node may settle a dispute between two.
        let is_peaceful = status.problems.iter().all(|problem| problem.peer.is_none());
        let local = status
            .local
            .as_ref()
            .filter(|_| is_peaceful && self.applied_is_exact)?;
        let measured = inputs.path_mtus.borrow().clone();
        let revision = Revision::find(
            &status.node,
            &status.peers,
            &self.compiled_from,
            &inputs.cluster.borrow_and_update(),
            &measured,
        )?;
        let mut plan = compile(&self.config, &revision.excerpt, &self.host);
        self.refine(&mut plan, &measured).await;
        let is_revisable = plan.local.as_ref() == Some(local)
            && plan.problems.iter().all(|problem| problem.peer.is_none())
            && revision.merge(&plan.peers, &mut status.peers, &inputs.cluster.borrow())
            && total_before.min(status.peers.len()) > MANY_PEERS;
        is_revisable.then_some(())?;
        self.exchange(local, &revision.outdated, &plan.peers, total_before)
            .await?;
        self.compiled_from = revision.fingerprints;
        Some(status)
    }

    /// After a failure the next pass reads everything back, and reports what still fails.
    async fn exchange(
        &mut self,
        local: &Local,
        old: &[Peer],
        new: &[Peer],
        total: usize,
    ) -> Option<()> {
        let [old_rules, rules] = [old, new].map(|peers| Ruleset::of(local, peers));
        let [old_maps, maps] = [old, new].map(|peers| MapTables::of(local, peers));
        let [old_routes, routes] =
            [old, new].map(|peers| TunnelTables::of_some(local, peers, total));
        // A subnet of another size needs sets of its own.
        let applied = self
            .applied
            .as_mut()
            .filter(|_| old_rules.definition == rules.definition)?;
        self.applied_is_exact = false;

        let mut changes = Changes::default();
        changes.note(
            "eBPF maps",
            self.fast_path
                .apply_peers(local, Some(&old_maps), &maps)
                .ok()?,
        );
        let routed = tunnel::apply_tables(&self.netlink, &applied.tunnels, &old_routes, &routes);
        changes.note("routes and neighbours", routed.await.ok()?);
        changes.note(
            "nftables rules",
            self.firewall.revise(&old_rules, rules).ok()?,
        );

        patch(&mut applied.maps.peers, &old_maps.peers, maps.peers);
        patch(&mut applied.maps.nodes, &old_maps.nodes, maps.nodes);
        patch(
            &mut applied.tunnel.routes,
            &old_routes.routes,
            routes.routes,
        );
        patch(
            &mut applied.tunnel.neighbours,
            &old_routes.neighbours,
            routes.neighbours,
        );
        patch(
            &mut applied.tunnel.forwarding,
            &old_routes.forwarding,
            routes.forwarding,
        );
        self.applied_is_exact = true;
        if !changes.is_empty() {
            tracing::info!("applied the plan: {changes}");
        }
        Some(())
    }
}
