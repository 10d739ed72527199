//! Watches what leaves the host stack for a pod or another node, to record translated flows.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::ip::{IpHeader, Ipv4Header, Ipv6Header};
use overlay_common::outcome::Outcome;
use overlay_common::wire::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, Tcp};

use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::transport::Flow;
use crate::{dials, kernel, marks, route, stack_flows};

/// The `tc_index` of a packet that the fast path itself sends out of the NIC.
pub const NOT_FROM_STACK: u32 = 0x6f76;

/// At a pod's veth or a VXLAN device.
#[inline(always)]
pub fn at_own_device(skb: &mut Skb) -> Result<(), Outcome> {
    let mark = skb.mark();
    // The tunnel packet would inherit the marks.
    skb.set_mark(mark & !(marks::untranslated() | marks::remap_port()));
    match skb.ethertype() {
        _ if mark & marks::untranslated() != 0 => Ok(()),
        ETHERTYPE_IPV4 => record::<Ipv4>(skb),
        ETHERTYPE_IPV6 => record::<Ipv6>(skb),
        _ => Ok(()),
    }
}

/// At the NIC, with direct routing. Most of what passes is not ours.
#[inline(always)]
pub fn at_nic(skb: &mut Skb) -> Result<(), Outcome> {
    if skb.tc_index() == NOT_FROM_STACK {
        skb.set_tc_index(0);
        return Ok(());
    }
    match skb.ethertype() {
        _ if skb.mark() & marks::untranslated() != 0 => Ok(()),
        ETHERTYPE_IPV4 if is_between_pods::<Ipv4>(skb) => record::<Ipv4>(skb),
        ETHERTYPE_IPV6 if is_between_pods::<Ipv6>(skb) => record::<Ipv6>(skb),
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

#[inline(always)]
fn record<A: Family>(skb: &mut Skb) -> Result<(), Outcome> {
    let Some((offset, protocol)) = find_transport::<A>(skb) else {
        return Ok(());
    };
    skb.pull(offset + Tcp::LEN);
    let bytes = skb.bytes();
    let Some(ip) = bytes.at::<A::Header>(Ethernet::LEN) else {
        return Ok(());
    };
    let Ok(flow) = Flow::<A>::read(bytes, offset, ip, protocol) else {
        return Ok(());
    };
    let now = kernel::now();
    // Only flows that the fast path could otherwise take need a record.
    match flow.source.address.pod() {
        Some(pod) => {
            if dials::would_reset_a_connection(skb, &flow, pod) && !stack_flows::contains(&flow) {
                return Err(Outcome::PortClash);
            }
        }
        None if route::to(&flow.source.address, now).is_ok() => {}
        None => return Ok(()),
    }
    stack_flows::record(&flow, now)
}

/// The offset and protocol of the transport header. Unlike the fast path, this takes options and
/// first fragments: the reply may have neither.
#[inline(always)]
fn find_transport<A: Family>(skb: &mut Skb) -> Option<(usize, u8)> {
    skb.pull(Ethernet::LEN + A::Header::LEN);
    let bytes = skb.bytes();
    match A::IS_V6 {
        true => after_extension_headers(skb, bytes.at::<A::Header>(Ethernet::LEN)?.protocol()),
        false => after_options(bytes.at(Ethernet::LEN)?),
    }
}

#[inline(always)]
fn after_options(ip: &Ipv4Header) -> Option<(usize, u8)> {
    (!ip.is_later_fragment()).then_some((Ethernet::LEN + ip.header_length(), ip.protocol))
}

#[inline(always)]
fn after_extension_headers(skb: &Skb, mut next: u8) -> Option<(usize, u8)> {
    /// One of each kind, and destination options twice (RFC 8200, section 4.1).
    const MOST: usize = 5;
    let mut offset = Ethernet::LEN + Ipv6Header::LEN;
    for _ in 0..MOST {
        let is_fragment = next == Ipv6Header::FRAGMENT;
        if !is_fragment && !Ipv6Header::is_option_header(next) {
            break;
        }
        let [following, eights, high, low] = skb.copy_at(offset)?;
        if is_fragment && u16::from_be_bytes([high, low]) >> 3 != 0 {
            return None;
        }
        offset += if is_fragment {
            8
        } else {
            (usize::from(eights) + 1) * 8
        };
        next = following;
    }
    Some((offset, next))
}
