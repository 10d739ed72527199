//! Makes the map of translated flows agree with conntrack: adds what the programs could not record,
//! removes what has ended, and then lets spilled pods back on the fast path.
//!
//! A flow can begin again after conntrack was read. So entries are removed in the kernel, by a
//! program that spares those which a packet has renewed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use aya::Pod;
use overlay_common::address::Address;
use overlay_common::flows::{Dials, FlowKey, Socket};
use overlay_common::ip::IpHeader;
use overlay_common::sweep::{RENEWAL_PERIOD, TOMBSTONE};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use crate::kernel::conntrack::{self, Connection, Direction};
use crate::kernel::maps::{FlowMaps, Flows, SweptAt, Tables, add_new, spill_slot_of};
use crate::kernel::sweep_program::SweepProgram;
use crate::kernel::system::{coarse_now, next_tick};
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
    let (mut began, needs_recheck) = sweep_once(tables, flows, Untranslated::RemoveAll)?;
    if needs_recheck {
        (began, _) = sweep_once(tables, flows, Untranslated::RemoveIdle)?;
    }
    let stops = lock_stops();
    if *stops == stops_seen {
        flows.swept_at.set(began)?;
    }
    Ok(())
}

/// What to do with the entries of flows that netfilter does not translate. Such an entry sends its
/// own packets through the stack, which renews it, so a busy one would stay for ever.
#[derive(Clone, Copy, PartialEq)]
enum Untranslated {
    /// A busy one may have become a translated flow's since conntrack was read. So its pods take
    /// the kernel path from before it goes, until conntrack has been read again.
    RemoveAll,
    RemoveIdle,
}

/// Returns when it began, and whether it removed a busy entry.
fn sweep_once(tables: &Tables, flows: &mut Flows, which: Untranslated) -> Result<(u64, bool)> {
    let began = next_tick()?;
    let pods = Vec::from_iter(tables.pods.rows()?.into_keys());
    let v4 = Differences::find(tables, &flows.v4, &pods)?;
    let v6 = Differences::find(tables, &flows.v6, &pods)?;
    let mut needs_recheck = false;
    match flows.sweep_program() {
        Some(program) => {
            needs_recheck |= v4.remove(&flows.v4, &program, began, which)?;
            needs_recheck |= v6.remove(&flows.v6, &program, began, which)?;
        }
        None => tracing::warn!(
            "ended flows stay in the flow map, because the running eBPF programs are incomplete or \
             of another release; if this lasts, restart the agent"
        ),
    }
    let mut unrecorded = v4.add(&mut flows.v4)?;
    unrecorded.extend(v6.add(&mut flows.v6)?);
    for pod in unrecorded {
        flows.spill(pod, coarse_now()?)?;
    }
    Ok((began, needs_recheck))
}

/// How one family's map differs from conntrack.
#[derive(Default)]
struct Differences<A> {
    pods: BTreeSet<A>,
    /// Recorded, and not in conntrack.
    ended: Vec<FlowKey<A>>,
    /// Recorded, and in conntrack with no translation.
    untranslated: Vec<FlowKey<A>>,
    missing: BTreeSet<FlowKey<A>>,
}

/// What conntrack says of a recorded key. Several connections can share one, as pings do, and then
/// the last of these wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Finding {
    Ended,
    Untranslated,
    Needed,
}

