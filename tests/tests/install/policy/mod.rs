//! The situations that Kubernetes' NetworkPolicy tests and network-policy-api's conformance tests
//! cover, on real kubelets. As there, namespaces x, y and z each have pods a, b and c.

mod cluster_wide;
mod namespaced;

use std::net::IpAddr;

use overlay_tests::checks::policy::{
    Listeners, Probe, Transport, assert_verdicts, cluster_policy, install_cluster_policy_crd,
    namespace, network_policy, wait_for_verdicts,
};
use overlay_tests::{Api, Host};
use serde_json::{Value, json};

use crate::cluster::{Cluster, RealPod, Workload};

const NAMES: [&str; 9] = [
    "x/a", "x/b", "x/c", "y/a", "y/b", "y/c", "z/a", "z/b", "z/c",
];
/// Their policies change last, and show when a node has caught up.
const SENTINELS: [&str; 2] = ["w/a", "w/b"];
const PORTS: [u16; 2] = [80, 81];

/// A connection between two of [`NAMES`].
#[derive(Clone, Copy)]
pub struct Try {
    from: &'static str,
    to: &'static str,
    port: u16,
    transport: Transport,
}

impl Try {
    /// `x` stands for a namespace, `/a` for that pod of any, and `x/a` for one pod.
    fn is_from(self, which: &str) -> bool {
        self.from.contains(which)
    }

    fn is_to(self, which: &str) -> bool {
        self.to.contains(which)
    }

    fn is_on(self, transport: Transport, port: u16) -> bool {
        (self.transport, self.port) == (transport, port)
    }
}

pub struct Grid<'a> {
    cluster: &'a Cluster,
    api: Api,
    pods: [RealPod; 11],
    listeners: Listeners,
    in_force: Vec<Value>,
    cases: u16,
}

pub fn assert_upstream_situations(cluster: &Cluster) {
    install_cluster_policy_crd(&cluster.plane);
    let api = Api::open(&cluster.fabric, &cluster.plane);
    for name in ["w", "x", "y", "z"] {
        namespace(name, json!({ "ns": name }))
            .iter()
            .for_each(|it| api.apply(it));
    }
    let pods = cluster.run_pods(std::array::from_fn(|at| {
        let (namespace, name) = [&NAMES[..], &SENTINELS].concat()[at]
            .split_once('/')
            .unwrap();
        Workload::new(name, &cluster.nodes[at % 2]).in_namespace(namespace)
    }));
    let mut listeners = Listeners::default();
    let hosts = pods.iter().flat_map(|pod| &pod.by_address);
    hosts
        .chain(cluster.nodes.iter().map(|node| -> &Host { node }))
        .for_each(|host| listeners.add(host, &PORTS));
    let mut grid = Grid {
        cluster,
        api,
        pods,
        listeners,
        in_force: Vec::new(),
        cases: 0,
    };
    namespaced::check(&mut grid);
    cluster_wide::check(&mut grid);

    // All were isolated for longer than their kubelets' probes may fail.
    let events = cluster.plane.kubectl(&[
        "get",
        "events",
        "--namespace=x",
        "--field-selector=reason=Unhealthy",
    ]);
    assert!(!events.contains("deadline"), "{events}");
    cluster.passed(&format!("{} situations under policy", grid.cases));
    cluster.plane.kubectl(&[
        "delete",
        "networkpolicies,clusternetworkpolicies",
        "--all",
        "--all-namespaces",
    ]);
    cluster
        .plane
        .kubectl(&["delete", "pods", "--all-namespaces", "--selector=pod"]);
}

