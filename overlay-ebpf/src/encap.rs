//! Adds the tunnel headers and sends the packet out of the NIC.

use overlay_common::ecn;
use overlay_common::flows::outer_source_port;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Route, Settings};
use overlay_common::wire::{Ethernet, Ipv4Header, OVERHEAD_V4, PROTOCOL_UDP, Udp, Vxlan};

use crate::kernel::{self, NextHop};
use crate::packet::Skb;
use crate::transport::Flow;
use crate::{Verdict, maps};

const OUTER_TTL: u8 = 64;

#[inline(always)]
pub fn send(skb: &Skb, flow: &Flow, route: &mut Route) -> Result<Verdict, Outcome> {
    let settings = maps::node_settings().ok_or(Outcome::NoUnderlayRoute)?;
    let code = if route.ifindex != 0 {
        wrap(skb, flow, route, settings)?;
        kernel::transmit(route.ifindex)
    } else {
        // The first packet of each tick goes through the neighbour table, which keeps the kernel
        // checking that the MAC that the others use is alive.
        let spread = flow.destination.address.number() as u16;
        let next_hop = NextHop::find(skb, settings, route.peer.endpoint, spread)
            .ok_or(Outcome::NoUnderlayRoute)?;
        route.path_mtu = u16::MAX;
        if let Some(link) = next_hop.link() {
            (route.nic_mac, route.next_hop_mac, route.path_mtu) = link;
            route.ifindex = next_hop.ifindex();
        }
        wrap(skb, flow, route, settings)?;
        next_hop.transmit()
    };
    let outcome = Outcome::Encap;
    Ok(Verdict { outcome, code })
}

#[inline(always)]
fn wrap(skb: &Skb, flow: &Flow, route: &mut Route, settings: &Settings) -> Result<(), Outcome> {
    let inner_length = skb.length() - Ethernet::LEN as u32;
    let outer_length = inner_length + OVERHEAD_V4 as u32;
    let headers_length = Ipv4Header::LEN as u32 + flow.header_length;
    let (segment_length, segments) = match skb.gso_size() {
        0 => (inner_length, 1),
        size => (
            headers_length + size,
            inner_length.saturating_sub(headers_length).div_ceil(size),
        ),
    };
    if segment_length > route.peer.mtu.into()
        || segment_length + OVERHEAD_V4 as u32 > route.path_mtu.into()
        || outer_length > u16::MAX.into()
    {
        return Err(Outcome::TooBig);
    }
    if !skb.grow_for_vxlan() {
        return Err(Outcome::CannotResize);
    }

    let bytes = skb.bytes();
    let failed = Outcome::RewriteFailed;
    let inner: &mut Ipv4Header = bytes.at(Ethernet::LEN + OVERHEAD_V4).ok_or(failed)?;
    inner.decrement_ttl();
    *bytes.at(0).ok_or(failed)? = Ethernet::ipv4(route.nic_mac, route.next_hop_mac);
    let mut offset = Ethernet::LEN;
    *bytes.at(offset).ok_or(failed)? = Ipv4Header {
        version_and_length: Ipv4Header::PLAIN,
        tos: ecn::encapsulate(inner.tos),
        total_length: (outer_length as u16).to_be(),
        id: route.next_id.to_be(),
        // As on flannel, a narrow hop may fragment: that works even where ICMP is filtered.
        fragment: 0,
        ttl: OUTER_TTL,
        protocol: PROTOCOL_UDP,
        checksum: 0,
        source: settings.endpoint,
        destination: route.peer.endpoint,
    }
    .with_checksum();
    offset += Ipv4Header::LEN;
    *bytes.at(offset).ok_or(failed)? = Udp {
        source: outer_source_port(flow.source, flow.destination).to_be(),
        destination: settings.port.to_be(),
        length: (outer_length as u16)
            .wrapping_sub(Ipv4Header::LEN as u16)
            .to_be(),
        // Allowed over IPv4, and the only value that GSO leaves right for these packets.
        checksum: 0,
    };
    offset += Udp::LEN;
    *bytes.at(offset).ok_or(failed)? = Vxlan::new(settings.vni);
    offset += Vxlan::LEN;
    *bytes.at(offset).ok_or(failed)? = Ethernet::ipv4(settings.vtep_mac, route.peer.vtep_mac);
    route.next_id = route.next_id.wrapping_add(segments as u16);
    Ok(())
}
