//! Everything that was read from the API or the nodes file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calico;
use super::node::Node;
use super::problem::Problem;
use super::subnet::Subnet;

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub nodes: Listing<Node>,
    /// The namespace of each NetworkPolicy, and each that a policy of another API may cover.
    pub policies: Listing<String>,
    /// This node's pods that ask for the kernel path.
    pub opted_out_pods: Listing<()>,
    pub claims: Listing<Claim>,
    pub calico_blocks: Listing<calico::Block>,
    pub calico_affinities: Listing<calico::Block>,
    pub calico_pools: Listing<calico::Pool>,
    /// The `pod-network` key of overlay's ConfigMap.
    pub added_networks: Listing<String>,
    /// `None` until the cluster has been asked.
    pub declared: Option<Declared>,
    /// True for a nodes file, where only `nodes` is known.
    #[serde(skip)]
    pub is_offline: bool,
    /// What is wrong with the nodes file, or what a background task reports.
    #[serde(skip)]
    pub problems: Vec<Problem>,
}

impl Cluster {
    pub fn offline() -> Self {
        Self {
            policies: Listing::empty(),
            opted_out_pods: Listing::empty(),
            claims: Listing::empty(),
            calico_blocks: Listing::empty(),
            calico_affinities: Listing::empty(),
            calico_pools: Listing::empty(),
            added_networks: Listing::empty(),
            declared: Some(Declared::default()),
            is_offline: true,
            ..Self::default()
        }
    }

    /// Whether every source has answered once, if only with a refusal. Any failure of the policies
    /// counts, because a node can run without them: its pods then use the kernel path.
    pub fn is_complete(&self) -> bool {
        self.nodes.items.is_some()
            && self.declared.is_some()
            && (self.policies.items.is_some() || self.policies.failure.is_some())
            && self.opted_out_pods.has_answered()
            && self.claims.has_answered()
            && self.calico_blocks.has_answered()
            && self.calico_affinities.has_answered()
            && self.calico_pools.has_answered()
            && self.added_networks.has_answered()
    }

    /// Fills in what the API has not answered from a saved copy.
    pub fn restore(&mut self, saved: Self) {
        self.nodes.restore(saved.nodes);
        self.policies.restore(saved.policies);
        self.opted_out_pods.restore(saved.opted_out_pods);
        self.claims.restore(saved.claims);
        self.calico_blocks.restore(saved.calico_blocks);
        self.calico_affinities.restore(saved.calico_affinities);
        self.calico_pools.restore(saved.calico_pools);
        self.added_networks.restore(saved.added_networks);
        self.declared = self.declared.take().or(saved.declared);
    }

    /// The same, with no other Nodes than these.
    pub fn with_only<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        let nodes = nodes
            .into_iter()
            .map(|node| (node.name.clone(), node.clone()));
        Self {
            nodes: Listing {
                items: self.nodes.items.as_ref().map(|_| nodes.collect()),
                failure: self.nodes.failure.clone(),
            },
            policies: self.policies.clone(),
            opted_out_pods: self.opted_out_pods.clone(),
            claims: self.claims.clone(),
            calico_blocks: self.calico_blocks.clone(),
            calico_affinities: self.calico_affinities.clone(),
            calico_pools: self.calico_pools.clone(),
            added_networks: self.added_networks.clone(),
            declared: self.declared.clone(),
            is_offline: self.is_offline,
            problems: self.problems.clone(),
        }
    }

    /// For a task that reports beside others. True if its own problems have changed.
    pub(crate) fn replace_problems(
        &mut self,
        is_own: impl Fn(&Problem) -> bool,
        new: impl IntoIterator<Item = Problem>,
    ) -> bool {
        let new = Vec::from_iter(new);
        let held = self.problems.iter().filter(|problem| is_own(problem));
        let changes = !held.eq(&new);
        if changes {
            self.problems.retain(|problem| !is_own(problem));
            self.problems.extend(new);
        }
        changes
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.items.as_ref()?.get(name)
    }
}

/// The objects of one kind, by name or by namespace and name.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Listing<T> {
    /// `None` until one complete listing has arrived. Nothing is pruned before that.
    pub items: Option<BTreeMap<String, T>>,
    /// Why `items` is missing or no longer followed.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Failure {
    /// The API has no such kind.
    NotInstalled,
    Forbidden(String),
    Unavailable(String),
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self {
            items: None,
            failure: None,
        }
    }
}

impl<T> Listing<T> {
    pub fn of(items: BTreeMap<String, T>) -> Self {
        Self {
            items: Some(items),
            failure: None,
        }
    }

    pub fn empty() -> Self {
        Self::of(BTreeMap::new())
    }

    /// Whether it is being followed, and so fit to base API writes on.
    pub fn is_current(&self) -> bool {
        self.items.is_some() && self.failure.is_none()
    }

    fn restore(&mut self, saved: Self) {
        if !self.has_answered() {
            let unanswered = || Failure::Unavailable("it has not answered yet".into());
            self.failure = saved
                .failure
                .or(self.failure.take())
                .or_else(|| Some(unanswered()));
            self.items = saved.items;
        }
    }

    pub fn has_answered(&self) -> bool {
        self.items.is_some()
            || matches!(
                self.failure,
                Some(Failure::NotInstalled | Failure::Forbidden(_))
            )
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> + Clone {
        self.items.iter().flatten()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.iter().map(|(_, value)| value)
    }
}

/// The ranges that the cluster's own configuration names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub pod_networks: Vec<Subnet>,
    /// Where `pod_networks` was read.
    pub origin: String,
    pub service_networks: Vec<Subnet>,
    /// flannel's DirectRouting. Its nodes then send with no tunnel, whatever ours expect.
    pub direct_routing: bool,
}

/// A SubnetClaim object. It counts only once confirmed: see [`crate::compile::allocation`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub uid: String,
    pub node: String,
    pub node_uid: String,
    pub subnet: Subnet,
    pub confirmed: bool,
}

impl Claim {
    /// Two claims for the very same range cannot both be created.
    pub fn name_for(subnet: Subnet) -> String {
        subnet.to_string().replace(['.', ':', '/'], "-")
    }

    /// A Node that is deleted and registers again is another Node.
    pub fn belongs_to(&self, node: &Node) -> bool {
        self.node == node.name && self.node_uid == node.uid
    }
}
