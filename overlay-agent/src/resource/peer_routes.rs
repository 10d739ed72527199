//! The kernel path's way to each other node: a route, a neighbour and a forwarding entry.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;

use super::tunnel_devices::{self, Indexes};
use super::{
    Context, Failures, Kind, Reaction, Resource, RowDiff, Rows, describe_row, ip_devices,
    ipip_device, masqueraded_flows, note, unused_addresses, wireguard_devices, wireguard_peers,
};
use crate::kernel::events::HostChange;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::desired::Input;
use crate::model::family::Family;
use crate::model::mac::Mac;
use crate::model::subnet::Subnet;
use crate::model::tables::{Exit, PeerRoute, TunnelTables};
use crate::model::transport::Remote;

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    needs: &[&tunnel_devices::KIND],
    // If one of these fails, routes that lead out in clear must still go.
    after: &[
        &unused_addresses::KIND,
        &wireguard_devices::KIND,
        &wireguard_peers::KIND,
        &ipip_device::KIND,
    ],
    finding: Some((
        Code::TunnelDrift,
        "the routes to other nodes do not match the cluster",
    )),
    ..Kind::named("routes and neighbours")
};

#[derive(Default)]
pub struct PeerRoutes {
    /// As last read.
    tunnels: Mutex<Indexes>,
}

/// In the order of adding. A family names the tunnel device over that underlay.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Forwarding(Family, Mac),
    Neighbour(Family, IpAddr),
    Route(Subnet),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Value {
    Endpoint(IpAddr),
    Mac(Mac),
    Route(Exit, PeerRoute),
}

pub fn rows(tables: &TunnelTables) -> Rows<PeerRoutes> {
    let forwarding = (tables.forwarding.iter()).map(|(&(family, mac), &endpoint)| {
        (Key::Forwarding(family, mac), Value::Endpoint(endpoint))
    });
    let neighbours = (tables.neighbours.iter())
        .map(|(&(family, address), &mac)| (Key::Neighbour(family, address), Value::Mac(mac)));
    let routes = (tables.routes.iter())
        .map(|(&subnet, &(exit, route))| (Key::Route(subnet), Value::Route(exit, route)));
    forwarding.chain(neighbours).chain(routes).collect()
}

impl Resource for PeerRoutes {
    type Key = Key;
    type Value = Value;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(self.rows_of(cx, &cx.desired.peers))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let (local, total) = (cx.desired.local.as_ref()?, cx.desired.peers.len());
        let devices = ip_devices::indexes(&cx.desired);
        Some(rows(&TunnelTables::of_shared(local, peers, total, devices)))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let local = cx.local()?;
        let tunnels = tunnel_devices::indexes(local);
        ensure!(
            tunnels.len() >= cx.desired.transports.vxlan_devices(local).len(),
            "the tunnel device is gone"
        );
        *self.tunnels.lock() = tunnels.clone();
        Ok(rows(&read_tables(&cx.netlink, &tunnels).await?))
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let tunnels = self.tunnels.lock().clone();
        let (moving, addresses) = (
            moving_subnets(diff, held),
            cx.local()?.tunnel_addresses.clone(),
        );
        let _hold = match moving.is_empty() {
            true => None,
            false => (unblock(move || masqueraded_flows::keep(moving, &addresses)).await)
                .inspect_err(|error| {
                    tracing::warn!("masqueraded connections to other nodes may be reset: {error:#}")
                })
                .ok(),
        };
        Ok(write_rows(&cx.netlink, &tunnels, diff, held).await)
    }

    fn react(&self, change: &HostChange, written: &Rows<Self>) -> Reaction {
        let exit = |index| exit_by(&self.tunnels.lock(), index);
        let judge = |key, value: Option<Value>| match written.get(&key) == value.as_ref() {
            true => Reaction::Expected,
            false => Reaction::ReadBack,
        };
        match *change {
            HostChange::Route {
                subnet,
                target: Target::Peer(index, route),
                exists,
            } => {
                let is_wanted =
                    written.get(&Key::Route(subnet)) == Some(&Value::Route(exit(index), route));
                // Another's route may change the way to a node, which is not for us to judge.
                if is_wanted == exists {
                    Reaction::Expected
                } else {
                    Reaction::Unrelated
                }
            }
            HostChange::Neighbour {
                index,
                address,
                mac,
            } => match exit(index) {
                Exit::Tunnel(family) => judge(Key::Neighbour(family, address), mac.map(Value::Mac)),
                Exit::Nic(_) => Reaction::Unrelated,
            },
            HostChange::Forwarding {
                index,
                mac,
                endpoint,
            } => match exit(index) {
                Exit::Tunnel(family) => {
                    judge(Key::Forwarding(family, mac), endpoint.map(Value::Endpoint))
                }
                Exit::Nic(_) => Reaction::Unrelated,
            },
            _ => Reaction::Unrelated,
        }
    }

    fn describe(key: &Key, held: Option<&Value>, wanted: Option<&Value>) -> String {
        let row = match key {
            Key::Forwarding(_, mac) => format!("forwarding entry {mac}"),
            Key::Neighbour(_, address) => format!("neighbour {address}"),
            Key::Route(subnet) => format!("the route to {subnet}"),
        };
        describe_row(row, held, wanted)
    }
}

