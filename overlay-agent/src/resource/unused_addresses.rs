//! Routes that refuse packets for this node's unused addresses, which would follow the default route
//! out.

use anyhow::Result;

use super::{Context, Failures, Kind, Resource, RowDiff, Rows, describe_row, note};
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::code::Code;
use crate::model::plan::Local;
use crate::model::subnet::Subnet;

pub static KIND: Kind = Kind {
    finding: Some((
        Code::TunnelDrift,
        "packets for this node's unused pod addresses leave the node",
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
        Ok(cx.desired.local.as_ref().map(rows))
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

    fn describe(subnet: &Subnet, held: Option<&Target>, wanted: Option<&Target>) -> String {
        describe_row(format!("the route `unreachable {subnet}`"), held, wanted)
    }
}
