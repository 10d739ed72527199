//! Calico's IPIP device, for as long as some node runs Calico with such a pool. It is the kernel's
//! catch-all device, which cannot be deleted, so it is left as it is afterwards.

use anyhow::{Context as _, Result};
use rtnetlink::{LinkIpIp, LinkUnspec};

use super::tunnel_devices::{address_defect, set_addresses};
use super::{Context, Failures, Kind, Resource, RowDiff, Rows, firewall, ip_devices};
use crate::model::calico::IPIP_DEVICE;
use crate::model::code::Code;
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

impl Resource for IpipDevice {
    type Key = ();
    /// What is wrong with it.
    type Value = Option<String>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let is_wanted = cx.desired.local.is_some() && cx.desired.transports.has_ipip;
        Ok(is_wanted.then(|| [((), None)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let local = cx.local()?;
        let row = |device: Device| match device.is_up {
            true => ((), address_defect(local, &device)),
            false => ((), Some("is down".into())),
        };
        Ok(find(cx).await?.map(row).into_iter().collect())
    }

    /// This node still reaches every other kind of peer, so a failure is only a warning.
    async fn write(
        &self,
        cx: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let failure = set_up(cx).await.err().map(|error| {
            Code::IPIPUnavailable.warning(
                format!("nodes that run Calico with IPIP are unreachable, for lack of {IPIP_DEVICE}: {error:#}"),
                "load the ipip module; or run overlay on those nodes",
            )
        });
        Ok(Vec::from_iter(failure.map(|problem| ((), problem.into()))))
    }

    fn describe((): &(), held: Option<&Self::Value>, _: Option<&Self::Value>) -> String {
        let defect = held.and_then(Option::as_deref).unwrap_or("does not exist");
        format!("{IPIP_DEVICE} {defect}")
    }
}
