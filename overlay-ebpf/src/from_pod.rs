//! Decides the way of each packet that a pod sends.

use overlay_common::abi::MARK_REMAP_PORT;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Peer, Pod};
use overlay_common::wire::{
    ETHERTYPE_ARP, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, Ipv4Header, Tcp,
};

use crate::packet::{Bytes, Skb};
use crate::transport::Flow;
use crate::{Verdict, dials, encap, kernel, maps, route, stack_flows};

/// A packet whose source address is its sender's own.
struct Sent<'a> {
    skb: &'a Skb,
    bytes: Bytes,
    ip: &'a mut Ipv4Header,
    pod: &'a Pod,
    now: u64,
}

#[inline(always)]
pub fn handle(skb: &Skb) -> Result<Verdict, Outcome> {
    match skb.ethertype() {
        // The tag would end up on the outer frame, and let the pod choose the underlay's VLAN.
        _ if skb.has_vlan_tag() => return Err(Outcome::NotIp),
        ETHERTYPE_IPV4 => {}
        // Every pod solicits IPv6 routers as it starts, which is no fault. The host ignores it.
        ETHERTYPE_ARP | ETHERTYPE_IPV6 => return Err(Outcome::OtherProtocol),
        // Handing these on would let stacked VLAN tags carry a forged source past the check.
        _ => return Err(Outcome::NotIp),
    }
    let bytes = skb.headers(Ethernet::LEN + Ipv4Header::LEN + Tcp::LEN);
    let ip: &mut Ipv4Header = bytes.at(Ethernet::LEN).ok_or(Outcome::NotIp)?;
    let pod = maps::pod(ip.source)
        .filter(|pod| pod.ifindex == skb.ifindex())
        .ok_or(Outcome::SpoofedSource)?;
    let now = kernel::now();
    let sent = Sent {
        skb,
        bytes,
        ip,
        pod,
        now,
    };
    forward(sent).inspect_err(|&outcome| stack_flows::note_hand_off(skb, outcome))
}

#[inline(always)]
fn forward(sent: Sent) -> Result<Verdict, Outcome> {
    let destination = sent.ip.destination;
    let route = match route::cached(destination, sent.now) {
        Some(route) => route,
        None => {
            if let Some(neighbour) = maps::pod(destination) {
                return to_same_node(sent, neighbour);
            }
            match maps::peer(destination) {
                Some(peer) if peer.kind != Peer::LOCAL => {
                    route::start(destination, peer, sent.now).ok_or(Outcome::NotToPod)?
                }
                _ => return Err(to_host_stack(&sent)),
            }
        }
    };
    let flow = admit(&sent)?;
    if route.peer.kind != Peer::TUNNEL {
        return Err(Outcome::KernelPathPeer);
    }
    encap::send(sent.skb, &flow, route)
}

/// The checks that every pod-to-pod packet must pass to skip the host stack.
#[inline(always)]
fn admit(sent: &Sent) -> Result<Flow, Outcome> {
    let flow = Flow::of_plain_packet(sent.bytes, Ethernet::LEN, sent.ip)?;
    if stack_flows::contains(&flow) {
        return Err(Outcome::Translated);
    }
    if !dials::note_direct(sent.skb, &flow, sent.pod, sent.now) {
        return Err(Outcome::UntrackedDial);
    }
    stack_flows::check_pod(flow.source.address, sent.pod)?;
    if sent.ip.length() + Ethernet::LEN as u32 != sent.skb.length() {
        return Err(Outcome::Malformed);
    }
    if sent.ip.ttl <= 1 {
        return Err(Outcome::TtlExpired);
    }
    Ok(flow)
}

#[inline(always)]
fn to_same_node(sent: Sent, neighbour: &Pod) -> Result<Verdict, Outcome> {
    let flow = admit(&sent)?;
    stack_flows::check_pod(flow.destination.address, neighbour)?;
    *sent.bytes.at(0).ok_or(Outcome::Malformed)? =
        Ethernet::ipv4(neighbour.host_mac, neighbour.mac);
    sent.ip.decrement_ttl();
    Ok(Verdict {
        outcome: Outcome::Local,
        code: kernel::deliver(neighbour.ifindex),
    })
}

#[inline(always)]
fn to_host_stack(sent: &Sent) -> Outcome {
    if let Ok(flow) = Flow::of_plain_packet(sent.bytes, Ethernet::LEN, sent.ip)
        && dials::source_port_is_in_direct_use(sent.skb, &flow, sent.pod, sent.now)
    {
        sent.skb.set_mark(sent.skb.mark() | MARK_REMAP_PORT);
    }
    Outcome::NotToPod
}