/// Those whose route changes from one device to another.
fn moving_subnets(diff: &RowDiff<PeerRoutes>, held: &Rows<PeerRoutes>) -> Vec<Subnet> {
    let moving = diff
        .write
        .iter()
        .filter_map(|(key, value)| match (key, value, held.get(key)?) {
            (Key::Route(subnet), Value::Route(new, _), Value::Route(old, _)) if new != old => {
                Some(*subnet)
            }
            _ => None,
        });
    moving.collect()
}

pub async fn read_tables(netlink: &Netlink, indexes: &Indexes) -> Result<TunnelTables> {
    let mut tables = TunnelTables::default();
    let mut routes = netlink.marked_routes().await?;
    for (&family, &index) in indexes {
        routes.extend(netlink.routes_through(index).await?);
        let neighbours = netlink.permanent_neighbours(index).await?.into_iter();
        (tables.neighbours).extend(neighbours.map(|(address, mac)| ((family, address), mac)));
        let forwarding = netlink.forwarding_entries(index).await?.into_iter();
        (tables.forwarding).extend(forwarding.map(|(mac, endpoint)| ((family, mac), endpoint)));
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

pub async fn write_rows(
    netlink: &Netlink,
    indexes: &Indexes,
    diff: &RowDiff<PeerRoutes>,
    held: &Rows<PeerRoutes>,
) -> Failures<PeerRoutes> {
    let metric = |value: &Value| match value {
        Value::Route(_, route) => route.metric,
        _ => None,
    };
    let mut failures = Vec::new();
    for &(key, value) in &diff.write {
        let mut outcome = change(netlink, indexes, (key, value), true).await;
        // A route replaces only one with the same metric.
        if let (Ok(()), Some(&old)) = (
            &outcome,
            held.get(&key).filter(|old| metric(old) != metric(&value)),
        ) {
            outcome = change(netlink, indexes, (key, old), false).await;
        }
        note(&mut failures, &key, outcome);
    }
    for &row in diff.remove.iter().rev() {
        note(
            &mut failures,
            &row.0,
            change(netlink, indexes, row, false).await,
        );
    }
    failures
}

/// Adds a row, or deletes it.
async fn change(netlink: &Netlink, indexes: &Indexes, row: (Key, Value), adds: bool) -> Result<()> {
    let tunnel = |family| {
        indexes
            .get(&family)
            .copied()
            .context("the tunnel device is gone")
    };
    match row {
        (Key::Forwarding(family, mac), Value::Endpoint(endpoint)) => match adds {
            true => netlink.set_forwarding(tunnel(family)?, mac, endpoint).await,
            false => {
                netlink
                    .delete_forwarding(tunnel(family)?, mac, endpoint)
                    .await
            }
        },
        (Key::Neighbour(family, address), Value::Mac(mac)) => match adds {
            true => netlink.set_neighbour(tunnel(family)?, address, mac).await,
            false => netlink.delete_neighbour(tunnel(family)?, address).await,
        },
        (Key::Route(subnet), Value::Route(exit, route)) => {
            let target = match exit {
                Exit::Tunnel(family) => Target::Peer(tunnel(family)?, route),
                Exit::Nic(index) => Target::Peer(index, route),
            };
            match adds {
                true => netlink.add_route(subnet, target).await,
                false => netlink.delete_route(subnet, target).await,
            }
        }
        _ => unreachable!("`rows` gives each key a value of its kind"),
    }
}
