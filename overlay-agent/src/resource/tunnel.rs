//! The kernel path between nodes: the VXLAN devices, and their routes, neighbours and forwarding
//! entries. The fast path needs the devices too, since their sockets are what turns on tunnel GRO.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnetwork::IpNetwork;
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVxlan};

use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::config::SubnetSource;
use crate::model::diff::Diff;
use crate::model::family::{Family, is_link_local};
use crate::model::host::{Device, Host, TUNNEL_ALIAS, VxlanSettings};
use crate::model::plan::{Local, Tunnel};
use crate::model::tables::{Exit, PeerRoute, TunnelTables};

/// The index of the device over each underlay.
pub type Indexes = BTreeMap<Family, u32>;

/// Also returns the number of changes.
pub async fn ensure_devices(
    netlink: &Netlink,
    local: &Local,
    host: &Host,
) -> Result<(Indexes, usize)> {
    let mut kept = BTreeMap::new();
    for device in &host.devices {
        let tunnel = local
            .tunnels
            .iter()
            .find(|tunnel| tunnel.device == device.name);
        match (device.vxlan, tunnel) {
            (Some(settings), Some(tunnel)) if can_keep(settings, local, tunnel) => {
                kept.insert(tunnel.underlay(), device.clone());
            }
            (Some(_), _) if tunnel.is_some() || device.is_our_tunnel() => {
                netlink.delete_link(device).await?
            }
            (None, Some(_)) => bail!("{} is no VXLAN device; rename or delete it", device.name),
            _ => {}
        }
    }
    let (mut indexes, mut changes) = (Indexes::new(), 0);
    for tunnel in &local.tunnels {
        let device = match kept.remove(&tunnel.underlay()) {
            Some(device) => device,
            None => {
                changes += 1;
                create(netlink, local, tunnel).await?
            }
        };
        changes += adjust(netlink, local, tunnel, &device).await?;
        changes += set_addresses(netlink, local, &device).await?;
        indexes.insert(tunnel.underlay(), device.index);
    }
    Ok((indexes, changes))
}

/// These settings cannot change on a live device. flannel ties its device to the NIC.
fn can_keep(settings: VxlanSettings, local: &Local, tunnel: &Tunnel) -> bool {
    settings.vni == local.vni.get()
        && settings.port == local.port
        && settings.lower.is_none_or(|index| index == tunnel.nic.index)
        && settings.local.is_none_or(|own| tunnel.underlay().has(own))
        && tunnel.underlay().pick(true, settings.takes_zero_checksums)
}

fn with_endpoint(
    link: LinkMessageBuilder<LinkVxlan>,
    tunnel: &Tunnel,
) -> LinkMessageBuilder<LinkVxlan> {
    match tunnel.nic.address {
        IpAddr::V4(address) => link.local(address),
        IpAddr::V6(address) => link.local6(address),
    }
    .learning(false)
}

/// The device is tied to no NIC, so that each peer is reached by the host's route to it.
async fn create(netlink: &Netlink, local: &Local, tunnel: &Tunnel) -> Result<Device> {
    let (name, vni, port) = (&tunnel.device, local.vni, local.port);
    let mut link = with_endpoint(LinkVxlan::new(name, vni.get()), tunnel)
        .port(port)
        // Given at creation, or udev would replace it with one of its own.
        .address(tunnel.mac.0.into())
        .mtu(local.mtu);
    if tunnel.underlay() == Family::V6 {
        link = link.udp_zero_csum6_rx(true);
    }
    netlink.add_link(link.build()).await.with_context(|| {
        format!(
            "cannot create {name}; check that the vxlan module is there, and that no other device \
             has VNI {vni} on port {port}"
        )
    })?;
    let device = netlink.device(name).await?;
    device.with_context(|| format!("{name} vanished as it was created"))
}

