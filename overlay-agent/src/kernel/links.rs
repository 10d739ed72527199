//! Devices and their addresses.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

use super::netlink::{Netlink, errno, unless_gone};
use crate::model::host::{Device, VxlanSettings};
use crate::model::mac::Mac;

impl Netlink {
    /// Every device, with its addresses.
    pub async fn devices(&self) -> Result<Vec<Device>> {
        let links = self.handle.link().get().execute();
        let mut devices: BTreeMap<u32, Device> = links
            .map_ok(|link| (link.header.index, device(link)))
            .try_collect()
            .await
            .context("cannot list devices")?;
        for message in self.address_messages().await? {
            if let Some(device) = devices.get_mut(&message.header.index) {
                device.addresses.extend(address(&message));
            }
        }
        Ok(devices.into_values().collect())
    }

    /// Every device, without its addresses, and its group.
    pub(crate) async fn grouped_devices(&self) -> Result<Vec<(Device, u32)>> {
        let links = self.handle.link().get().execute();
        let listed = links
            .map_ok(|link| (group(&link), device(link)))
            .map_ok(|(group, it)| (it, group));
        listed.try_collect().await.context("cannot list devices")
    }

    pub(crate) async fn group_of(&self, name: &str) -> Option<u32> {
        let request = self.handle.link().get().match_name(name.to_owned());
        request.execute().try_next().await.ok()?.as_ref().map(group)
    }

    pub(crate) async fn set_group(&self, device: &Device, group: u32) -> Result<()> {
        let link = LinkUnspec::new_with_index(device.index).link_group(group);
        unless_gone(self.change_link(link.build()).await)
            .with_context(|| format!("cannot change the group of {}", device.name))
    }

    /// One device, without its addresses.
    pub async fn device(&self, name: &str) -> Result<Option<Device>> {
        let request = self.handle.link().get().match_name(name.to_owned());
        match request.execute().try_next().await {
            Err(error) if errno(&error) == Some(libc::ENODEV) => Ok(None),
            found => Ok(found
                .context(format!("cannot read device {name}"))?
                .map(device)),
        }
    }

    pub async fn add_link(&self, link: LinkMessage) -> Result<(), rtnetlink::Error> {
        self.handle.link().add(link).execute().await
    }

    /// Changes the attributes that `link` has, those of its kind too.
    pub async fn change_link(&self, link: LinkMessage) -> Result<(), rtnetlink::Error> {
        self.handle.link().change(link).execute().await
    }

    pub async fn delete_link(&self, device: &Device) -> Result<()> {
        unless_gone(self.handle.link().del(device.index).execute().await)
            .with_context(|| format!("cannot delete device {}", device.name))
    }

    /// Adds the address with no route to its prefix, and no wait for duplicates.
    pub async fn add_address(&self, index: u32, address: IpNetwork) -> Result<()> {
        let mut request = self
            .handle
            .address()
            .add(index, address.ip(), address.prefix())
            .replace();
        let attributes = &mut request.message_mut().attributes;
        attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
        let mut flags = AddressFlags::empty();
        flags.set(
            AddressFlags::Noprefixroute,
            address.is_ipv6() || address != address.ip().into(),
        );
        flags.set(AddressFlags::Nodad, address.is_ipv6());
        attributes.push(AddressAttribute::Flags(flags));
        let added = request.execute().await;
        added.with_context(|| format!("cannot add the address {address}"))
    }

    /// Adds an IPv4 address whose subnet is on the link as a last resort. The kernel brings that
    /// route back by itself after the link has been down.
    pub(crate) async fn add_address_on_link(&self, index: u32, address: IpNetwork) -> Result<()> {
        const METRIC: u32 = 1024;
        let mut request = (self.handle.address()).add(index, address.ip(), address.prefix());
        let attributes = &mut request.message_mut().attributes;
        attributes.retain(|found| {
            address.prefix() < 31 || !matches!(found, AddressAttribute::Broadcast(_))
        });
        attributes.push(AddressAttribute::RoutePriority(METRIC));
        let added = request.replace().execute().await;
        added.with_context(|| format!("cannot add the address {address}"))
    }

    pub async fn delete_address(&self, index: u32, unwanted: IpNetwork) -> Result<()> {
        for message in self.address_messages().await? {
            if message.header.index == index && address(&message) == Some(unwanted) {
                unless_gone(self.handle.address().del(message).execute().await)
                    .with_context(|| format!("cannot delete the address {unwanted}"))?;
            }
        }
        Ok(())
    }

    async fn address_messages(&self) -> Result<Vec<AddressMessage>> {
        let messages = self.handle.address().get().execute().try_collect().await;
        messages.context("cannot list addresses")
    }
}

pub fn address(message: &AddressMessage) -> Option<IpNetwork> {
    let (mut local, mut other) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(*address),
            // On a point-to-point link this is the far end; IPv6 has only this one.
            AddressAttribute::Address(address) => other = Some(*address),
            _ => {}
        }
    }
    IpNetwork::new(local.or(other)?, message.header.prefix_len).ok()
}

fn group(link: &LinkMessage) -> u32 {
    let group = link
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::Group(group) => Some(*group),
            _ => None,
        });
    group.unwrap_or(0)
}

fn device(link: LinkMessage) -> Device {
    let mut device = Device {
        index: link.header.index,
        is_up: link.header.flags.contains(LinkFlags::Up),
        has_carrier: link.header.flags.contains(LinkFlags::LowerUp),
        is_ethernet: link.header.link_layer_type == LinkLayerType::Ether,
        ..Device::default()
    };
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::IfAlias(alias) => device.alias = Some(alias),
            LinkAttribute::Mtu(mtu) => device.mtu = mtu,
            LinkAttribute::Address(bytes) => device.mac = Mac::from_slice(&bytes),
            LinkAttribute::LinkNetNsId(id) => device.peer_netns_id = id.try_into().ok(),
            LinkAttribute::LinkInfo(infos) => {
                device.vxlan = infos.iter().find_map(|info| match info {
                    LinkInfo::Data(InfoData::Vxlan(options)) => Some(vxlan(options)),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    device
}

fn vxlan(options: &[InfoVxlan]) -> VxlanSettings {
    let mut settings = VxlanSettings::default();
    for option in options {
        match *option {
            InfoVxlan::Id(vni) => settings.vni = vni,
            InfoVxlan::Port(port) => settings.port = port,
            InfoVxlan::Local(address) => settings.local = Some(address.into()),
            InfoVxlan::Local6(address) => settings.local = Some(address.into()),
            InfoVxlan::Link(index) => settings.lower = Some(index),
            InfoVxlan::UDPZeroCsumRX(allowed) => settings.takes_zero_checksums = allowed,
            InfoVxlan::Learning(learning) => settings.learning = learning,
            _ => {}
        }
    }
    settings
}
