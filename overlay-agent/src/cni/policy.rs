//! A pod that a policy may select starts closed. The plugin knows no labels, so the agent opens it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rscni_plugin::error::Error;
use tokio::time::sleep;

use super::request::Request;
use crate::model::lease::{Lease, PodAddress, PodSetup};
use crate::model::options::SavedSettings;
use crate::model::policy::mode::{SavedPolicy, UidTag};
use crate::resource::policy::rules;

const POLL: Duration = Duration::from_millis(2);
/// For an agent that has only just learnt of the first policy.
const RULES_PATIENCE: Duration = Duration::from_secs(5);
/// After this the pod starts closed, and its first packets are lost.
const OPENING_PATIENCE: Duration = Duration::from_secs(2);

/// Call once the veth is there. It fails if nothing would keep a closed pod closed.
pub async fn must_close(request: &Request, lease: &Lease, setup: &PodSetup) -> Result<bool> {
    let (namespace, began) = (&lease.pod_namespace, Instant::now());
    let opt_outs = &setup.opt_outs;
    let has_policy =
        opt_outs.policies_unknown || opt_outs.namespaces_with_policy.contains(namespace);
    loop {
        match SavedPolicy::read(&request.state) {
            Some(saved) if !saved.closes(namespace) => return Ok(false),
            Some(_) if rules::exist()? => return Ok(true),
            None if !(has_policy && SavedSettings::read(&request.state).may_enforce) => {
                return Ok(false);
            }
            _ if began.elapsed() < RULES_PATIENCE && request.agent_is_running() => {
                sleep(10 * POLL).await
            }
            _ => bail!(Error::TryAgainLater(format!(
                "a policy may select pods in the namespace {namespace:?}, and overlay-agent has not put its \
                 rules in place; check that its pod is running here, and see `overlayctl status`"
            ))),
        }
    }
}

/// So that the pod's first packet gets its true verdict.
pub async fn wait_until_open(request: &Request, address: PodAddress) {
    let (began, name) = (Instant::now(), address.host_device());
    while (request.host.group_of(&name).await)
        .and_then(UidTag::of_closed_group)
        .is_some()
        && began.elapsed() < OPENING_PATIENCE
        && request.agent_is_running()
    {
        sleep(POLL).await;
    }
}
