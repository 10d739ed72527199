//! Looks after the flows that the programs translate: removes those that have ended, and gives
//! lasting ones a copy in conntrack. With its copy a flow survives the loss of the programs.

mod audit;
mod steps;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::services::{MAX_FLOWS, flag, gate};
use overlay_common::wire::PROTOCOL_TCP;
use parking_lot::Mutex;

use self::audit::Audit;
use crate::kernel::conntrack;
use crate::kernel::maps::{Flows, Tables};
use crate::kernel::service_maps::{
    self, FlowTable, FrontendMaps, Gate, Keyed, Row, frontend_of, socket,
};
use crate::kernel::system::{coarse_now, next_tick};
use crate::model::paths::PinDir;
use crate::model::service_flow::{Copies, Flow, InConntrack, Step, Timeouts};
use crate::model::services::Frontend;

/// Held for a round.
static EXCLUSION: Mutex<()> = Mutex::new(());

/// Tells whether a flow's ends are still there.
pub trait Ends {
    /// Asked only of an address that the map of pods lacks, which may be a passing fault.
    fn is_pod_gone(&self, address: IpAddr) -> bool;
    /// Asked only for UDP.
    fn is_backend_gone(&self, frontend: Frontend, backend: SocketAddr) -> bool;
}

#[derive(Clone, Copy, Default)]
pub struct Purpose<'a> {
    pub ends: Option<&'a dyn Ends>,
    /// Whether to compare with conntrack, which also seeds the map with kube-proxy's flows.
    pub audits: bool,
    /// Whether to hand every flow to conntrack for good.
    pub drains: bool,
}

#[derive(Default)]
pub struct Summary {
    /// By family.
    pub flows: [usize; 2],
    pub is_full: bool,
    /// How many flows lack a copy that they should have, and why the last does.
    pub not_copied: (usize, String),
}

/// The maps, which stay usable after their pins are gone.
pub struct FlowKeeper {
    pub gate: Gate,
    pins: PinDir,
    frontends: FrontendMaps,
    v4: FlowTable<Ipv4>,
    v6: FlowTable<Ipv6>,
    /// By family, whether the last round found no flow.
    was_empty: [bool; 2],
}

/// What holds for all flows in one round.
struct Round<'a> {
    purpose: Purpose<'a>,
    began: u64,
    timeouts: Timeouts,
    is_gate_open: bool,
    copies: Copies,
    /// Whether each is on the fast path.
    pods: BTreeMap<IpAddr, bool>,
    gone_pods: RefCell<BTreeMap<IpAddr, bool>>,
    frontends: &'a FrontendMaps,
    gate: &'a mut Gate,
    /// `None` if its pins are lost. The sweep that follows their repair then fills it.
    stack: Option<Flows>,
    summary: Summary,
}

impl FlowKeeper {
    pub fn open(pins: &PinDir) -> Result<Self> {
        Ok(Self {
            gate: Gate::open(pins)?,
            pins: pins.clone(),
            frontends: FrontendMaps::open(pins)?,
            v4: FlowTable::open(pins)?,
            v6: FlowTable::open(pins)?,
            was_empty: [false; 2],
        })
    }

    pub fn round(&mut self, purpose: Purpose) -> Result<Summary> {
        let _alone = EXCLUSION.lock();
        self.gate.set(gate::DRAINING, purpose.drains.into())?;
        let began = next_tick()?;
        let stack = Flows::open(&self.pins).ok();
        let is_gate_open = self.gate.is_open()?;
        let mut round = Round {
            purpose,
            began,
            timeouts: timeouts(),
            is_gate_open,
            copies: match is_gate_open {
                true if is_conntrack_nearly_full() => Copies::None,
                true => Copies::Lasting,
                false => Copies::All,
            },
            pods: pods(&self.pins, stack.as_ref())?,
            gone_pods: RefCell::default(),
            frontends: &self.frontends,
            gate: &mut self.gate,
            stack,
            summary: Summary::default(),
        };
        round.tend(&mut self.v4, self.was_empty[0])?;
        round.tend(&mut self.v6, self.was_empty[1])?;
        let mut summary = round.summary;
        if purpose.audits && !summary.is_full {
            self.gate.set(gate::SEEDED_AT, began)?;
        }
        self.was_empty = summary.flows.map(|flows| flows == 0);
        summary.is_full |= summary.flows.iter().any(|&flows| flows >= MAX_FLOWS);
        Ok(summary)
    }

    /// Leaves new flows to kube-proxy, and gives each open one a copy. Those stay on the fast path
    /// for as long as the programs do.
    pub fn give_back(&mut self) -> Result<()> {
        /// A packet on the kernel path can make an entry just where a copy belongs.
        const TRIES: usize = 5;
        self.gate.set(gate::OPEN_UNTIL, 0)?;
        let mut not_copied = Default::default();
        for attempt in 0..TRIES {
            // The second finds the copies that a flush of conntrack has taken, if time allows.
            let audits = attempt > 0;
            not_copied = (self.round(Purpose {
                audits,
                ..Purpose::default()
            })?)
            .not_copied;
            if not_copied.0 == 0 && (audits || self.was_empty == [true; 2]) {
                return Ok(());
            }
        }
        bail!(
            "conntrack refuses {} of them: {}",
            not_copied.0,
            not_copied.1
        )
    }
}

/// As [`FlowKeeper::give_back`], for whatever is pinned. A failure must not keep programs attached.
pub fn give_back(pins: &PinDir) {
    if service_maps::are_complete(pins) {
        warn_if_lost(FlowKeeper::open(pins).and_then(|mut keeper| keeper.give_back()));
    }
}

