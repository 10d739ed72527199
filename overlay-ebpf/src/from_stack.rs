//! Watches what leaves the host stack for a pod or the tunnel, to record translated flows.

use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};
use overlay_common::address::Ipv4;
use overlay_common::outcome::Outcome;
use overlay_common::tables::Peer;
use overlay_common::wire::{ETHERTYPE_IPV4, Ethernet, Ipv4Header, Tcp};

use crate::packet::Skb;
use crate::transport::Flow;
use crate::{dials, kernel, maps, route, stack_flows};

const LONGEST_IP_HEADER: usize = 60;

#[inline(always)]
pub fn handle(skb: &Skb) -> Result<(), Outcome> {
    let mark = skb.mark();
    // The tunnel packet would inherit the marks.
    skb.set_mark(mark & !(MARK_UNTRANSLATED | MARK_REMAP_PORT));
    if mark & MARK_UNTRANSLATED != 0 || skb.ethertype() != ETHERTYPE_IPV4 {
        return Ok(());
    }
    let Some(flow) = flow_of(skb) else {
        return Ok(());
    };
    let now = kernel::now();
    // Only flows that the fast path could otherwise take need a record.
    match maps::pod(flow.source.address) {
        Some(pod) => {
            if dials::would_reset_a_connection(skb, &flow, pod) && !stack_flows::contains(&flow) {
                return Err(Outcome::PortClash);
            }
        }
        None if is_remote_pod(flow.source.address, now) => {}
        None => return Ok(()),
    }
    stack_flows::record(&flow, now)
}

/// Unlike the fast path, this takes options and first fragments: the reply may have neither.
#[inline(always)]
fn flow_of(skb: &Skb) -> Option<Flow> {
    let ip: &Ipv4Header = skb
        .headers(Ethernet::LEN + Ipv4Header::LEN + Tcp::LEN)
        .at(Ethernet::LEN)?;
    if !ip.has_transport_header() {
        return None;
    }
    if ip.version_and_length == Ipv4Header::PLAIN {
        return Flow::read(skb.bytes(), Ethernet::LEN + Ipv4Header::LEN, ip).ok();
    }
    let bytes = skb.headers(Ethernet::LEN + LONGEST_IP_HEADER + Tcp::LEN);
    let ip: &Ipv4Header = bytes.at(Ethernet::LEN)?;
    Flow::read(bytes, Ethernet::LEN + ip.header_length(), ip).ok()
}

#[inline(always)]
fn is_remote_pod(address: Ipv4, now: u64) -> bool {
    route::cached(address, now).is_some()
        || maps::peer(address).is_some_and(|peer| peer.kind != Peer::LOCAL)
}