async fn adjust(
    netlink: &Netlink,
    local: &Local,
    tunnel: &Tunnel,
    device: &Device,
) -> Result<usize> {
    let mut changes = Vec::new();
    let link = || LinkUnspec::new_with_index(device.index);
    if device
        .vxlan
        .is_some_and(|s| s.local != Some(tunnel.nic.address) || s.learning)
    {
        let link = LinkMessageBuilder::<LinkVxlan>::new(&device.name).index(device.index);
        changes.push(with_endpoint(link, tunnel).build());
    }
    if device.mac != Some(tunnel.mac) {
        changes.push(link().address(tunnel.mac.0.into()).build());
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
            let (name, port) = (&device.name, local.port);
            format!("cannot set up {name}; check that nothing else listens on UDP port {port}")
        })?;
    }
    Ok(count)
}

/// The first address of each subnet, as on flannel.
async fn set_addresses(netlink: &Netlink, local: &Local, device: &Device) -> Result<usize> {
    let held = device
        .addresses
        .iter()
        .filter(|address| !is_link_local(address.ip()));
    let held = held.map(|&address| (address, ())).collect();
    let firsts = local.subnets.iter().map(|subnet| subnet.first());
    let firsts = firsts.filter(|_| local.subnet_source != SubnetSource::Calico);
    let wanted = firsts
        .chain(local.tunnel_addresses.iter().copied())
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

pub async fn read_tables(netlink: &Netlink, indexes: &Indexes) -> Result<TunnelTables> {
    let mut tables = TunnelTables::default();
    let mut routes = netlink.marked_routes().await?;
    for (&family, &index) in indexes {
        routes.extend(netlink.routes_through(index).await?);
        let neighbours = netlink.permanent_neighbours(index).await?.into_iter();
        tables
            .neighbours
            .extend(neighbours.map(|(address, mac)| ((family, address), mac)));
        let forwarding = netlink.forwarding_entries(index).await?.into_iter();
        tables
            .forwarding
            .extend(forwarding.map(|(mac, endpoint)| ((family, mac), endpoint)));
    }
    let peer_route = |(subnet, target)| match target {
        Target::Peer(index, route) => Some((subnet, (exit_by(indexes, index), route))),
        _ => None,
    };
    tables.routes = routes.into_iter().filter_map(peer_route).collect();
    Ok(tables)
}

pub fn exit_by(indexes: &Indexes, index: u32) -> Exit {
    let tunnel = indexes.iter().find(|&(_, &tunnel)| tunnel == index);
    tunnel.map_or(Exit::Nic(index), |(&family, _)| Exit::Tunnel(family))
}

/// Returns the number of changes. A row that the kernel refuses does not hold up the others.
pub async fn apply_tables(
    netlink: &Netlink,
    indexes: &Indexes,
    held: &TunnelTables,
    wanted: &TunnelTables,
) -> Result<usize> {
    let target = |(exit, route): (Exit, PeerRoute)| match exit {
        Exit::Tunnel(family) => Target::Peer(indexes[&family], route),
        Exit::Nic(index) => Target::Peer(index, route),
    };
    let forwarding = Diff::between(&held.forwarding, &wanted.forwarding);
    let neighbours = Diff::between(&held.neighbours, &wanted.neighbours);
    let routes = Diff::between(&held.routes, &wanted.routes);
    let mut outcome = Ok(());
    for &((family, mac), endpoint) in &forwarding.write {
        outcome = outcome.and(
            netlink
                .set_forwarding(indexes[&family], mac, endpoint)
                .await,
        );
    }
    for &((family, address), mac) in &neighbours.write {
        outcome = outcome.and(netlink.set_neighbour(indexes[&family], address, mac).await);
    }
    for &(subnet, route) in &routes.write {
        let mut written = netlink.add_route(subnet, target(route)).await;
        // A route replaces only one with the same metric.
        if let Some(&old) = held
            .routes
            .get(&subnet)
            .filter(|old| written.is_ok() && old.1.metric != route.1.metric)
        {
            written = netlink.delete_route(subnet, target(old)).await;
        }
        outcome = outcome.and(written);
    }
    for &(subnet, route) in &routes.remove {
        outcome = outcome.and(netlink.delete_route(subnet, target(route)).await);
    }
    for &((family, address), _) in &neighbours.remove {
        outcome = outcome.and(netlink.delete_neighbour(indexes[&family], address).await);
    }
    for &((family, mac), endpoint) in &forwarding.remove {
        outcome = outcome.and(
            netlink
                .delete_forwarding(indexes[&family], mac, endpoint)
                .await,
        );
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
