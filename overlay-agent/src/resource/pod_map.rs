//! The fast path's map of this node's pods.

use std::net::IpAddr;
use std::sync::atomic::Ordering;

use anyhow::Result;
use overlay_common::tables::Pod;

use super::pod::{add_to_map, map_entry};
use super::pods::{self, RunningPods};
use super::policy::Served;
use super::{
    Context, Drift, Failures, Kind, Reaction, Resource, RowDiff, Rows, describe_row, note, programs,
};
use crate::kernel::events::HostChange;
use crate::kernel::maps::{Flows, Tables, name_in};
use crate::kernel::system::coarse_now;
use crate::model::code::Code;
use crate::model::desired::Input;
use crate::model::family::Family;
use crate::model::opt_out::OptOuts;
use crate::model::plan::Local;

pub static KIND: Kind = Kind {
    inputs: &[Input::OptOuts],
    after: &[&programs::KIND],
    locks_pods: true,
    drift: Drift::MissingRows,
    finding: Some((
        Code::MapDrift,
        "the eBPF maps do not match this node's pods",
    )),
    ..Kind::named("eBPF maps")
};

#[derive(Default)]
pub struct PodMap;

/// An address that is left out can send nothing.
pub fn rows(local: &Local, opt_outs: &OptOuts, pods: &RunningPods) -> Rows<PodMap> {
    let rows = pods.iter().flat_map(|(&first, pod)| {
        let entry = map_entry(first, &pod.device, &pod.lease, opt_outs);
        pod.lease
            .addresses(first)
            .map(move |address| (address, entry))
    });
    rows.filter(|&(address, _)| local.gateway_of(address).is_some())
        .collect()
}

pub fn write_rows(
    tables: &mut Tables,
    flows: &mut Flows,
    diff: &RowDiff<PodMap>,
    held: &Rows<PodMap>,
) -> Failures<PodMap> {
    let mut failures = Vec::new();
    for &(address, entry) in &diff.write {
        let mut add = || {
            // This pod has been running with nobody recording its flows. A sweep that began before
            // its row was there has not seen them either.
            let mut spill = || match held.contains_key(&address) {
                true => Ok(()),
                false => flows.spill(address, coarse_now()?),
            };
            spill()?;
            add_to_map(tables, address, entry)?;
            spill()
        };
        note(&mut failures, &address, add());
    }
    for (address, _) in &diff.remove {
        note(
            &mut failures,
            address,
            tables.pods.remove(*address).map_err(Into::into),
        );
    }
    failures
}

impl Resource for PodMap {
    type Key = IpAddr;
    type Value = Pod;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let Some(local) = cx
            .desired
            .with_programs()
            .filter(|_| cx.pinned.is_complete())
        else {
            return Ok(None);
        };
        let pods = cx.pods().await?;
        // A policy may have come during the wait for the lock, and must not be undone.
        let latest = cx.latest();
        let opt_outs = latest.opt_outs.as_ref().unwrap_or(&local.opt_outs);
        let (mut rows, held) = (
            rows(local, opt_outs, &pods),
            Tables::open(&cx.pinned.dir)?.pods,
        );
        let served = Served::read(&cx.pinned.dir);
        for (&first, pod) in pods.iter() {
            for address in pod.lease.addresses(first) {
                let reason = served.reason(opt_outs, (address, pod.device.index), &pod.lease);
                rows.entry(address)
                    .and_modify(|row| row.kernel_path = reason.is_some().into());
            }
        }
        // A pod may change its MAC. The program follows that once it has a row, and the host before.
        let mut without_row = Vec::new();
        for (&address, row) in &mut rows {
            match held.get(address).filter(|held| held.ifindex == row.ifindex) {
                Some(held) => row.mac = held.mac,
                None => without_row.push((address, row)),
            }
        }
        if !without_row.is_empty() {
            let known = cx.netlink.known_neighbours().await?;
            for (address, row) in without_row {
                row.mac = (known.get(&(row.ifindex, address))).map_or(row.mac, |&mac| mac.into());
            }
        }
        Ok(Some(rows))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Tables::open(&cx.pinned.dir)?.pods.rows()
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let pins = &cx.pinned.dir;
        cx.pinned
            .needs_sweep
            .fetch_or(!diff.write.is_empty(), Ordering::Relaxed);
        Ok(write_rows(
            &mut Tables::open(pins)?,
            &mut Flows::open(pins)?,
            diff,
            held,
        ))
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        cx.pinned.has_other_subjects.swap(false, Ordering::Relaxed)
    }

    /// The path follows the policy thread's writes, which are no part of the plan. A namespace that
    /// is being deleted loses its number before its veth.
    fn is_own_change(cx: &Context, held: &Pod, wanted: &Pod) -> bool {
        // The doctor must still see a pod that is on the fast path wrongly.
        if cx.is_observer && held.kernel_path == 0 {
            return false;
        }
        let (kernel_path, netns_id) = (wanted.kernel_path, wanted.netns_id);
        Pod {
            kernel_path,
            netns_id,
            ..*held
        } == *wanted
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }

    fn describe(address: &IpAddr, held: Option<&Pod>, wanted: Option<&Pod>) -> String {
        describe_row(
            format!("{address} in {}", name_in(Family::of(*address), "pods")),
            held,
            wanted,
        )
    }
}
