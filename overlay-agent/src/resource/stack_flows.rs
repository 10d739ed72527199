//! Makes the map of translated flows agree with conntrack: adds what the programs could not record,
//! removes what has ended, and then lets spilled pods back on the fast path.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use aya::Pod;
use overlay_common::address::Address;
use overlay_common::flows::{Dials, FlowKey, Socket};
use overlay_common::ip::IpHeader;
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use crate::kernel::conntrack::{self, Connection, Direction};
use crate::kernel::maps::{FlowMaps, Flows, Tables, unless_absent};
use crate::kernel::system::coarse_now;
use crate::model::family::Family;

/// Held by a sweep, and by whoever must not have one turn the fast path on meanwhile.
pub static EXCLUSION: Mutex<()> = Mutex::new(());

/// By family.
static RECORDED_FLOWS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The map's size when the last sweep began. Counting takes a system call for each entry.
pub fn recorded_flows(family: Family) -> usize {
    RECORDED_FLOWS[family.pick(0, 1)].load(Ordering::Relaxed)
}

pub fn sweep(tables: &Tables, flows: &mut Flows) -> Result<()> {
    let began = next_tick()?;
    let mut unrecorded = sweep_family(tables, &mut flows.v4, began)?;
    unrecorded.extend(sweep_family(tables, &mut flows.v6, began)?);
    for pod in unrecorded {
        flows.spill(pod, coarse_now()?)?;
    }
    flows.swept_at.set(began)
}

/// Returns the pods that have a flow for which there was no room.
fn sweep_family<A: Address>(
    tables: &Tables,
    flows: &mut FlowMaps<A>,
    began: u64,
) -> Result<BTreeSet<IpAddr>>
where
    FlowKey<A>: Pod,
    Dials<A>: Pod,
{
    let pods: BTreeSet<A> = tables
        .pods
        .rows()?
        .into_keys()
        .filter_map(A::from_ip)
        .collect();
    let mut ended: BTreeSet<FlowKey<A>> = flows.stack_flows.keys().collect::<Result<_, _>>()?;
    RECORDED_FLOWS[usize::from(A::IS_V6)].store(ended.len(), Ordering::Relaxed);
    let mut unrecorded = BTreeSet::new();
    if pods.is_empty() && ended.is_empty() {
        return Ok(unrecorded);
    }
    let (mut missing, mut needless) = (BTreeSet::new(), BTreeSet::new());
    conntrack::for_each::<A>(|connection| {
        for direction in [connection.original, connection.reply] {
            let key = FlowKey::new(direction.protocol, direction.source, direction.destination);
            let is_recorded = ended.remove(&key);
            if !connection.is_translated() {
                // Conntrack goes on guarding a connection that no dial remembers.
                let opening = connection.original;
                let is_guarded = || {
                    opening.protocol == PROTOCOL_TCP
                        && pods.contains(&opening.source.address)
                        && !is_dialled(opening.source, opening.destination, flows)
                };
                if is_recorded && !is_guarded() {
                    needless.insert(key);
                }
            } else if !is_recorded
                && could_go_fast(direction, &pods, tables)
                && !was_refused(&connection, flows)
            {
                missing.insert(key);
            }
        }
    })?;
    // Conntrack may have been read before the flow began again.
    ended.retain(|key| flows.stack_flows.get(key, 0).is_ok_and(|seen| seen < began));
    for key in ended.union(&needless) {
        unless_absent(flows.stack_flows.remove(key))?;
    }
    for key in missing {
        if flows.stack_flows.insert(key, began, 0).is_err() {
            let ends = [key.one, key.other].into_iter();
            unrecorded.extend(
                ends.filter(|end| pods.contains(end))
                    .map(Into::<IpAddr>::into),
            );
        }
    }
    Ok(unrecorded)
}

/// A time later than every stamp made before this call.
fn next_tick() -> Result<u64> {
    let called = coarse_now()?;
    loop {
        match coarse_now()? {
            now if now > called => return Ok(now),
            _ => sleep(Duration::from_millis(1)),
        }
    }
}

fn could_go_fast<A: Address>(direction: Direction<A>, pods: &BTreeSet<A>, tables: &Tables) -> bool {
    let ends = [direction.source.address, direction.destination.address];
    let is_a_pod = |end: &A| pods.contains(end) || tables.peers.is_remote((*end).into());
    [PROTOCOL_TCP, PROTOCOL_UDP, A::Header::ICMP].contains(&direction.protocol)
        && ends.iter().any(|end| pods.contains(end))
        && ends.iter().all(is_a_pod)
}

/// Whether this is the trace of a SYN that was dropped to spare a direct connection with the same
/// ports. Recording it would send that connection's replies to the wrong socket.
fn was_refused<A: Address>(connection: &Connection<A>, flows: &FlowMaps<A>) -> bool
where
    Dials<A>: Pod,
{
    let reply = connection.reply;
    reply.protocol == PROTOCOL_TCP
        && !connection.was_answered
        && is_dialled(reply.destination, reply.source, flows)
}

fn is_dialled<A: Address>(pod: Socket<A>, remote: Socket<A>, flows: &FlowMaps<A>) -> bool
where
    Dials<A>: Pod,
{
    flows.dials.get(&pod.dial_slot(), 0).is_ok_and(|dials| {
        dials.ways.iter().any(|dial| {
            (dial.pod, dial.pod_port) == (pod.address, pod.port)
                && (dial.remote, dial.remote_port) == (remote.address, remote.port)
        })
    })
}
