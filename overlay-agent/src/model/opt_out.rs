//! Which pods stay on the kernel path, because the fast path would skip something they rely on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::lease::Lease;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptOuts {
    /// The agent cannot read NetworkPolicies, so any pod might have one.
    pub policies_unknown: bool,
    pub namespaces_with_policy: BTreeSet<String>,
    /// As `namespace/name`.
    pub annotated_pods: BTreeSet<String>,
}

impl OptOuts {
    pub fn reason(&self, lease: &Lease) -> Option<&'static str> {
        let (namespace, name) = (&lease.pod_namespace, &lease.pod_name);
        if lease.bandwidth_limited {
            Some("the bandwidth plugin limits it")
        } else if self.annotated_pods.contains(&format!("{namespace}/{name}")) {
            Some("it has the annotation overlay.internal/datapath: kernel")
        } else if self.namespaces_with_policy.contains(namespace) {
            Some("its namespace has a NetworkPolicy")
        } else if self.policies_unknown {
            Some("the agent cannot read NetworkPolicies")
        } else if namespace.is_empty() && !self.namespaces_with_policy.is_empty() {
            Some("its namespace is unknown, and may have a NetworkPolicy")
        } else {
            None
        }
    }
}
