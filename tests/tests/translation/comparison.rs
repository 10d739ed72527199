//! Random Services and slices. Flows must land where they do with kube-proxy alone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use overlay_tests::checks::Layout;
use overlay_tests::checks::services::{Site, TIMEOUT};
use overlay_tests::{Datapath, Dice, Family, Host, Pod, Protocol, ProxyMode};
use serde_json::{Value, json};

use crate::site::{Landing, WITNESS_PORT, Witness, expose, land, set_mode, start};

const SERVICES: u8 = 40;
/// A frontend has at most five backends, and this many flows miss one with odds of 1 in 10 million.
const FLOWS: u64 = 80;
const TARGET_PORTS: [u16; 2] = [WITNESS_PORT, WITNESS_PORT + 1];
/// An answer that comes later is missed, which can hide a difference but not make one.
const WAIT_FOR_NOTHING: Duration = Duration::from_millis(30);
const PORTS: [(&str, Protocol, u16); 3] = [
    ("web", Protocol::Tcp, 80),
    ("dns", Protocol::Udp, 53),
    ("dns-tcp", Protocol::Tcp, 53),
];

struct Maker<'a> {
    dice: Dice,
    site: &'a Site,
    pods: &'a [Pod],
}

impl Maker<'_> {
    fn chance(&mut self, one_in: usize) -> bool {
        self.dice.below(one_in) == 0
    }

    /// Unique among the tests, which share an API server.
    fn external(&self, family: Family, number: u8, kind: u8) -> IpAddr {
        let site = self.site.near.address.to_string();
        let site: u8 = site.rsplit('.').next().unwrap().parse().unwrap();
        let v6 = Ipv6Addr::new(
            0x2001,
            0xdb8,
            0xe,
            site.into(),
            0,
            0,
            kind.into(),
            number.into(),
        );
        family.pick(
            Ipv4Addr::new(198, 18 + kind, site, number).into(),
            v6.into(),
        )
    }

    fn service(&mut self, name: &str, number: u8) -> (Value, Vec<Family>) {
        let families = self
            .dice
            .pick(&[&[Family::V4][..], &[Family::V6], &Family::BOTH]);
        let first = self.dice.below(PORTS.len());
        let ports = PORTS
            .iter()
            .cycle()
            .skip(first)
            .take(1 + self.dice.below(2));
        let port = |&(name, protocol, port): &(&str, Protocol, u16)| json!({ "name": name, "protocol": protocol.name(), "port": port, "targetPort": name });
        let mut service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": { "name": name },
            "spec": {
                "ipFamilies": Vec::from_iter(families.iter().map(|family| family.name())),
                "ipFamilyPolicy": if families.len() == 2 { "RequireDualStack" } else { "SingleStack" },
                "ports": Vec::from_iter(ports.map(port)),
                "internalTrafficPolicy": self.dice.pick(&["Cluster", "Cluster", "Cluster", "Local"]),
                "sessionAffinity": if self.chance(12) { "ClientIP" } else { "None" },
            },
        });
        if self.chance(20) {
            service["metadata"]["labels"] =
                json!({ "service.kubernetes.io/service-proxy-name": "" });
        }
        if self.chance(3) {
            let spec = &mut service["spec"];
            spec["type"] = "LoadBalancer".into();
            spec["externalTrafficPolicy"] = self.dice.pick(&["Cluster", "Local", "Local"]).into();
            spec["externalIPs"] = json!([self.external(families[0], number, 0)]);
            if self.chance(4) {
                spec["loadBalancerSourceRanges"] = json!(Family::BOTH.map(Family::pod_network));
            }
        }
        (service, families.into())
    }

    /// At most five endpoints in two slices. One that is in both is terminating in the first.
    fn slices(&mut self, service: &str, family: Family) -> [Value; 2] {
        let site = self.site;
        let mut homes = Vec::from_iter(
            self.pods
                .iter()
                .map(|pod| (pod.using(family), &pod.sandbox.node)),
        );
        if self.chance(10) {
            homes.push((Host::clone(&site.far.using(family)), &site.far));
        }
        let (hints, is_draining) = (self.dice.below(6), self.chance(5));
        let mut endpoints = [Vec::new(), Vec::new()];
        for _ in 0..self.dice.pick(&[0, 1, 2, 3, 4, 4, 4]) {
            let (host, node) = homes.swap_remove(self.dice.below(homes.len()));
            let states = [
                json!({ "ready": false, "serving": true, "terminating": true }),
                json!({ "ready": false, "serving": false, "terminating": true }),
                json!({ "ready": false, "terminating": true }),
                json!({ "ready": false }),
                json!({ "ready": true, "serving": true, "terminating": false }),
                json!({ "ready": true }),
                json!({}),
                json!({}),
            ];
            let state = self.dice.below(if is_draining { 4 } else { states.len() });
            let mut endpoint = json!({ "addresses": [host.address], "conditions": states[state] });
            if !self.chance(8) {
                endpoint["nodeName"] = node.name().into();
            }
            let mut pick = |names: [&str; 2]| {
                (!self.chance(10)).then(|| json!([{ "name": self.dice.pick(&names) }]))
            };
            let (zones, nodes) = (
                pick(["here", "there"]),
                pick([site.near.name(), site.far.name()]),
            );
            endpoint["hints"] = json!({ "forZones": zones.filter(|_| hints < 3), "forNodes": nodes.filter(|_| hints == 2 || hints == 3) });
            let at = self.dice.below(2);
            if at == 1 && state >= 4 && endpoints[0].is_empty() && self.chance(2) {
                endpoints[0].push(json!({ "addresses": [host.address], "conditions": states[1] }));
            }
            endpoints[at].push(endpoint);
        }
        [0, 1].map(|at| {
            let mut ports = Vec::new();
            for (name, protocol, _) in PORTS {
                let port = json!({ "name": name, "protocol": protocol.name(), "port": self.dice.pick(&TARGET_PORTS) });
                ports.extend((!self.chance(10)).then_some(port));
            }
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family.name(),
                "metadata": {
                    "name": format!("{service}-{}-{at}", family.name()).to_lowercase(),
                    "labels": { "kubernetes.io/service-name": service },
                },
                "ports": ports, "endpoints": endpoints[at],
            })
        })
    }

    /// Creates them, and returns every address, port and protocol that they name.
    fn create(&mut self) -> Vec<(Protocol, SocketAddr)> {
        let (plane, mut objects, mut frontends) = (self.site.plane(), Vec::new(), Vec::new());
        for number in 1..=SERVICES {
            let name = self.site.service_name(&format!("random{number}"));
            let (service, families) = self.service(&name, number);
            objects.push(service);
            objects.extend(
                families
                    .iter()
                    .flat_map(|&family| self.slices(&name, family)),
            );
        }
        for object in &mut objects {
            object["metadata"]["labels"]["site"] = self.site.near.name().into();
        }
        let stored = plane.create(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }));
        let stored = stored["items"].as_array().unwrap().iter();
        for (number, service) in (1..).zip(stored.filter(|object| object["kind"] == "Service")) {
            let spec = &service["spec"];
            let read = |field: &str| {
                serde_json::from_value::<Vec<IpAddr>>(spec[field].clone()).unwrap_or_default()
            };
            let mut addresses = [read("clusterIPs"), read("externalIPs")].concat();
            if spec["type"] == "LoadBalancer" {
                let address = self.external(Family::of(addresses[0]), number, 1);
                let ingress =
                    json!([{ "ip": address, "ipMode": self.dice.pick(&["VIP", "VIP", "Proxy"]) }]);
                let name = format!("service/{}", service["metadata"]["name"].as_str().unwrap());
                plane.patch_status(&name, &json!({ "loadBalancer": { "ingress": ingress } }));
                addresses.push(address);
            }
            for port in spec["ports"].as_array().unwrap() {
                let (_, protocol, port) = PORTS
                    .into_iter()
                    .find(|known| port["name"] == known.0)
                    .unwrap();
                frontends.extend(
                    addresses
                        .iter()
                        .map(|&address| (protocol, SocketAddr::new(address, port))),
                );
            }
        }
        frontends
    }
}

