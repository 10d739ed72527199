use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use proptest::prelude::*;

use crate::compile::service_table::ServiceTable;
use crate::compile::services::{Entry, PodSubnets, Pods, Surroundings, frontends};
use crate::model::cluster::Listing;
use crate::model::family::Family;
use crate::model::services::{
    AddressKind, Endpoint, Frontend, Port, Protocol, Reason, Service, Slice,
};

fn port(protocol: Protocol, number: u16) -> Port {
    Port {
        name: "main".into(),
        protocol,
        number,
    }
}

fn service(last_byte: u8) -> Service {
    Service {
        addresses: vec![([10, 96, 0, last_byte].into(), AddressKind::ClusterIP)],
        ports: vec![port(Protocol::Udp, 53)],
        ..Service::default()
    }
}

/// Node 0 is this one, 1 is a peer, and 2 is a peer on the kernel path.
fn pod(node: u8, last_byte: u8) -> IpAddr {
    [10, 244, node, last_byte].into()
}

fn ready(node: u8, last_byte: u8) -> Endpoint {
    Endpoint {
        address: pod(node, last_byte),
        is_ready: true,
        is_serving: true,
        is_terminating: false,
        is_on_this_node: node == 0,
        is_for_this_node: None,
        for_zones: Box::default(),
    }
}

fn terminating(node: u8, last_byte: u8) -> Endpoint {
    Endpoint {
        is_ready: false,
        is_terminating: true,
        ..ready(node, last_byte)
    }
}

fn for_zone(zone: &str, last_byte: u8) -> Endpoint {
    Endpoint {
        for_zones: [zone.into()].into(),
        ..ready(1, last_byte)
    }
}

fn slice(service: &str, endpoints: Vec<Endpoint>) -> Arc<Slice> {
    Arc::new(Slice {
        service: service.into(),
        family: Family::V4,
        ports: vec![port(Protocol::Udp, 5353)],
        endpoints,
        has_odd_address: false,
    })
}

fn around(zone: &str) -> Surroundings {
    let subnet = |text: &str| text.parse().unwrap();
    Surroundings {
        zone: zone.into(),
        subnets: PodSubnets {
            own: vec![subnet("10.244.0.0/24")],
            remote: vec![subnet("10.244.1.0/24"), subnet("10.244.2.0/24")],
            slow: vec![subnet("10.244.2.0/24")],
        },
        ..Surroundings::default()
    }
}

fn entry(service: &Service, endpoints: Vec<Endpoint>) -> Entry {
    let pods = Pods::from([(pod(0, 1), true), (pod(0, 2), false)]);
    let found = frontends(service, &[slice("a", endpoints)], &around("east"), &pods);
    let [(_, entry)] = found.try_into().unwrap();
    entry
}

fn last_bytes(backends: &[SocketAddr]) -> Vec<u8> {
    let last = |backend: &SocketAddr| match backend.ip() {
        IpAddr::V4(address) => address.octets()[3],
        other => panic!("{other} is of another family"),
    };
    backends.iter().map(last).collect()
}

#[test]
fn backends_are_chosen_by_kube_proxys_rules() {
    let for_this_node = |is, endpoint| Endpoint {
        is_for_this_node: Some(is),
        ..endpoint
    };
    let (east, west) = (for_zone("east", 5), for_zone("west", 6));
    let cases = [
        (false, vec![ready(1, 5), terminating(1, 6)], vec![5]),
        (false, vec![terminating(1, 6)], vec![6]),
        (
            false,
            vec![terminating(1, 5), ready(1, 5), ready(1, 6)],
            vec![5, 6],
        ),
        (false, vec![east.clone(), west.clone()], vec![5]),
        (
            false,
            vec![east.clone(), terminating(1, 7), west.clone()],
            vec![5],
        ),
        (false, vec![east.clone(), ready(1, 7)], vec![5, 7]),
        (false, vec![west.clone()], vec![6]),
        (
            false,
            vec![for_this_node(false, east), for_this_node(true, west)],
            vec![6],
        ),
        (true, vec![ready(0, 1), ready(1, 5)], vec![1]),
        (true, vec![terminating(0, 1), ready(1, 5)], vec![1]),
        (true, vec![ready(1, 5)], vec![]),
    ];
    for (is_internal_local, endpoints, expected) in cases {
        let service = Service {
            is_internal_local,
            ..service(1)
        };
        let chosen = entry(&service, endpoints.clone()).backends;
        assert_eq!(last_bytes(&chosen), expected, "{endpoints:?}");
    }
}

