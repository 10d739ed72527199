//! Policies of other APIs than NetworkPolicy. Their enforcers need the kernel path too.
//!
//! They travel among [`super::cluster::Cluster::policies`], under keys that no NetworkPolicy can have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cluster::{Failure, Listing};

/// In place of a namespace.
pub const ALL_NAMESPACES: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PolicyKind {
    Cluster,
    Admin,
    BaselineAdmin,
    CalicoGlobal,
    Calico,
}

impl PolicyKind {
    pub const ALL: [Self; 5] = [
        Self::Cluster,
        Self::Admin,
        Self::BaselineAdmin,
        Self::CalicoGlobal,
        Self::Calico,
    ];

    pub fn is_calicos(self) -> bool {
        matches!(self, Self::CalicoGlobal | Self::Calico)
    }

    /// The first that has the kind counts.
    pub fn groups(self) -> &'static [&'static str] {
        match self.is_calicos() {
            true => &["crd.projectcalico.org", "projectcalico.org"],
            false => &["policy.networking.k8s.io"],
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Cluster => "clusternetworkpolicies",
            Self::Admin => "adminnetworkpolicies",
            Self::BaselineAdmin => "baselineadminnetworkpolicies",
            Self::CalicoGlobal => "globalnetworkpolicies",
            Self::Calico => "networkpolicies",
        }
    }

    /// As kubectl takes it.
    pub fn resource(self) -> String {
        format!("{}.{}", self.plural(), self.groups()[0])
    }

    /// Why a pod takes the kernel path.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Cluster => "a ClusterNetworkPolicy may cover it",
            Self::Admin => "an AdminNetworkPolicy may cover it",
            Self::BaselineAdmin => "a BaselineAdminNetworkPolicy may cover it",
            Self::CalicoGlobal => "a Calico GlobalNetworkPolicy may cover it",
            Self::Calico => "a Calico NetworkPolicy may cover it",
        }
    }

    /// With its article.
    pub fn name(self) -> &'static str {
        self.reason().trim_end_matches(" may cover it")
    }

    /// Stands among the namespaces with a policy, to tell which kind of policy that is.
    pub fn label(self, namespace: &str) -> String {
        format!("{self:?}:{namespace}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OtherPolicy {
    /// At least one object of the kind may cover pods of this namespace.
    Covers(PolicyKind, String),
    /// The cluster has the kind, and does not show its objects.
    Unreadable(PolicyKind, Failure),
    /// The API server does not say which kinds it has.
    Undiscovered(Failure),
}

impl OtherPolicy {
    pub fn kind(&self) -> Option<PolicyKind> {
        match self {
            Self::Covers(kind, _) | Self::Unreadable(kind, _) => Some(*kind),
            Self::Undiscovered(_) => None,
        }
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Covers(_, namespace) => namespace,
            _ => ALL_NAMESPACES,
        }
    }

    pub fn all_in(policies: &Listing<String>) -> impl Iterator<Item = Self> + '_ {
        let keys = policies.iter().map(|(key, _)| key);
        (keys.filter(|key| is_key(key))).filter_map(|key| serde_json::from_str(key).ok())
    }

    /// Makes these the listing's only ones. True if that changed it.
    pub fn replace_all(policies: &mut Listing<String>, wanted: &[Self]) -> bool {
        let Some(items) = &mut policies.items else {
            return false;
        };
        let entry = |policy: &Self| {
            let key = serde_json::json!(policy).to_string();
            (key, policy.namespace().to_owned())
        };
        let wanted = BTreeMap::from_iter(wanted.iter().map(entry));
        let differs = !items.iter().filter(|(key, _)| is_key(key)).eq(&wanted);
        if differs {
            items.retain(|key, _| !is_key(key));
            items.extend(wanted);
        }
        differs
    }
}

fn is_key(key: &str) -> bool {
    key.starts_with('{')
}

pub fn cover_all(policies: &Listing<String>) -> bool {
    policies.values().any(|covered| covered == ALL_NAMESPACES)
}
