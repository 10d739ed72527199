//! The VXLAN devices, which are the kernel path between nodes. The fast path needs them too, since
//! their sockets are what turns on tunnel GRO.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context as _, Result, bail};
use ipnetwork::IpNetwork;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVxlan};

use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, firewall, state_dir, unused_addresses,
};
use crate::kernel::netlink::Netlink;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::diff::Diff;
use crate::model::family::{Family, is_link_local};
use crate::model::host::{Device, TUNNEL_ALIAS, VxlanSettings};
use crate::model::plan::{Local, Tunnel};
use crate::model::subnet::listed;

pub static KIND: Kind = Kind {
    // No tunnel opens without the sender checks, and what was there before is recorded first.
    needs: &[&firewall::KIND, &state_dir::KIND],
    // Its routes go with it.
    after: &[&unused_addresses::KIND],
    finding: Some((
        Code::TunnelDrift,
        "the tunnel device is missing or misconfigured",
    )),
    ..Kind::named("the tunnel device")
};

#[derive(Default)]
pub struct TunnelDevices;

/// The index of the device over each underlay.
pub type Indexes = BTreeMap<Family, u32>;

/// Of those that exist.
pub fn indexes(local: &Local) -> Indexes {
    let index = |tunnel: &Tunnel| {
        Some((
            tunnel.underlay(),
            if_nametoindex(tunnel.device.as_str()).ok()?,
        ))
    };
    local.tunnels.iter().filter_map(index).collect()
}

