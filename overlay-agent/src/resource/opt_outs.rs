//! Takes pods off the fast path when an annotation, or a policy that the programs do not enforce,
//! comes to cover them. It needs
//! no other resource and no lock, so that no unrelated fault leaves a pod outside a policy. Letting
//! pods back on is for [`super::pod_map`] and [`super::pod_setup`].

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use overlay_common::tables::Pod;

use super::policy::Served;
use super::{Context, Drift, Failures, Kind, Reaction, Resource, RowDiff, Rows};
use crate::kernel::events::HostChange;
use crate::kernel::maps::Tables;
use crate::model::desired::{Feature, Input};
use crate::model::lease::{Lease, PodSetup};
use crate::model::opt_out;
use crate::state::Stored;

pub static KIND: Kind = Kind {
    inputs: &[Input::OptOuts],
    protects: Some(Feature::Forwarding),
    drift: Drift::Never,
    ..Kind::named("the list of pods under a NetworkPolicy")
};

#[derive(Default)]
pub struct OptOuts;

/// Who must be on the kernel path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    WholeNode,
    /// The plugin learns it from its file.
    NewPods,
    RunningPods,
}

impl Resource for OptOuts {
    type Key = Scope;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let desired = &cx.desired;
        let has_any = (desired.opt_outs.iter()).any(|opt_outs| *opt_outs != Default::default());
        let is_off = desired.local.is_some() && !desired.uses(Feature::Forwarding);
        let scopes = match is_off || has_any && cx.pinned.running_tables().is_none() {
            true => vec![Scope::WholeNode, Scope::NewPods],
            false if has_any => vec![Scope::NewPods, Scope::RunningPods],
            false => Vec::new(),
        };
        Ok(Some(scopes.into_iter().map(|scope| (scope, ())).collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let mut held = Rows::<Self>::new();
        for &scope in wanted.keys() {
            let is_in_place = match scope {
                Scope::WholeNode => cx.pinned.is_stopped(),
                Scope::NewPods => outdated_setup(cx).is_none(),
                Scope::RunningPods => match cx.pinned.running_tables() {
                    Some(tables) => uncovered_pods(cx, &tables)?.is_empty(),
                    None => false,
                },
            };
            held.extend(is_in_place.then_some((scope, ())));
        }
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        // The file, then the map; the plugin writes the map, then reads the file again. So one of us
        // sees the other's write, and a pod that starts just now is covered.
        let saved = outdated_setup(cx).map(|setup| setup.save(&cx.config.paths.state.pod_setup()));
        let is_whole_node = diff.write.contains(&(Scope::WholeNode, ()));
        match is_whole_node || cx.pinned.running_tables().is_none() {
            true => cx.fall_back(Feature::Forwarding)?,
            false => cover_running_pods(cx)?,
        }
        saved.transpose()?;
        Ok(Vec::new())
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        super::pods::react(change)
    }
}

pub fn cover_running_pods(cx: &Context) -> Result<()> {
    if let Some(mut tables) = cx.pinned.running_tables() {
        for (address, row) in uncovered_pods(cx, &tables)? {
            let kernel_path = 1;
            tables.pods.replace(address, Pod { kernel_path, ..row })?;
        }
    }
    Ok(())
}

/// The plugin's file as it should be, if it lacks an opt-out. Without a file no pod starts.
fn outdated_setup(cx: &Context) -> Option<PodSetup> {
    let wanted = cx.desired.opt_outs.as_ref()?;
    let setup = PodSetup::load(&cx.config.paths.state.pod_setup()).ok()??;
    let opt_out::OptOuts {
        policies_unknown,
        namespaces_with_policy,
        annotated_pods,
    } = &setup.opt_outs;
    let covers = *policies_unknown
        || !wanted.policies_unknown
            && namespaces_with_policy.is_superset(&wanted.namespaces_with_policy)
            && annotated_pods.is_superset(&wanted.annotated_pods);
    (!covers).then(|| PodSetup {
        opt_outs: wanted.clone(),
        ..setup
    })
}

/// The rows of the pods that are on the fast path and may not be.
fn uncovered_pods(cx: &Context, tables: &Tables) -> Result<BTreeMap<IpAddr, Pod>> {
    let mut leases = BTreeMap::new();
    for (first, lease) in cx.store.leases()? {
        let lease = lease.unwrap_or_default();
        leases.extend(
            lease
                .addresses(first)
                .map(|address| (address, lease.clone())),
        );
    }
    let (mut rows, unknown) = (tables.pods.rows()?, Lease::default());
    let served = Served::read(&cx.pinned.dir);
    rows.retain(|&address, row| {
        let lease = leases.get(&address).unwrap_or(&unknown);
        let applies = |all| served.reason(all, (address, row.ifindex), lease).is_some();
        row.kernel_path == 0 && cx.desired.opt_outs.iter().any(applies)
    });
    Ok(rows)
}
