//! Routes of the main table, neighbours, and a VXLAN device's forwarding entries.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};

use super::netlink::{Netlink, unless_gone};
use crate::model::mac::Mac;
use crate::model::subnet::Subnet;

/// The metric of [`Target::Unreachable`]. Any other route to the range wins, and it marks the route
/// as ours.
const LAST_RESORT: u32 = 4_294_908_472;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Device(u32),
    /// A gateway that is taken to be on the device's link, whatever its address.
    Gateway(u32, IpAddr),
    Unreachable,
}

impl Netlink {
    pub async fn add_route(&self, destination: Subnet, target: Target) -> Result<()> {
        let request = self.handle.route().add(route_message(destination, target)?);
        let added = request.replace().execute().await;
        added.with_context(|| format!("cannot add the route to {destination}"))
    }

    pub async fn delete_route(&self, destination: Subnet, target: Target) -> Result<()> {
        let mut message = route_message(destination, target)?;
        // Whoever added it: flannel leaves its routes behind.
        message.header.protocol = RouteProtocol::Unspec;
        unless_gone(self.handle.route().del(message).execute().await)
            .with_context(|| format!("cannot delete the route to {destination}"))
    }

    pub async fn routes_through(&self, index: u32) -> Result<Vec<(Subnet, Target)>> {
        let mut filter = route_filter();
        filter.attributes.push(RouteAttribute::Oif(index));
        self.routes(filter).await
    }

    pub async fn unreachable_routes(&self) -> Result<Vec<(Subnet, Target)>> {
        let mut filter = route_filter();
        filter.header.kind = RouteType::Unreachable;
        self.routes(filter).await
    }

    async fn routes(&self, filter: RouteMessage) -> Result<Vec<(Subnet, Target)>> {
        let messages = self.handle.route().get(filter).execute();
        let routes = messages.try_filter_map(|message| future::ok(route(&message)));
        routes.try_collect().await.context("cannot list routes")
    }

    /// The device and source address that the host would use to reach `address`.
    pub async fn way_to(&self, address: IpAddr) -> Option<(u32, IpAddr)> {
        let mut query = RouteMessage::default();
        query.header.address_family = family(address);
        query.header.destination_prefix_length = Subnet::single(address).prefix();
        query.attributes = vec![RouteAttribute::Destination(address.into())];
        let answer = self.handle.route().get(query).execute().try_next().await;
        let (mut index, mut source) = (None, None);
        for attribute in answer.ok()??.attributes {
            match attribute {
                RouteAttribute::Oif(found) => index = Some(found),
                RouteAttribute::PrefSource(found) => source = ip(&found),
                _ => {}
            }
        }
        index.zip(source)
    }

    pub async fn permanent_neighbours(&self, index: u32) -> Result<BTreeMap<IpAddr, Mac>> {
        let entries = self.entries(AddressFamily::Inet, index).await?;
        Ok(entries.into_iter().collect())
    }

    pub async fn set_neighbour(&self, index: u32, address: IpAddr, mac: Mac) -> Result<()> {
        let request = self.handle.neighbours().add(index, address);
        let set = request.link_layer_address(&mac.0).replace().execute().await;
        set.with_context(|| format!("cannot set the neighbour {address}"))
    }

    pub async fn delete_neighbour(&self, index: u32, address: IpAddr) -> Result<()> {
        let mut request = self.handle.neighbours().add(index, address);
        let message = request.message_mut().clone();
        unless_gone(self.handle.neighbours().del(message).execute().await)
            .with_context(|| format!("cannot delete the neighbour {address}"))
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
            let is_ours = message.header.ifindex == index
                && u16::from(message.header.state) & u16::from(NeighbourState::Permanent) != 0;
            future::ok(entry(&message).filter(|_| is_ours))
        };
        let entries = request.execute().try_filter_map(ours).try_collect().await;
        entries.context("cannot list neighbours")
    }
}

fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn route_filter() -> RouteMessage {
    let mut filter = RouteMessage::default();
    filter.header.address_family = AddressFamily::Inet;
    filter.header.table = RouteHeader::RT_TABLE_MAIN;
    filter
}

fn route_message(destination: Subnet, target: Target) -> Result<RouteMessage> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(destination.first(), destination.prefix())?
        // What flannel uses, so that it can replace and delete these after a rollback.
        .protocol(RouteProtocol::Boot);
    let route = match target {
        Target::Device(index) => route.output_interface(index).scope(RouteScope::Link),
        Target::Gateway(index, via) => route.output_interface(index).gateway(via)?.onlink(),
        Target::Unreachable => route.kind(RouteType::Unreachable).priority(LAST_RESORT),
    };
    Ok(route.build())
}

/// `None` for a kind of route that overlay never adds.
fn route(message: &RouteMessage) -> Option<(Subnet, Target)> {
    let mut first = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    let (mut index, mut gateway, mut metric) = (None, None, 0);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => first = ip(address)?,
            RouteAttribute::Gateway(address) => gateway = ip(address),
            RouteAttribute::Oif(found) => index = Some(*found),
            RouteAttribute::Priority(found) => metric = *found,
            _ => {}
        }
    }
    let target = match (message.header.kind, metric, gateway) {
        (RouteType::Unreachable, LAST_RESORT, _) => Target::Unreachable,
        (RouteType::Unicast, 0, Some(via)) => Target::Gateway(index?, via),
        (RouteType::Unicast, 0, None) => Target::Device(index?),
        _ => return None,
    };
    let prefix = message.header.destination_prefix_length;
    Some((Subnet::around(first, prefix)?, target))
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn entry(message: &NeighbourMessage) -> Option<(IpAddr, Mac)> {
    let (mut address, mut mac) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(destination) => {
                address = match destination {
                    NeighbourAddress::Inet(address) => Some((*address).into()),
                    NeighbourAddress::Inet6(address) => Some((*address).into()),
                    // A forwarding entry's family is "bridge", so its address comes unparsed.
                    NeighbourAddress::Other(bytes) => {
                        <[u8; 4]>::try_from(bytes.as_slice()).ok().map(IpAddr::from)
                    }
                    _ => None,
                }
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::from_slice(bytes),
            _ => {}
        }
    }
    address.zip(mac)
}
