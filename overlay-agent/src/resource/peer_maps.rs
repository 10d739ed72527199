//! The fast path's maps of the other nodes: which may send, and which owns each subnet.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use overlay_common::abi::{MAX_NODES, MAX_SUBNETS};
use overlay_common::tables::Peer;
use parking_lot::Mutex;

use super::settings_map::tables;
use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, describe_row, ip_devices, note, programs,
};
use crate::kernel::maps::{Tables, name_in};
use crate::model::code::Code;
use crate::model::desired::{Feature, Input};
use crate::model::family::Family;
use crate::model::subnet::Subnet;
use crate::model::tables::MapTables;
use crate::model::transport::{IpDevices, Remote};

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    after: &[&programs::KIND],
    protects: Some(Feature::Forwarding),
    finding: Some((Code::MapDrift, "the eBPF maps do not match the cluster")),
    ..Kind::named("eBPF maps")
};

#[derive(Default)]
pub struct PeerMaps {
    /// As last read. The rows do not wait for a WireGuard device: without one they name the kernel path.
    devices: Mutex<IpDevices>,
}

/// In the order of adding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Node(IpAddr),
    Subnet(Subnet),
}

pub fn rows(tables: &MapTables) -> Rows<PeerMaps> {
    let nodes = tables
        .nodes
        .keys()
        .map(|&address| (Key::Node(address), None));
    let subnets = (tables.peers.iter()).map(|(&subnet, &peer)| (Key::Subnet(subnet), Some(peer)));
    nodes.chain(subnets).collect()
}

pub fn read_peers(tables: &Tables) -> Result<MapTables> {
    Ok(MapTables {
        nodes: tables.nodes.rows()?,
        peers: tables.peers.rows()?,
    })
}

pub fn write_rows(tables: &mut Tables, diff: &RowDiff<PeerMaps>) -> Failures<PeerMaps> {
    let mut failures = Vec::new();
    for (key, peer) in &diff.write {
        let outcome = match (*key, *peer) {
            (Key::Node(address), _) => tables.nodes.insert(address, 1).with_context(|| {
                format!("cannot add {address} to the map of nodes, which holds at most {MAX_NODES}")
            }),
            (Key::Subnet(subnet), Some(peer)) => {
                tables.peers.insert(subnet, peer).with_context(|| {
                    format!(
                        "cannot add {subnet} to the map of peers, which holds at most {MAX_SUBNETS}"
                    )
                })
            }
            (Key::Subnet(_), None) => unreachable!("`rows` gives each subnet an owner"),
        };
        note(&mut failures, key, outcome);
    }
    for (key, _) in diff.remove.iter().rev() {
        let outcome = match *key {
            Key::Node(address) => tables.nodes.remove(address),
            Key::Subnet(subnet) => tables.peers.remove(subnet),
        };
        note(&mut failures, key, outcome.map_err(Into::into));
    }
    failures
}

impl Resource for PeerMaps {
    type Key = Key;
    /// A subnet's owner. A node's row has no value.
    type Value = Option<Peer>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        *self.devices.lock() = ip_devices::indexes(&cx.desired);
        Ok(self.rows_of(cx, &cx.desired.peers))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let local = cx.desired.with_programs().filter(|_| tables(cx).is_ok())?;
        Some(rows(&MapTables::of_shared(
            local,
            peers,
            *self.devices.lock(),
        )))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Ok(rows(&read_peers(&tables(cx)?)?))
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        Ok(write_rows(&mut tables(cx)?, diff))
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        self.devices.lock().wireguard != ip_devices::indexes(&cx.desired).wireguard
    }

    fn is_own_change(_: &Context, held: &Self::Value, wanted: &Self::Value) -> bool {
        (held.zip(*wanted)).is_some_and(|(held, wanted)| {
            held.kind == Peer::KERNEL
                && Peer {
                    link: wanted.link,
                    ..held
                } == wanted
        })
    }

    fn describe(key: &Key, held: Option<&Self::Value>, wanted: Option<&Self::Value>) -> String {
        let row = match *key {
            Key::Node(address) => format!("{address} in {}", name_in(Family::of(address), "nodes")),
            Key::Subnet(subnet) => format!("{subnet} in {}", name_in(subnet.family(), "peers")),
        };
        describe_row(row, held, wanted)
    }
}
