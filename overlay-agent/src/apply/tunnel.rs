//! The kernel path between nodes: the VXLAN device, and its routes, neighbours and forwarding
//! entries. The fast path needs the device too, since its socket is what turns on tunnel GRO.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnetwork::IpNetwork;
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVxlan};

use crate::compile::diff::Diff;
use crate::compile::tables::TunnelTables;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::config::SubnetSource;
use crate::model::host::{Device, Host, TUNNEL_ALIAS, VxlanSettings};
use crate::model::plan::{Local, Tunnel};

/// Returns the device, and the number of changes.
pub async fn ensure_device(
    netlink: &Netlink,
    local: &Local,
    host: &Host,
) -> Result<(Device, usize)> {
    let name = local.tunnel.device.clone();
    let mut changes = 0;
    let mut kept = None;
    for device in &host.devices {
        let is_ours = device.name == name || device.is_our_tunnel();
        match device.vxlan {
            Some(settings) if device.name == name && can_keep(settings, local) => {
                kept = Some(device.clone());
            }
            Some(_) if is_ours => netlink.delete_link(device).await?,
            None if device.name == name => bail!("{name} is no VXLAN device; rename or delete it"),
            _ => {}
        }
    }
    let device = match kept {
        Some(device) => device,
        None => {
            changes += 1;
            create(netlink, local, &name).await?
        }
    };
    changes += adjust(netlink, local, &device).await?;
    changes += set_addresses(netlink, local, &device).await?;
    Ok((device, changes))
}

/// These settings cannot change on a live device. flannel ties its device to the NIC.
fn can_keep(settings: VxlanSettings, local: &Local) -> bool {
    settings.vni == local.tunnel.vni.get()
        && settings.port == local.tunnel.port
        && settings.lower.is_none_or(|index| index == local.nic.index)
        && settings
            .local
            .is_none_or(|own| own.is_ipv4() == local.nic.address.is_ipv4())
}

fn with_endpoint(
    link: LinkMessageBuilder<LinkVxlan>,
    local: &Local,
) -> LinkMessageBuilder<LinkVxlan> {
    match local.nic.address {
        IpAddr::V4(address) => link.local(address),
        IpAddr::V6(address) => link.local6(address),
    }
    .learning(false)
}

/// The device is tied to no NIC, so that each peer is reached by the host's route to it.
async fn create(netlink: &Netlink, local: &Local, name: &str) -> Result<Device> {
    let link = with_endpoint(LinkVxlan::new(name, local.tunnel.vni.get()), local)
        .port(local.tunnel.port)
        // Given at creation, or udev would replace it with one of its own.
        .address(local.tunnel.mac.0.into())
        .mtu(local.mtu);
    let Tunnel { vni, port, .. } = &local.tunnel;
    netlink.add_link(link.build()).await.with_context(|| {
        format!(
            "cannot create {name}; check that the vxlan module is there, and that no other device \
             has VNI {vni} on port {port}"
        )
    })?;
    let device = netlink.device(name).await?;
    device.with_context(|| format!("{name} vanished as it was created"))
}

async fn adjust(netlink: &Netlink, local: &Local, device: &Device) -> Result<usize> {
    let mut changes = Vec::new();
    let link = || LinkUnspec::new_with_index(device.index);
    if device
        .vxlan
        .is_some_and(|s| s.local != Some(local.nic.address) || s.learning)
    {
        let link = LinkMessageBuilder::<LinkVxlan>::new(&device.name).index(device.index);
        changes.push(with_endpoint(link, local).build());
    }
    if device.mac != Some(local.tunnel.mac) {
        changes.push(link().address(local.tunnel.mac.0.into()).build());
    }
    if device.mtu != local.mtu {
        changes.push(link().mtu(local.mtu).build());
    }
    if !device.is_our_tunnel() {
        changes.push(link().alias(TUNNEL_ALIAS).build());
    }
    if !device.is_up {
        changes.push(link().up().build());
    }
    let count = changes.len();
    for change in changes {
        netlink.change_link(change).await.with_context(|| {
            let (name, port) = (&device.name, local.tunnel.port);
            format!("cannot set up {name}; check that nothing else listens on UDP port {port}")
        })?;
    }
    Ok(count)
}

