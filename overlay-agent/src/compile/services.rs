//! Finds a Service's frontends, the backends that kube-proxy would give a pod of this node, and
//! whether eBPF can do the same.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::model::family::Family;
use crate::model::plan::{Local, Peer};
use crate::model::services::{
    AddressKind, Endpoint, Frontend, Port, Protocol, ProxySettings, Reason, Service, Slice,
};
use crate::model::subnet::Subnet;

/// All that a Service's fate depends on, apart from its own objects and this node's pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surroundings {
    pub zone: String,
    pub proxy: ProxySettings,
    /// Without those that IPVS gives itself.
    pub host_addresses: BTreeSet<IpAddr>,
    pub subnets: PodSubnets,
}

/// This node's pods, and whether each is on the fast path.
pub type Pods = BTreeMap<IpAddr, bool>;

/// Each list is in order, with no overlaps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSubnets {
    pub own: Vec<Subnet>,
    pub remote: Vec<Subnet>,
    /// Those of `remote` that only the kernel can send to.
    pub slow: Vec<Subnet>,
}

impl PodSubnets {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        let all = peers
            .iter()
            .flat_map(|peer| local.routed(peer).map(move |subnet| (peer, subnet)));
        let is_slow = |&(peer, subnet): &(&Peer, Subnet)| {
            peer.link_for(subnet.family()).is_none() && peer.end_for(subnet.family()).kernel_path
        };
        let slow = Subnet::union(all.filter(is_slow).map(|(_, subnet)| subnet));
        Self {
            own: Subnet::union(local.subnets.iter().copied()),
            remote: Subnet::union(peers.iter().flat_map(|peer| local.routed(peer))),
            slow,
        }
    }
}

fn is_in(subnets: &[Subnet], address: IpAddr) -> bool {
    let after = subnets.partition_point(|subnet| subnet.first() <= address);
    subnets[..after]
        .last()
        .is_some_and(|subnet| subnet.contains(address))
}

/// What one Service makes of a frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: AddressKind,
    /// Those that a new flow may get, in order.
    pub backends: Arc<[SocketAddr]>,
    /// For UDP, those that a flow may stay with, in order.
    pub serving: Box<[SocketAddr]>,
    /// Why it stays with kube-proxy.
    pub reason: Option<Reason>,
}

pub fn frontends(
    service: &Service,
    slices: &[Arc<Slice>],
    around: &Surroundings,
    pods: &Pods,
) -> Vec<(Frontend, Entry)> {
    let mut found = Vec::new();
    for &(address, kind) in &service.addresses {
        if kind == AddressKind::ExternalIP && around.proxy.ignores_external_ips {
            continue;
        }
        let slices = slices.iter().filter(|slice| slice.family.has(address));
        for port in &service.ports {
            let endpoints = endpoints(slices.clone(), port);
            let is_local = kind == AddressKind::ClusterIP && service.is_internal_local;
            let backends = choose(&endpoints, is_local, &around.zone);
            let frontend = Frontend {
                address: SocketAddr::new(address, port.number),
                protocol: port.protocol,
            };
            let is_odd = slices.clone().any(|slice| slice.has_odd_address);
            let reason = (obstacle(service, frontend, kind, around))
                .or(is_odd.then_some(Reason::OddAddress))
                .or_else(|| obstacle_among(&backends, &around.subnets, pods));
            let has_pod = |to: IpAddr| pods.contains_key(&to) || is_in(&around.subnets.remote, to);
            let serving = endpoints.iter().filter(|(backend, endpoint)| {
                port.protocol == Protocol::Udp && endpoint.is_serving && has_pod(backend.ip())
            });
            let entry = Entry {
                kind,
                serving: serving.map(|(&backend, _)| backend).collect(),
                backends: backends.into(),
                reason,
            };
            found.push((frontend, entry));
        }
    }
    found
}

type Endpoints<'a> = BTreeMap<SocketAddr, &'a Endpoint>;

