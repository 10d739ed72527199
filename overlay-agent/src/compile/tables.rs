//! A plan as the rows of the kernel's tables: the same peers, once for each path.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use overlay_common::address::Ipv4;
use overlay_common::tables;

use crate::model::config::SubnetSource;
use crate::model::mac::Mac;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::Subnet;

/// The kernel path, in flannel's shape: a subnet is routed via its first address, which resolves to
/// the node's tunnel MAC, which is forwarded to the node's address.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TunnelTables {
    pub routes: BTreeMap<Subnet, PeerRoute>,
    pub neighbours: BTreeMap<IpAddr, Mac>,
    pub forwarding: BTreeMap<Mac, IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerRoute {
    pub via: IpAddr,
    /// Only where it is below the device's.
    pub mtu: Option<u32>,
}

impl TunnelTables {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        let mut tables = Self::default();
        for peer in peers {
            tables.forwarding.insert(peer.vtep_mac, peer.endpoint);
            for &subnet in &peer.subnets {
                let via = match local.subnet_source {
                    // The first address of a block may be lent to another node.
                    SubnetSource::Calico => peer.endpoint,
                    _ => subnet.first(),
                };
                let mtu = peer.mtu.filter(|&mtu| mtu < local.mtu);
                tables.neighbours.insert(via, peer.vtep_mac);
                tables.routes.insert(subnet, PeerRoute { via, mtu });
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
        let mut add = |subnets: &[Subnet], row: tables::Peer| {
            maps.peers
                .extend(subnets.iter().map(|&subnet| (subnet, row)));
            maps.nodes.insert(row.endpoint, 1);
        };
        add(
            &local.subnets,
            tables::Peer {
                endpoint: ipv4(local.nic.address),
                vtep_mac: local.tunnel.mac.into(),
                mtu: local.mtu as u16,
                kind: tables::Peer::LOCAL,
            },
        );
        for peer in peers {
            add(
                &peer.subnets,
                tables::Peer {
                    endpoint: ipv4(peer.endpoint),
                    vtep_mac: peer.vtep_mac.into(),
                    mtu: peer.mtu.unwrap_or(local.mtu).min(local.mtu) as u16,
                    kind: match peer.kernel_path {
                        true => tables::Peer::KERNEL,
                        false => tables::Peer::TUNNEL,
                    },
                },
            );
        }
        maps
    }
}

pub fn settings(local: &Local, shrink_flags: u32, xdp_signature: Option<Mac>) -> tables::Settings {
    tables::Settings {
        endpoint: ipv4(local.nic.address),
        vni: local.tunnel.vni.get(),
        port: local.tunnel.port,
        vtep_mac: local.tunnel.mac.into(),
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
