//! Keeps the host's side of each running pod as ADD made it, and cuts off pods whose range has
//! left this node.

use std::net::IpAddr;

use anyhow::Result;
use rtnetlink::LinkUnspec;

use super::changes::Changes;
use super::pod::{Sandbox, is_routed_from_host, route_from_host};
use super::pods::{RunningPod, RunningPods};
use crate::ipam::host_local::HostLocal;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::family::{Family, is_link_local};
use crate::model::host::{Device, FLANNEL_BRIDGE, Host};
use crate::model::lease::PodAddress;
use crate::model::plan::Local;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

/// Returns a problem that lists the stranded pods.
pub async fn apply(
    netlink: &Netlink,
    local: &Local,
    host: &Host,
    pods: &RunningPods,
    changes: &mut Changes,
) -> Result<Option<Problem>> {
    let mut stranded = Vec::new();
    // A veth gets its alias when ADD connects it. One without is left for the runtime's DEL.
    for (&address, pod) in pods.iter().filter(|(_, pod)| pod.device.alias.is_some()) {
        let (namespace, name) = (&pod.lease.pod_namespace, &pod.lease.pod_name);
        let lost = pod
            .lease
            .addresses(address)
            .filter(|&held| local.gateway_of(held).is_none());
        stranded.extend(lost.map(|held| format!("{namespace}/{name} ({held})")));
        let outcome = restore(netlink, address, pod, local).await;
        match outcome {
            Ok(count) => changes.note("pod devices", count),
            // The pod's namespace may go at any moment.
            Err(_) if netlink.device(&pod.device.name).await?.is_none() => {}
            Err(error) => return Err(error),
        }
    }
    if let (Some(bridge), Some(flannel)) = (host.device(FLANNEL_BRIDGE), HostLocal::find()) {
        let is_stale =
            |address: IpAddr| !is_link_local(address) && local.gateway_of(address).is_none();
        for &address in bridge
            .addresses
            .iter()
            .filter(|address| is_stale(address.ip()))
        {
            netlink.delete_address(bridge.index, address).await?;
        }
        let is_ours = |leased| {
            pods.iter()
                .any(|(&first, pod)| pod.lease.addresses(first).any(|held| held == leased))
        };
        let leased = flannel.leases()?.into_iter().map(|(address, _)| address);
        let leased = leased.filter(|address| is_stale(address.0) && !is_ours(address.0));
        stranded.extend(leased.map(|address| format!("flannel's pod {}", address.0)));
    }
    Ok((!stranded.is_empty()).then(|| {
        Problem::warning(
            "StrandedPods",
            format!(
                "these pods are outside this node's subnets, and cut off: {}",
                listed(stranded)
            ),
            "delete them, so that they start again with new addresses",
        )
    }))
}

async fn restore(
    netlink: &Netlink,
    address: PodAddress,
    pod: &RunningPod,
    local: &Local,
) -> Result<usize> {
    let (device, mtu) = (&pod.device, local.mtu);
    let mut changes = 0;
    if device.mac != Some(address.host_mac()) || !device.is_up {
        let link = LinkUnspec::new_with_index(device.index).address(address.host_mac().0.into());
        netlink.change_link(link.up().build()).await?;
        changes += 1;
    }
    for held in pod.lease.addresses(address) {
        let Some(gateway) = local.gateway_of(held) else {
            changes += cut_off(netlink, held, device).await?;
            continue;
        };
        let is_routed = is_routed_from_host(netlink, held, device).await?;
        if !is_routed || !device.addresses.contains(&gateway.into()) {
            route_from_host(netlink, address, held, device, gateway).await?;
            changes += 1;
        }
    }
    if device.mtu != mtu {
        changes += usize::from(resize(netlink, address, pod, mtu).await?);
    }
    Ok(changes)
}

/// Changes both ends or neither: a veth drops what only one end allows. Where the agent may not
/// enter pods' namespaces, the pod learns a lower MTU from ICMP.
async fn resize(
    netlink: &Netlink,
    address: PodAddress,
    pod: &RunningPod,
    mtu: u32,
) -> Result<bool> {
    let Ok(sandbox) = Sandbox::open(&pod.lease.netns) else {
        return Ok(false);
    };
    let far_end = sandbox.netlink.device(&pod.lease.attachment.ifname).await?;
    // The path may name another namespace by now.
    let Some(far_end) = far_end.filter(|device| device.mac == Some(address.pod_mac())) else {
        return Ok(false);
    };
    for (netlink, index) in [
        (&sandbox.netlink, far_end.index),
        (netlink, pod.device.index),
    ] {
        netlink
            .change_link(LinkUnspec::new_with_index(index).mtu(mtu).build())
            .await?;
    }
    Ok(true)
}

/// Its route and gateway would hide addresses that are now another node's. Without the route, the
/// source check refuses what it sends.
async fn cut_off(netlink: &Netlink, address: IpAddr, device: &Device) -> Result<usize> {
    netlink
        .delete_route(Subnet::single(address), Target::Device(device.index))
        .await?;
    let gateways = device
        .addresses
        .iter()
        .filter(|gateway| Family::of(address).has(gateway.ip()));
    for &gateway in gateways.clone() {
        netlink.delete_address(device.index, gateway).await?;
    }
    Ok(gateways.count())
}