/// A new pod may have a terminating one's address, and then it is the one that counts.
fn endpoints<'a>(slices: impl Iterator<Item = &'a Arc<Slice>>, wanted: &Port) -> Endpoints<'a> {
    let mut all = Endpoints::new();
    for slice in slices {
        let is_wanted =
            |port: &&Port| (&port.name, port.protocol) == (&wanted.name, wanted.protocol);
        for port in slice.ports.iter().filter(is_wanted) {
            for endpoint in &slice.endpoints {
                let held = all.entry(SocketAddr::new(endpoint.address, port.number));
                let held = held.or_insert(endpoint);
                // Two slices may disagree, and the order in which they came must not matter.
                if (!endpoint.is_terminating, endpoint) > (!held.is_terminating, held) {
                    *held = endpoint;
                }
            }
        }
    }
    all
}

/// Ready endpoints, narrowed by their hints; with none, those that still serve as they terminate.
fn choose(endpoints: &Endpoints, is_local: bool, zone: &str) -> Vec<SocketAddr> {
    let those = |wanted: &dyn Fn(&Endpoint) -> bool| {
        let eligible = (endpoints.iter())
            .filter(|(_, endpoint)| (endpoint.is_on_this_node || !is_local) && wanted(endpoint));
        Some(Vec::from_iter(eligible.map(|(&backend, _)| backend))).filter(|all| !all.is_empty())
    };
    // Hints count only if every ready endpoint has one.
    let hinted = |is_for_us: &dyn Fn(&Endpoint) -> Option<bool>| {
        let is_unhinted = |endpoint: &&Endpoint| endpoint.is_ready && is_for_us(endpoint).is_none();
        (!is_local && !endpoints.values().any(is_unhinted)).then_some(())?;
        those(&|endpoint| endpoint.is_ready && is_for_us(endpoint) == Some(true))
    };
    let is_for_our_zone = |Endpoint { for_zones, .. }: &Endpoint| {
        (!for_zones.is_empty()).then(|| for_zones.iter().any(|name| **name == *zone))
    };
    (hinted(&|endpoint| endpoint.is_for_this_node))
        .or_else(|| hinted(&is_for_our_zone))
        .or_else(|| those(&|endpoint| endpoint.is_ready))
        .or_else(|| those(&|endpoint| endpoint.is_serving && endpoint.is_terminating))
        .unwrap_or_default()
}

fn obstacle(
    service: &Service,
    frontend: Frontend,
    kind: AddressKind,
    Surroundings {
        proxy,
        host_addresses,
        ..
    }: &Surroundings,
) -> Option<Reason> {
    let (address, is_external) = (frontend.address.ip(), kind != AddressKind::ClusterIP);
    let is_guarded = kind == AddressKind::LoadBalancer && service.has_source_ranges;
    let knows_pods = proxy.knows_pods_in.contains(&Family::of(address));
    [
        (frontend.protocol == Protocol::Sctp, Reason::Sctp),
        (proxy.masquerades_all, Reason::MasqueradeAll),
        (proxy.has_own_scheduler, Reason::IpvsScheduler),
        (service.has_affinity, Reason::SessionAffinity),
        (host_addresses.contains(&address), Reason::HostAddress),
        (
            is_external && !service.is_external_local,
            Reason::ExternalTrafficPolicy,
        ),
        (is_guarded, Reason::SourceRanges),
        (is_external && !knows_pods, Reason::PodsNotRecognised),
    ]
    .into_iter()
    .find_map(|(applies, reason)| applies.then_some(reason))
}

/// One such backend leaves the whole frontend to kube-proxy, or the others would get its share.
fn obstacle_among(backends: &[SocketAddr], subnets: &PodSubnets, pods: &Pods) -> Option<Reason> {
    let of_one = |address: IpAddr| match pods.get(&address) {
        Some(true) => None,
        Some(false) => Some(Reason::BackendOnKernelPath),
        None if is_in(&subnets.slow, address) => Some(Reason::BackendOnKernelPath),
        None if is_in(&subnets.remote, address) => None,
        None if is_in(&subnets.own, address) => Some(Reason::BackendOnKernelPath),
        None => Some(Reason::BackendOutsidePods),
    };
    (backends.is_empty().then_some(Reason::NoBackends))
        .or_else(|| backends.iter().find_map(|backend| of_one(backend.ip())))
}
