//! What the agent publishes for `overlayctl` and `/readyz`.

use serde::{Deserialize, Serialize};

use super::config::Datapath;
use super::paths::PinDir;
use super::plan::{Local, Peer};
use super::problem::{Problem, Severity};
use crate::files::Stored;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub agent_version: String,
    pub pin_dir: PinDir,
    /// The datapath in use. `None` until a plan has been applied.
    pub datapath: Option<Datapath>,
    pub local: Option<Local>,
    pub peers: Vec<Peer>,
    pub problems: Vec<Problem>,
}

impl Status {
    pub fn starting(node: &str, pin_dir: &PinDir) -> Self {
        Self {
            node: node.to_owned(),
            agent_version: env!("CARGO_PKG_VERSION").to_owned(),
            pin_dir: pin_dir.clone(),
            datapath: None,
            local: None,
            peers: Vec::new(),
            problems: Vec::new(),
        }
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        let problems = self.problems.iter();
        problems.filter(|problem| problem.severity == Severity::Error)
    }

    pub fn is_ready(&self) -> bool {
        self.datapath.is_some() && self.errors().next().is_none()
    }
}

impl Stored for Status {
    const VERSION: u32 = 1;
}
