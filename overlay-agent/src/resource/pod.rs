//! One pod's veth, routes, map entry and hooks. The plugin and the agent both use this.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use nix::net::if_::if_nametoindex;
use overlay_common::abi::MAX_PODS;
use overlay_common::tables;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use super::sysctls;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::Store;
use crate::kernel::hooks::{Hook, has_tcx};
use crate::kernel::maps::Tables;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::family::Family;
use crate::model::host::{Device, FLANNEL_BRIDGE};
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

#[derive(Clone, Copy)]
pub struct Assigned {
    /// The pod's address with its subnet's prefix, by which portmap knows the node's other pods.
    pub network: IpNetwork,
    pub gateway: IpAddr,
}

pub struct Veth<'a> {
    pub address: PodAddress,
    /// One for each family.
    pub assigned: Vec<Assigned>,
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

    /// Brings both ends up. All that the pod sends goes to the host's end, and meets the same hooks.
    pub async fn connect(&self, host: &Netlink, device: &Device, sandbox: &Sandbox) -> Result<()> {
        self.connect_to(host, device, sandbox, &[]).await.map(drop)
    }

    /// The pod networks get routes of their own, which outlast a VPN's change of the default route.
    /// Returns the routes that were added: a route of another interface stays.
    pub(crate) async fn connect_to(
        &self,
        host: &Netlink,
        device: &Device,
        sandbox: &Sandbox,
        pod_networks: &[Subnet],
    ) -> Result<Vec<(Subnet, IpAddr)>> {
        sysctls::set_up_pod_device(&device.name, self.lease.ipv6.is_some())?;
        let link = LinkUnspec::new_with_index(device.index);
        let link = link.alias(self.lease.alias()).up();
        host.change_link(link.build()).await?;

        let pod = &sandbox.netlink;
        let far_end = pod.device(&self.lease.attachment.ifname).await?;
        let index = far_end.context("the pod's end of the veth vanished")?.index;
        pod.change_link(LinkUnspec::new_with_index(index).up().build())
            .await?;
        let mut routes = Vec::new();
        for &Assigned { network, gateway } in &self.assigned {
            let (address, family) = (network.ip(), Family::of(gateway));
            route_from_host(host, self.address, address, device, gateway).await?;
            match family {
                Family::V4 => {
                    pod.add_address_on_link(index, network).await?;
                    (pod.add_new_route(Subnet::single(gateway), Target::Device(index))).await?;
                }
                Family::V6 => {
                    pod.add_address(index, network).await?;
                    // Neighbour discovery starts late on a new link, and retries after a second.
                    pod.set_neighbour(index, gateway, self.address.host_mac())
                        .await?;
                    wait_until_local(pod, address).await?;
                    answer_on_bridge(host, address, true).await?;
                }
            }
            let own = Subnet::around(address, network.prefix()).filter(|own| own.host_bits() > 0);
            let ranges = Subnet::only(family, pod_networks).into_iter().chain(own);
            for range in [Subnet::everything(family)].into_iter().chain(ranges) {
                if (pod.add_new_route(range, Target::Gateway(index, gateway))).await? {
                    routes.push((range, gateway));
                }
            }
        }
        Ok(routes)
    }
}

/// The kernel finishes adding an IPv6 address in the background.
async fn wait_until_local(netlink: &Netlink, address: IpAddr) -> Result<()> {
    for _ in 0..5000 {
        if netlink.is_local(address).await {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    anyhow::bail!("the kernel has not brought {address} into use")
}

/// flannel's pods take their whole subnet to be on their bridge, and IPv6 has no blanket proxy.
pub async fn answer_on_bridge(host: &Netlink, address: IpAddr, answers: bool) -> Result<()> {
    match if_nametoindex(FLANNEL_BRIDGE) {
        Ok(bridge) if address.is_ipv6() => host.set_proxy(bridge, address, answers).await,
        _ => Ok(()),
    }
}

/// A lookup is quicker than a listing, but a routing rule can lead it past our route.
pub async fn is_routed_from_host(host: &Netlink, address: IpAddr, device: &Device) -> Result<bool> {
    let route = (Subnet::single(address), Target::Device(device.index));
    Ok(host
        .way_to(address)
        .await
        .is_some_and(|(index, _)| index == device.index)
        || host.routes_through(device.index).await?.contains(&route))
}

pub async fn route_from_host(
    host: &Netlink,
    pod: PodAddress,
    address: IpAddr,
    device: &Device,
    gateway: IpAddr,
) -> Result<()> {
    host.add_address(device.index, gateway.into()).await?;
    if address.is_ipv6() {
        (host.suggest_neighbour(device.index, address, pod.pod_mac())).await?;
    }
    host.add_route(Subnet::single(address), Target::Device(device.index))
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

pub fn add_to_map(tables: &mut Tables, address: IpAddr, entry: tables::Pod) -> Result<()> {
    (tables.pods.insert(address, entry)).with_context(|| {
        format!("cannot add {address} to the map of pods, which holds at most {MAX_PODS}")
    })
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
    let mut tables = Tables::open(pins)?;
    for address in lease.addresses(address) {
        add_to_map(&mut tables, address, entry)?;
    }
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
    let device = host.device(&address.host_device()).await?;
    let from_alias = || Lease::from_alias(device.as_ref()?.alias.as_ref()?);
    let lease = store.lease(address).or_else(from_alias).unwrap_or_default();
    let mut tables = Tables::open(pins).ok();
    let mut ifindex = None;
    for address in lease.addresses(address) {
        if let Some(tables) = &mut tables {
            ifindex = ifindex.or(tables.pods.get(address).map(|pod| pod.ifindex));
            tables.pods.remove(address)?;
        }
        answer_on_bridge(host, address, false).await?;
    }
    if let Some(device) = device {
        ifindex = Some(device.index);
        host.delete_link(&device).await?;
    }
    for hook in ifindex.into_iter().flat_map(Hook::of_pod) {
        hook.detach(pins)?;
    }
    if !lease.attachment.container_id.is_empty() {
        HostLocal::release_everywhere(&lease.attachment)?;
    }
    store.release(address)
}
