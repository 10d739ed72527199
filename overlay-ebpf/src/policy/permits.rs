//! Judges a flow once, and remembers who opened it so that its replies pass. Nothing is evicted, and
//! no denial is remembered.

use overlay_common::flows::Dial;
use overlay_common::policy::{
    EGRESS, FLOWS_PER_POD, GrantKey, INGRESS, Permit, PortKey, is_paused,
};
use overlay_common::services::{Tuple, widen};
use overlay_common::wire::PROTOCOL_TCP;

use super::has_ports;
use crate::kernel::{self, Connection};
use crate::maps::Family;
use crate::maps::policy as maps;
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::{Flow, RST};

/// Which end of a packet the isolated pod is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Sender,
    Receiver,
    /// The packet has come too far to be handed to the host stack.
    AdmittedReceiver,
}

impl Side {
    /// Turns a packet's flow into the key of its permit, or back. The stack has no room for both.
    #[inline(always)]
    pub fn turn<A: Family>(self, flow: &mut Flow<A>) {
        if self != Self::Sender {
            swap_ends(&mut flow.tuple);
        }
    }

    /// Of a flow that the packet would open.
    #[inline(always)]
    fn direction(self) -> u32 {
        if self == Self::Sender {
            EGRESS
        } else {
            INGRESS
        }
    }
}

#[inline(never)]
fn swap_ends<A: Family>(tuple: &mut Tuple<A>) {
    *tuple = tuple.reversed();
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ruling {
    Allowed,
    Denied,
    NoRoom,
    /// Only nftables can tell.
    ForTheRules,
}

/// The flow has been turned.
#[inline(always)]
pub fn judge<A: Family>(skb: &Skb, flow: &Flow<A>, side: Side) -> Ruling {
    let (key, generation) = (&flow.tuple, maps::generation());
    if !flow.opens_connection
        && let Some(permit) = A::permit(key)
        && let allowed_by = permit.generation().load()
        && (allowed_by == generation || is_paused(generation) && allowed_by != Permit::REVOKED)
    {
        note(permit, flow, side);
        return Ruling::Allowed;
    }
    judge_anew(skb, flow, side, generation)
}

#[inline(always)]
pub fn is_permitted<A: Family>(key: &Tuple<A>) -> bool {
    A::permit(key).is_some_and(|permit| permit.generation().load() != Permit::REVOKED)
}

#[inline(always)]
fn note<A: Family>(permit: &Shared<Permit>, flow: &Flow<A>, side: Side) {
    let now = kernel::now();
    if permit.seen().load() != now {
        permit.seen().set(now);
    }
    if permit.is_answered().get() == 0 && u32::from(permit.get().direction) != side.direction() {
        permit.is_answered().set(1);
    }
    if flow.closes != 0 {
        let end = usize::from(side != Side::Sender);
        permit.close(end);
        if flow.closes & RST != 0 {
            permit.close(1 - end);
        }
    }
}

#[inline(never)]
fn judge_anew<A: Family>(skb: &Skb, flow: &Flow<A>, side: Side, generation: u64) -> Ruling {
    let key = &flow.tuple;
    let Some(pod) = maps::isolated_pod(key.source).map(Shared::get) else {
        return Ruling::Allowed;
    };
    if !has_ports(flow) || is_paused(generation) && side != Side::AdmittedReceiver {
        return Ruling::ForTheRules;
    }
    let is_mid_connection = flow.protocol() == PROTOCOL_TCP && !flow.opens_connection;
    let (held, mut direction) = (A::permit(key), side.direction());
    let own = held.filter(|held| !flow.opens_connection && held.get().ifindex == pod.ifindex);
    if let Some(own) = own {
        let opened = own.get().direction.into();
        if pod.isolated & opened == 0 || tables_allow(key, opened) {
            own.generation().set(generation);
            note(own, flow, side);
            return Ruling::Allowed;
        }
        own.generation().set(Permit::REVOKED);
        // A datagram may begin a flow the other way.
        if is_mid_connection || opened == direction {
            return Ruling::Denied;
        }
    } else if is_mid_connection {
        direction = match is_translated(key) {
            true => EGRESS,
            false => direction_of_connection(skb, key, direction),
        };
    }
    if pod.isolated & direction != 0 && !tables_allow(key, direction) {
        return Ruling::Denied;
    }
    let permit = Permit {
        generation,
        seen: kernel::now(),
        ifindex: pod.ifindex,
        direction: direction as u8,
        is_answered: is_mid_connection.into(),
        is_closed_by: [u8::from(flow.closes & RST != 0); 2],
    };
    match held {
        Some(held) => held.set(permit),
        None if add(key, &permit) => {}
        None => return Ruling::NoRoom,
    }
    Ruling::Allowed
}

#[inline(never)]
fn tables_allow<A: Family>(key: &Tuple<A>, direction: u32) -> bool {
    let (pod, class) = (widen(key.source), maps::class(&key.destination));
    let port = match direction {
        EGRESS => key.destination_port,
        _ => key.source_port,
    };
    let list = maps::grant(GrantKey {
        pod,
        direction,
        class,
    });
    list.is_some_and(|list| {
        maps::has_port(PortKey {
            list,
            protocol: key.protocol as u16,
            port: port.to_be_bytes(),
        })
    })
}

/// Who opened a connection that is older than its pod's isolation. The packet's flags prove nothing,
/// so the pod's own sockets must tell. If they do not, it is `otherwise`.
#[inline(never)]
fn direction_of_connection<A: Family>(skb: &Skb, key: &Tuple<A>, otherwise: u32) -> u32 {
    let Some(pod) = key.source.pod() else {
        return otherwise;
    };
    let mut dial = Dial {
        pod: key.source,
        remote: key.destination,
        pod_port: key.source_port,
        remote_port: key.destination_port,
        netns_id: pod.get().netns_id,
    };
    if kernel::connection(skb, &dial) != Connection::Open {
        return otherwise;
    }
    dial.remote_port = 0;
    if kernel::has_listener(skb, &dial) {
        INGRESS
    } else {
        EGRESS
    }
}

/// The pod's socket has the Service's address, and so would not be found.
#[inline(never)]
fn is_translated<A: Family>(key: &Tuple<A>) -> bool {
    A::nat_reply(&key.reversed()).is_some()
}

#[inline(never)]
fn add<A: Family>(key: &Tuple<A>, permit: &Permit) -> bool {
    let recent = A::recent_flow(kernel::random());
    if let Some(recent) = recent {
        remove_if_over(&recent.get(), permit.seen);
    }
    let Some(usage) = maps::usage(key.source) else {
        return false;
    };
    if usage.load() as i64 >= FLOWS_PER_POD as i64 || !A::insert_permit(key, permit) {
        return false;
    }
    usage.add(1);
    if let Some(recent) = recent {
        recent.set(*key);
    }
    true
}

/// Each new flow looks at one recent flow, so that short ones leave no entries while the agent is down.
#[inline(always)]
fn remove_if_over<A: Family>(key: &Tuple<A>, now: u64) {
    const LAST_ACK: u64 = 20_000_000;
    const QUIET: u64 = 30_000_000_000;
    let is_over = A::permit(key).map(Shared::get).is_some_and(|permit| {
        let may_rest = key.protocol == PROTOCOL_TCP.into() && permit.is_answered != 0;
        match permit.is_closed() {
            true => now > permit.seen + LAST_ACK,
            false => !may_rest && now > permit.seen + QUIET,
        }
    });
    if is_over
        && A::remove_permit(key)
        && let Some(usage) = maps::usage(key.source)
    {
        usage.add(-1);
    }
}
