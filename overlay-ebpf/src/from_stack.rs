//! Watches what leaves the host stack for a pod or another node, to record the flows that netfilter
//! translates, and to undo our own translations.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::wire::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, Tcp};

use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::services::{self, irregular, requests};
use crate::transport::{Flow, Layout};
use crate::{dials, features, kernel, marks, policy, route, stack_flows};

/// The `tc_index` of a packet that the fast path itself sends out of the NIC or into WireGuard.
pub const NOT_FROM_STACK: u32 = 0x6f76;

/// At a pod's veth or a VXLAN device.
#[inline(always)]
pub fn at_own_device(skb: &mut Skb) -> Result<(), Outcome> {
    let is_untranslated = clear_marks(skb);
    match skb.ethertype() {
        ETHERTYPE_IPV4 => undo_or_record::<Ipv4>(skb, is_untranslated),
        ETHERTYPE_IPV6 => undo_or_record::<Ipv6>(skb, is_untranslated),
        _ => Ok(()),
    }
}

/// At a WireGuard or IPIP device, where a packet has no Ethernet header.
#[inline(always)]
pub fn at_ip_tunnel(skb: &mut Skb) -> Result<(), Outcome> {
    if is_from_fast_path(skb) || clear_marks(skb) {
        return Ok(());
    }
    match skb.ethertype() {
        ETHERTYPE_IPV4 if features::has_pods::<Ipv4>() => record::<Ipv4, 0>(skb),
        ETHERTYPE_IPV6 if features::has_pods::<Ipv6>() => record::<Ipv6, 0>(skb),
        _ => Ok(()),
    }
}

/// A tunnel packet would inherit them. True if netfilter is known to have left the packet alone.
#[inline(always)]
fn clear_marks(skb: &Skb) -> bool {
    let mark = skb.mark();
    skb.set_mark(mark & !(marks::untranslated() | marks::remap_port()));
    mark & marks::untranslated() != 0
}

/// It takes the sign off.
#[inline(always)]
fn is_from_fast_path(skb: &Skb) -> bool {
    let is_signed = skb.tc_index() == NOT_FROM_STACK;
    if is_signed {
        skb.set_tc_index(0);
    }
    is_signed
}

#[inline(always)]
fn undo_or_record<A: Family>(skb: &mut Skb, is_untranslated: bool) -> Result<(), Outcome> {
    if !features::has_pods::<A>() {
        return Ok(());
    }
    let may_be_ours = Flow::<A>::of_frame(skb.bytes())
        .is_none_or(|flow| services::port_is_used(flow.destination()));
    match may_be_ours && irregular::from_stack::<A>(skb, is_untranslated) || is_untranslated {
        true => Ok(()),
        false => record::<A, { Ethernet::LEN }>(skb),
    }
}

/// At the NIC, with direct routing. Most of what passes is not ours.
#[inline(always)]
pub fn at_nic(skb: &mut Skb) -> Result<(), Outcome> {
    if is_from_fast_path(skb) {
        return Ok(());
    }
    match skb.ethertype() {
        _ if skb.mark() & marks::untranslated() != 0 => Ok(()),
        ETHERTYPE_IPV4 if is_between_pods::<Ipv4>(skb) => record::<Ipv4, { Ethernet::LEN }>(skb),
        ETHERTYPE_IPV6 if is_between_pods::<Ipv6>(skb) => record::<Ipv6, { Ethernet::LEN }>(skb),
        _ => Ok(()),
    }
}

#[inline(always)]
fn is_between_pods<A: Family>(skb: &mut Skb) -> bool {
    skb.pull(Ethernet::LEN + A::Header::LEN);
    let bytes = skb.bytes();
    let (Some(ip), Some(settings)) = (bytes.at::<A::Header>(Ethernet::LEN), maps::node_settings())
    else {
        return false;
    };
    !ip.source().matches(&settings.get().endpoint_in())
        && ip.source().pod().is_some()
        && route::to(&ip.destination(), kernel::now()).is_ok()
}

/// The IP header is at `START`.
#[inline(never)]
fn record<A: Family, const START: usize>(skb: &mut Skb) -> Result<(), Outcome> {
    let Some((offset, protocol)) = find_transport::<A>(skb, START) else {
        return Ok(());
    };
    skb.pull(offset + Tcp::LEN);
    let bytes = skb.bytes();
    let Some(ip) = bytes.at::<A::Header>(START) else {
        return Ok(());
    };
    let Ok(flow) = Flow::<A>::read(bytes, offset, ip, protocol) else {
        return Ok(());
    };
    let now = kernel::now();
    // Only flows that the fast path could otherwise take need a record.
    if protocol == A::Header::ICMP
        && (policy::is_isolated(flow.tuple.source) || policy::is_isolated(flow.tuple.destination))
    {
        return Ok(());
    }
    match flow.tuple.source.pod() {
        Some(pod) => {
            let clashes = dials::would_reset_a_connection(skb, &flow, pod)
                || flow.opens_connection && requests::is_twin(&flow);
            if clashes && !stack_flows::contains(&flow) {
                return Err(Outcome::PortClash);
            }
        }
        None if route::to(&flow.tuple.source, now).is_ok() => {}
        None => return Ok(()),
    }
    stack_flows::record(&flow, now)
}

/// The offset and protocol of the transport header. Unlike the fast path, this takes options and
/// first fragments: the reply may have neither.
#[inline(always)]
fn find_transport<A: Family>(skb: &mut Skb, start: usize) -> Option<(usize, u8)> {
    let plain = start + A::Header::LEN;
    skb.pull(plain);
    let ip: &A::Header = skb.bytes().at(start)?;
    if ip.has_transport_next() {
        return Some((plain, ip.protocol()));
    }
    let mut layout = Layout::default();
    (layout.read::<A>(skb, start) && !layout.is_later_fragment)
        .then_some((layout.transport as usize, layout.protocol))
}
