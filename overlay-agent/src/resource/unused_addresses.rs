//! Routes of last resort, which refuse packets that would follow the default route out: those for this
//! node's unused addresses, and those that may leave only through WireGuard.

use std::sync::Arc;

use anyhow::Result;

use super::{Context, Failures, Kind, Reaction, Resource, RowDiff, Rows, describe_row, note};
use crate::kernel::events::HostChange;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::code::Code;
use crate::model::desired::Input;
use crate::model::plan::Local;
use crate::model::subnet::Subnet;
use crate::model::transport::Remote;

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    finding: Some((
        Code::TunnelDrift,
        "packets for pod addresses that have no route leave the node",
    )),
    ..Kind::named("routes and neighbours")
};

#[derive(Default)]
pub struct UnusedAddresses;

pub fn rows(local: &Local) -> Rows<UnusedAddresses> {
    let ranges = local.subnets.iter().filter(|subnet| subnet.host_bits() > 0);
    ranges
        .map(|&subnet| (subnet, Target::Unreachable))
        .collect()
}

pub async fn write_rows(
    netlink: &Netlink,
    diff: &RowDiff<UnusedAddresses>,
) -> Failures<UnusedAddresses> {
    let mut failures = Vec::new();
    for &(subnet, target) in &diff.write {
        note(
            &mut failures,
            &subnet,
            netlink.add_route(subnet, target).await,
        );
    }
    for &(subnet, target) in &diff.remove {
        note(
            &mut failures,
            &subnet,
            netlink.delete_route(subnet, target).await,
        );
    }
    failures
}

impl Resource for UnusedAddresses {
    type Key = Subnet;
    type Value = Target;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(self.rows_of(cx, &cx.desired.peers))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let (local, closed) = (cx.desired.local.as_ref()?, &cx.desired.transports.closed);
        let encrypted = peers.iter().filter(|peer| peer.choice.is_encrypted());
        let uncovered = (encrypted.flat_map(|peer| local.routed(peer)))
            .filter(|&subnet| !closed.iter().any(|range| range.covers(subnet)));
        let mut rows = rows(local);
        rows.extend(
            (uncovered.chain(closed.iter().copied())).map(|range| (range, Target::Unreachable)),
        );
        Some(rows)
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Ok(cx.netlink.unreachable_routes().await?.into_iter().collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        Ok(write_rows(&cx.netlink, diff).await)
    }

    fn react(&self, change: &HostChange, written: &Rows<Self>) -> Reaction {
        match *change {
            HostChange::Route {
                subnet,
                target: Target::Unreachable,
                exists,
            } if written.contains_key(&subnet) == exists => Reaction::Expected,
            _ => Reaction::Unrelated,
        }
    }

    fn describe(subnet: &Subnet, held: Option<&Target>, wanted: Option<&Target>) -> String {
        describe_row(format!("the route `unreachable {subnet}`"), held, wanted)
    }
}
