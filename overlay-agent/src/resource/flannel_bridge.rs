//! flannel's bridge keeps no address of a subnet that has left this node: it would hide the pods of
//! the node that has it now.

use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;
use nix::net::if_::if_nametoindex;

use super::{Context, Failures, Kind, Resource, RowDiff, Rows, note};
use crate::ipam::host_local::HostLocal;
use crate::kernel::netlink::Netlink;
use crate::model::family::is_link_local;
use crate::model::host::{Device, FLANNEL_BRIDGE};
use crate::model::plan::Local;

pub static KIND: Kind = Kind::named("the addresses of flannel's bridge");

#[derive(Default)]
pub struct FlannelBridge;

/// flannel's leases, if it has pods here.
pub fn leases() -> Option<HostLocal> {
    HostLocal::find().filter(|_| if_nametoindex(FLANNEL_BRIDGE).is_ok())
}

pub fn is_stale(address: IpAddr, local: &Local) -> bool {
    !is_link_local(address) && local.gateway_of(address).is_none()
}

pub fn stale_rows(devices: &[Device], local: &Local) -> Rows<FlannelBridge> {
    let bridges = devices
        .iter()
        .filter(|device| device.name == FLANNEL_BRIDGE);
    let rows = bridges.flat_map(|bridge| {
        bridge
            .addresses
            .iter()
            .map(|&address| (address, bridge.index))
    });
    rows.filter(|(address, _)| is_stale(address.ip(), local))
        .collect()
}

pub async fn remove_rows(netlink: &Netlink, rows: &[(IpNetwork, u32)]) -> Failures<FlannelBridge> {
    let mut failures = Vec::new();
    for &(address, index) in rows {
        note(
            &mut failures,
            &address,
            netlink.delete_address(index, address).await,
        );
    }
    failures
}

impl Resource for FlannelBridge {
    /// A stale address, of which none is wanted.
    type Key = IpNetwork;
    /// The bridge's index.
    type Value = u32;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(cx
            .desired
            .local
            .as_ref()
            .and_then(|_| leases())
            .map(|_| Rows::<Self>::new()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Ok(stale_rows(&cx.netlink.devices().await?, cx.local()?))
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        Ok(remove_rows(&cx.netlink, &diff.remove).await)
    }
}
