//! With encryption, routing rules that discard what arrives in clear from a pod's address. nftables
//! does so too, but a flush must not let such packets in.

use anyhow::Result;

use super::{Context, Failures, Kind, Resource, RowDiff, Rows, describe_row, note};
use crate::kernel::rules::Blackhole;
use crate::model::code::Code;
use crate::model::subnet::Subnet;

pub static KIND: Kind = Kind {
    finding: Some((
        Code::TunnelDrift,
        "the routing rules that refuse pod traffic in clear are gone or changed",
    )),
    ..Kind::named("routing rules")
};

#[derive(Default)]
pub struct ClosedSources;

impl Resource for ClosedSources {
    type Key = Blackhole;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let (Some(local), transports) = (&cx.desired.local, &cx.desired.transports) else {
            return Ok(None);
        };
        if !transports.encryption.is_required() {
            return Ok(Some(Rows::<Self>::new()));
        }
        // To a routing rule, loopback stands for the host's own packets.
        let nics = local
            .tunnels
            .iter()
            .map(|tunnel| &tunnel.nic.name)
            .filter(|name| *name != "lo");
        let ranges = Subnet::union(transports.closed.iter().chain(&local.subnets).copied());
        let rules = nics.chain(local.uplinks.values()).flat_map(|device| {
            (ranges.iter()).map(|&from| {
                (
                    Blackhole {
                        from,
                        device: device.clone(),
                    },
                    (),
                )
            })
        });
        Ok(Some(rules.collect()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Ok(cx
            .netlink
            .blackholes()
            .await?
            .into_iter()
            .map(|rule| (rule, ()))
            .collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let mut failures = Vec::new();
        for (rule, ()) in &diff.write {
            note(&mut failures, rule, cx.netlink.add_blackhole(rule).await);
        }
        for (rule, ()) in &diff.remove {
            note(&mut failures, rule, cx.netlink.delete_blackhole(rule).await);
        }
        Ok(failures)
    }

    fn describe(
        Blackhole { from, device }: &Blackhole,
        held: Option<&()>,
        wanted: Option<&()>,
    ) -> String {
        describe_row(
            format!("the rule `from {from} iif {device} blackhole`"),
            held,
            wanted,
        )
    }
}
