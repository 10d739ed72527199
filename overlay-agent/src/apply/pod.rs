//! One pod's veth, routes, map entry and hooks. The plugin and the agent both use this.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use overlay_common::tables;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use super::sysctl;
use crate::compile::tables::ipv4;
use crate::ipam::store::Store;
use crate::kernel::hooks::Hook;
use crate::kernel::maps::{Tables, unless_absent};
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::host::Device;
use crate::model::lease::{Attachment, Lease, PodAddress};
use crate::model::paths::PinDir;
use crate::model::subnet::Subnet;

/// The pod's side of things.
pub struct Sandbox {
    pub namespace: File,
    pub netlink: Netlink,
}

pub struct Veth<'a> {
    pub address: PodAddress,
    pub gateway: IpAddr,
    pub mtu: u32,
    pub attachment: &'a Attachment,
}

impl Veth<'_> {
    /// Makes the pair, with its far end in the sandbox, and returns the host's end. Both are down.
    pub async fn create(&self, host: &Netlink, sandbox: &Sandbox) -> Result<Device> {
        let name = self.address.host_device();
        let far_end = LinkMessageBuilder::<LinkUnspec>::new()
            .name(self.attachment.ifname.clone())
            .address(self.address.pod_mac().0.into())
            .mtu(self.mtu)
            .setns_by_fd(sandbox.namespace.as_raw_fd());
        let link = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(
            rtnetlink::packet_route::link::InfoKind::Veth,
        )
        .name(name.clone())
        .address(self.address.host_mac().0.into())
        .mtu(self.mtu)
        .set_info_data(InfoData::Veth(InfoVeth::Peer(far_end.build())));
        let created = host.add_link(link.build()).await;
        created.with_context(|| format!("cannot create the veth {name}"))?;
        let device = host.device(&name).await?;
        device.with_context(|| format!("{name} vanished as it was created"))
    }

    /// Brings both ends up. The pod's address is a /32, so that all it sends goes to the gateway
    /// and meets the same hooks.
    pub async fn connect(&self, host: &Netlink, device: &Device, sandbox: &Sandbox) -> Result<()> {
        sysctl::disable_ipv6(&device.name)?;
        let link = LinkUnspec::new_with_index(device.index);
        let link = link.alias(self.attachment.alias()).up();
        host.change_link(link.build()).await?;
        host.add_address(device.index, self.gateway).await?;
        let route = Target::Device(device.index);
        host.add_route(Subnet::single(self.address.0), route)
            .await?;

        let pod = &sandbox.netlink;
        let far_end = pod.device(&self.attachment.ifname).await?;
        let index = far_end.context("the pod's end of the veth vanished")?.index;
        pod.change_link(LinkUnspec::new_with_index(index).up().build())
            .await?;
        pod.add_address(index, self.address.0).await?;
        pod.add_route(Subnet::single(self.gateway), Target::Device(index))
            .await?;
        let default = Target::Gateway(index, self.gateway);
        pod.add_route(Subnet::EVERYTHING_V4, default).await
    }
}

pub fn map_entry(address: PodAddress, device: &Device, lease: &Lease) -> tables::Pod {
    tables::Pod {
        ifindex: device.index,
        // No namespace has this number, so such a pod's connections take the kernel path.
        netns_id: device.peer_netns_id.unwrap_or(i32::MAX as u32),
        mac: address.pod_mac().into(),
        host_mac: address.host_mac().into(),
        kernel_path: lease.bandwidth_limited.into(),
    }
}

/// Puts a pod that has sent nothing yet on the fast path.
pub fn hook_up(address: PodAddress, device: &Device, lease: &Lease, pins: &PinDir) -> Result<()> {
    let entry = map_entry(address, device, lease);
    let inserted = Tables::open(pins)?.pods.insert(ipv4(address.0), entry, 0);
    inserted.with_context(|| format!("cannot add {} to the map of pods", address.0))?;
    for hook in Hook::of_pod(device.index) {
        hook.attach(&device.name, pins)?;
    }
    Ok(())
}

/// Removes whatever there is of a pod. The lease goes last, so that an interrupted removal is
/// found and finished.
pub async fn remove(
    address: PodAddress,
    host: &Netlink,
    store: &Store,
    pins: &PinDir,
) -> Result<()> {
    let mut ifindex = None;
    if let Ok(mut tables) = Tables::open(pins) {
        let key = ipv4(address.0);
        ifindex = tables.pods.get(&key, 0).ok().map(|pod| pod.ifindex);
        unless_absent(tables.pods.remove(&key))?;
    }
    if let Some(device) = host.device(&address.host_device()).await? {
        ifindex = Some(device.index);
        host.delete_link(&device).await?;
    }
    for hook in ifindex.into_iter().flat_map(Hook::of_pod) {
        hook.detach(pins)?;
    }
    store.release(address)
}
