//! The entries of Service flows. None is evicted: a flow goes when the agent says so, or when a new
//! connection takes its ports.

use overlay_common::address::Address;
use overlay_common::flows::Socket;
use overlay_common::services::{Reply, Translation, Tuple, flag};

use crate::maps::{self, Family, Insertion};
use crate::shared::Shared;

pub type Entry = Shared<Translation>;

/// False means that no translated flow has this port of a pod. It spares other traffic the lookups.
#[inline(always)]
pub fn port_is_used(pod: Socket<impl Address>) -> bool {
    maps::nat_port_users(pod).is_some_and(|users| users.load() != 0)
}

/// Both the pod's own port and the one on the wire lead to the flow.
#[inline(always)]
fn count_ports<A: Family>(reply_key: &Tuple<A>, pod_port: u16, change: i64) {
    let on_wire = reply_key.to();
    let own = Socket {
        port: pod_port,
        ..on_wire
    };
    if let Some(users) = maps::nat_port_users(on_wire) {
        users.add(change);
    }
    if pod_port != on_wire.port
        && let Some(users) = maps::nat_port_users(own)
    {
        users.add(change);
    }
}

/// Claims a flow's addresses and ports on the wire.
#[inline(always)]
pub fn add_reply<A: Family>(key: &Tuple<A>, reply: &Reply) -> Insertion {
    let insertion = A::insert_nat_reply(key, reply);
    if insertion == Insertion::Done {
        count_ports(key, reply.pod_port, 1);
    }
    insertion
}

#[inline(always)]
pub fn remove_reply<A: Family>(key: &Tuple<A>, flow: &Translation) {
    let reply_key = flow.on_wire(key).reversed();
    if A::remove_nat_reply(&reply_key) {
        count_ports(&reply_key, key.source_port, -1);
    }
}

/// False if the entry is no longer that of the flow whose state was `known`.
#[inline(never)]
pub fn change_flags(entry: &Entry, known: u64, set: u64, clear: u64) -> bool {
    // The verifier wants a bound. Each try that is lost is lost to another change of flags.
    const TRIES: usize = 4;
    let mut seen = known;
    for _ in 0..TRIES {
        if (seen ^ known) & !flag::ALL != 0 || seen & flag::REMOVING != 0 {
            return false;
        }
        match entry.state().compare_and_swap(seen, seen & !clear | set) {
            found if found == seen => return true,
            found => seen = found,
        }
    }
    false
}

/// Removes a flow if its state is still `known`.
#[inline(never)]
pub fn remove<A: Family>(key: &Tuple<A>, entry: &Entry, known: u64) -> bool {
    let claimed = known | flag::REMOVING;
    if known == claimed || entry.state().compare_and_swap(known, claimed) != known {
        return false;
    }
    if known & flag::KUBE_PROXY == 0 {
        remove_reply(key, &entry.get());
    }
    let is_removed = A::remove_nat_flow(key);
    if !is_removed {
        // The bucket's lock was busy. The agent removes such an entry once conntrack lacks it.
        entry.state().set(known & !flag::ALL | flag::KUBE_PROXY);
    }
    is_removed
}

/// Removes the flow that a reply belongs to, if it has closed and left nothing in conntrack.
#[inline(never)]
pub fn remove_if_closed<A: Family>(reply_key: &Tuple<A>) -> bool {
    let Some(reply) = A::nat_reply(reply_key) else {
        return true;
    };
    let key = reply.get().for_pod(reply_key).reversed();
    A::nat_flow(&key).is_some_and(|entry| {
        let state = entry.state().load();
        flag::is_closed(state) && state & flag::MAY_HAVE_COPY == 0 && remove(&key, entry, state)
    })
}
