//! The enforcer's own copy of the sources, so that it compiles without holding up their watches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::compile::changes::follow;
use crate::compile::policy::Compiler;
use crate::model::cluster::{Failure, Listing};
use crate::model::policy::labels::Labels;
use crate::model::policy::mode::Mode;
use crate::model::policy::sources::{Scope, Scopes, Sources};
use crate::model::policy::{Holder, Policy};
use crate::model::problem::Problem;

type Held<T> = BTreeMap<String, Arc<T>>;

#[derive(Default)]
pub struct Inputs {
    pub mode: Option<Mode>,
    pub has_sought_mode: bool,
    pub mode_problem: Option<Problem>,
    /// `None` while it is unknown.
    pub covered: Option<BTreeSet<String>>,
    /// It is from the API server, and not from a file that may be older than the rules.
    pub is_covered_current: bool,
    /// It is unknown, and not merely on its way.
    pub is_covered_refused: bool,
    policies: [Held<Policy>; 2],
    pub namespaces: Held<Labels>,
    pub local_pods: Held<Holder>,
    peers: BTreeMap<Scope, Held<Holder>>,
    /// The first kind that a plan needs and that has not been listed.
    pub unlisted: Option<&'static str>,
    /// A kind that the API server refuses to show, with its answer.
    pub refused: Option<(&'static str, String)>,
}

impl Inputs {
    /// Returns whether anything but the peers has changed. Those go to the compiler.
    pub fn adopt(&mut self, sources: &Sources, compiler: &mut Compiler) -> bool {
        fn changes<T: PartialEq>(held: &mut Held<T>, listing: &Listing<Arc<T>>) -> bool {
            listing.items.is_some() && follow(held, listing).iter().any(|(_, old, new)| old != new)
        }
        let before = (self.mode, self.unlisted);
        (self.mode, self.has_sought_mode) = (sources.mode, sources.has_sought_mode);
        self.mode_problem = sources.mode_problem.clone();
        let mut is_new = changes(&mut self.policies[0], &sources.policies)
            | changes(&mut self.policies[1], &sources.cluster_policies)
            | changes(&mut self.namespaces, &sources.namespaces)
            | changes(&mut self.local_pods, &sources.local_pods);
        if sources.cluster_policies.failure == Some(Failure::NotInstalled) {
            is_new |= !std::mem::take(&mut self.policies[1]).is_empty();
        }
        let covered = sources.covered.items.as_ref().map(BTreeMap::keys);
        if let Some(covered) =
            covered.filter(|now| !self.covered.as_ref().is_some_and(|it| now.clone().eq(it)))
        {
            (self.covered, is_new) = (Some(covered.cloned().collect()), true);
        }
        let is_current = sources.covered.is_current();
        is_new |= std::mem::replace(&mut self.is_covered_current, is_current) != is_current;
        self.is_covered_refused = self.covered.is_none() && sources.covered.failure.is_some();

        let none = Listing::empty();
        for (scope, _) in sources
            .peers
            .iter()
            .filter(|(_, listing)| listing.items.is_some())
        {
            self.peers.entry(scope.clone()).or_default();
        }
        self.peers.retain(|scope, held| {
            let listing = sources.peers.get(scope).filter(|it| it.items.is_some());
            for (_, old, new) in follow(held, listing.unwrap_or(&none)) {
                compiler.replace_peer(old, new);
            }
            listing.is_some()
        });

        fn state<'a, T>(
            kind: &'static str,
            listing: &'a Listing<T>,
        ) -> (&'static str, bool, Option<&'a Failure>) {
            let is_known =
                listing.items.is_some() || listing.failure == Some(Failure::NotInstalled);
            (kind, is_known, listing.failure.as_ref())
        }
        let own = [
            state("networkpolicies", &sources.policies),
            state("clusternetworkpolicies", &sources.cluster_policies),
            state("namespaces", &sources.namespaces),
            state("pods", &sources.local_pods),
        ];
        self.unlisted = own
            .iter()
            .find(|(_, is_known, _)| !is_known)
            .map(|&(kind, ..)| kind);
        let of_peers = sources.peers.iter().map(|(scope, listing)| match scope {
            Scope::Nodes => state("nodes", listing),
            _ => state("pods", listing),
        });
        self.refused =
            own.into_iter()
                .chain(of_peers)
                .find_map(|(kind, _, failure)| match failure? {
                    Failure::Forbidden(why) => Some((kind, why.clone())),
                    _ => None,
                });
        is_new || before != (self.mode, self.unlisted)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.iter().flat_map(BTreeMap::values)
    }

    pub fn has_listed(&self, scopes: &Scopes) -> bool {
        scopes.iter().all(|scope| self.peers.contains_key(scope))
    }
}