fn compare(mode: ProxyMode, seed: u64) {
    let mut site = start(Layout::DUAL, Datapath::Tc, mode);
    let zone = json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": "here" } } });
    site.plane()
        .patch(&format!("node/{}", site.near.name()), &zone);
    let pods =
        Vec::from_iter((0..6).map(|number| [&site.near, &site.far][number % 2].add_pod("backend")));
    let mut servers = Vec::new();
    for family in Family::BOTH {
        let hosts = (pods.iter().map(|pod| pod.using(family)))
            .chain([Host::clone(&site.far.using(family))]);
        servers.extend(hosts.flat_map(|host| TARGET_PORTS.map(|port| Witness::start(&host, port))));
    }
    let (dice, site_now) = (Dice(seed), &site);
    let frontends = Maker {
        dice,
        site: site_now,
        pods: &pods,
    }
    .create();
    // Watches keep their order, so whoever has these has all.
    for family in Family::BOTH {
        site.use_family(family);
        expose(&mut site, "last", WITNESS_PORT, &[&pods[0]]);
    }

    let rows = site.near.frontends();
    let row_of = |&(protocol, to): &(Protocol, SocketAddr)| {
        (rows.iter()).find(|row| {
            (row.address, row.port, &*row.protocol) == (to.ip(), to.port(), protocol.name())
        })
    };
    let survey = |site: &Site| -> Vec<BTreeSet<Landing>> {
        let sample = |frontend @ &(protocol, to): &(Protocol, SocketAddr)| {
            if row_of(frontend).is_none_or(|row| row.backends.is_empty()) {
                return land(protocol, to, WAIT_FOR_NOTHING).into_iter().collect();
            }
            let once = |_| {
                land(protocol, to, TIMEOUT)
                    .unwrap_or_else(|error| panic!("{:?}: {error}", row_of(frontend)))
            };
            (0..FLOWS).map(once).collect()
        };
        site.client.run(|| frontends.iter().map(sample).collect())
    };
    let with_ebpf = survey(&site);
    let opened = site.near.status().packets("service_opened");
    set_mode(&mut site, "off");
    let alone = survey(&site);
    assert_eq!(site.near.status().packets("service_opened"), opened);

    // They would slow every later test's kube-proxy.
    for kinds in [
        "api/v1/namespaces/default/services",
        "apis/discovery.k8s.io/v1/namespaces/default/endpointslices",
    ] {
        let own = format!("/{kinds}?labelSelector=site%3D{}", site.near.name());
        site.plane().kubectl(&["delete", "--raw", &own]);
    }

    let mut by_reason = BTreeMap::<_, u64>::new();
    for ((frontend, with_ebpf), alone) in frontends.iter().zip(with_ebpf).zip(alone) {
        let row = row_of(frontend);
        assert_eq!(
            with_ebpf, alone,
            "seed {seed}: {frontend:?}, shown as {row:?}"
        );
        if let Some(row) = row.filter(|row| row.translated_by == "ebpf") {
            assert!(
                alone.iter().map(|at| &at.0).eq(&row.backends),
                "{row:?} is not {alone:?}"
            );
        }
        let reason = row.map_or("unlisted", |row| row.reason.as_deref().unwrap_or("ebpf"));
        *by_reason.entry(reason).or_default() += 1;
    }
    println!("seed {seed}: {by_reason:?}, {opened} flows by eBPF");
    // A UDP port that comes round again begins no new flow.
    assert!(by_reason["ebpf"] >= 30 && opened > by_reason["ebpf"] * (FLOWS - 2));
    assert!(by_reason.len() >= 5);
}

fn seed(default: u64) -> u64 {
    std::env::var("OVERLAY_SERVICES_SEED").map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn flows_land_where_kube_proxy_in_iptables_mode_sends_them() {
    compare(ProxyMode::Iptables, seed(1));
}

#[test]
fn flows_land_where_kube_proxy_in_nftables_mode_sends_them() {
    compare(ProxyMode::Nftables, seed(2));
}
