//! A plan as the rows of the kernel's tables: the same peers, once for each path.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use overlay_common::address::Address;
use overlay_common::tables;

use crate::model::config::SubnetSource;
use crate::model::family::Family;
use crate::model::mac::Mac;
use crate::model::plan::{End, Local, Peer};
use crate::model::subnet::{Subnet, number};
use crate::model::transport::{IpDevices, Remote, Transport};

/// The metric of an unreachable route. Any other route to the range wins, and it marks the route
/// as ours.
pub(crate) const LAST_RESORT: u32 = 4_294_908_472;

/// The kernel path, in flannel's shape: a subnet is routed via an address that resolves to the
/// node's tunnel MAC, which is forwarded to the node's address. A family in a key names the tunnel
/// device over that underlay.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TunnelTables {
    pub routes: BTreeMap<Subnet, (Exit, PeerRoute)>,
    pub neighbours: BTreeMap<(Family, IpAddr), Mac>,
    pub forwarding: BTreeMap<(Family, Mac), IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Tunnel(Family),
    /// Or any other device that needs no neighbour and forwarding entries.
    Nic(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerRoute {
    pub via: IpAddr,
    /// Only where it is below the device's.
    pub mtu: Option<u32>,
    /// `None` is the default, as on flannel.
    pub metric: Option<u32>,
}

/// A cluster with more is large: its routes are spread, and its Nodes' changes applied one by one.
pub const MANY_PEERS: usize = 500;

/// WireGuard ignores a route's gateway. With one for all, the kernel keeps one neighbour entry, and
/// not one for each remote pod.
const ANY_GATEWAY_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 0, 79));
const ANY_GATEWAY_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x79));

/// The kernel keeps IPv4 routes that differ only in their gateway on one list, which it walks to
/// add another. A metric puts a route on another list.
fn spread_metric(subnet: Subnet) -> u32 {
    1 + u32::from((number(subnet.first()) >> subnet.host_bits()) as u16)
}

impl TunnelTables {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        Self::of_some(local, peers, peers.len())
    }

    /// The rows of `peers`, which are some of a `total`.
    pub fn of_some(local: &Local, peers: &[Peer], total: usize) -> Self {
        Self::of_shared(
            local,
            &Remote::all_plain(peers),
            total,
            IpDevices::default(),
        )
    }

    /// A peer whose device is missing has no route, so that it keeps none of another kind.
    pub(crate) fn of_shared(
        local: &Local,
        peers: &[Arc<Remote>],
        total: usize,
        devices: IpDevices,
    ) -> Self {
        let (mut routes, mut neighbours, mut forwarding) = (Vec::new(), Vec::new(), Vec::new());
        for peer in peers {
            let ends = (peer.ends.iter()).filter(|_| peer.choice.tunnel == Transport::Vxlan);
            forwarding.extend(ends.map(|end| ((end.underlay(), end.mac), end.address)));
            for subnet in local.routed(peer) {
                let (family, end) = (subnet.family(), peer.end_for(subnet.family()));
                let mtu = end
                    .mtu
                    .map(|mtu| mtu.max(family.smallest_mtu()))
                    .filter(|&mtu| mtu < local.mtu);
                let (exit, via) = match peer.transport(family) {
                    Transport::Direct => (peer.link_for(family).map(Exit::Nic), end.address),
                    Transport::Ipip => (devices.ipip.map(Exit::Nic), end.address),
                    Transport::Wireguard => {
                        let device = devices.wireguard[end.underlay() as usize];
                        (
                            device.map(Exit::Nic),
                            family.pick(ANY_GATEWAY_V4, ANY_GATEWAY_V6),
                        )
                    }
                    Transport::Vxlan => {
                        let via = tunnel_gateway(local, subnet, end);
                        neighbours.push(((end.underlay(), via), end.mac));
                        (Some(Exit::Tunnel(end.underlay())), via)
                    }
                };
                let is_crowded =
                    family == Family::V4 && total > MANY_PEERS && via != ANY_GATEWAY_V4;
                let metric = is_crowded.then(|| spread_metric(subnet));
                routes.extend(exit.map(|exit| (subnet, (exit, PeerRoute { via, mtu, metric }))));
            }
        }
        // Building a map at once is several times faster than inserting.
        Self {
            routes: routes.into_iter().collect(),
            neighbours: neighbours.into_iter().collect(),
            forwarding: forwarding.into_iter().collect(),
        }
    }
}

