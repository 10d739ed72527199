//! Which pods stay on the kernel path, because the fast path would skip something they rely on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::lease::Lease;
use super::other_policy::{ALL_NAMESPACES, PolicyKind};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptOuts {
    /// Any pod might have a policy: the agent cannot read them, or one covers all namespaces.
    pub policies_unknown: bool,
    /// Also labels, which no namespace is named like, for the policies of other APIs.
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
            (self.other_policy(namespace)).or(Some("its namespace has a NetworkPolicy"))
        } else if self.policies_unknown {
            (self.other_policy(ALL_NAMESPACES)).or(Some("the agent cannot read NetworkPolicies"))
        } else if namespace.is_empty() && !self.namespaces_with_policy.is_empty() {
            Some("its namespace is unknown, and may have a NetworkPolicy")
        } else {
            None
        }
    }

    fn other_policy(&self, namespace: &str) -> Option<&'static str> {
        let mut kinds = PolicyKind::ALL.into_iter();
        let kind = kinds.find(|kind| self.namespaces_with_policy.contains(&kind.label(namespace)));
        kind.map(PolicyKind::reason)
    }
}
