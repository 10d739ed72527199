//! A Kubernetes Node, cut down to what the network depends on. Values stay as text, so that one bad
//! value becomes a problem of its Node and not a failure to read the list.

use serde::{Deserialize, Serialize};

use super::annotations::Annotations;
use super::{calico, flannel};

/// Set to `kernel` by the operator, on a Node or a Pod.
pub const DATAPATH: &str = "overlay.internal/datapath";
/// Published by each agent, since flannel's annotations carry neither.
pub const PORT: &str = "overlay.internal/port";
pub const MTU: &str = "overlay.internal/mtu";
/// Published by an agent that takes packets with no tunnel from nodes on its link.
pub const DIRECT_ROUTING: &str = "overlay.internal/direct-routing";

/// Our reason in the NetworkUnavailable condition. flannel and Calico write their own when they
/// start, so unlike an annotation it cannot outlive a rollback.
pub const OVERLAY_IS_UP: &str = "OverlayIsUp";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub name: String,
    pub uid: String,
    /// RFC 3339 in UTC, which sorts by age.
    pub created: String,
    pub pod_cidrs: Vec<String>,
    pub internal_ips: Vec<String>,
    pub external_ips: Vec<String>,
    pub annotations: Annotations,
    pub is_windows: bool,
    /// Whether overlay is the network that last declared itself up on this node.
    pub runs_overlay: bool,
}

impl Node {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)
    }

    pub fn runs_flannel(&self) -> bool {
        self.has_flannel_annotations() && !self.runs_overlay
    }

    /// Whether a pod network has run on it, so that it may have pods.
    pub fn has_announced(&self) -> bool {
        self.runs_overlay || self.has_flannel_annotations()
    }

    /// flannel's name for the backend that it has announced.
    pub(crate) fn flannel_backend(&self) -> Option<&str> {
        (self.annotation(flannel::BACKEND_TYPE)).filter(|_| self.has_flannel_annotations())
    }

    pub(crate) fn runs_calico(&self) -> bool {
        self.annotation(calico::ADDRESS).is_some() && !self.runs_overlay
    }

    /// Whether it has published a tunnel end in flannel's way.
    pub fn has_flannel_annotations(&self) -> bool {
        self.annotation(flannel::MANAGED) == Some("true")
    }
}
