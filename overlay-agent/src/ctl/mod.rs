//! `overlayctl`'s views. They read the agent's saved status and the pinned maps, so they work while
//! the agent is down.

pub mod capture;
mod counters;
pub mod doctor;
pub mod drops;
pub mod explain;
mod far_pods;
pub mod moves;
mod names;
pub mod peers;
pub mod plan;
pub mod pods;
pub mod render;
pub mod rotate_key;
pub mod route;
mod rule_denials;
pub mod services;
pub mod status;
pub mod subnets;
pub mod survey;
mod tapped;
pub mod trace;

use anyhow::{Context, Result};

pub use self::tapped::Selection;
use crate::model::health::Health;
use crate::model::paths::StateDir;
use crate::model::policy::mode::{Mode, SavedPolicy};
use crate::model::status::Status;
use crate::source::api::Access;
use crate::state::Stored;

fn saved_status(state: &StateDir) -> Result<Status> {
    let path = state.status();
    Status::load(&path)?.with_context(|| {
        format!(
            "overlay-agent has not run here: {} does not exist. Run this in the agent's pod or on its node, or pass the agent's --state-dir",
            path.display()
        )
    })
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
