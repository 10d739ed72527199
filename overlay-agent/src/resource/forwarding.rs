//! The switch that lets the attached programs carry packets. It goes on last, by a sweep that tells
//! them of the flows that conntrack has translated. [`super::Machine::fall_back`] turns it off.

use std::sync::atomic::Ordering;

use anyhow::Result;

use super::{
    Context, Drift, Failures, Kind, Postponed, Resource, RowDiff, Rows, firewall, hooks, opt_outs,
    peer_blocks, peer_maps, pod_map, programs, stack_flows, sysctls,
};
use crate::kernel::maps::{Flows, SweptAt, Tables};
use crate::kernel::runtime::unblock;
use crate::model::desired::Feature;

pub static KIND: Kind = Kind {
    needs: &[
        &opt_outs::KIND,
        &peer_maps::KIND,
        &peer_blocks::KIND,
        &firewall::KIND,
        &sysctls::KIND,
        &pod_map::KIND,
        &hooks::KIND,
    ],
    after: &[&programs::KIND],
    drift: Drift::Never,
    ..Kind::named("the fast path")
};

#[derive(Default)]
pub struct Forwarding;

impl Resource for Forwarding {
    type Key = ();
    /// Whether it is on, and knows every translated flow.
    type Value = bool;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let can_run = cx.desired.uses(Feature::Forwarding) && cx.pinned.is_complete();
        Ok(can_run.then(|| [((), true)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let is_on = SweptAt::open(&cx.pinned.dir.flows())?.get()? != 0;
        // The last hook may have been replaced since the last sweep.
        let is_due = cx.pinned.needs_sweep.load(Ordering::Relaxed)
            || cx.pinned.runs_only_own_programs()
                && !cx.pinned.is_in_service.load(Ordering::Relaxed);
        Ok([((), is_on && !is_due)].into())
    }

    async fn write(
        &self,
        cx: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (pins, stops) = (cx.pinned.dir.clone(), cx.stops);
        cx.pinned.needs_sweep.store(false, Ordering::Relaxed);
        let sweep = move || {
            stack_flows::sweep_unless_stopped(
                &Tables::open(&pins)?,
                &mut Flows::open(&pins)?,
                stops,
            )
        };
        let outcome = unblock(sweep).await;
        cx.pinned
            .needs_sweep
            .fetch_or(outcome.is_err(), Ordering::Relaxed);
        let is_current = cx.pinned.runs_only_own_programs();
        (cx.pinned.is_in_service).fetch_or(outcome.is_ok() && is_current, Ordering::Relaxed);
        let was_stopped = stack_flows::stops() != stops;
        outcome.map(|()| Vec::from_iter(was_stopped.then(|| ((), Postponed.into()))))
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}
