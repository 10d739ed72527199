//! The parts of `overlayctl`'s JSON that the plugin reads. An older agent lacks some fields.

use overlay_agent::model::problem::Problem;
use overlay_agent::model::subnet::Subnet;
use serde::{Deserialize, Serialize};

use crate::findings::Report;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub ready: bool,
    pub agent_version: String,
    pub datapath: Option<String>,
    pub subnet_source: Option<String>,
    pub subnets: Vec<Subnet>,
    pub pod_network: Vec<Subnet>,
    pub vni: Option<u32>,
    pub port: Option<u16>,
    pub mtu: Option<usize>,
    pub direct_routing: Option<bool>,
    pub services: Option<String>,
    pub network_policy: Option<String>,
    pub encryption: Option<String>,
    pub peers: usize,
    pub unreachable_peers: usize,
    pub pods: usize,
    pub pod_capacity: u128,
    #[serde(skip_serializing)]
    pub problems: Vec<Problem>,
    #[serde(skip_serializing)]
    pub peer_problems: Vec<Problem>,
}

impl Status {
    pub fn encrypts(&self) -> bool {
        self.encryption.as_deref().is_some_and(|mode| mode != "off")
    }

    pub fn enforces(&self) -> bool {
        self.network_policy.as_deref() == Some("enforce")
    }
}

#[derive(Deserialize)]
pub struct Doctor {
    findings: Vec<Finding>,
    pub not_checked: Vec<String>,
}

impl Doctor {
    pub fn reports(self, node: &str) -> impl Iterator<Item = Report> {
        self.findings.into_iter().map(|it| Report {
            node: node.into(),
            problem: it.problem,
            evidence: Some(it.evidence),
        })
    }
}

#[derive(Deserialize)]
struct Finding {
    #[serde(flatten)]
    problem: Problem,
    evidence: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Route {
    pub path: Path,
    pub steps: Vec<String>,
}

/// Slower ones are greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    Fast,
    Kernel,
    /// It would not arrive.
    None,
}

#[derive(Deserialize)]
pub struct Peer {
    pub name: String,
    pub transport: Option<String>,
    pub mtu: Option<usize>,
    pub handshake_seconds_ago: Option<u64>,
}
