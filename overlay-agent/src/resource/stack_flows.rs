//! Makes the map of translated flows agree with conntrack: adds what the programs could not record,
//! removes what has ended, and then lets spilled pods back on the fast path.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use aya::Pod;
use overlay_common::address::Address;
use overlay_common::flows::{Dials, FlowKey, Socket};
use overlay_common::ip::IpHeader;
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use crate::kernel::conntrack::{self, Connection, Direction};
use crate::kernel::maps::{FlowMaps, Flows, SweptAt, Tables, unless_absent};
use crate::kernel::system::coarse_now;
use crate::model::family::Family;

/// Held by a sweep, and by whoever must not have one turn the fast path on meanwhile.
pub static EXCLUSION: Mutex<()> = Mutex::new(());

/// How often this process has stopped the fast path. Held only while `swept_at` is written.
static STOPS: Mutex<u64> = Mutex::new(0);

/// By family.
static RECORDED_FLOWS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The map's size when the last sweep began. Counting takes a system call for each entry.
pub fn recorded_flows(family: Family) -> usize {
    RECORDED_FLOWS[family.pick(0, 1)].load(Ordering::Relaxed)
}

fn lock_stops() -> MutexGuard<'static, u64> {
    STOPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Read this before deciding that the fast path may be on, and pass it to [`sweep_unless_stopped`].
pub fn stops() -> u64 {
    *lock_stops()
}

/// Hands every packet to the kernel path. It does not wait for a running sweep, and that sweep
/// will not undo it.
#[allow(dead_code)]
pub fn stop_fast_path(swept_at: &mut SweptAt) -> Result<()> {
    let mut stops = lock_stops();
    *stops += 1;
    swept_at.stop_fast_path()
}

/// Sweeps and turns the fast path on. The caller may hold [`EXCLUSION`].
pub fn sweep(tables: &Tables, flows: &mut Flows) -> Result<()> {
    sweep_and_start(tables, flows, stops())
}

/// Waits for other sweeps, sweeps, and turns the fast path on if [`stops`] is still `stops_seen`.
#[allow(dead_code)]
pub fn sweep_unless_stopped(tables: &Tables, flows: &mut Flows, stops_seen: u64) -> Result<()> {
    let _alone = EXCLUSION.lock();
    sweep_and_start(tables, flows, stops_seen)
}

/// Sweeps, but never turns the fast path on: that is for the code that attaches the hooks.
pub fn sweep_if_on(tables: &Tables, flows: &mut Flows) -> Result<()> {
    let _alone = EXCLUSION.lock();
    let stops_seen = stops();
    match flows.swept_at.get()? {
        0 => Ok(()),
        _ => sweep_and_start(tables, flows, stops_seen),
    }
}

fn sweep_and_start(tables: &Tables, flows: &mut Flows, stops_seen: u64) -> Result<()> {
    let began = next_tick()?;
    let mut unrecorded = sweep_family(tables, &mut flows.v4, began)?;
    unrecorded.extend(sweep_family(tables, &mut flows.v6, began)?);
    for pod in unrecorded {
        flows.spill(pod, coarse_now()?)?;
    }
    let stops = lock_stops();
    if *stops == stops_seen {
        flows.swept_at.set(began)?;
    }
    Ok(())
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
