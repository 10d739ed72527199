//! All that was read for policy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::labels::Labels;
use super::mode::Mode;
use super::{Holder, Policy};
use crate::model::cluster::Listing;
use crate::model::problem::Problem;

/// Which peers one watch follows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Namespace(String),
    AllPods,
    Nodes,
}

#[derive(Default)]
pub struct Sources {
    /// `None` until it is decided.
    pub mode: Option<Mode>,
    /// Whether there has been one attempt to read or record the mode.
    pub has_sought_mode: bool,
    pub mode_problem: Option<Problem>,
    /// The namespaces in which a policy may select a pod, or `*`. The listings below are followed
    /// only once there is one.
    pub covered: Listing<()>,
    pub policies: Listing<Arc<Policy>>,
    pub cluster_policies: Listing<Arc<Policy>>,
    pub namespaces: Listing<Arc<Labels>>,
    pub local_pods: Listing<Arc<Holder>>,
    /// Other nodes' pods, and Nodes.
    pub peers: BTreeMap<Scope, Listing<Arc<Holder>>>,
}

pub type Scopes = BTreeSet<Scope>;
