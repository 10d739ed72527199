//! Routes of the main table.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric,
    RouteProtocol, RouteScope, RouteType,
};

use super::netlink::{Netlink, errno, unless_gone};
use crate::model::family::Family;
use crate::model::host::UnderlayRoute;
use crate::model::steering::TunnelPacket;
use crate::model::subnet::Subnet;
pub(crate) use crate::model::tables::LAST_RESORT;
use crate::model::tables::PeerRoute;

/// Marks a peer's route that is not in flannel's shape.
pub(super) const OUR_PROTOCOL: RouteProtocol = RouteProtocol::Other(79);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Device(u32),
    /// A gateway that is taken to be on the device's link, whatever its address.
    Gateway(u32, IpAddr),
    /// The same for a peer's subnet. A route of any other kind on the tunnel is the operator's.
    Peer(u32, PeerRoute),
    Unreachable,
}

impl Netlink {
    pub async fn add_route(&self, destination: Subnet, target: Target) -> Result<()> {
        let request = self.handle.route().add(route_message(destination, target)?);
        let added = request.replace().execute().await;
        added.with_context(|| format!("cannot add the route to {destination}"))
    }

    /// False if there is a route to that range already.
    pub(crate) async fn add_new_route(&self, destination: Subnet, target: Target) -> Result<bool> {
        let request = self.handle.route().add(route_message(destination, target)?);
        match request.execute().await {
            Err(error) if errno(&error) == Some(libc::EEXIST) => Ok(false),
            added => (added.map(|()| true))
                .with_context(|| format!("cannot add the route to {destination}")),
        }
    }

    pub(crate) async fn has_default_route(&self, wanted: Family) -> Result<bool> {
        let mut filter = route_filter();
        filter.header.address_family = family(wanted.unspecified());
        let routes: Vec<_> = self
            .handle
            .route()
            .get(filter)
            .execute()
            .try_collect()
            .await?;
        Ok((routes.iter()).any(|route| route.header.destination_prefix_length == 0))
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

    /// The routes that no other program would have added, on any device.
    pub async fn marked_routes(&self) -> Result<Vec<(Subnet, Target)>> {
        let mut filter = route_filter();
        filter.header.protocol = OUR_PROTOCOL;
        self.routes(filter).await
    }

    pub async fn unreachable_routes(&self) -> Result<Vec<(Subnet, Target)>> {
        let mut filter = route_filter();
        filter.header.kind = RouteType::Unreachable;
        self.routes(filter).await
    }

    async fn routes(&self, mut filter: RouteMessage) -> Result<Vec<(Subnet, Target)>> {
        let mut routes = Vec::new();
        for wanted in Family::ALL {
            filter.header.address_family = family(wanted.unspecified());
            let messages = self.handle.route().get(filter.clone()).execute();
            // A kernel without IPv6 answers with every other family.
            let is_wanted = |(subnet, _): &(Subnet, Target)| subnet.family() == wanted;
            let found =
                messages.try_filter_map(|message| future::ok(route(&message).filter(is_wanted)));
            routes.extend(
                found
                    .try_collect::<Vec<_>>()
                    .await
                    .context("cannot list routes")?,
            );
        }
        Ok(routes)
    }

    pub(super) async fn look_up(&self, query: RouteMessage) -> Option<RouteMessage> {
        let mut answers = self.handle.route().get(query).execute();
        answers.try_next().await.ok()?
    }

    /// The device and source address that the host would use to reach `address`.
    pub async fn way_to(&self, address: IpAddr) -> Option<(u32, IpAddr)> {
        let answer = self.look_up(route_query(address)).await;
        let (mut index, mut source) = (None, None);
        for attribute in answer?.attributes {
            match attribute {
                RouteAttribute::Oif(found) => index = Some(found),
                RouteAttribute::PrefSource(found) => source = ip(&found),
                _ => {}
            }
        }
        index.zip(source)
    }

    pub async fn is_local(&self, address: IpAddr) -> bool {
        let answer = self.look_up(route_query(address)).await;
        answer.is_some_and(|route| route.header.kind == RouteType::Local)
    }

    /// Whether that mark makes a packet leave by another way, or by none.
    pub(crate) async fn is_rerouted(&self, packet: TunnelPacket, mark: u32) -> bool {
        use RouteAttribute::{Dport, Encap, Gateway, IpProto, Mark, MultiPath, Oif, Via};
        let way = async |mark| {
            let mut query = whole_route_query(packet.source, packet.destination);
            let udp = IpProto(libc::IPPROTO_UDP as u8);
            query
                .attributes
                .extend([udp, Dport(packet.port), Mark(mark)]);
            let mut route = self.look_up(query).await?;
            route.attributes.retain(|found| {
                matches!(
                    found,
                    Oif(_) | Gateway(_) | Via(_) | MultiPath(_) | Encap(_)
                )
            });
            Some((route.header.kind, route.attributes))
        };
        way(mark).await != way(0).await
    }

    /// The whole route that the host's packets from `source` to `address` match.
    pub async fn way_between(&self, source: IpAddr, address: IpAddr) -> Option<UnderlayRoute> {
        let query = whole_route_query(source, address);
        Some(underlay_route(&self.look_up(query).await?))
    }
}

pub(super) fn underlay_route(answer: &RouteMessage) -> UnderlayRoute {
    let devices = answer
        .attributes
        .iter()
        .flat_map(|attribute| match attribute {
            RouteAttribute::Oif(index) => vec![*index],
            RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
            _ => Vec::new(),
        });
    let is_hop = |attribute: &RouteAttribute| {
        matches!(
            attribute,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) | RouteAttribute::MultiPath(_)
        )
    };
    UnderlayRoute {
        is_on_link: answer.header.kind == RouteType::Unicast
            && !answer.attributes.iter().any(is_hop),
        devices: devices.collect(),
        mtu: route_mtu(answer),
    }
}