/// The first address of each subnet, as on flannel.
async fn set_addresses(netlink: &Netlink, local: &Local, device: &Device) -> Result<usize> {
    let held = device.addresses.iter().filter(|address| address.is_ipv4());
    let held = held.map(|&address| (address, ())).collect();
    let firsts = local.subnets.iter().map(|subnet| subnet.first());
    let firsts = firsts.filter(|_| local.subnet_source != SubnetSource::Calico);
    let wanted = firsts
        .chain([local.tunnel.address])
        .map(|a| (IpNetwork::from(a), ()));
    let diff = Diff::between(&held, &wanted.collect());
    for (address, ()) in &diff.write {
        netlink.add_address(device.index, *address).await?;
    }
    for &(address, ()) in &diff.remove {
        netlink.delete_address(device.index, address).await?;
    }
    Ok(diff.changes())
}

pub async fn read_tables(netlink: &Netlink, index: u32) -> Result<TunnelTables> {
    let routes = netlink.routes_through(index).await?.into_iter();
    Ok(TunnelTables {
        routes: routes
            .filter_map(|(subnet, target)| match target {
                Target::Peer(_, route) => Some((subnet, route)),
                _ => None,
            })
            .collect(),
        neighbours: netlink.permanent_neighbours(index).await?,
        forwarding: netlink.forwarding_entries(index).await?,
    })
}

/// Returns the number of changes. A row that the kernel refuses does not hold up the others.
pub async fn apply_tables(
    netlink: &Netlink,
    index: u32,
    held: &TunnelTables,
    wanted: &TunnelTables,
) -> Result<usize> {
    let forwarding = Diff::between(&held.forwarding, &wanted.forwarding);
    let neighbours = Diff::between(&held.neighbours, &wanted.neighbours);
    let routes = Diff::between(&held.routes, &wanted.routes);
    let mut outcome = Ok(());
    for &(mac, endpoint) in &forwarding.write {
        outcome = outcome.and(netlink.set_forwarding(index, mac, endpoint).await);
    }
    for &(address, mac) in &neighbours.write {
        outcome = outcome.and(netlink.set_neighbour(index, address, mac).await);
    }
    for &(subnet, route) in &routes.write {
        let target = Target::Peer(index, route);
        outcome = outcome.and(netlink.add_route(subnet, target).await);
    }
    for &(subnet, route) in &routes.remove {
        let target = Target::Peer(index, route);
        outcome = outcome.and(netlink.delete_route(subnet, target).await);
    }
    for &(address, _) in &neighbours.remove {
        outcome = outcome.and(netlink.delete_neighbour(index, address).await);
    }
    for &(mac, endpoint) in &forwarding.remove {
        outcome = outcome.and(netlink.delete_forwarding(index, mac, endpoint).await);
    }
    outcome.map(|()| forwarding.changes() + neighbours.changes() + routes.changes())
}

/// Answers packets for this node's unused addresses, which would follow the default route out.
pub async fn reject_unused_addresses(netlink: &Netlink, local: &Local) -> Result<usize> {
    let held: BTreeMap<_, _> = netlink.unreachable_routes().await?.into_iter().collect();
    let ranges = local.subnets.iter().filter(|subnet| subnet.host_bits() > 0);
    let wanted = ranges.map(|&subnet| (subnet, Target::Unreachable));
    let diff = Diff::between(&held, &wanted.collect());
    for &(subnet, target) in &diff.write {
        netlink.add_route(subnet, target).await?;
    }
    for &(subnet, target) in &diff.remove {
        netlink.delete_route(subnet, target).await?;
    }
    Ok(diff.changes())
}
