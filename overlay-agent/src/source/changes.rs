//! Tells when the host's network changes.

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, future};
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::neighbour::NeighbourMessage;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

pub use crate::kernel::events::HostChange;
use crate::kernel::{links, neighbours, routes};
use crate::model::family::is_link_local;
use crate::model::lease::POD_DEVICE_PREFIX;

pub const ADDRESSES: [MulticastGroup; 2] = [MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
pub(crate) const RULES: [MulticastGroup; 2] = [MulticastGroup::Ipv4Rule, MulticastGroup::Ipv6Rule];
pub const EVERYTHING: [MulticastGroup; 9] = [
    MulticastGroup::Link,
    MulticastGroup::Ipv4Ifaddr,
    MulticastGroup::Ipv6Ifaddr,
    MulticastGroup::Ipv4Route,
    MulticastGroup::Ipv6Route,
    MulticastGroup::Ipv4Rule,
    MulticastGroup::Ipv6Rule,
    MulticastGroup::Neigh,
    MulticastGroup::Tc,
];

/// The stream ends if the connection fails, which callers must treat as an error.
pub fn subscribe(
    groups: &[MulticastGroup],
) -> Result<impl Stream<Item = HostChange> + Unpin + use<>> {
    let (connection, handle, messages) =
        rtnetlink::new_multicast_connection(groups).context("cannot listen to netlink")?;
    tokio::spawn(connection);
    Ok(messages.filter_map(move |(message, _)| {
        let _keeps_the_connection_open = &handle;
        future::ready(match message.payload {
            NetlinkPayload::InnerMessage(message) => change(message),
            _ => Some(HostChange::Device),
        })
    }))
}

fn change(message: Message) -> Option<HostChange> {
    let is_pod = |name: &str| name.starts_with(POD_DEVICE_PREFIX);
    let is_on_pod = |address: &AddressMessage| {
        // IPv6 addresses have no label. The only link-local one that matters is a pod's gateway.
        links::address(address).is_some_and(|address| is_link_local(address.ip()))
            || (address.attributes.iter())
                .any(|a| matches!(a, AddressAttribute::Label(name) if is_pod(name)))
    };
    Some(match message {
        Message::NewLink(link) | Message::DelLink(link) => {
            let mut attributes = link.attributes.iter();
            match attributes.any(|a| matches!(a, LinkAttribute::IfName(name) if is_pod(name))) {
                true => HostChange::PodDevice,
                false => HostChange::Device,
            }
        }
        Message::NewAddress(a) | Message::DelAddress(a) if is_on_pod(&a) => HostChange::PodDevice,
        Message::NewAddress(_) => HostChange::Device,
        Message::DelAddress(address) => HostChange::AddressRemoved(links::address(&address)?.ip()),
        Message::NewRoute(message) => route(&message, true)?,
        Message::DelRoute(message) => route(&message, false)?,
        Message::NewRule(_) | Message::DelRule(_) => HostChange::Routing,
        Message::NewNeighbour(message) => neighbour(&message, true)?,
        Message::DelNeighbour(message) => neighbour(&message, false)?,
        Message::DelTrafficFilter(_) | Message::DelQueueDiscipline(_) => HostChange::Filter,
        _ => return None,
    })
}

fn route(message: &RouteMessage, exists: bool) -> Option<HostChange> {
    // The local table only repeats the address events.
    const LOCAL_TABLE: u8 = RouteHeader::RT_TABLE_MAIN + 1;
    let is_link_local = message.attributes.iter().any(|attribute| {
        matches!(attribute, RouteAttribute::Destination(RouteAddress::Inet6(to)) if to.is_unicast_link_local())
    });
    (message.header.table != LOCAL_TABLE && !is_link_local).then(|| match routes::route(message) {
        Some((subnet, target)) => HostChange::Route {
            subnet,
            target,
            exists,
        },
        None => HostChange::Routing,
    })
}

fn neighbour(message: &NeighbourMessage, exists: bool) -> Option<HostChange> {
    let index = message.header.ifindex;
    let (address, mac) = neighbours::entry(message);
    let holds = exists && neighbours::is_permanent(message);
    Some(match message.header.family {
        AddressFamily::Bridge => HostChange::Forwarding {
            index,
            mac: mac?,
            endpoint: address.filter(|_| holds),
        },
        _ => HostChange::Neighbour {
            index,
            address: address?,
            mac: mac.filter(|_| holds),
        },
    })
}
