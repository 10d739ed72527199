//! Sends a pod's packet to another node: in tunnel headers, through WireGuard, or as it is to a node
//! on the same link.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::ecn;
use overlay_common::flows::outer_source_port;
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Peer, Route, Settings};
use overlay_common::wire::{Ethernet, Udp, Vxlan, overhead};

use crate::kernel::{self, Neighbour, NextHop};
use crate::maps::Family;
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::Flow;
use crate::{Verdict, from_stack, maps};

#[inline(always)]
pub fn send<A: Family>(
    skb: &mut Skb,
    flow: &Flow<A>,
    route: &Shared<Route<A>>,
) -> Result<Verdict, Outcome> {
    if route.peer().get().kind == Peer::KERNEL {
        return encrypt(skb, flow, route);
    }
    let settings = maps::node_settings().ok_or(Outcome::NoUnderlayRoute)?;
    // The first packet of each tick goes through the neighbour table, which keeps the kernel
    // checking that the MAC that the others use is alive.
    let mut neighbour = match route.ifindex().get() {
        0 => find_next_hop(skb, route, settings).ok_or(Outcome::NoUnderlayRoute)?,
        _ => Neighbour::default(),
    };
    let outcome = if route.peer().get().kind == Peer::DIRECT {
        route_directly(skb, flow, route)?
    } else if route.peer().get().is_over_v6() {
        wrap::<Ipv6, A>(skb, flow, route, settings)?
    } else {
        wrap::<Ipv4, A>(skb, flow, route, settings)?
    };
    let code = match neighbour.ifindex {
        0 => kernel::transmit(route.ifindex().get()),
        _ => neighbour.transmit(),
    };
    Ok(Verdict { outcome, code })
}

/// WireGuard finds the peer by the destination, and drops a packet for which it has none.
#[inline(always)]
fn encrypt<A: Family>(
    skb: &mut Skb,
    flow: &Flow<A>,
    route: &Shared<Route<A>>,
) -> Result<Verdict, Outcome> {
    if route.peer().get().link == 0 {
        return Err(Outcome::KernelPathPeer);
    }
    // WireGuard checks no MTU. The peer's is checked here, and already allows for the path.
    route.path_mtu().set(u16::MAX);
    route_directly(skb, flow, route)?;
    Ok(Verdict {
        outcome: Outcome::Encap,
        code: kernel::transmit(route.peer().get().link),
    })
}

#[inline(always)]
fn find_next_hop<A: Family>(
    skb: &Skb,
    route: &Shared<Route<A>>,
    settings: &Shared<Settings>,
) -> Option<Neighbour> {
    let spread = route.remote_pod().get().number() as u16;
    let next_hop = NextHop::find(skb, &settings.get(), &route.peer().get(), spread)?;
    let neighbour = next_hop.neighbour();
    route.path_mtu().set(u16::MAX);
    if let Some((nic_mac, next_hop_mac, path_mtu)) = next_hop.link() {
        route.nic_mac().set(nic_mac);
        route.next_hop_mac().set(next_hop_mac);
        route.path_mtu().set(path_mtu);
        route.ifindex().set(neighbour.ifindex);
    }
    Some(neighbour)
}

/// Checks that each segment fits the path with `overhead` more bytes, and returns their number.
#[inline(always)]
fn segments<A: Family>(
    skb: &Skb,
    flow: &Flow<A>,
    route: &Shared<Route<A>>,
    overhead: usize,
) -> Result<u32, Outcome> {
    let length = skb.length() - Ethernet::LEN as u32;
    let headers_length = A::Header::LEN as u32 + u32::from(flow.header_length);
    let (segment_length, segments) = match skb.gso_size() {
        0 => (length, 1),
        size => (
            headers_length + size,
            length.saturating_sub(headers_length).div_ceil(size),
        ),
    };
    let fits = segment_length <= route.peer().get().mtu.into()
        && segment_length + overhead as u32 <= route.path_mtu().get().into()
        && length + overhead as u32 <= u16::MAX.into();
    fits.then_some(segments).ok_or(Outcome::TooBig)
}

#[inline(always)]
fn route_directly<A: Family>(
    skb: &mut Skb,
    flow: &Flow<A>,
    route: &Shared<Route<A>>,
) -> Result<Outcome, Outcome> {
    segments(skb, flow, route, 0)?;
    let mut bytes = skb.bytes_mut();
    let ip: &mut A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    ip.decrement_ttl();
    *bytes.at(0).ok_or(Outcome::Malformed)? =
        Ethernet::carrying::<A>(route.nic_mac().get(), route.next_hop_mac().get());
    skb.set_tc_index(from_stack::NOT_FROM_STACK);
    Ok(Outcome::DirectOut)
}

#[inline(always)]
fn wrap<Outer: Family, A: Family>(
    skb: &mut Skb,
    flow: &Flow<A>,
    route: &Shared<Route<A>>,
    settings: &Shared<Settings>,
) -> Result<Outcome, Outcome> {
    let segments = segments(skb, flow, route, overhead::<Outer>())?;
    if !skb.grow_for_vxlan::<Outer>() {
        return Err(Outcome::CannotResize);
    }

    let length = (skb.length() - Ethernet::LEN as u32) as u16;
    let mut bytes = skb.bytes_mut();
    let failed = Outcome::RewriteFailed;
    let inner: &mut A::Header = bytes
        .at(Ethernet::LEN + overhead::<Outer>())
        .ok_or(failed)?;
    inner.decrement_ttl();
    let tos = ecn::encapsulate(inner.tos());
    *bytes.at(0).ok_or(failed)? =
        Ethernet::carrying::<Outer>(route.nic_mac().get(), route.next_hop_mac().get());
    let mut offset = Ethernet::LEN;
    let ends = [
        settings.get().endpoint_in::<Outer>(),
        route.peer().get().endpoint_in(),
    ];
    *bytes.at(offset).ok_or(failed)? =
        Outer::Header::outer(ends, tos, length, route.next_id().get());
    offset += Outer::Header::LEN;
    *bytes.at(offset).ok_or(failed)? = Udp {
        source: outer_source_port(flow.source(), flow.destination()).to_be(),
        destination: settings.get().port.to_be(),
        length: length.wrapping_sub(Outer::Header::LEN as u16).to_be(),
        // The only value that GSO leaves right for these packets. Over IPv6 the receiver must
        // allow it (RFC 6935), and peers that do not are sent to by the kernel.
        checksum: 0,
    };
    offset += Udp::LEN;
    *bytes.at(offset).ok_or(failed)? = Vxlan::new(settings.get().vni);
    offset += Vxlan::LEN;
    *bytes.at(offset).ok_or(failed)? = Ethernet::carrying::<A>(
        *settings.get().vtep_mac_in::<Outer>(),
        route.peer().get().vtep_mac,
    );
    route
        .next_id()
        .set(route.next_id().get().wrapping_add(segments as u16));
    Ok(Outcome::Encap)
}