fn tunnel_gateway(local: &Local, subnet: Subnet, end: &End) -> IpAddr {
    match (subnet.family(), local.subnet_source) {
        // The kernel refuses an IPv6 gateway that another route covers.
        (Family::V6, _) => end.mac.link_local(),
        // The first address of a block may be lent to another node.
        (Family::V4, SubnetSource::Calico) => end.address,
        (Family::V4, _) => subnet.first(),
    }
}

/// The fast path.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct MapTables {
    pub peers: BTreeMap<Subnet, tables::Peer>,
    pub nodes: BTreeMap<IpAddr, u8>,
}

impl MapTables {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        Self::of_shared(local, &Remote::all_plain(peers), IpDevices::default())
    }

    pub(crate) fn of_shared(local: &Local, peers: &[Arc<Remote>], devices: IpDevices) -> Self {
        let peers = peers.iter();
        let row = |end: &End, kind, link| tables::Peer {
            endpoint: or_zero(end.address),
            endpoint_v6: or_zero(end.address),
            vtep_mac: end.mac.into(),
            mtu: end.mtu.unwrap_or(local.mtu).min(local.mtu) as u16,
            kind,
            link,
        };
        let own_end = End::new(local.tunnel().nic.address, local.tunnel().mac);
        let own = local
            .subnets
            .iter()
            .map(|&subnet| (subnet, row(&own_end, tables::Peer::LOCAL, 0)));
        let others = peers.clone().flat_map(|peer| {
            local.routed(peer).map(|subnet| {
                let (family, end) = (subnet.family(), peer.end_for(subnet.family()));
                let (kind, link) = match peer.transport(family) {
                    Transport::Direct => (tables::Peer::DIRECT, peer.link_for(family)),
                    Transport::Wireguard => (
                        tables::Peer::KERNEL,
                        devices.wireguard[end.underlay() as usize],
                    ),
                    Transport::Vxlan if !end.kernel_path => (tables::Peer::TUNNEL, None),
                    Transport::Vxlan | Transport::Ipip => (tables::Peer::KERNEL, None),
                };
                (subnet, row(end, kind, link.unwrap_or(0)))
            })
        });
        let ends = peers.flat_map(|peer| &peer.ends).map(|end| end.address);
        let addresses = ends.chain(local.tunnels.iter().map(|tunnel| tunnel.nic.address));
        Self {
            peers: own.chain(others).collect(),
            nodes: addresses.map(|address| (address, 1)).collect(),
        }
    }
}

pub fn settings(local: &Local, shrink_flags: u32, xdp_signature: Option<Mac>) -> tables::Settings {
    let [v4, v6] = Family::ALL.map(|family| local.tunnel_over(family));
    tables::Settings {
        endpoint: v4
            .map(|tunnel| or_zero(tunnel.nic.address))
            .unwrap_or_default(),
        endpoint_v6: v6
            .map(|tunnel| or_zero(tunnel.nic.address))
            .unwrap_or_default(),
        vtep_mac: v4.map(|tunnel| tunnel.mac.into()).unwrap_or_default(),
        vtep_mac_v6: v6.map(|tunnel| tunnel.mac.into()).unwrap_or_default(),
        vni: local.vni.get(),
        port: local.port,
        shrink_flags,
        xdp_signature: xdp_signature.map(Into::into).unwrap_or_default(),
        direct_routing: local.direct_routing.into(),
        unused: 0,
    }
}

/// Zero for an address of the other family.
fn or_zero<A: Address>(address: IpAddr) -> A {
    A::from_ip(address).unwrap_or_default()
}
