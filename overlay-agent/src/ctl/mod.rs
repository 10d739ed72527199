//! `overlayctl`'s views. They read the agent's saved status and the pinned maps, so they work while
//! the agent is down.

pub mod peers;
pub mod render;
pub mod status;

use anyhow::{Context, Result};

use crate::files::Stored;
use crate::model::paths::StateDir;
use crate::model::status::Status;

fn saved_status(state: &StateDir) -> Result<Status> {
    let path = state.status();
    Status::load(&path)?.with_context(|| {
        format!(
            "{} does not exist, so overlay-agent has not run here; start it, or pass its \
             --state-dir",
            path.display()
        )
    })
}
