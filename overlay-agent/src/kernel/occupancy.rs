//! Whether something on this host has an address, by its routes and neighbours.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use rtnetlink::packet_route::neighbour::{NeighbourFlags, NeighbourMessage, NeighbourState};
use rtnetlink::packet_route::route::{RouteFlags, RouteType};

use super::neighbours;
use super::netlink::Netlink;
use super::routes::{route_query, underlay_route};
use crate::model::subnet::Subnet;

/// Where the host's routes lead for one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To the host itself, or to a device by a route for that address alone.
    Host,
    /// To the link of this device, which has a whole range.
    Link(u32),
    Gateway,
    Nowhere,
}

impl Netlink {
    pub(crate) async fn destination(&self, address: IpAddr) -> Destination {
        let mut query = route_query(address);
        query.header.flags = RouteFlags::FibMatch;
        let Some(answer) = self.look_up(query).await else {
            return Destination::Nowhere;
        };
        let route = underlay_route(&answer);
        let is_single = answer.header.destination_prefix_length == Subnet::single(address).prefix();
        match (answer.header.kind, &route.devices[..]) {
            (RouteType::Local, _) => Destination::Host,
            (_, [_]) if route.is_on_link && is_single => Destination::Host,
            (_, &[device]) if route.is_on_link => Destination::Link(device),
            (RouteType::Unicast, _) => Destination::Gateway,
            _ => Destination::Nowhere,
        }
    }

    /// Has the kernel ask for each address on its device, by ARP or neighbour discovery, and returns
    /// those that nobody answers for.
    pub(crate) async fn silent(
        &self,
        mut asked: Vec<(u32, IpAddr)>,
        patience: Duration,
    ) -> Result<Vec<IpAddr>> {
        self.forget_resolved(&mut asked).await?;
        for &(index, address) in &asked {
            let request = self.handle.neighbours().add(index, address).replace();
            let request = request.state(NeighbourState::None);
            let sent = request.flags(NeighbourFlags::Use).execute().await;
            sent.with_context(|| format!("cannot ask who has {address}"))?;
        }
        if !asked.is_empty() {
            tokio::time::sleep(patience).await;
            self.forget_resolved(&mut asked).await?;
        }
        Ok(asked.into_iter().map(|(_, address)| address).collect())
    }

    async fn forget_resolved(&self, asked: &mut Vec<(u32, IpAddr)>) -> Result<()> {
        let with_mac = |message: NeighbourMessage| {
            let (address, mac) = neighbours::entry(&message);
            future::ok(mac.and(address).map(|ip| (message.header.ifindex, ip)))
        };
        let entries = self.handle.neighbours().get().execute();
        let resolved = entries.try_filter_map(with_mac).try_collect().await;
        let resolved: BTreeSet<_> = resolved.context("cannot list neighbours")?;
        asked.retain(|entry| !resolved.contains(entry));
        Ok(())
    }
}
