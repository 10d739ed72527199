//! Enforces NetworkPolicy, on threads of its own. It waits for no lock and no other resource.

mod enforcer;
mod inputs;
pub mod mode;
mod report;
mod subjects;

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use overlay_common::policy::{FLOWS_PER_POD, MAX_FLOWS};
use tokio::sync::watch;

use super::failing::Failing;
use super::supervisor::Supervisor;
use crate::kernel::runtime::block_on;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::paths::{Paths, PinDir};
use crate::model::policy::mode::{Mode, PolicyMode, SavedPolicy, TOTALS};
use crate::model::policy::sources::{Scopes, Sources};
use crate::model::problem::Problem;
use crate::model::subnet::listed;
use crate::resource::pinned::Pinned;
use crate::resource::policy::flows;
use crate::source::origin::NodeSource;

const SWEEP_PERIOD: Duration = Duration::from_secs(3);

/// What the API's tasks share with the enforcer.
#[derive(Clone)]
pub struct Channels {
    pub flag: PolicyMode,
    pub sources: watch::Sender<Sources>,
    pub wanted: watch::Sender<Scopes>,
}

pub fn start(
    tasks: &mut Supervisor,
    paths: &Paths,
    pinned: &Arc<Pinned>,
    flag: PolicyMode,
    source: &NodeSource,
    cluster: &watch::Sender<Cluster>,
) -> Result<Channels> {
    let mut saved = SavedPolicy::read(&paths.state).unwrap_or_default();
    let remembered = saved.mode.filter(|&mode| mode != Mode::Off);
    let mode = match source {
        NodeSource::File(_) => Some(Mode::Off),
        NodeSource::Api(access) => {
            let kubeconfig = access.kubeconfig.as_deref().map(std::path::absolute);
            (saved.kubeconfig, saved.api_server) = (kubeconfig.transpose()?, access.server.clone());
            flag.fixed().or(remembered)
        }
    };
    let channels = Channels {
        flag,
        sources: watch::Sender::new(Sources {
            mode,
            has_sought_mode: flag != PolicyMode::Auto,
            ..Sources::default()
        }),
        wanted: watch::Sender::default(),
    };
    let shared = (
        paths.state.clone(),
        pinned.clone(),
        channels.clone(),
        cluster.clone(),
    );
    tasks.spawn_thread("NetworkPolicy", move || {
        let (state, pinned, channels, cluster) = shared;
        block_on(enforcer::run(state, pinned, saved, channels, cluster)).flatten()
    })?;
    let (pins, cluster) = (paths.pins.clone(), cluster.clone());
    tasks.spawn_thread("policy flows", move || sweep_flows(&pins, &cluster))?;
    Ok(channels)
}

fn sweep_flows(pins: &PinDir, cluster: &watch::Sender<Cluster>) -> Result<()> {
    let mut failing = Failing::default();
    loop {
        sleep(SWEEP_PERIOD);
        let Some(summary) = failing.note(
            "remove the ended flows of isolated pods",
            flows::sweep(pins),
        ) else {
            continue;
        };
        TOTALS.lock().flows = summary.flows;
        let full = (!summary.full.is_empty()).then(|| {
            Code::PolicyFlowsFull.warning(
                format!(
                    "new flows of {} are dropped: an isolated pod may have {FLOWS_PER_POD}, and all of \
                     this node's {MAX_FLOWS}",
                    listed(summary.full.iter().take(5))
                ),
                "spread the connections over more pods and nodes, or find the client that floods them",
            )
        });
        let is_own = |problem: &Problem| problem.code == Code::PolicyFlowsFull.name();
        cluster.send_if_modified(|cluster| cluster.replace_problems(is_own, full));
    }
}
