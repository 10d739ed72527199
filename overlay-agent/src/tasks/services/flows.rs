//! Decides when the flows of Services are looked after.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use overlay_common::services::MAX_FLOWS;

use super::{Failing, Services};
use crate::ipam::store::Store;
use crate::kernel::service_maps;
use crate::model::code::Code;
use crate::model::service_totals::TOTALS;
use crate::model::services::Frontend;
use crate::resource::service_flows::{Ends, FlowKeeper, Purpose, Summary, warn_if_lost};

/// How soon lost pins and a need for seeding are noticed.
const TICK: Duration = Duration::from_millis(200);
const PERIOD: Duration = Duration::from_secs(1);
const AUDIT_PERIOD: Duration = Duration::from_secs(30);
/// Rounds take at most one part in this many, if the rest need be no longer than the next.
const DUTY: u32 = 5;
const LONGEST_REST: Duration = Duration::from_secs(2);

impl Ends for Services {
    fn is_pod_gone(&self, address: IpAddr) -> bool {
        let leased = Store::new(&self.paths.state).all_addresses();
        leased.is_ok_and(|leased| !leased.contains(&address))
    }

    fn is_backend_gone(&self, frontend: Frontend, backend: SocketAddr) -> bool {
        self.is_table_current.load(Relaxed) && !self.table.lock().is_serving(frontend, backend)
    }
}

/// Never returns. A message on `woken` asks for a round at once.
pub fn run(services: &Services, woken: &Receiver<()>) -> Result<()> {
    let (pins, mut failing) = (&services.paths.pins, Failing::default());
    loop {
        if service_maps::are_complete(pins) {
            let keeper = FlowKeeper::open(pins);
            // The pins may be on their way out.
            if let Ok(mut keeper) = keeper {
                keep(services, &mut keeper, woken, &mut failing);
                // Programs that use these maps run until new ones have been loaded.
                warn_if_lost(keeper.give_back());
                report(services, &Summary::default());
            }
        }
        sleep(TICK);
    }
}

/// Returns when the maps are no longer the pinned ones.
fn keep(services: &Services, keeper: &mut FlowKeeper, woken: &Receiver<()>, failing: &mut Failing) {
    let (mut round_due, mut audit_due) = (Instant::now(), Instant::now());
    let (drains, mut has_flows) = (services.disabled.is_some(), true);
    loop {
        let is_woken = woken.recv_timeout(TICK).is_ok();
        if !keeper.gate.is_pinned(&services.paths.pins) {
            return;
        }
        let (gate, began) = (&keeper.gate, Instant::now());
        let is_seeded = gate.is_seeded_after(services.newest_frontend.load(Relaxed));
        let needs_seeding = gate.is_open().unwrap_or(false) && !is_seeded.unwrap_or(true);
        // An agent that translates nothing has only its predecessor's flows to hand over.
        let is_due = match drains {
            true => has_flows || began >= audit_due,
            false => is_woken || began >= round_due,
        };
        if !(is_due || needs_seeding) {
            continue;
        }
        let audits = needs_seeding || drains && has_flows || began >= audit_due;
        let round = keeper.round(Purpose {
            ends: Some(services),
            audits,
            drains,
        });
        if let Some(summary) = failing.note("look after the flows of Services", round) {
            has_flows = summary.flows != [0; 2];
            report(services, &summary);
            if audits {
                audit_due = began + AUDIT_PERIOD;
            }
        }
        round_due = began + PERIOD;
        sleep((began.elapsed() * (DUTY - 1)).min(LONGEST_REST));
    }
}

fn report(services: &Services, summary: &Summary) {
    TOTALS.lock().flows = summary.flows;
    let full = summary.is_full.then(|| {
        let message = format!(
            "new flows to Services take the slower kernel path, because this node's pods have \
             {MAX_FLOWS} of them, the most that the eBPF map holds"
        );
        (
            message,
            "spread the pods that hold so many connections over more nodes",
        )
    });
    services.report(Code::TooManyServiceFlows, full);
    let (count, why) = &summary.not_copied;
    let not_copied = (*count > 0).then(|| {
        let message = format!(
            "some connections to Services would not survive a rollback or uninstall, because \
             conntrack takes no copy of them: {why}"
        );
        (
            message,
            "raise net.netfilter.nf_conntrack_max, or kube-proxy's conntrack.maxPerCore",
        )
    });
    services.report(Code::ServiceFlowsNotCopied, not_copied);
}
