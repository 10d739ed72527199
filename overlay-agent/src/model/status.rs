//! What the agent publishes for `overlayctl` and `/readyz`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::code::Code;
use super::config::Datapath;
use super::paths::PinDir;
use super::plan::{Local, Peer};
use super::problem::{Problem, Severity};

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
    #[serde(default)]
    pub last_repair: Option<Repair>,
}

/// Something else changed what overlay had set up, and the agent put it back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    /// Counts up from 1 while the agent runs.
    pub number: u64,
    pub what: String,
    pub at: SystemTime,
}

impl Repair {
    pub fn as_problem(&self) -> Problem {
        let Self { number, what, .. } = self;
        Code::Repaired.warning(format!("another program changed {what}; the agent has undone that change (repair {number})"),
            "none needed. If this repeats, configure the host's network manager or firewall to ignore overlay's devices, routes and rules",
        )
    }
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
            last_repair: None,
        }
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        let problems = self.problems.iter();
        problems.filter(|problem| problem.severity == Severity::Error)
    }

    /// The first problem of each peer that has one.
    pub fn peer_problems(&self) -> BTreeMap<&str, &Problem> {
        let problems = self.problems.iter().rev();
        problems
            .filter_map(|problem| Some((problem.peer.as_deref()?, problem)))
            .collect()
    }

    /// The nodes that are not routed, and why.
    pub fn skipped_peers(&self) -> impl Iterator<Item = (&str, &Problem)> {
        let is_routed = |name: &str| {
            self.peers
                .binary_search_by_key(&name, |peer| &peer.name)
                .is_ok()
        };
        self.peer_problems()
            .into_iter()
            .filter(move |(name, _)| !is_routed(name))
    }

    pub fn is_ready(&self) -> bool {
        self.datapath.is_some() && self.errors().next().is_none()
    }
}
