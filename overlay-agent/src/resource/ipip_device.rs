//! Calico's IPIP device, for as long as some node runs Calico with such a pool. It is the kernel's
//! catch-all device, which cannot be deleted, so afterwards it is taken down: it would let in IPIP from
//! anyone.

use anyhow::{Context as _, Result};
use rtnetlink::{LinkIpIp, LinkUnspec};

use super::tunnel_devices::{address_defect, set_addresses};
use super::{Context, Failures, Kind, Postponed, Resource, RowDiff, Rows, firewall, ip_devices};
use crate::kernel::routes::Target;
use crate::model::calico::IPIP_DEVICE;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::host::Device;

pub static KIND: Kind = Kind {
    needs: &[&firewall::KIND],
    finding: Some((
        Code::TunnelDrift,
        "the IPIP device is missing or misconfigured",
    )),
    ..Kind::named("the IPIP device")
};

#[derive(Default)]
pub struct IpipDevice;

async fn find(cx: &Context) -> Result<Option<Device>> {
    Ok(ip_devices::named(&cx.netlink, &[IPIP_DEVICE]).await?.pop())
}

async fn set_up(cx: &Context) -> Result<()> {
    // Loading the module makes the device, and then this fails.
    let added = cx
        .netlink
        .add_link(LinkIpIp::new(IPIP_DEVICE).build())
        .await;
    let device = match (find(cx).await?, added) {
        (None, Err(error)) => return Err(error).context("cannot create it"),
        (found, _) => found.context("it vanished as it was created")?,
    };
    let up = LinkUnspec::new_with_index(device.index).up().build();
    cx.netlink.change_link(up).await?;
    set_addresses(&cx.netlink, cx.local()?, &device)
        .await
        .map(drop)
}

/// Its routes move first, and take their masqueraded connections along.
async fn take_down(cx: &Context) -> Result<()> {
    let Some(Device { index, .. }) = find(cx).await? else {
        return Ok(());
    };
    let routes = cx.netlink.routes_through(index).await?;
    if routes
        .iter()
        .any(|(_, target)| matches!(target, Target::Peer(..)))
    {
        return Err(Postponed.into());
    }
    let down = LinkUnspec::new_with_index(index).down().build();
    Ok(cx.netlink.change_link(down).await?)
}

impl Resource for IpipDevice {
    type Key = ();
    /// What is wrong with it.
    type Value = Option<String>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let local =
            (cx.desired.local.as_ref()).filter(|it| it.subnet_source == SubnetSource::Calico);
        let row = cx.desired.transports.has_ipip.then_some(((), None));
        Ok(local.map(|_| row.into_iter().collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let local = cx.local()?;
        // Without this node's tunnel address, it may be another program's.
        let is_ours = |device: &Device| {
            device.is_up
                && (cx.desired.transports.encryption.is_required()
                    || address_defect(local, device).is_none())
        };
        let row = |device: Device| match device.is_up {
            true => ((), address_defect(local, &device)),
            false => ((), Some("is down".into())),
        };
        let device = find(cx)
            .await?
            .filter(|it| !wanted.is_empty() || is_ours(it));
        Ok(device.map(row).into_iter().collect())
    }

    /// This node still reaches every other kind of peer, so a failure is only a warning.
    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        if diff.write.is_empty() {
            return Ok(Vec::from_iter(
                take_down(cx).await.err().map(|error| ((), error)),
            ));
        }
        let failure = set_up(cx).await.err().map(|error| {
            Code::IPIPUnavailable.warning(
                format!("nodes that run Calico with IPIP are unreachable, for lack of {IPIP_DEVICE}: {error:#}"),
                "load the ipip module; or run overlay on those nodes",
            )
        });
        Ok(Vec::from_iter(failure.map(|problem| ((), problem.into()))))
    }

    fn describe((): &(), held: Option<&Self::Value>, _: Option<&Self::Value>) -> String {
        let defect = held.map_or("does not exist", |it| it.as_deref().unwrap_or("is left up"));
        format!("{IPIP_DEVICE} {defect}")
    }
}
