//! Checks tunnel packets, strips their headers and delivers them to pods. `None` from a function
//! here means that the packet is not ours.

use overlay_common::ecn;
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Peer, Pod, Settings};
use overlay_common::wire::{
    ETHERTYPE_IPV4, Ethernet, Ipv4Header, OVERHEAD_V4, PROTOCOL_UDP, Tcp, Udp, Vxlan,
};

use crate::packet::{Bytes, Skb, XdpBuffer};
use crate::transport::Flow;
use crate::{Verdict, kernel, maps, route, stack_flows};

const OUTER_IP: usize = Ethernet::LEN;
const OUTER_UDP: usize = OUTER_IP + Ipv4Header::LEN;
const VXLAN: usize = OUTER_UDP + Udp::LEN;
const INNER_ETHERNET: usize = VXLAN + Vxlan::LEN;
const INNER_IP: usize = INNER_ETHERNET + Ethernet::LEN;

/// A packet that may go straight to a pod.
struct Accepted {
    pod: &'static Pod,
    /// The inner TOS byte, with the underlay's congestion mark.
    tos: u8,
}

#[inline(always)]
pub fn by_tc(skb: &Skb, settings: &Settings) -> Option<Result<Verdict, Outcome>> {
    recognise(skb.headers(INNER_ETHERNET), settings)?;
    Some(strip_skb(skb, settings).inspect_err(|&outcome| stack_flows::note_hand_off(skb, outcome)))
}

#[inline(always)]
fn strip_skb(skb: &Skb, settings: &Settings) -> Result<Verdict, Outcome> {
    let bytes = skb.headers(INNER_IP + Ipv4Header::LEN + Tcp::LEN);
    let accepted = inspect(bytes, skb.length(), settings)?;
    if !skb.strip_vxlan(settings.shrink_flags) {
        return Err(Outcome::CannotResize);
    }
    let ethernet = Ethernet::ipv4(accepted.pod.host_mac, accepted.pod.mac);
    forward(skb.bytes(), &accepted, ethernet)?;
    Ok(Verdict {
        outcome: Outcome::Decap,
        code: kernel::deliver(accepted.pod.ifindex),
    })
}

/// XDP cannot deliver into a veth that has no NAPI, and would lose GRO if it did. So it strips the
/// headers, signs the frame with a source MAC, and leaves the last step to [`deliver_from_xdp`].
#[inline(always)]
pub fn by_xdp(buffer: &XdpBuffer) -> Option<Result<(), Outcome>> {
    let settings = maps::node_settings().filter(|settings| settings.uses_xdp())?;
    let ethernet: &Ethernet = buffer.bytes().at(0)?;
    if ethernet.source.matches(&settings.xdp_signature) {
        return Some(Err(Outcome::UnknownNode));
    }
    if ethernet.ethertype != ETHERTYPE_IPV4 {
        return None;
    }
    recognise(buffer.bytes(), settings)?;
    let signed = Ethernet::ipv4(settings.xdp_signature, ethernet.destination);
    Some(strip_buffer(buffer, settings, signed))
}

#[inline(always)]
fn strip_buffer(buffer: &XdpBuffer, settings: &Settings, signed: Ethernet) -> Result<(), Outcome> {
    let accepted = inspect(buffer.bytes(), buffer.length(), settings)?;
    if !buffer.strip_vxlan() {
        return Err(Outcome::CannotResize);
    }
    forward(buffer.bytes(), &accepted, signed)
}

#[inline(always)]
pub fn deliver_from_xdp(skb: &Skb, settings: &Settings) -> Option<i32> {
    if !settings.uses_xdp() {
        return None;
    }
    let bytes = skb.headers(OUTER_UDP);
    let ip: &Ipv4Header = bytes.at(OUTER_IP)?;
    let ethernet: &mut Ethernet = bytes.at(0)?;
    if !ethernet.source.matches(&settings.xdp_signature) {
        return None;
    }
    let pod = maps::pod(ip.destination)?;
    *ethernet = Ethernet::ipv4(pod.host_mac, pod.mac);
    // The NIC judged the outer checksum, not the inner one.
    skb.distrust_checksum();
    Some(kernel::deliver(pod.ifindex))
}

/// Whether an IPv4 frame is VXLAN for this node's address, port and VNI.
#[inline(always)]
fn recognise(bytes: Bytes, settings: &Settings) -> Option<()> {
    let vxlan: &Vxlan = bytes.at(VXLAN)?;
    let udp: &Udp = bytes.at(OUTER_UDP)?;
    let outer: &Ipv4Header = bytes.at(OUTER_IP)?;
    let is_ours = outer.protocol == PROTOCOL_UDP
        && udp.destination == settings.port.to_be()
        && outer.version_and_length == Ipv4Header::PLAIN
        && outer.has_transport_header()
        && outer.destination.raw() == settings.endpoint.raw()
        && vxlan.vni() == settings.vni;
    is_ours.then_some(())
}

