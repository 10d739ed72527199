//! The agent's changes to Service flows, which race with packets.

use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::services::{ORDERS_PER_REQUEST, Order, Request, flag};

use super::flows;
use crate::maps::Family;
use crate::packet::Skb;

/// Returns a bit for each order that was carried out.
#[inline(always)]
pub fn serve(skb: &Skb) -> u32 {
    let Some(request) = skb.copy_at::<Request>(0) else {
        return 0;
    };
    let mut done = 0;
    for index in 0..ORDERS_PER_REQUEST {
        let is_done = match request.is_v6 {
            0 => carry_out::<Ipv4>(skb, &request, index),
            _ => carry_out::<Ipv6>(skb, &request, index),
        };
        // Otherwise the compiler keeps every result on the stack.
        done = core::hint::black_box(done | u32::from(is_done) << index);
    }
    done
}

#[inline(never)]
fn carry_out<A: Family>(skb: &Skb, request: &Request, index: usize) -> bool {
    let offset = size_of::<Request>() + index * size_of::<Order<A>>();
    let Some(order) = skb.copy_at::<Order<A>>(offset) else {
        return false;
    };
    let Some(entry) = A::nat_flow(&order.key) else {
        return false;
    };
    let (set, clear) = (u64::from(request.set), u64::from(request.clear));
    match set & flag::REMOVING {
        0 => flows::change_flags(entry, order.state, set, clear),
        _ => entry.seen().load() <= order.seen && flows::remove(&order.key, entry, order.state),
    }
}
