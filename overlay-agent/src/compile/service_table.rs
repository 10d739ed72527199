//! Every Service's frontends. A change compiles only the Services that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::changes::follow;
use super::services::{Entry, Pods, Surroundings, frontends};
use crate::model::cluster::Listing;
use crate::model::services::{Frontend, Reason, Service, Slice};

#[derive(Default)]
pub struct ServiceTable {
    services: BTreeMap<String, Arc<Service>>,
    slices: BTreeMap<String, Arc<Slice>>,
    around: Surroundings,
    pods: Pods,
    /// By the Service's name. Slices may come before their Service, and go after it.
    parts: BTreeMap<Arc<str>, Parts>,
    /// The Services that have each frontend. Nothing keeps two from one external address.
    claims: BTreeMap<Frontend, Vec<(Arc<str>, Entry)>>,
    outdated: BTreeSet<Arc<str>>,
}

#[derive(Default)]
struct Parts {
    slices: Vec<Arc<Slice>>,
    frontends: Vec<Frontend>,
}

impl ServiceTable {
    pub fn set_objects(&mut self, services: &Listing<Arc<Service>>, slices: &Listing<Arc<Slice>>) {
        for (name, ..) in follow(&mut self.services, services) {
            self.outdated.insert(name.into());
        }
        for (_, old, new) in follow(&mut self.slices, slices) {
            if let Some(old) = old {
                (self.slices_of(&old.service)).retain(|slice| !Arc::ptr_eq(slice, &old));
            }
            if let Some(new) = new {
                self.slices_of(&new.service).push(new.clone());
            }
        }
    }

    fn slices_of(&mut self, service: &str) -> &mut Vec<Arc<Slice>> {
        let name = Arc::<str>::from(service);
        self.outdated.insert(name.clone());
        &mut self.parts.entry(name).or_default().slices
    }

    pub fn set_surroundings(&mut self, around: &Surroundings) {
        if self.around != *around {
            self.around = around.clone();
            self.outdated.extend(self.parts.keys().cloned());
        }
    }

    pub fn set_pods(&mut self, pods: Pods) {
        let mut changed =
            BTreeSet::<IpAddr>::from_iter(pods.keys().chain(self.pods.keys()).copied());
        changed.retain(|address| pods.get(address) != self.pods.get(address));
        self.pods = pods;
        for (name, parts) in self.parts.iter().take_while(|_| !changed.is_empty()) {
            let mut endpoints = parts.slices.iter().flat_map(|slice| &slice.endpoints);
            if endpoints.any(|endpoint| changed.contains(&endpoint.address)) {
                self.outdated.insert(name.clone());
            }
        }
    }

    /// Returns the frontends that have changed.
    pub fn compile(&mut self) -> BTreeSet<Frontend> {
        let mut changed = BTreeSet::new();
        for name in std::mem::take(&mut self.outdated) {
            let parts = self.parts.entry(name.clone()).or_default();
            let service = self.services.get(&*name);
            let compile =
                |service: &Arc<_>| frontends(service, &parts.slices, &self.around, &self.pods);
            let new = service.map(compile).unwrap_or_default();
            let (mut old, now) = (Vec::new(), new.iter().map(|&(frontend, _)| frontend));
            for frontend in std::mem::replace(&mut parts.frontends, now.collect()) {
                let claims = self.claims.entry(frontend).or_default();
                let own = claims.extract_if(.., |(claimant, _)| *claimant == name);
                old.extend(own.map(|(_, entry)| (frontend, entry)));
                if claims.is_empty() {
                    self.claims.remove(&frontend);
                }
            }
            if service.is_none() && parts.slices.is_empty() {
                self.parts.remove(&name);
            }
            if old != new {
                changed.extend(old.iter().chain(&new).map(|&(frontend, _)| frontend));
            }
            for (frontend, entry) in new {
                let claims = self.claims.entry(frontend).or_insert(Vec::with_capacity(1));
                claims.push((name.clone(), entry));
            }
        }
        changed
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.claims.keys().copied()
    }

    /// Each Service that has the frontend, with why kube-proxy keeps it.
    pub fn claims(
        &self,
        frontend: Frontend,
    ) -> impl Iterator<Item = (&str, &Entry, Option<Reason>)> {
        let claims = self.claims.get(&frontend).map_or(&[][..], Vec::as_slice);
        // A Service may name one address twice, as external and as its load balancer's.
        let is_shared = claims.windows(2).any(|pair| {
            pair[0].0 != pair[1].0
                || pair[0].1.reason != pair[1].1.reason
                || pair[0].1.backends != pair[1].1.backends
        });
        let shared = is_shared.then_some(Reason::SharedAddress);
        (claims.iter()).map(move |(name, entry)| (&**name, entry, entry.reason.or(shared)))
    }

    /// `None` if the frontend is not for the maps.
    pub fn backends(&self, frontend: Frontend) -> Option<&Arc<[SocketAddr]>> {
        let (_, entry, reason) = self.claims(frontend).next()?;
        reason.is_none().then_some(&entry.backends)
    }

    /// Whether a UDP flow may stay with its backend.
    pub fn is_serving(&self, frontend: Frontend, backend: SocketAddr) -> bool {
        // A hand-made slice may call an endpoint ready and not serving.
        self.claims(frontend).any(|(_, entry, reason)| {
            entry.serving.binary_search(&backend).is_ok()
                || reason.is_none() && entry.backends.binary_search(&backend).is_ok()
        })
    }
}