/// Decides whether a recognised packet may take the fast path. It changes nothing in the packet.
#[inline(always)]
fn inspect(bytes: Bytes, length: u32, settings: &Settings) -> Result<Accepted, Outcome> {
    let outer: &Ipv4Header = bytes.at(OUTER_IP).ok_or(Outcome::Malformed)?;
    let unless_stranger = |outcome| {
        if maps::is_node(outer.source) {
            outcome
        } else {
            Outcome::UnknownNode
        }
    };
    let inner = inner_header(bytes, outer).map_err(unless_stranger)?;
    check_sender(outer, inner).map_err(unless_stranger)?;
    let pod = maps::pod(inner.destination).ok_or(Outcome::NotToPod)?;
    check_framing(bytes, length, settings)?;
    let flow = Flow::of_plain_packet(bytes, INNER_IP, inner)?;
    if stack_flows::contains(&flow) {
        return Err(Outcome::Translated);
    }
    stack_flows::check_pod(inner.destination, pod)?;
    if inner.ttl <= 1 {
        return Err(Outcome::TtlExpired);
    }
    let tos = ecn::decapsulate(outer.tos, inner.tos).ok_or(Outcome::Congested)?;
    Ok(Accepted { pod, tos })
}

#[inline(always)]
fn inner_header(bytes: Bytes, outer: &Ipv4Header) -> Result<&'static Ipv4Header, Outcome> {
    // Fragments can overlap, so only the reassembled packet can be judged.
    if outer.is_fragment() {
        return Err(Outcome::OuterFragment);
    }
    let inner = bytes.at(INNER_IP).ok_or(Outcome::Malformed)?;
    let ethernet: &Ethernet = bytes.at(INNER_ETHERNET).ok_or(Outcome::Malformed)?;
    if ethernet.ethertype != ETHERTYPE_IPV4 {
        return Err(Outcome::OtherProtocol);
    }
    Ok(inner)
}

/// The inner source must lie in a subnet of the node that the packet came from.
#[inline(always)]
fn check_sender(outer: &Ipv4Header, inner: &Ipv4Header) -> Result<(), Outcome> {
    let now = kernel::now();
    let owner = match route::cached(inner.source, now) {
        Some(route) => route.peer.endpoint,
        None => {
            let peer = maps::peer(inner.source).ok_or(Outcome::NotFromPod)?;
            if peer.kind == Peer::LOCAL {
                return Err(Outcome::WrongNode);
            }
            route::start(inner.source, peer, now);
            peer.endpoint
        }
    };
    if owner.raw() == outer.source.raw() {
        Ok(())
    } else {
        Err(Outcome::WrongNode)
    }
}

/// What the kernel's IP, UDP and VXLAN layers would check. Exact lengths also keep out datagrams
/// that plain UDP GRO merged, which stripping one header would corrupt.
#[inline(always)]
fn check_framing(bytes: Bytes, length: u32, settings: &Settings) -> Result<(), Outcome> {
    let malformed = Outcome::Malformed;
    let inner: &Ipv4Header = bytes.at(INNER_IP).ok_or(malformed)?;
    let ethernet: &Ethernet = bytes.at(INNER_ETHERNET).ok_or(malformed)?;
    let vxlan: &Vxlan = bytes.at(VXLAN).ok_or(malformed)?;
    let udp: &Udp = bytes.at(OUTER_UDP).ok_or(malformed)?;
    let outer: &Ipv4Header = bytes.at(OUTER_IP).ok_or(malformed)?;
    let is_sound = outer.length() + OUTER_IP as u32 == length
        && u32::from(u16::from_be(udp.length)) + OUTER_UDP as u32 == length
        && inner.length() + OVERHEAD_V4 as u32 == outer.length()
        && *vxlan == Vxlan::new(settings.vni)
        && outer.checksum_is_valid();
    if !is_sound {
        return Err(malformed);
    }
    if !ethernet.destination.matches(&settings.vtep_mac) {
        return Err(Outcome::WrongVtepMac);
    }
    Ok(())
}

/// Makes the stripped packet look as if the host had routed it.
#[inline(always)]
fn forward(bytes: Bytes, accepted: &Accepted, ethernet: Ethernet) -> Result<(), Outcome> {
    let ip: &mut Ipv4Header = bytes.at(Ethernet::LEN).ok_or(Outcome::RewriteFailed)?;
    ip.decrement_ttl();
    ip.set_tos(accepted.tos);
    *bytes.at(0).ok_or(Outcome::RewriteFailed)? = ethernet;
    Ok(())
}
