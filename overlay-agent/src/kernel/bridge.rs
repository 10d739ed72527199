//! Finds the port of a bridge that leads to an address.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{NeighbourAttribute, NeighbourMessage};

use super::neighbours;
use super::netlink::Netlink;
use crate::model::mac::Mac;

const ROUND: Duration = Duration::from_millis(100);
/// Enough for the kernel to ask three times.
const ROUNDS: usize = 25;

impl Netlink {
    /// `device` itself if it is no bridge, and `None` if nothing on the bridge has the address.
    pub(crate) async fn port_to(&self, device: u32, address: IpAddr) -> Result<Option<u32>> {
        for round in 0..ROUNDS {
            let ports = self.ports_by_mac(device).await?;
            if ports.is_empty() {
                return Ok(Some(device));
            }
            let mac = self.known_neighbours().await?.remove(&(device, address));
            if let Some(&port) = mac.and_then(|mac| ports.get(&mac)) {
                return Ok(Some(port));
            }
            // A bridge forgets an idle pod, and the kernel asks at once only for an unknown address.
            if round == 0 {
                self.delete_neighbour(device, address).await?;
                self.silent(vec![(device, address)], Duration::ZERO).await?;
            }
            tokio::time::sleep(ROUND).await;
        }
        Ok(None)
    }

    async fn ports_by_mac(&self, bridge: u32) -> Result<BTreeMap<Mac, u32>> {
        let row = |message: NeighbourMessage| {
            let is_its = (message.attributes).contains(&NeighbourAttribute::Controller(bridge));
            let mac = neighbours::entry(&message).1.filter(|_| is_its);
            future::ok(mac.map(|mac| (mac, message.header.ifindex)))
        };
        let request = (self.handle.neighbours().get()).set_address_family(AddressFamily::Bridge);
        let rows = request.execute().try_filter_map(row).try_collect().await;
        rows.context("cannot list a bridge's forwarding entries")
    }
}