pub(super) fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn route_filter() -> RouteMessage {
    let mut filter = RouteMessage::default();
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
        Target::Peer(index, PeerRoute { via, metric, .. }) => {
            let route = route.output_interface(index).gateway(via)?.onlink();
            match metric {
                None if via == destination.first() => route,
                None => route.protocol(OUR_PROTOCOL),
                Some(metric) => route.protocol(OUR_PROTOCOL).priority(metric),
            }
        }
        Target::Unreachable => route.kind(RouteType::Unreachable).priority(LAST_RESORT),
    };
    let mut message = route.build();
    if let Target::Peer(_, PeerRoute { mtu: Some(mtu), .. }) = target {
        message
            .attributes
            .push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
    }
    Ok(message)
}

/// `None` for a kind of route that overlay never adds.
pub fn route(message: &RouteMessage) -> Option<(Subnet, Target)> {
    let family = match message.header.address_family {
        AddressFamily::Inet => Family::V4,
        AddressFamily::Inet6 => Family::V6,
        _ => return None,
    };
    let mut first = family.unspecified();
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
    if message.header.table != RouteHeader::RT_TABLE_MAIN {
        return None;
    }
    let metric = Some(metric).filter(|&metric| metric != family.pick(0, 1024));
    let is_marked = message.header.protocol == OUR_PROTOCOL;
    let target = match (message.header.kind, gateway) {
        (RouteType::Unreachable, _) if metric == Some(LAST_RESORT) => Target::Unreachable,
        _ if metric.is_some() && !is_marked => return None,
        (RouteType::Unicast, Some(via)) if via == first || is_marked => {
            let mtu = route_mtu(message);
            Target::Peer(index?, PeerRoute { via, mtu, metric })
        }
        (RouteType::Unicast, Some(via)) => Target::Gateway(index?, via),
        (RouteType::Unicast, None) => Target::Device(index?),
        _ => return None,
    };
    let prefix = message.header.destination_prefix_length;
    Some((Subnet::around(first, prefix)?, target))
}

fn route_mtu(message: &RouteMessage) -> Option<u32> {
    message
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RouteAttribute::Metrics(metrics) => metrics.iter().find_map(|metric| match metric {
                RouteMetric::Mtu(mtu) => Some(*mtu),
                _ => None,
            }),
            _ => None,
        })
}

pub(super) fn route_query(address: IpAddr) -> RouteMessage {
    let mut query = RouteMessage::default();
    query.header.address_family = family(address);
    query.header.destination_prefix_length = Subnet::single(address).prefix();
    query.attributes = vec![RouteAttribute::Destination(address.into())];
    query
}

fn whole_route_query(source: IpAddr, address: IpAddr) -> RouteMessage {
    let mut query = route_query(address);
    query.header.flags = RouteFlags::FibMatch;
    query.header.source_prefix_length = Subnet::single(source).prefix();
    query.attributes.push(RouteAttribute::Source(source.into()));
    query
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}
