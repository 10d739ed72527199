//! A plan as the rows of the kernel's tables: the same peers, once for each path.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use overlay_common::address::Ipv4;
use overlay_common::tables;

use crate::model::mac::Mac;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::Subnet;

/// The kernel path, in flannel's shape: a subnet is routed via its first address, which resolves to
/// the node's tunnel MAC, which is forwarded to the node's address.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TunnelTables {
    pub routes: BTreeMap<Subnet, ()>,
    pub neighbours: BTreeMap<IpAddr, Mac>,
    pub forwarding: BTreeMap<Mac, IpAddr>,
}

impl TunnelTables {
    pub fn of(peers: &[Peer]) -> Self {
        let mut tables = Self::default();
        for peer in peers {
            tables.forwarding.insert(peer.vtep_mac, peer.endpoint);
            for &subnet in &peer.subnets {
                tables.neighbours.insert(subnet.first(), peer.vtep_mac);
                tables.routes.insert(subnet, ());
            }
        }
        tables
    }
}

/// The fast path.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct MapTables {
    pub peers: BTreeMap<Subnet, tables::Peer>,
    pub nodes: BTreeMap<Ipv4, u8>,
}

impl MapTables {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        let mut maps = Self::default();
        let mut add = |subnets: &[Subnet], endpoint, vtep_mac: Mac, kind| {
            let row = tables::Peer {
                endpoint: ipv4(endpoint),
                vtep_mac: vtep_mac.into(),
                mtu: local.mtu as u16,
                kind,
            };
            maps.peers.extend(subnets.iter().map(|&s| (s, row)));
            maps.nodes.insert(row.endpoint, 1);
        };
        let own = local.nic.address;
        add(&local.subnets, own, local.vtep_mac, tables::Peer::LOCAL);
        for peer in peers {
            add(
                &peer.subnets,
                peer.endpoint,
                peer.vtep_mac,
                tables::Peer::TUNNEL,
            );
        }
        maps
    }
}

pub fn settings(local: &Local, shrink_flags: u32, xdp_signature: Option<Mac>) -> tables::Settings {
    tables::Settings {
        endpoint: ipv4(local.nic.address),
        vni: local.vni.get(),
        port: local.port,
        vtep_mac: local.vtep_mac.into(),
        shrink_flags,
        xdp_signature: xdp_signature.map(Into::into).unwrap_or_default(),
        unused: 0,
    }
}

/// The key of an address in a `_v4` map. Compile admits no other family, and 0.0.0.0 matches no
/// node or pod.
pub fn ipv4(address: IpAddr) -> Ipv4 {
    match address {
        IpAddr::V4(address) => address.into(),
        IpAddr::V6(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}