impl Resource for TunnelDevices {
    /// The device's name.
    type Key = String;
    /// What is wrong with it.
    type Value = Option<String>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let transports = &cx.desired.transports;
        let names = (cx.desired.local.as_ref()).map(|local| transports.vxlan_devices(local));
        Ok(names.map(|names| names.into_iter().map(|name| (name, None)).collect()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let local = cx.local()?;
        let row = |device: Device| {
            let defect = match local
                .tunnels
                .iter()
                .find(|tunnel| tunnel.device == device.name)
            {
                Some(tunnel) => defect(local, tunnel, &device),
                None => device.is_our_tunnel().then_some(None)?,
            };
            Some((device.name, defect))
        };
        Ok(cx
            .netlink
            .devices()
            .await?
            .into_iter()
            .filter_map(row)
            .collect())
    }

    async fn write(
        &self,
        cx: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (local, devices) = (cx.local()?, cx.netlink.devices().await?);
        if cx.desired.transports.has_vxlan() {
            ensure(&cx.netlink, local, &devices).await?;
            return Ok(Vec::new());
        }
        // Without its rules it would take packets in clear.
        let names = local.tunnel_devices();
        for device in devices
            .iter()
            .filter(|it| it.is_our_tunnel() || names.contains(&it.name))
        {
            cx.netlink.delete_link(device).await?;
        }
        Ok(Vec::new())
    }

    fn describe(name: &String, held: Option<&Self::Value>, _: Option<&Self::Value>) -> String {
        let defect = held.map_or("does not exist", |defect| {
            defect.as_deref().unwrap_or("is left over")
        });
        format!("{name} {defect}")
    }
}

fn defect(local: &Local, tunnel: &Tunnel, device: &Device) -> Option<String> {
    let Some(settings) = device.vxlan else {
        return Some("is no VXLAN device".into());
    };
    conflict(settings, local, tunnel)
        .or_else(|| Some(adjustments(local, tunnel, device).pop()?.0))
        .or_else(|| address_defect(local, device))
}

pub(super) fn address_defect(local: &Local, device: &Device) -> Option<String> {
    let diff = address_diff(local, device);
    let addresses = listed(diff.write.iter().chain(&diff.remove).map(|row| row.0));
    (diff.changes() > 0).then(|| format!("lacks or must not have {addresses}"))
}

/// Returns the number of changes.
pub(super) async fn set_addresses(
    netlink: &Netlink,
    local: &Local,
    device: &Device,
) -> Result<usize> {
    let addresses = address_diff(local, device);
    for &(address, ()) in &addresses.write {
        netlink.add_address(device.index, address).await?;
    }
    for &(address, ()) in &addresses.remove {
        netlink.delete_address(device.index, address).await?;
    }
    Ok(addresses.changes())
}

/// Makes `devices` hold this node's tunnels and no other of ours. Also returns the number of changes.
pub async fn ensure(
    netlink: &Netlink,
    local: &Local,
    devices: &[Device],
) -> Result<(Indexes, usize)> {
    let mut kept = BTreeMap::new();
    for device in devices {
        let tunnel = local
            .tunnels
            .iter()
            .find(|tunnel| tunnel.device == device.name);
        match (device.vxlan, tunnel) {
            (Some(settings), Some(tunnel)) if conflict(settings, local, tunnel).is_none() => {
                kept.insert(tunnel.underlay(), device.clone());
            }
            // This goes first, since two devices cannot share a VNI and port.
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
        for (_, change) in adjustments(local, tunnel, &device) {
            changes += 1;
            netlink.change_link(change).await.with_context(|| {
                let (name, port) = (&device.name, local.port);
                format!("cannot set up {name}; check that nothing else listens on UDP port {port}")
            })?;
        }
        changes += set_addresses(netlink, local, &device).await?;
        indexes.insert(tunnel.underlay(), device.index);
    }
    Ok((indexes, changes))
}

/// A wrong setting that cannot change on a live device. flannel ties its device to the NIC.
fn conflict(settings: VxlanSettings, local: &Local, tunnel: &Tunnel) -> Option<String> {
    let VxlanSettings { vni, port, .. } = settings;
    let fits_underlay = settings.lower.is_none_or(|index| index == tunnel.nic.index)
        && settings.local.is_none_or(|own| tunnel.underlay().has(own))
        && tunnel.underlay().pick(true, settings.takes_zero_checksums);
    if vni != local.vni.get() {
        Some(format!("has the VNI {vni}, not {}", local.vni))
    } else if port != local.port {
        Some(format!("has the port {port}, not {}", local.port))
    } else {
        (!fits_underlay).then(|| format!("is not set up for {}", tunnel.nic.name))
    }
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

/// Each defect that a live device can be cured of, with the change that does it.
fn adjustments(local: &Local, tunnel: &Tunnel, device: &Device) -> Vec<(String, LinkMessage)> {
    let mut changes = Vec::new();
    let link = || LinkUnspec::new_with_index(device.index);
    let source = tunnel.nic.address;
    if (device.vxlan).is_some_and(|settings| settings.local != Some(source) || settings.learning) {
        let link = LinkMessageBuilder::<LinkVxlan>::new(&device.name).index(device.index);
        let defect = format!("does not send from {source}, or has learning on");
        changes.push((defect, with_endpoint(link, tunnel).build()));
    }
    if device.mac != Some(tunnel.mac) {
        let defect = format!("has the MAC {}, not {}", listed(device.mac), tunnel.mac);
        changes.push((defect, link().address(tunnel.mac.0.into()).build()));
    }
    if device.mtu != local.mtu {
        let defect = format!("has the MTU {}, not {}", device.mtu, local.mtu);
        changes.push((defect, link().mtu(local.mtu).build()));
    }
    if !device.is_our_tunnel() {
        let defect = format!("lacks the alias {TUNNEL_ALIAS:?}");
        changes.push((defect, link().alias(TUNNEL_ALIAS).build()));
    }
    if !device.is_up {
        changes.push(("is down".into(), link().up().build()));
    }
    changes
}

/// The device has the first address of each subnet, as on flannel.
fn address_diff(local: &Local, device: &Device) -> Diff<IpNetwork, ()> {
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
    Diff::between(&held, &wanted.collect())
}
