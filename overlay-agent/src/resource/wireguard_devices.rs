//! The WireGuard devices: one for each family of the underlay, both with the same key.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context as _, Result};
use rtnetlink::{LinkUnspec, LinkWireguard};

use super::tunnel_devices::{address_defect, set_addresses};
use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, firewall, ip_devices, state_dir,
    unused_addresses,
};
use crate::kernel::netlink::{Netlink, errno};
use crate::kernel::runtime::unblock;
use crate::kernel::wireguard::{self, Settings};
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::host::{Device, TUNNEL_ALIAS};
use crate::model::installation::Setting;
use crate::model::wireguard::{Offer, device_name};

/// Peers take up a new key when this node sees it announced, and both ends then begin a handshake.
/// Two that cross cancel each other for 5 s, so this end comes second.
const HEAD_START: Duration = Duration::from_millis(200);

pub static KIND: Kind = Kind {
    needs: &[&firewall::KIND, &state_dir::KIND],
    after: &[&unused_addresses::KIND],
    finding: Some((
        Code::TunnelDrift,
        "the WireGuard device is missing or misconfigured",
    )),
    ..Kind::named("the WireGuard device")
};

#[derive(Default)]
pub struct WireGuardDevices;

/// Those that have such a name, whoever made them.
pub async fn existing(netlink: &Netlink) -> Result<Vec<Device>> {
    ip_devices::named(netlink, &Family::ALL.map(device_name)).await
}

pub fn is_ours(device: &Device) -> bool {
    device.alias.as_deref() == Some(TUNNEL_ALIAS)
}

fn underlay_of(device: &Device) -> Family {
    match device.name == device_name(Family::V4) {
        true => Family::V4,
        false => Family::V6,
    }
}

async fn settings(underlay: Family) -> Result<Settings> {
    let name = device_name(underlay);
    let read = unblock(move || wireguard::Device::named(name)?.settings()).await;
    read.with_context(|| format!("{name} is no WireGuard device; rename or delete it"))
}

/// Peers know a key only once the Node announces it. Until then the old one stays.
fn needs_key(cx: &Context, offer: Offer, held: &Settings) -> bool {
    (held.public_key).is_none_or(|key| key != offer.key && cx.desired.transports.is_key_announced)
}

async fn defect(cx: &Context, offer: Offer, device: &Device) -> Result<Option<String>> {
    let (local, underlay) = (cx.local()?, underlay_of(device));
    let (held, port) = (settings(underlay).await?, offer.ports.over(underlay));
    Ok(if needs_key(cx, offer, &held) {
        Some(format!("does not have the key {}", offer.key))
    } else if held.port != port {
        Some(format!("has the port {}, not {port}", held.port))
    } else if device.mtu != local.mtu {
        Some(format!("has the MTU {}, not {}", device.mtu, local.mtu))
    } else if !is_ours(device) {
        Some(format!("lacks the alias {TUNNEL_ALIAS:?}"))
    } else if !device.is_up {
        Some("is down".into())
    } else {
        address_defect(local, device)
    })
}

async fn create(netlink: &Netlink, name: &str) -> Result<Device> {
    match netlink.add_link(LinkWireguard::new(name).build()).await {
        Err(error) if errno(&error) == Some(libc::EOPNOTSUPP) => anyhow::bail!(Code::WireGuardUnavailable.error(
            "this kernel has no WireGuard, so pod traffic cannot be encrypted",
            format!(
                "load the wireguard module, or boot a kernel that has it; or to send pod traffic in clear, {}",
                Setting::Encryption.fix("off")
            ),
        )),
        added => added.with_context(|| format!("cannot create {name}"))?,
    }
    let device = netlink.device(name).await?;
    device.with_context(|| format!("{name} vanished as it was created"))
}

/// `device` may be one that flannel left.
async fn set_up(cx: &Context, offer: Offer, device: &Device) -> Result<()> {
    let (local, underlay) = (cx.local()?, underlay_of(device));
    let (name, port) = (device_name(underlay), offer.ports.over(underlay));
    let held = settings(underlay).await?;
    if needs_key(cx, offer, &held) {
        // A newer key than this run's plan is for a later run.
        let key = (*cx.private_key.lock()).filter(|key| key.public_key() == offer.key);
        let key = key.context("the key was replaced meanwhile")?;
        unblock(move || wireguard::Device::named(name)?.replace_key(&key)).await?;
    }
    let is_taken = || {
        format!(
            "cannot listen on UDP port {port}; if something else does, choose a free PORT and {}",
            Setting::WireguardPort.fix("PORT")
        )
    };
    (unblock(move || wireguard::Device::named(name)?.set_port(port)).await)
        .with_context(is_taken)?;
    let link = LinkUnspec::new_with_index(device.index)
        .mtu(local.mtu)
        .alias(TUNNEL_ALIAS);
    (cx.netlink.change_link(link.up().build()).await).with_context(is_taken)?;
    set_addresses(&cx.netlink, local, device).await.map(drop)
}

impl Resource for WireGuardDevices {
    /// The underlay.
    type Key = Family;
    /// What is wrong with it.
    type Value = Option<String>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let transports = &cx.desired.transports;
        let local = (cx.desired.local.as_ref()).filter(|_| !transports.is_leaving_wireguard);
        let devices = local.map(|local| transports.wireguard_devices(local));
        Ok(devices.map(|all| {
            all.into_iter()
                .map(|(underlay, _)| (underlay, None))
                .collect()
        }))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let mut held = Rows::<Self>::new();
        for device in existing(&cx.netlink).await? {
            let underlay = underlay_of(&device);
            match cx
                .desired
                .transports
                .offer
                .filter(|_| wanted.contains_key(&underlay))
            {
                Some(offer) => held.extend([(underlay, defect(cx, offer, &device).await?)]),
                None => held.extend(is_ours(&device).then_some((underlay, None))),
            }
        }
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let devices = existing(&cx.netlink).await?;
        let find = |underlay| {
            devices
                .iter()
                .find(|device| underlay_of(device) == underlay)
        };
        // First, since one of them may hold a port that the other needs.
        for device in diff
            .remove
            .iter()
            .filter_map(|&(underlay, _)| find(underlay))
        {
            cx.netlink.delete_link(device).await?;
        }
        let Some(offer) = cx.desired.transports.offer else {
            return Ok(Vec::new());
        };
        if let Some(&(underlay, _)) = diff.write.first().filter(|(it, _)| held.contains_key(it))
            && needs_key(cx, offer, &settings(underlay).await?)
        {
            tokio::time::sleep(HEAD_START).await;
        }
        for &(underlay, _) in &diff.write {
            let device = match find(underlay) {
                Some(device) => device.clone(),
                None => create(&cx.netlink, device_name(underlay)).await?,
            };
            set_up(cx, offer, &device).await?;
            cx.is_snapshot_outdated.store(true, Ordering::Relaxed);
        }
        Ok(Vec::new())
    }

    fn describe(underlay: &Family, held: Option<&Self::Value>, _: Option<&Self::Value>) -> String {
        let defect = held.map_or("does not exist", |it| {
            it.as_deref().unwrap_or("is left over")
        });
        format!("{} {defect}", device_name(*underlay))
    }
}