impl Grid<'_> {
    fn pod(&self, name: &str) -> &RealPod {
        &self.pods[NAMES.iter().position(|it| *it == name).unwrap()]
    }

    fn addresses(&self, name: &str) -> Vec<IpAddr> {
        self.pod(name)
            .by_address
            .iter()
            .map(|host| host.address)
            .collect()
    }

    /// One for each of a pod's addresses.
    fn cidrs(&self, name: &str) -> Vec<String> {
        let single = |address: IpAddr| ipnetwork::IpNetwork::from(address).to_string();
        self.addresses(name).into_iter().map(single).collect()
    }

    /// Makes these the only policies, and tries every pair of pods.
    #[track_caller]
    fn check(&mut self, case: &str, policies: Vec<Value>, is_allowed: impl Fn(Try) -> bool) {
        policies.iter().for_each(|policy| self.api.apply(policy));
        let is_kept = |old: &Value| {
            policies
                .iter()
                .any(|new| new["metadata"] == old["metadata"])
        };
        self.in_force
            .iter()
            .filter(|old| !is_kept(old))
            .for_each(|old| self.api.delete(old));
        self.in_force = policies;
        self.wait_for_both_nodes(case);
        assert_verdicts(&self.listeners, &self.probes(is_allowed), case);
    }

    #[track_caller]
    fn relabel(&mut self, case: &str, path: &str, labels: Value, is_allowed: impl Fn(Try) -> bool) {
        let patch = json!({ "metadata": { "labels": labels } }).to_string();
        self.api
            .request(
                &format!("PATCH /api/v1/namespaces/{path}"),
                "merge-patch+json",
                &patch,
            )
            .unwrap();
        self.cases += 1;
        wait_for_verdicts(&self.listeners, &self.probes(is_allowed), case);
    }

    /// The two families take turns.
    fn probes(&self, is_allowed: impl Fn(Try) -> bool) -> Vec<Probe> {
        let host = |name| {
            self.pod(name)
                .by_address
                .iter()
                .cycle()
                .nth(self.cases.into())
                .unwrap()
        };
        let pairs = NAMES
            .into_iter()
            .flat_map(|from| NAMES.map(|to| (from, to)))
            .filter(|(from, to)| from != to);
        let ways = Transport::ALL
            .map(|transport| PORTS.map(|port| (transport, port)))
            .concat();
        let tries = pairs.flat_map(|(from, to)| {
            ways.iter().map(move |&(transport, port)| Try {
                from,
                to,
                port,
                transport,
            })
        });
        Vec::from_iter(tries.map(|it| Probe {
            from: host(it.from).clone(),
            to: host(it.to).at(it.port),
            transport: it.transport,
            is_allowed: is_allowed(it),
        }))
    }

    #[track_caller]
    fn wait_for_both_nodes(&mut self, case: &str) {
        self.cases += 1;
        let [open, shut] = [1000 + self.cases, 2000 + self.cases];
        // eBPF judges the one and nftables the other, and they are not written in the same instant.
        let transports = [Transport::Udp, Transport::Sctp];
        let ports = transports
            .map(|it| [open, shut].map(|port| json!({ "protocol": it.name(), "port": port })))
            .concat();
        self.api.apply(&network_policy(
            "w/sentinel",
            json!({ "ingress": [{ "ports": ports }] }),
        ));
        let to_shut = json!({ "destinationPort": { "number": shut } });
        let deny = json!({ "action": "Deny", "from": [{ "namespaces": {} }], "protocols": [{ "udp": to_shut }, { "sctp": to_shut }] });
        let subject = json!({ "namespaces": { "matchLabels": { "ns": "w" } } });
        self.api.apply(&cluster_policy(
            "sentinel",
            json!({ "tier": "Admin", "priority": 0, "subject": subject, "ingress": [deny] }),
        ));
        let ([.., one, other], mut listeners) = (&self.pods, Listeners::default());
        let probes = [(one, other), (other, one)].map(|(from, to)| {
            listeners.add(to, &[open, shut]);
            let by = |transport| {
                [open, shut].map(|port| Probe {
                    from: Host::clone(from),
                    to: to.at(port),
                    transport,
                    is_allowed: port == open,
                })
            };
            transports.map(by).concat()
        });
        wait_for_verdicts(&listeners, &probes.concat(), case);
    }
}
