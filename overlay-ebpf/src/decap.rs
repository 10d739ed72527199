//! Checks tunnel packets, strips their headers and delivers them to pods. `Outer` is the family of
//! the underlay, and `A` that of the pods.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::ecn;
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::tables::Settings;
use overlay_common::wire::{
    ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, PROTOCOL_UDP, Tcp, Udp, Vxlan, overhead,
};

use crate::deliver::{self, Accepted};
use crate::maps::{self, Family};
use crate::packet::{Bytes, Skb, XdpBuffer};
use crate::route::{self, NotRemote};
use crate::services::replies;
use crate::shared::Shared;
use crate::{SHOT, Verdict, kernel, policy};

/// Where each header of a tunnel packet begins.
trait Offsets: Family {
    const UDP: usize = Ethernet::LEN + Self::Header::LEN;
    const VXLAN: usize = Self::UDP + Udp::LEN;
    const INNER_ETHERNET: usize = Self::VXLAN + Vxlan::LEN;
    const INNER_IP: usize = Self::INNER_ETHERNET + Ethernet::LEN;
}

impl<Outer: Family> Offsets for Outer {}

/// `None` if the packet is not a tunnel packet of ours.
#[inline(always)]
pub fn by_tc<Outer: Family>(
    skb: &mut Skb,
    settings: &Shared<Settings>,
) -> Option<Result<Verdict, Outcome>> {
    skb.pull(Outer::INNER_IP);
    let bytes = skb.bytes();
    recognise::<Outer>(bytes, settings)?;
    Some(match inner_is_v6::<Outer>(bytes) {
        Ok(false) => strip_skb::<Outer, Ipv4>(skb, settings),
        Ok(true) => strip_skb::<Outer, Ipv6>(skb, settings),
        Err(outcome) => Err(outcome),
    })
}

#[inline(always)]
fn strip_skb<Outer: Family, A: Family>(
    skb: &mut Skb,
    settings: &Shared<Settings>,
) -> Result<Verdict, Outcome> {
    skb.pull(Outer::INNER_IP + A::Header::LEN + Tcp::LEN);
    let bytes = skb.bytes();
    let accepted = inspect::<Outer, A>(bytes, skb.length(), settings)?;
    if !skb.strip_vxlan::<Outer, A>(settings.get().shrink_flags) {
        return Err(Outcome::CannotResize);
    }
    accepted.deliver::<A>(skb, Outcome::Decap)
}

/// XDP cannot deliver into a veth that has no NAPI, and would lose GRO if it did. So it strips the
/// headers, signs the frame with a source MAC, and leaves the last step to [`deliver_from_xdp`].
#[inline(always)]
pub fn by_xdp(buffer: &mut XdpBuffer) -> Option<Result<(), Outcome>> {
    let settings = maps::node_settings().filter(|settings| settings.get().uses_xdp())?;
    let ethernet: &Ethernet = buffer.bytes().at(0)?;
    match ethernet.ethertype {
        _ if ethernet.source.matches(&settings.get().xdp_signature) => {
            Some(Err(Outcome::UnknownNode))
        }
        ETHERTYPE_IPV4 => by_xdp_over::<Ipv4>(buffer, settings),
        ETHERTYPE_IPV6 => by_xdp_over::<Ipv6>(buffer, settings),
        _ => None,
    }
}

#[inline(always)]
fn by_xdp_over<Outer: Family>(
    buffer: &mut XdpBuffer,
    settings: &Shared<Settings>,
) -> Option<Result<(), Outcome>> {
    let bytes = buffer.bytes();
    recognise::<Outer>(bytes, settings)?;
    Some(match inner_is_v6::<Outer>(bytes) {
        Ok(false) => strip_buffer::<Outer, Ipv4>(buffer, settings),
        Ok(true) => strip_buffer::<Outer, Ipv6>(buffer, settings),
        Err(outcome) => Err(outcome),
    })
}

#[inline(always)]
fn strip_buffer<Outer: Family, A: Family>(
    buffer: &mut XdpBuffer,
    settings: &Shared<Settings>,
) -> Result<(), Outcome> {
    let bytes = buffer.bytes();
    let accepted = inspect::<Outer, A>(bytes, buffer.length(), settings)?;
    let arrived: &Ethernet = bytes.at(0).ok_or(Outcome::Malformed)?;
    let signed = Ethernet::carrying::<A>(settings.get().xdp_signature, arrived.destination);
    if !buffer.strip_vxlan::<Outer>() {
        return Err(Outcome::CannotResize);
    }
    accepted.forward::<A>(&mut buffer.bytes_mut(), signed)
}

#[inline(always)]
pub fn deliver_from_xdp<A: Family>(skb: &mut Skb, settings: &Shared<Settings>) -> Option<i32> {
    if !settings.get().uses_xdp() {
        return None;
    }
    skb.pull(Ethernet::LEN + A::Header::LEN);
    let mut bytes = skb.bytes_mut();
    let destination = bytes.at::<A::Header>(Ethernet::LEN)?.destination();
    let ethernet: &mut Ethernet = bytes.at(0)?;
    if !ethernet.source.matches(&settings.get().xdp_signature) {
        return None;
    }
    let pod = destination.pod()?;
    *ethernet = Ethernet::carrying::<A>(pod.get().host_mac, pod.get().mac);
    // The NIC judged the outer checksum, not the inner one.
    skb.reset_checksum_level();
    skb.pull(Ethernet::LEN + A::Header::LEN + Tcp::LEN);
    Some(
        match policy::lets_in::<A>(skb) && replies::undo_if_ours::<A>(skb) {
            true => kernel::deliver(pod.get().ifindex),
            false => SHOT,
        },
    )
}

