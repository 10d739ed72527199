//! Which pods stay on the kernel path, because the fast path would skip something they rely on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::lease::Lease;
use super::other_policy::{ALL_NAMESPACES, PolicyKind};

const UNREADABLE: &str = "the agent cannot read NetworkPolicies";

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
        let namespace = &lease.pod_namespace;
        if let Some(reason) = self.own_reason(lease) {
            Some(reason)
        } else if self.namespaces_with_policy.contains(namespace) {
            (self.other_policy(namespace)).or(Some("its namespace has a NetworkPolicy"))
        } else if self.policies_unknown {
            (self.other_policy(ALL_NAMESPACES)).or(Some(UNREADABLE))
        } else if namespace.is_empty() && !self.namespaces_with_policy.is_empty() {
            Some("its namespace is unknown, and may have a NetworkPolicy")
        } else {
            None
        }
    }

    /// For a pod whose NetworkPolicies and ClusterNetworkPolicies the programs enforce.
    pub(crate) fn reason_under_enforcement(&self, lease: &Lease) -> Option<&'static str> {
        let has = |label: String| self.namespaces_with_policy.contains(&label);
        let is_explained = has(PolicyKind::Cluster.label(ALL_NAMESPACES));
        let may_cover = |&kind: &PolicyKind| match lease.pod_namespace.as_str() {
            _ if kind == PolicyKind::Cluster => false,
            "" => (self.namespaces_with_policy.iter()).any(|it| it.starts_with(&kind.label(""))),
            own => has(kind.label(own)) || has(kind.label(ALL_NAMESPACES)),
        };
        (self.own_reason(lease))
            .or_else(|| {
                PolicyKind::ALL
                    .into_iter()
                    .find(may_cover)
                    .map(PolicyKind::reason)
            })
            .or_else(|| (self.policies_unknown && !is_explained).then_some(UNREADABLE))
    }

    fn own_reason(&self, lease: &Lease) -> Option<&'static str> {
        let (namespace, name) = (&lease.pod_namespace, &lease.pod_name);
        if lease.bandwidth_limited {
            return Some("the bandwidth plugin limits it");
        }
        (self.annotated_pods.contains(&format!("{namespace}/{name}")))
            .then_some("it has the annotation overlay.internal/datapath: kernel")
    }

    fn other_policy(&self, namespace: &str) -> Option<&'static str> {
        let mut kinds = PolicyKind::ALL.into_iter();
        let kind = kinds.find(|kind| self.namespaces_with_policy.contains(&kind.label(namespace)));
        kind.map(PolicyKind::reason)
    }
}
