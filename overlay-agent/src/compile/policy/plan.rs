//! Finds which policies bind which of this node's pods, and whose pods their rules need to know.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::model::lease::PodAddress;
use crate::model::policy::labels::Labels;
use crate::model::policy::sources::{Scope, Scopes};
use crate::model::policy::{Direction, Holder, Namespaces, Peer, Policy, Ports, Rule};

/// Each is a connection to the API server. Beyond this many, one watch follows all pods.
const MOST_WATCHES: usize = 128;

/// A pod of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// As `NAMESPACE/NAME`.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// `None` if another network started it.
    pub device: Option<PodAddress>,
    /// `None` if the API server has not told of it.
    pub pod: Option<Arc<Holder>>,
    /// It is not known, and a policy may select it.
    pub is_closed: bool,
}

/// The policies that have a say, in the order in which they decide. `None` if the pod is not
/// isolated. A closed pod has an empty list.
pub type Binding = Option<Vec<Arc<Policy>>>;

#[derive(Default)]
pub struct Plan {
    /// With a binding for each direction.
    pub subjects: Vec<(Subject, [Binding; 2])>,
    pub namespaces: BTreeMap<String, Arc<Labels>>,
    /// Those of all rules that bind a pod.
    pub peers: HashSet<Peer>,
    /// Those that an egress rule has, which differ from one peer to the next.
    pub port_names: BTreeSet<String>,
    pub scopes: Scopes,
}

impl Plan {
    pub fn new<'a>(
        policies: impl IntoIterator<Item = &'a Arc<Policy>>,
        namespaces: BTreeMap<String, Arc<Labels>>,
        subjects: Vec<Subject>,
    ) -> Self {
        let mut plan = Self {
            namespaces,
            ..Self::default()
        };
        let mut by_namespace = BTreeMap::<Option<&str>, Vec<_>>::new();
        for policy in policies {
            let namespace = match &policy.subject.namespaces {
                Namespaces::Named(name) => Some(name.as_str()),
                Namespaces::Matching(_) => None,
            };
            by_namespace.entry(namespace).or_default().push(policy);
        }
        let mut seen = HashSet::new();
        for subject in subjects {
            let mut selecting = Vec::<Arc<Policy>>::new();
            if let Some(pod) = &subject.pod {
                let labels = plan.labels_of(&pod.namespace);
                let near = [Some(&*pod.namespace), None].map(|key| by_namespace.get(&key));
                let near = near.into_iter().flatten().flatten().copied();
                selecting.extend(
                    near.filter(|policy| policy.subject.selects(pod, &labels))
                        .cloned(),
                );
            }
            selecting
                .sort_by(|a, b| (a.tier, a.priority, &a.name).cmp(&(b.tier, b.priority, &b.name)));
            let bindings = Direction::BOTH.map(|direction| {
                let mut policies = selecting.clone();
                policies.retain(|policy| policy.rules(direction).is_some());
                for policy in policies
                    .iter()
                    .filter(|&it| seen.insert((Arc::as_ptr(it), direction)))
                {
                    for rule in policy.rules(direction).unwrap_or_default() {
                        plan.note(rule, direction);
                    }
                }
                (subject.is_closed || !policies.is_empty()).then_some(policies)
            });
            plan.subjects.push((subject, bindings));
        }
        plan.find_scopes();
        plan
    }

    fn note(&mut self, rule: &Rule, direction: Direction) {
        self.peers.extend(rule.peers.iter().flatten().cloned());
        for ports in rule.ports.iter().flatten() {
            if let (Ports::Named(_, name), Direction::Egress) = (ports, direction) {
                self.port_names.insert(name.clone());
                // An address may be any pod's.
                let is_block = |peer: &Peer| matches!(peer, Peer::Block { .. });
                if rule
                    .peers
                    .as_ref()
                    .is_none_or(|peers| peers.iter().any(is_block))
                {
                    self.scopes.insert(Scope::AllPods);
                }
            }
        }
    }

    fn find_scopes(&mut self) {
        let (mut names, mut selectors) = (BTreeSet::new(), HashSet::new());
        for peer in &self.peers {
            match peer {
                Peer::Pods(pods) => match &pods.namespaces {
                    Namespaces::Named(name) => _ = names.insert(name),
                    Namespaces::Matching(selector) => _ = selectors.insert(selector),
                },
                Peer::Nodes(_) => _ = self.scopes.insert(Scope::Nodes),
                Peer::Block { .. } => {}
            }
        }
        let matching = (self.namespaces.iter())
            .filter(|(_, labels)| selectors.iter().any(|selector| selector.matches(labels)));
        names.extend(matching.map(|(name, _)| name).take(MOST_WATCHES + 1));
        // Such a selector takes in each new namespace, whose first pod would wait for a listing.
        let is_wide = selectors
            .iter()
            .any(|selector| selector.matches(&Labels::default()));
        if is_wide || names.len() > MOST_WATCHES || self.scopes.contains(&Scope::AllPods) {
            self.scopes.insert(Scope::AllPods);
        } else {
            self.scopes
                .extend(names.into_iter().cloned().map(Scope::Namespace));
        }
    }

    /// A pod may be seen before its namespace.
    pub fn labels_of(&self, namespace: &str) -> Cow<'_, Labels> {
        match self.namespaces.get(namespace) {
            Some(labels) => Cow::Borrowed(labels),
            None => Cow::Owned(Labels::of_namespace(namespace, [])),
        }
    }

    /// Whether a pod that was isolated before has other rules now.
    pub(super) fn changes_rules_of(&self, before: &Self) -> bool {
        let is_same = |a: &Binding, b: &Binding| match (a, b) {
            (Some(a), Some(b)) => a.iter().map(Arc::as_ptr).eq(b.iter().map(Arc::as_ptr)),
            (a, b) => a.is_none() && b.is_none(),
        };
        let now = BTreeMap::from_iter(self.subjects.iter().map(|(it, now)| (&it.addresses, now)));
        before.subjects.iter().any(|(subject, old)| {
            let is_kept =
                |new: &&[Binding; 2]| is_same(&old[0], &new[0]) && is_same(&old[1], &new[1]);
            old.iter().any(Option::is_some) && !now.get(&subject.addresses).is_none_or(is_kept)
        })
    }
}
