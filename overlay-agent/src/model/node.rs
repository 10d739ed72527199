//! A Kubernetes Node, cut down to what the network depends on. Values stay as text, so that one bad
//! value becomes a problem of its Node and not a failure to read the list.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::problem::Problem;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub name: String,
    pub uid: String,
    /// RFC 3339 in UTC, which sorts by age.
    pub created: String,
    pub pod_cidrs: Vec<String>,
    pub internal_ips: Vec<String>,
    /// Only those that overlay reads.
    pub annotations: BTreeMap<String, String>,
    /// Whether the condition NetworkUnavailable is there and False.
    pub network_is_available: bool,
}

impl Node {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

/// What the sources know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// `None` until one complete listing has arrived. Nothing is pruned before that.
    pub nodes: Option<BTreeMap<String, Node>>,
    /// What is wrong with the source itself.
    pub problems: Vec<Problem>,
}
