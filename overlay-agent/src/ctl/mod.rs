//! `overlayctl`'s views. They read the agent's saved status and the pinned maps, so they work while
//! the agent is down.

pub mod capture;
mod counters;
pub mod doctor;
pub mod drops;
pub mod explain;
mod far_pods;
mod names;
pub mod peers;
pub mod plan;
pub mod pods;
pub mod rotate_key;
pub mod route;
mod rule_denials;
pub mod services;
pub mod status;
pub mod subnets;
mod tapped;
#[doc(hidden)]
pub mod test_pod;
pub mod trace;
pub mod uninstall;

use anyhow::{Context, Result};

pub use self::tapped::{Selection, Until};
pub use crate::desk::{moves, render, survey};
use crate::model::health::Health;
use crate::model::options::SavedSettings;
use crate::model::paths::StateDir;
use crate::model::policy::mode::{Mode, SavedPolicy};
use crate::model::status::Status;
use crate::source::api::Access;
use crate::state::Stored;

/// Words this process's fixes for the way that the node's agent was installed.
pub fn adopt_installation(state: &StateDir) {
    SavedSettings::read(state).installation.adopt();
}

fn saved_status(state: &StateDir) -> Result<Status> {
    let path = state.status();
    Status::load(&path)?.with_context(|| {
        format!(
            "overlay-agent has not run here: {} does not exist. Run this in the agent's pod or on its node, or pass the agent's --state-dir",
            path.display()
        )
    })
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|host| !host.is_empty())
}

/// How this node's agent reaches the API server, if there is one.
fn agents_access(state: &StateDir) -> Access {
    let saved = SavedPolicy::read(state).unwrap_or_default();
    Access {
        kubeconfig: saved.kubeconfig,
        server: saved.api_server,
    }
}

/// `None` unless the node has rules for policy.
fn policy_mode(state: &StateDir) -> Option<Mode> {
    SavedPolicy::read(state)
        .filter(SavedPolicy::has_rules)?
        .mode
}

/// Empty unless a running agent keeps it current.
fn saved_health(state: &StateDir) -> Health {
    let saved = Health::load(&state.health()).ok().flatten();
    saved
        .filter(|_| crate::state::lock::is_running(state))
        .unwrap_or_default()
}
