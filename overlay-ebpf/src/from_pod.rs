//! Decides the path of each packet that a pod sends.

use overlay_common::address::{Ipv4, Ipv6, Mac};
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Pod, Route};
use overlay_common::wire::{ETHERTYPE_ARP, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, Tcp};

use crate::maps::Family;
use crate::packet::{Bytes, Skb};
use crate::shared::Shared;
use crate::transport::Flow;
use crate::{Verdict, dials, encap, kernel, marks, route, stack_flows};

/// A packet whose source address is its sender's own.
struct Sent<'a, A: Family> {
    skb: &'a Skb,
    bytes: Bytes<'a>,
    ip: &'a A::Header,
    pod: &'a Shared<Pod>,
    now: u64,
}

#[inline(always)]
pub fn handle(skb: &mut Skb) -> Result<Verdict, Outcome> {
    match skb.ethertype() {
        // The tag would end up on the outer frame, and let the pod choose the underlay's VLAN.
        _ if skb.has_vlan_tag() => Err(Outcome::NotIp),
        ETHERTYPE_IPV4 => handle_ip::<Ipv4>(skb),
        ETHERTYPE_IPV6 => handle_ip::<Ipv6>(skb),
        ETHERTYPE_ARP => {
            const SENDER_ADDRESS: usize = Ethernet::LEN + 14;
            if let Some(sender) = skb.copy_at::<Ipv4>(SENDER_ADDRESS) {
                learn_mac(skb, &sender);
            }
            Err(Outcome::OtherProtocol)
        }
        // Handing these on would let stacked VLAN tags carry a forged source past the check.
        _ => Err(Outcome::NotIp),
    }
}

/// A pod may change its MAC, or hand its address to a virtual machine behind a bridge.
#[inline(always)]
fn learn_mac(skb: &Skb, address: &impl Family) {
    const SOURCE_MAC: usize = 6;
    if let Some(pod) = address.pod()
        && pod.get().ifindex == skb.ifindex()
        && let Some(mac) = skb.copy_at::<Mac>(SOURCE_MAC)
    {
        pod.mac().set(mac);
    }
}

/// An administrator lets a pod send from other addresses by routing them to it. The kernel path has
/// the same rule.
#[inline(always)]
fn from_other_address<A: Family>(skb: &Skb, source: &A) -> Outcome {
    if is_link_local_or_unspecified(source) {
        Outcome::OtherProtocol
    } else if source.pod().is_none() && kernel::is_behind_sender(skb, source) {
        Outcome::NotFromPod
    } else {
        Outcome::SpoofedSource
    }
}

/// Neighbour discovery comes from such addresses, and the host forwards nothing that does.
#[inline(always)]
fn is_link_local_or_unspecified<A: Family>(source: &A) -> bool {
    A::IS_V6
        && (u32::from_be(source.words()[0]) >> 22 == 0xfe80 >> 6 || source.matches(&A::default()))
}

#[inline(always)]
fn handle_ip<A: Family>(skb: &mut Skb) -> Result<Verdict, Outcome> {
    skb.pull(Ethernet::LEN + A::Header::LEN + Tcp::LEN);
    let bytes = skb.bytes();
    let ip: &A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::NotIp)?;
    let source = ip.source();
    let Some(pod) = source
        .pod()
        .filter(|pod| pod.get().ifindex == skb.ifindex())
    else {
        return Err(from_other_address(skb, &source));
    };
    let now = kernel::now();
    let sent = Sent::<A> {
        skb,
        bytes,
        ip,
        pod,
        now,
    };
    let result = match find_destination(&sent) {
        Ok(Destination::Pod(pod)) => admit(&sent).and_then(|flow| to_same_node(skb, &flow, pod)),
        Ok(Destination::Node(route)) => {
            admit(&sent).and_then(|flow| encap::send(skb, &flow, route))
        }
        Err(outcome) => Err(outcome),
    };
    result.inspect_err(|&outcome| stack_flows::mark_hand_off(skb, outcome))
}

/// Where the fast path takes a packet.
enum Destination<A: 'static> {
    Pod(&'static Shared<Pod>),
    Node(&'static Shared<Route<A>>),
}

#[inline(always)]
fn find_destination<A: Family>(sent: &Sent<A>) -> Result<Destination<A>, Outcome> {
    let destination = sent.ip.destination();
    if let Some(route) = route::cached(&destination, sent.now) {
        return Ok(Destination::Node(route));
    }
    if let Some(neighbour) = destination.pod() {
        return Ok(Destination::Pod(neighbour));
    }
    let route = route::start(&destination, sent.now).map_err(|_| to_host_stack(sent))?;
    Ok(Destination::Node(route))
}

/// The checks that every pod-to-pod packet must pass to skip the host stack.
#[inline(always)]
fn admit<A: Family>(sent: &Sent<A>) -> Result<Flow<A>, Outcome> {
    let flow = Flow::of_plain_packet(sent.bytes, Ethernet::LEN, sent.ip)?;
    if stack_flows::contains(&flow) {
        return Err(Outcome::Translated);
    }
    if !dials::record_direct(sent.skb, &flow, sent.pod, sent.now) {
        return Err(Outcome::UntrackedDial);
    }
    stack_flows::check_pod(flow.source.address, sent.pod)?;
    if sent.ip.length() + Ethernet::LEN as u32 != sent.skb.length() {
        return Err(Outcome::Malformed);
    }
    if sent.ip.ttl() <= 1 {
        return Err(Outcome::TtlExpired);
    }
    Ok(flow)
}

#[inline(always)]
fn to_same_node<A: Family>(
    skb: &mut Skb,
    flow: &Flow<A>,
    neighbour: &Shared<Pod>,
) -> Result<Verdict, Outcome> {
    stack_flows::check_pod(flow.destination.address, neighbour)?;
    let (mut bytes, neighbour) = (skb.bytes_mut(), neighbour.get());
    let ip: &mut A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    ip.decrement_ttl();
    *bytes.at(0).ok_or(Outcome::Malformed)? =
        Ethernet::carrying::<A>(neighbour.host_mac, neighbour.mac);
    Ok(Verdict {
        outcome: Outcome::Local,
        code: kernel::deliver(neighbour.ifindex),
    })
}

#[inline(always)]
fn to_host_stack<A: Family>(sent: &Sent<A>) -> Outcome {
    // Where a pod solicits its gateway.
    const SOLICITED_NODES: u32 = 0xff02_0000;
    if A::IS_V6 && sent.ip.destination().words()[0] == SOLICITED_NODES.to_be() {
        learn_mac(sent.skb, &sent.ip.source());
    }
    if let Ok(flow) = Flow::<A>::of_plain_packet(sent.bytes, Ethernet::LEN, sent.ip)
        && dials::source_port_is_in_direct_use(sent.skb, &flow, sent.pod, sent.now)
    {
        sent.skb.set_mark(sent.skb.mark() | marks::remap_port());
    }
    Outcome::NotToPod
}