#[test]
fn a_udp_flow_may_stay_with_a_serving_backend_that_gets_no_new_ones() {
    let stopped = Endpoint {
        is_serving: false,
        ..terminating(1, 8)
    };
    let all = vec![
        for_zone("east", 5),
        for_zone("west", 6),
        terminating(1, 7),
        stopped,
    ];
    assert_eq!(last_bytes(&entry(&service(1), all).serving), [5, 6, 7]);
}

#[test]
fn one_backend_off_the_fast_path_leaves_the_frontend_to_kube_proxy() {
    let cases = [
        (ready(0, 1), None),
        (ready(0, 2), Some(Reason::BackendOnKernelPath)),
        (ready(0, 3), Some(Reason::BackendOnKernelPath)),
        (ready(2, 1), Some(Reason::BackendOnKernelPath)),
        (ready(9, 1), Some(Reason::BackendOutsidePods)),
    ];
    for (other, expected) in cases {
        let reason = entry(&service(1), vec![ready(1, 5), other.clone()]).reason;
        assert_eq!(reason, expected, "{other:?}");
    }
}

/// Names, addresses and pods are few, so that they often collide.
#[derive(Clone, Debug)]
enum Edit {
    Service(u8, Option<(u8, bool)>),
    Slice(u8, Option<(u8, Vec<Endpoint>)>),
    Pod(u8, Option<bool>),
    Zone(&'static str),
}

fn edit() -> impl Strategy<Value = Edit> {
    use proptest::option::weighted;
    let zone = || prop_oneof![Just("east"), Just("west")];
    let endpoint = prop_oneof![
        (0..2u8, 1..4u8).prop_map(|(node, pod)| ready(node, pod)),
        (0..2u8, 1..4u8).prop_map(|(node, pod)| terminating(node, pod)),
        (zone(), 1..4u8).prop_map(|(zone, pod)| for_zone(zone, pod)),
    ];
    let endpoints = proptest::collection::vec(endpoint, 0..4);
    prop_oneof![
        (0..3u8, weighted(0.8, (1..4u8, any::<bool>()))).prop_map(|(n, s)| Edit::Service(n, s)),
        (0..5u8, weighted(0.8, (0..3u8, endpoints))).prop_map(|(n, s)| Edit::Slice(n, s)),
        (1..4u8, weighted(0.8, any::<bool>())).prop_map(|(n, p)| Edit::Pod(n, p)),
        zone().prop_map(Edit::Zone),
    ]
}

#[derive(Default)]
struct World {
    services: BTreeMap<String, Arc<Service>>,
    slices: BTreeMap<String, Arc<Slice>>,
    pods: Pods,
    zone: &'static str,
}

impl World {
    fn apply(&mut self, edit: Edit) {
        fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        match edit {
            Edit::Service(name, new) => {
                let new = new.map(|(address, is_internal_local)| Service {
                    is_internal_local,
                    ..service(address)
                });
                set(&mut self.services, name.to_string(), new.map(Arc::new));
            }
            Edit::Slice(name, new) => {
                let new = new.map(|(service, endpoints)| slice(&service.to_string(), endpoints));
                set(&mut self.slices, name.to_string(), new);
            }
            Edit::Pod(last_byte, is_fast) => set(&mut self.pods, pod(0, last_byte), is_fast),
            Edit::Zone(zone) => self.zone = zone,
        }
    }

    fn compile(&self, table: &mut ServiceTable) -> BTreeSet<Frontend> {
        let (services, slices) = (self.services.clone(), self.slices.clone());
        table.set_objects(&Listing::of(services), &Listing::of(slices));
        table.set_surroundings(&around(self.zone));
        table.set_pods(self.pods.clone());
        table.compile()
    }
}

fn for_the_maps(table: &ServiceTable) -> BTreeMap<Frontend, Arc<[SocketAddr]>> {
    let row = |frontend| Some((frontend, table.backends(frontend)?.clone()));
    table.frontends().filter_map(row).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn writing_only_the_changes_gives_what_a_fresh_start_would(
        edits in proptest::collection::vec(edit(), 1..40),
    ) {
        let (mut world, mut table) = (World::default(), ServiceTable::default());
        let mut maps = BTreeMap::new();
        for edit in edits {
            world.apply(edit);
            for frontend in world.compile(&mut table) {
                maps.remove(&frontend);
                maps.extend(table.backends(frontend).map(|list| (frontend, list.clone())));
            }
            prop_assert_eq!(world.compile(&mut table), BTreeSet::new());
            let mut fresh = ServiceTable::default();
            world.compile(&mut fresh);
            prop_assert_eq!(&maps, &for_the_maps(&fresh));
            prop_assert!(table.frontends().eq(fresh.frontends()));
        }
    }
}
