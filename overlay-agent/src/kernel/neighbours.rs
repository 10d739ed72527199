//! Neighbours, and a VXLAN device's forwarding entries.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::netlink::{Netlink, unless_gone};
use crate::model::mac::Mac;

impl Netlink {
    pub async fn permanent_neighbours(&self, index: u32) -> Result<BTreeMap<IpAddr, Mac>> {
        let mut entries = self.entries(AddressFamily::Inet, index).await?;
        entries.extend(self.entries(AddressFamily::Inet6, index).await?);
        Ok(entries.into_iter().collect())
    }

    /// What the host has learnt, by device and address.
    pub(crate) async fn known_neighbours(&self) -> Result<BTreeMap<(u32, IpAddr), Mac>> {
        let messages = self.handle.neighbours().get().execute();
        let known = messages.try_filter_map(|message| {
            let (address, mac) = entry(&message);
            future::ok(
                address
                    .map(|address| (message.header.ifindex, address))
                    .zip(mac),
            )
        });
        known.try_collect().await.context("cannot list neighbours")
    }

    pub async fn set_neighbour(&self, index: u32, address: IpAddr, mac: Mac) -> Result<()> {
        let request = self.handle.neighbours().add(index, address);
        let set = request.link_layer_address(&mac.0).replace().execute().await;
        set.with_context(|| format!("cannot set the neighbour {address}"))
    }

    /// An entry that is used at once, and that the kernel then checks and corrects.
    pub(crate) async fn suggest_neighbour(
        &self,
        index: u32,
        address: IpAddr,
        mac: Mac,
    ) -> Result<()> {
        let request = (self.handle.neighbours().add(index, address)).state(NeighbourState::Stale);
        let set = request.link_layer_address(&mac.0).replace().execute().await;
        set.with_context(|| format!("cannot set the neighbour {address}"))
    }

    pub async fn delete_neighbour(&self, index: u32, address: IpAddr) -> Result<()> {
        let mut request = self.handle.neighbours().add(index, address);
        let message = request.message_mut().clone();
        unless_gone(self.handle.neighbours().del(message).execute().await)
            .with_context(|| format!("cannot delete the neighbour {address}"))
    }

    /// Makes the host answer, or no longer answer, neighbour solicitations for `address` on a device.
    pub async fn set_proxy(&self, index: u32, address: IpAddr, answers: bool) -> Result<()> {
        let mut request = self
            .handle
            .neighbours()
            .add(index, address)
            .flags(NeighbourFlags::Proxy);
        let message = request.message_mut().clone();
        let set = match answers {
            true => request.replace().execute().await,
            false => unless_gone(self.handle.neighbours().del(message).execute().await),
        };
        set.with_context(|| format!("cannot change the proxy entry of {address}"))
    }

    pub async fn forwarding_entries(&self, index: u32) -> Result<BTreeMap<Mac, IpAddr>> {
        let entries = self.entries(AddressFamily::Bridge, index).await?;
        Ok(entries.into_iter().map(|(ip, mac)| (mac, ip)).collect())
    }

    pub async fn set_forwarding(&self, index: u32, mac: Mac, endpoint: IpAddr) -> Result<()> {
        let set = self
            .forwarding(index, mac, endpoint)
            .replace()
            .execute()
            .await;
        set.with_context(|| format!("cannot forward {mac} to {endpoint}"))
    }

    pub async fn delete_forwarding(&self, index: u32, mac: Mac, endpoint: IpAddr) -> Result<()> {
        let message = self.forwarding(index, mac, endpoint).message_mut().clone();
        unless_gone(self.handle.neighbours().del(message).execute().await)
            .with_context(|| format!("cannot delete the forwarding entry of {mac}"))
    }

    fn forwarding(&self, index: u32, mac: Mac, endpoint: IpAddr) -> rtnetlink::NeighbourAddRequest {
        let request = self.handle.neighbours().add_bridge(index, &mac.0);
        request.flags(NeighbourFlags::Own).destination(endpoint)
    }

    async fn entries(&self, family: AddressFamily, index: u32) -> Result<Vec<(IpAddr, Mac)>> {
        let request = self.handle.neighbours().get().set_address_family(family);
        let ours = |message: NeighbourMessage| {
            let is_ours = message.header.ifindex == index && is_permanent(&message);
            let (address, mac) = entry(&message);
            future::ok(address.zip(mac).filter(|_| is_ours))
        };
        let entries = request.execute().try_filter_map(ours).try_collect().await;
        entries.context("cannot list neighbours")
    }
}

pub fn is_permanent(message: &NeighbourMessage) -> bool {
    u16::from(message.header.state) & u16::from(NeighbourState::Permanent) != 0
}

pub fn entry(message: &NeighbourMessage) -> (Option<IpAddr>, Option<Mac>) {
    let (mut address, mut mac) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(destination) => {
                address = match destination {
                    NeighbourAddress::Inet(address) => Some((*address).into()),
                    NeighbourAddress::Inet6(address) => Some((*address).into()),
                    // A forwarding entry's family is "bridge", so its address comes unparsed.
                    NeighbourAddress::Other(bytes) => {
                        let v4 = <[u8; 4]>::try_from(bytes.as_slice()).map(IpAddr::from);
                        v4.or_else(|_| <[u8; 16]>::try_from(bytes.as_slice()).map(IpAddr::from))
                            .ok()
                    }
                    _ => None,
                }
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::from_slice(bytes),
            _ => {}
        }
    }
    (address, mac)
}
