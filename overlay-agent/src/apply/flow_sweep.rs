//! Makes the map of translated flows agree with conntrack: adds what the programs could not record,
//! removes what has ended, and then lets spilled pods back on the fast path.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use overlay_common::address::Ipv4;
use overlay_common::flows::{FlowKey, Socket};
use overlay_common::wire::{PROTOCOL_ICMP, PROTOCOL_TCP, PROTOCOL_UDP};

use crate::kernel::conntrack::{self, Connection, Direction};
use crate::kernel::maps::{Flows, Tables, rows, unless_absent};
use crate::kernel::system::coarse_now;
use crate::model::paths::PinDir;

const PERIOD: Duration = Duration::from_secs(30);
/// While a pod waits to return to the fast path.
const HURRIED_PERIOD: Duration = Duration::from_secs(2);

/// Held by a sweep, and by whoever must not have one turn the fast path on meanwhile.
pub static EXCLUSION: Mutex<()> = Mutex::new(());

static RECORDED_FLOWS: AtomicUsize = AtomicUsize::new(0);

/// The map's size when the last sweep began. Counting takes a system call for each entry.
pub fn recorded_flows() -> usize {
    RECORDED_FLOWS.load(Ordering::Relaxed)
}

/// Sweeps from time to time, for ever.
pub fn run(pins: &PinDir) {
    let mut swept = Instant::now();
    loop {
        sleep(HURRIED_PERIOD);
        let _alone = EXCLUSION.lock();
        // Without maps this node is on the kernel path.
        let (Ok(tables), Ok(mut flows)) = (Tables::open(pins), Flows::open(pins)) else {
            continue;
        };
        // Turning the fast path on is for the code that attaches the hooks.
        if !flows.swept_at.get().is_ok_and(|time| time != 0) {
            continue;
        }
        let mut pods = tables.pods.keys().flatten();
        let is_waiting = pods.any(|pod| flows.is_spilled(pod).unwrap_or(false));
        if is_waiting || swept.elapsed() >= PERIOD {
            swept = Instant::now();
            if let Err(error) = sweep(&tables, &mut flows) {
                tracing::warn!("cannot sweep the flow map: {error:#}");
            }
        }
    }
}

pub fn sweep(tables: &Tables, flows: &mut Flows) -> Result<()> {
    let began = next_tick()?;
    let pods: BTreeSet<Ipv4> = rows(&tables.pods)?.into_keys().collect();
    let mut ended: BTreeSet<FlowKey> = flows.stack_flows.keys().collect::<Result<_, _>>()?;
    RECORDED_FLOWS.store(ended.len(), Ordering::Relaxed);
    let (mut missing, mut needless) = (BTreeSet::new(), BTreeSet::new());
    conntrack::for_each(|connection| {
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
            for pod in [key.one, key.other]
                .into_iter()
                .filter(|a| pods.contains(a))
            {
                flows.spill(pod, coarse_now()?)?;
            }
        }
    }
    flows.swept_at.set(began)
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

fn could_go_fast(direction: Direction, pods: &BTreeSet<Ipv4>, tables: &Tables) -> bool {
    let ends = [direction.source.address, direction.destination.address];
    let is_a_pod = |end: &Ipv4| pods.contains(end) || tables.peers.is_remote(*end);
    [PROTOCOL_TCP, PROTOCOL_UDP, PROTOCOL_ICMP].contains(&direction.protocol)
        && ends.iter().any(|end| pods.contains(end))
        && ends.iter().all(is_a_pod)
}

/// Whether this is the trace of a SYN that was dropped to spare a direct connection with the same
/// ports. Recording it would send that connection's replies to the wrong socket.
fn was_refused(connection: &Connection, flows: &Flows) -> bool {
    let reply = connection.reply;
    reply.protocol == PROTOCOL_TCP
        && !connection.was_answered
        && is_dialled(reply.destination, reply.source, flows)
}

fn is_dialled(pod: Socket, remote: Socket, flows: &Flows) -> bool {
    flows.dials.get(&pod.port_slot(), 0).is_ok_and(|dials| {
        dials.ways.iter().any(|dial| {
            (dial.pod, dial.pod_port) == (pod.address, pod.port)
                && (dial.remote, dial.remote_port) == (remote.address, remote.port)
        })
    })
}
