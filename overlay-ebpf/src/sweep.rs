//! The writes of the agent's sweep that race with packets.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::flows::FlowKey;
use overlay_common::sweep::{BATCH, Request};

use crate::maps::{self, Family};
use crate::packet::Skb;
use crate::stack_flows;

/// `None` if the request makes no sense.
#[inline(always)]
pub fn serve(skb: &Skb) -> Option<()> {
    let request: Request = skb.copy_at(0)?;
    match request.verb {
        Request::REMOVE_V4 => remove_all::<Ipv4>(skb, request.time),
        Request::REMOVE_V6 => remove_all::<Ipv6>(skb, request.time),
        Request::SPILL => maps::spill_in_slot(request.slot)?.raise(request.time),
        _ => return None,
    }
    Some(())
}

#[inline(always)]
fn remove_all<A: Family>(skb: &Skb, cutoff: u64) {
    for index in 0..BATCH {
        let offset = size_of::<Request>() + index * size_of::<FlowKey<A>>();
        let Some(key) = skb.copy_at::<FlowKey<A>>(offset) else {
            return;
        };
        stack_flows::remove_if_before(&key, cutoff);
    }
}