pub fn warn_if_lost(given_back: Result<()>) {
    if let Err(error) = given_back {
        tracing::warn!(
            "some connections to Services end if the eBPF programs are removed: {error:#}. Fix: \
             load nf_conntrack_netlink and nf_nat, or raise net.netfilter.nf_conntrack_max"
        );
    }
}

pub fn timeouts() -> Timeouts {
    let read = |name, default| Duration::from_secs(conntrack::setting(name).unwrap_or(default));
    Timeouts {
        udp: read("udp_timeout", 30),
        udp_stream: read("udp_timeout_stream", 120),
        tcp: read("tcp_timeout_established", 432_000),
    }
}

/// A full table would drop the host's own new connections.
fn is_conntrack_nearly_full() -> bool {
    let [count, most] = ["count", "max"].map(conntrack::setting);
    (count.zip(most)).is_some_and(|(count, most)| most != 0 && count > most / 10 * 9)
}

fn pods(pins: &PinDir, stack: Option<&Flows>) -> Result<BTreeMap<IpAddr, bool>> {
    let rows = Tables::open(pins).ok().map(|tables| tables.pods.rows());
    let is_admitted = |pod| stack.is_some_and(|flows| flows.is_spilled(pod).is_ok_and(|is| !is));
    let rows = rows.transpose()?.unwrap_or_default().into_iter();
    Ok((rows.map(|(pod, row)| (pod, row.kernel_path == 0 && is_admitted(pod)))).collect())
}

impl Round<'_> {
    fn tend<A: Keyed>(&mut self, table: &mut FlowTable<A>, was_empty: bool) -> Result<()> {
        if was_empty && !self.pods.keys().any(|&pod| A::FAMILY.has(pod)) {
            return Ok(());
        }
        let audit = (self.purpose.audits.then(|| Audit::make(self, table))).transpose()?;
        table.for_each_batch(|rows| {
            self.summary.flows[usize::from(A::IS_V6)] += rows.len();
            let (mut by_step, now) = (BTreeMap::<Step, Vec<_>>::new(), coarse_now()?);
            for row in rows
                .into_iter()
                .filter(|row| row.1.state & flag::REMOVING == 0)
            {
                let step = self.step(table, &row, audit.as_ref(), now);
                if step != Step::Keep {
                    by_step.entry(step).or_default().push(row);
                }
            }
            (by_step.into_iter()).try_for_each(|(step, rows)| self.take(step, table, rows))
        })
    }

    fn step<A: Keyed>(
        &mut self,
        table: &FlowTable<A>,
        row: &Row<A>,
        audit: Option<&Audit>,
        now: u64,
    ) -> Step {
        let (key, held) = row;
        let since = |time: u64| Duration::from_nanos(now.saturating_sub(time));
        let (pod, is_tcp) = (key.source.into(), key.protocol == u32::from(PROTOCOL_TCP));
        let is_kube_proxys = held.state & flag::KUBE_PROXY != 0;
        let mut flow = Flow {
            state: held.state,
            is_tcp,
            age: since(held.state & !flag::ALL),
            idle: since(held.seen),
            has_lost_an_end: self.is_pod_gone(pod)
                || !is_tcp && !is_kube_proxys && self.is_backend_gone(row),
            in_conntrack: match audit {
                Some(audit) if audit.matches(key) => InConntrack::Same,
                // Its packet may have come after conntrack was read.
                Some(_) if !is_kube_proxys || held.seen < self.began => InConntrack::NothingOrOther,
                _ => InConntrack::NotAsked,
            },
            copies: match self.pods.get(&pod) {
                Some(true) => self.copies,
                _ => Copies::All,
            },
            is_gate_open: self.is_gate_open,
            is_draining: self.purpose.drains,
        };
        // TCP's acknowledgements keep the pod's own stamp fresh.
        let may_be_only_receiving =
            !is_tcp && !is_kube_proxys && flow.idle >= Duration::from_secs(1);
        if may_be_only_receiving
            && (flow.age < Duration::from_secs(5) || flow.step(&self.timeouts) != Step::Keep)
        {
            flow.idle = flow.idle.min(since(table.answered_at(row)));
        }
        if flow.copies == Copies::None
            && (Flow {
                copies: Copies::Lasting,
                ..flow
            })
            .step(&self.timeouts)
                == Step::Copy
        {
            self.note_not_copied("its table is nearly full".into());
        }
        flow.step(&self.timeouts)
    }

    fn is_pod_gone(&self, pod: IpAddr) -> bool {
        let is_gone = || self.purpose.ends.is_some_and(|ends| ends.is_pod_gone(pod));
        !self.pods.contains_key(&pod)
            && *self
                .gone_pods
                .borrow_mut()
                .entry(pod)
                .or_insert_with(is_gone)
    }

    fn is_backend_gone<A: Keyed>(&self, (key, flow): &Row<A>) -> bool {
        let backend = socket(flow.backend, flow.backend_port);
        (self.purpose.ends.zip(frontend_of(key.frontend())))
            .is_some_and(|(ends, frontend)| ends.is_backend_gone(frontend, backend))
    }

    /// The timeout of a flow's copy.
    fn lifetime<A: Keyed>(&self, (key, flow): &Row<A>) -> Duration {
        /// Outlasts the time from one audit to the next.
        const SHORTEST: Duration = Duration::from_secs(90);
        let is_tcp = key.protocol == u32::from(PROTOCOL_TCP);
        let state = flow.state | flag::COPIED;
        self.timeouts
            .of(is_tcp, state, Duration::ZERO)
            .max(SHORTEST)
    }

    fn note_not_copied(&mut self, why: String) {
        self.summary.not_copied = (self.summary.not_copied.0 + 1, why);
    }
}