/// Whether an IP frame is VXLAN for this node's address, port and VNI.
#[inline(always)]
fn recognise<Outer: Family>(bytes: Bytes, settings: &Shared<Settings>) -> Option<()> {
    let vxlan: &Vxlan = bytes.at(Outer::VXLAN)?;
    let udp: &Udp = bytes.at(Outer::UDP)?;
    let outer: &Outer::Header = bytes.at(Ethernet::LEN)?;
    let is_ours = outer.protocol() == PROTOCOL_UDP
        && udp.destination == settings.get().port.to_be()
        && outer.has_transport_next()
        && outer.destination().matches(&settings.get().endpoint_in())
        && vxlan.vni() == settings.get().vni;
    is_ours.then_some(())
}

/// What a node sent gets `outcome`. What anyone else sent is dropped.
#[inline(always)]
fn unless_unknown_node<Outer: Family>(bytes: Bytes, outcome: Outcome) -> Outcome {
    match bytes.at::<Outer::Header>(Ethernet::LEN) {
        Some(outer) if outer.source().is_node() => outcome,
        _ => Outcome::UnknownNode,
    }
}

#[inline(always)]
fn inner_is_v6<Outer: Family>(bytes: Bytes) -> Result<bool, Outcome> {
    let outer: &Outer::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    let ethertype = bytes
        .at::<Ethernet>(Outer::INNER_ETHERNET)
        .map(|inner| inner.ethertype);
    let outcome = match ethertype {
        // Fragments can overlap, so only the reassembled packet can be judged.
        _ if outer.is_fragment() => Outcome::OuterFragment,
        Some(ETHERTYPE_IPV4) => return Ok(false),
        Some(ETHERTYPE_IPV6) => return Ok(true),
        Some(_) => Outcome::OtherProtocol,
        None => Outcome::Malformed,
    };
    Err(unless_unknown_node::<Outer>(bytes, outcome))
}

/// Decides whether a recognised packet may take the fast path. It changes nothing in the packet.
#[inline(always)]
fn inspect<Outer: Family, A: Family>(
    bytes: Bytes,
    length: u32,
    settings: &Shared<Settings>,
) -> Result<Accepted, Outcome> {
    let outer: &Outer::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    let now = kernel::now();
    let inner = check_sender::<Outer, A>(bytes, outer, now)
        .map_err(|outcome| unless_unknown_node::<Outer>(bytes, outcome))?;
    let pod = inner.destination().pod().ok_or(Outcome::NotToPod)?;
    check_framing::<Outer>(bytes, length, inner.length(), settings)?;
    let reply = deliver::admit::<A>(bytes, Outer::INNER_IP, inner, pod, now)?;
    let tos = ecn::decapsulate(outer.tos(), inner.tos()).ok_or(Outcome::Congested)?;
    Ok(Accepted { pod, tos, reply })
}

/// The inner source must lie in a subnet of the node that the packet came from.
#[inline(always)]
fn check_sender<'packet, Outer: Family, A: Family>(
    bytes: Bytes<'packet>,
    outer: &Outer::Header,
    now: u64,
) -> Result<&'packet A::Header, Outcome> {
    let inner: &A::Header = bytes.at(Outer::INNER_IP).ok_or(Outcome::Malformed)?;
    match route::to(&inner.source(), now) {
        Ok(route) if route.peer().get().is_at(&outer.source()) => Ok(inner),
        Ok(_) | Err(NotRemote::InOwnSubnet) => Err(Outcome::WrongNode),
        Err(NotRemote::InNoSubnet) => Err(Outcome::NotFromPod),
    }
}

/// What the kernel's IP, UDP and VXLAN layers would check. Exact lengths also keep out datagrams
/// that plain UDP GRO merged, which stripping one header would corrupt.
#[inline(always)]
fn check_framing<Outer: Family>(
    bytes: Bytes,
    length: u32,
    inner_length: u32,
    settings: &Shared<Settings>,
) -> Result<(), Outcome> {
    let malformed = Outcome::Malformed;
    let ethernet: &Ethernet = bytes.at(Outer::INNER_ETHERNET).ok_or(malformed)?;
    let vxlan: &Vxlan = bytes.at(Outer::VXLAN).ok_or(malformed)?;
    let udp: &Udp = bytes.at(Outer::UDP).ok_or(malformed)?;
    let outer: &Outer::Header = bytes.at(Ethernet::LEN).ok_or(malformed)?;
    let is_sound = outer.length() + Ethernet::LEN as u32 == length
        && u32::from(u16::from_be(udp.length)) + Outer::UDP as u32 == length
        && inner_length + overhead::<Outer>() as u32 == outer.length()
        && *vxlan == Vxlan::new(settings.get().vni)
        && outer.checksum_is_valid();
    if !is_sound {
        return Err(malformed);
    }
    if !ethernet
        .destination
        .matches(settings.get().vtep_mac_in::<Outer>())
    {
        return Err(Outcome::WrongVtepMac);
    }
    Ok(())
}
