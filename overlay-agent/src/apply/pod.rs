//! One pod's veth, routes, map entry and hooks. The plugin and the agent both use this.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use overlay_common::tables;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use super::sysctl;
use crate::compile::tables::ipv4;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::Store;
use crate::kernel::hooks::{Hook, has_tcx};
use crate::kernel::maps::{Tables, unless_absent};
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::host::Device;
use crate::model::lease::{Lease, PodAddress, PodSetup};
use crate::model::opt_out::OptOuts;
use crate::model::paths::PinDir;
use crate::model::subnet::Subnet;

/// The pod's side of things.
pub struct Sandbox {
    pub namespace: File,
    pub netlink: Netlink,
}

impl Sandbox {
    pub fn open(path: &Path) -> Result<Self> {
        let namespace = File::open(path)?;
        // A default route through a veth would take the host off the network.
        let (theirs, own) = (namespace.metadata()?, fs::metadata("/proc/self/ns/net")?);
        let is_the_host = (theirs.dev(), theirs.ino()) == (own.dev(), own.ino());
        anyhow::ensure!(!is_the_host, "it is the host's own namespace");
        let netlink = Netlink::open_in(&namespace)?;
        Ok(Self { namespace, netlink })
    }
}

pub struct Veth<'a> {
    pub address: PodAddress,
    pub gateway: IpAddr,
    /// The pod's address with its subnet's prefix, by which portmap knows the node's other pods.
    pub network: IpNetwork,
    pub mtu: u32,
    pub lease: &'a Lease,
}

impl Veth<'_> {
    /// Makes the pair, with its far end in the sandbox, and returns the host's end. Both are down.
    pub async fn create(&self, host: &Netlink, sandbox: &Sandbox) -> Result<Device> {
        let name = self.address.host_device();
        let far_end = LinkMessageBuilder::<LinkUnspec>::new()
            .name(self.lease.attachment.ifname.clone())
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

    /// Brings both ends up. The pod gets no route to its subnet, so all that it sends goes to the
    /// gateway and meets the same hooks.
    pub async fn connect(&self, host: &Netlink, device: &Device, sandbox: &Sandbox) -> Result<()> {
        sysctl::disable_ipv6(&device.name)?;
        let link = LinkUnspec::new_with_index(device.index);
        let link = link.alias(self.lease.alias()).up();
        host.change_link(link.build()).await?;
        route_from_host(host, self.address, device, self.gateway).await?;

        let pod = &sandbox.netlink;
        let far_end = pod.device(&self.lease.attachment.ifname).await?;
        let index = far_end.context("the pod's end of the veth vanished")?.index;
        pod.change_link(LinkUnspec::new_with_index(index).up().build())
            .await?;
        pod.add_address(index, self.network).await?;
        pod.add_route(Subnet::single(self.gateway), Target::Device(index))
            .await?;
        let default = Target::Gateway(index, self.gateway);
        pod.add_route(Subnet::EVERYTHING_V4, default).await
    }
}

pub async fn route_from_host(
    host: &Netlink,
    address: PodAddress,
    device: &Device,
    gateway: IpAddr,
) -> Result<()> {
    host.add_address(device.index, gateway.into()).await?;
    host.add_route(Subnet::single(address.0), Target::Device(device.index))
        .await
}

/// None for a shaped pod on a kernel without tcx: the bandwidth plugin needs clsact's place.
pub fn hooks(device: &Device, lease: &Lease) -> impl Iterator<Item = Hook> + use<> {
    let fits = has_tcx() || !lease.bandwidth_limited;
    Hook::of_pod(device.index).into_iter().filter(move |_| fits)
}

pub fn map_entry(
    address: PodAddress,
    device: &Device,
    lease: &Lease,
    opt_outs: &OptOuts,
) -> tables::Pod {
    tables::Pod {
        ifindex: device.index,
        // No namespace has this number, so such a pod's connections take the kernel path.
        netns_id: device.peer_netns_id.unwrap_or(i32::MAX as u32),
        mac: address.pod_mac().into(),
        host_mac: address.host_mac().into(),
        kernel_path: opt_outs.reason(lease).is_some().into(),
    }
}

/// Puts a pod that has sent nothing yet on the fast path.
pub fn hook_up(
    address: PodAddress,
    device: &Device,
    lease: &Lease,
    setup: &PodSetup,
) -> Result<()> {
    let pins = &setup.pin_dir;
    let entry = map_entry(address, device, lease, &setup.opt_outs);
    let inserted = Tables::open(pins)?.pods.insert(ipv4(address.0), entry, 0);
    inserted.with_context(|| format!("cannot add {} to the map of pods", address.0))?;
    for hook in hooks(device, lease) {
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
    if let (Some(flannel), Some(lease)) = (HostLocal::find(), store.lease(address)) {
        flannel.release(&lease.attachment)?;
    }
    store.release(address)
}