impl<A: Address> Differences<A>
where
    FlowKey<A>: Pod,
    Dials<A>: Pod,
{
    fn find(tables: &Tables, flows: &FlowMaps<A>, pods: &[IpAddr]) -> Result<Self> {
        let pods = BTreeSet::from_iter(pods.iter().copied().filter_map(A::from_ip));
        let mut recorded = BTreeMap::new();
        for key in flows.stack_flows.keys() {
            recorded.insert(key?, Finding::Ended);
        }
        RECORDED_FLOWS[usize::from(A::IS_V6)].store(recorded.len(), Ordering::Relaxed);
        if pods.is_empty() && recorded.is_empty() {
            return Ok(Self::default());
        }
        let mut missing = BTreeSet::new();
        conntrack::for_each::<A>(|connection| {
            for direction in [connection.original, connection.reply] {
                let key = FlowKey::new(direction.protocol, direction.source, direction.destination);
                if let Some(finding) = recorded.get_mut(&key) {
                    let is_needed = connection.is_translated()
                        || is_tracked_only_by_conntrack(&connection, &pods, flows);
                    *finding = match is_needed {
                        true => Finding::Needed,
                        false => Finding::Untranslated.max(*finding),
                    };
                } else if connection.is_translated()
                    && is_fast_path_eligible(direction, &pods, tables)
                    && !is_dropped_port_clash(&connection, flows)
                {
                    missing.insert(key);
                }
            }
        })?;
        let keys = |wanted| {
            let found = recorded.iter().filter(|&(_, &finding)| finding == wanted);
            found.map(|(&key, _)| key).collect()
        };
        Ok(Self {
            pods,
            ended: keys(Finding::Ended),
            untranslated: keys(Finding::Untranslated),
            missing,
        })
    }

    /// Returns whether it removed a busy entry.
    fn remove(
        &self,
        flows: &FlowMaps<A>,
        program: &SweepProgram,
        began: u64,
        which: Untranslated,
    ) -> Result<bool> {
        // No packet has passed since the sweep began, if the stamp is before this.
        let cutoff = began.saturating_sub(RENEWAL_PERIOD);
        program.remove_if_before(&self.ended, cutoff)?;
        program.remove_if_before(&self.untranslated, cutoff)?;
        if which == Untranslated::RemoveIdle {
            return Ok(false);
        }
        let mut busy = self.untranslated.clone();
        busy.retain(|key| flows.stack_flows.get(key, 0).is_ok());
        for pod in BTreeSet::from_iter(busy.iter().flat_map(|key| self.pods_of(key))) {
            program.spill(spill_slot_of(pod), coarse_now()?)?;
        }
        program.remove_if_before(&busy, TOMBSTONE)?;
        Ok(!busy.is_empty())
    }

    /// Returns the pods that have a flow for which there was no room.
    fn add(&self, flows: &mut FlowMaps<A>) -> Result<BTreeSet<IpAddr>> {
        // As a packet would, this stamps a new entry with a time after the last removal, and leaves
        // an entry that is there alone. Renewal relies on both.
        let now = coarse_now()?;
        let mut unrecorded = BTreeSet::new();
        for key in &self.missing {
            if !add_new(&mut flows.stack_flows, *key, now) {
                unrecorded.extend(self.pods_of(key));
            }
        }
        Ok(unrecorded)
    }

    fn pods_of(&self, key: &FlowKey<A>) -> impl Iterator<Item = IpAddr> {
        let ends = [key.one, key.other].into_iter();
        ends.filter(|end| self.pods.contains(end)).map(Into::into)
    }
}

fn is_fast_path_eligible<A: Address>(
    direction: Direction<A>,
    pods: &BTreeSet<A>,
    tables: &Tables,
) -> bool {
    let ends = [direction.source.address, direction.destination.address];
    let is_a_pod = |end: &A| pods.contains(end) || tables.peers.is_remote((*end).into());
    [PROTOCOL_TCP, PROTOCOL_UDP, A::Header::ICMP].contains(&direction.protocol)
        && ends.iter().any(|end| pods.contains(end))
        && ends.iter().all(is_a_pod)
}

/// Whether this is a pod's direct connection that is not in `dials`, so that only conntrack keeps
/// Service flows off its ports.
fn is_tracked_only_by_conntrack<A: Address>(
    connection: &Connection<A>,
    pods: &BTreeSet<A>,
    flows: &FlowMaps<A>,
) -> bool
where
    Dials<A>: Pod,
{
    let opening = connection.original;
    opening.protocol == PROTOCOL_TCP
        && pods.contains(&opening.source.address)
        && !is_in_dials(opening.source, opening.destination, flows)
}

/// Whether this is the trace of a SYN that was dropped to spare a direct connection with the same
/// ports. Recording it would send that connection's replies to the wrong socket.
fn is_dropped_port_clash<A: Address>(connection: &Connection<A>, flows: &FlowMaps<A>) -> bool
where
    Dials<A>: Pod,
{
    let reply = connection.reply;
    reply.protocol == PROTOCOL_TCP
        && !connection.was_answered
        && is_in_dials(reply.destination, reply.source, flows)
}

fn is_in_dials<A: Address>(pod: Socket<A>, remote: Socket<A>, flows: &FlowMaps<A>) -> bool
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
