//! Random pods and policies: real packets, and `overlayctl explain`, against a plain evaluator.

use std::env;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::Layout;
use overlay_tests::checks::policy::{
    Probe, Transport, assert_verdicts, cluster_policy, namespace, network_policy, wait_for_verdicts,
};
use overlay_tests::{Dice, Family, Host};
use serde_json::{Value, json};

use crate::explain::run;
use crate::oracle::{Connection, End, World};
use crate::site::{Member, NAMESPACES, PORTS, Site, denied_packets, wait_until_fast};

const ROUNDS: usize = 8;
const PODS: usize = 9;
const EXPLAINED_PER_ROUND: usize = 6;

struct Maker {
    dice: Dice,
    addresses: Vec<IpAddr>,
}

impl Maker {
    fn some<T>(
        &mut self,
        least: usize,
        most: usize,
        mut make: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..least + self.dice.below(most - least + 1))
            .map(|_| make(self))
            .collect()
    }

    fn labels(&mut self) -> Value {
        let pairs = self.some(0, 3, |it| {
            (it.dice.pick(&["tier", "team"]), it.dice.pick(&["a", "b"]))
        });
        Value::from_iter(pairs)
    }

    fn selector(&mut self) -> Value {
        let (key, value) = (
            self.dice.pick(&["tier", "team"]),
            self.dice.pick(&["a", "b"]),
        );
        match self.dice.below(7) {
            0 | 1 => json!({}),
            2 => json!({ "matchLabels": { key: value } }),
            3 | 4 => {
                let operator = self.dice.pick(&["In", "NotIn"]);
                json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": [value, "c"] }] })
            }
            _ => {
                json!({ "matchExpressions": [{ "key": key, "operator": self.dice.pick(&["Exists", "DoesNotExist"]) }] })
            }
        }
    }

    fn namespace_selector(&mut self) -> Value {
        match self.dice.below(3) {
            0 => {
                json!({ "matchLabels": { "kubernetes.io/metadata.name": self.dice.pick(&NAMESPACES) } })
            }
            _ => self.selector(),
        }
    }

    /// Ranges around one address, the wider first.
    fn nested_ranges(&mut self) -> [String; 2] {
        let address = self.dice.pick(&self.addresses);
        let lengths = Family::of(address).pick([0, 16, 23, 24, 31, 32], [0, 16, 63, 64, 127, 128]);
        let wider = self.dice.below(5);
        [wider, wider + 1 + self.dice.below(5 - wider)].map(|at| {
            let range = IpNetwork::new(address, lengths[at]).unwrap();
            format!("{}/{}", range.network(), lengths[at])
        })
    }

    fn peer(&mut self) -> Value {
        let [wide, narrow] = self.nested_ranges();
        match self.dice.below(6) {
            0 => json!({ "podSelector": self.selector() }),
            1 => json!({ "namespaceSelector": self.namespace_selector() }),
            2 | 3 => {
                json!({ "namespaceSelector": self.namespace_selector(), "podSelector": self.selector() })
            }
            4 => json!({ "ipBlock": { "cidr": narrow } }),
            _ => json!({ "ipBlock": { "cidr": wide, "except": [narrow] } }),
        }
    }

    fn range(&mut self) -> [u16; 2] {
        self.dice.pick(&[
            [1, 80],
            [80, 81],
            [81, 4499],
            [81, 4500],
            [4096, 8191],
            [4501, 65_535],
        ])
    }

    fn port(&mut self) -> Value {
        let (protocol, [first, last]) = (self.dice.pick(&Transport::ALL).name(), self.range());
        match self.dice.below(5) {
            0 => json!({ "protocol": protocol }),
            1 => json!({ "port": self.dice.pick(&PORTS) }),
            2 => json!({ "protocol": protocol, "port": self.dice.pick(&PORTS) }),
            3 => json!({ "protocol": protocol, "port": first, "endPort": last }),
            _ => json!({ "protocol": protocol, "port": self.dice.pick(&["web", "data"]) }),
        }
    }

    fn network_policy(&mut self, number: usize) -> Value {
        let mut rules = |peers: &str| {
            self.some(0, 3, |it| json!({ peers: it.some(0, 2, Self::peer), "ports": it.some(0, 3, Self::port) }))
        };
        let (ingress, egress) = (rules("from"), rules("to"));
        let types =
            self.dice
                .pick::<&[&str]>(&[&[], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        let spec = json!({ "podSelector": self.selector(), "policyTypes": types, "ingress": ingress, "egress": egress });
        network_policy(
            &format!("{}/random-{number}", self.dice.pick(&NAMESPACES)),
            spec,
        )
    }

    fn cluster_pods(&mut self) -> Value {
        match self.dice.below(2) {
            0 => json!({ "namespaces": self.namespace_selector() }),
            _ => {
                json!({ "pods": { "namespaceSelector": self.namespace_selector(), "podSelector": self.selector() } })
            }
        }
    }

    fn cluster_rule(&mut self, peers_key: &str) -> Value {
        let peers = self.some(1, 2, |it| {
            match peers_key == "to" && it.dice.below(3) == 0 {
                true => json!({ "networks": [it.nested_ranges()[it.dice.below(2)]] }),
                false => it.cluster_pods(),
            }
        });
        let protocols = self.some(0, 2, |it| {
            let (protocol, [start, end]) = (it.dice.pick(&["tcp", "udp", "sctp"]), it.range());
            match it.dice.below(3) {
                0 => json!({ "destinationNamedPort": it.dice.pick(&["web", "data"]) }),
                1 => json!({ protocol: { "destinationPort": { "number": it.dice.pick(&PORTS) } } }),
                _ => json!({ protocol: { "destinationPort": { "range": { "start": start, "end": end } } } }),
            }
        });
        json!({ "action": self.dice.pick(&["Accept", "Deny", "Pass"]), peers_key: peers, "protocols": protocols })
    }

    /// Priorities differ, since the API leaves a tie open.
    fn cluster_policy(&mut self, number: usize) -> Value {
        let spec = json!({
            "tier": self.dice.pick(&["Admin", "Baseline"]), "priority": self.dice.below(100) * 10 + number,
            "subject": self.cluster_pods(),
            "ingress": self.some(0, 2, |it| it.cluster_rule("from")),
            "egress": self.some(0, 2, |it| it.cluster_rule("to")),
        });
        cluster_policy(&format!("random-{number}"), spec)
    }
}

struct Comparison {
    pods: Vec<Member>,
    /// A machine outside the cluster with routes to the pods, in each family.
    visitor: [Host; 2],
    policies: Vec<Value>,
    maker: Maker,
    site: Site,
}

impl Comparison {
    fn start(seed: u64) -> Self {
        // alder and birch route directly, and cedar is behind the tunnel.
        let mut site = Site::start(Layout::DIRECT, &[Tc, Xdp, Xdp]);
        let (mut dice, visitor) = (Dice(seed), site.fabric.add_dual_stack_visitor());
        let visitor = Family::BOTH.map(|family| visitor.twin(family));
        let pods = Vec::from_iter((0..PODS).map(|number| {
            let mut member = site.add_pod(number % 3, &format!("{}/pod-{number}", dice.pick(&NAMESPACES)));
            // Ports cannot be changed, so the object is made anew.
            site.api.delete(&member.object);
            let ports = [("web", 0), ("data", 1)].map(|(name, shift)| {
                let port = PORTS[(number + shift) % PORTS.len()];
                json!({ "name": name, "containerPort": port, "protocol": dice.pick(&Transport::ALL).name() })
            });
            member.object["spec"]["containers"][0]["ports"] = ports.into();
            member
        }));
        let mut addresses = Vec::from_iter(pods.iter().flat_map(|pod| pod.addresses()));
        for host in &visitor {
            let alder = site.nodes[0].using(host.family());
            host.sh(&format!(
                "ip route add {} via {}",
                alder.spec.pod_cidr_in(host.family()).unwrap(),
                alder.address
            ));
            for outside in [host, &alder] {
                site.listeners.add(outside, &PORTS);
                addresses.extend([outside.address; 2]);
            }
        }
        Self {
            pods,
            visitor,
            policies: Vec::new(),
            maker: Maker { dice, addresses },
            site,
        }
    }

    /// Returns the verdicts between pods that it checked, and how many of those were denials.
    fn round(&mut self, case: &str) -> [usize; 2] {
        let (api, maker) = (&self.site.api, &mut self.maker);
        let namespaces = NAMESPACES.map(|name| namespace(name, maker.labels())[0].clone());
        for pod in &mut self.pods {
            pod.object["metadata"]["labels"] = maker.labels();
        }
        namespaces
            .iter()
            .chain(self.pods.iter().map(|pod| &pod.object))
            .for_each(|it| api.apply(it));
        self.policies
            .drain(..)
            .for_each(|policy| api.delete(&policy));
        self.policies
            .extend((0..5).map(|number| maker.network_policy(number)));
        self.policies
            .extend((0..maker.dice.below(4)).map(|number| maker.cluster_policy(number)));
        self.policies.iter().for_each(|policy| api.apply(policy));

        let world = World {
            namespaces: &namespaces,
            policies: &self.policies,
        };
        let (mut between_pods, mut with_others) = (Vec::new(), Vec::new());
        for (family, visitor) in Family::BOTH.into_iter().zip(&self.visitor) {
            let pods = Vec::from_iter(self.pods.iter().map(|pod| (pod.using(family), &pod.object)));
            let pairs = pods
                .iter()
                .flat_map(|from| pods.iter().map(move |to| (from, to)));
            between_pods.extend(
                pairs
                    .filter(|(from, to)| from.0.address != to.0.address)
                    .flat_map(|(from, to)| probes(&world, from, to)),
            );
            let (visitor, alder) = (
                (visitor.clone(), &Value::Null),
                (Host::clone(&self.site.nodes[0].using(family)), &Value::Null),
            );
            for pod in pods.iter().step_by(3) {
                with_others.extend(
                    [(pod, &visitor), (&visitor, pod), (pod, &alder)]
                        .into_iter()
                        .flat_map(|(from, to)| probes(&world, from, to)),
                );
                with_others.extend(Probe::both(&alder.0, pod.0.at(PORTS[0]), true));
            }
        }
        let (all, listeners) = (
            [&between_pods[..], &with_others].concat(),
            &self.site.listeners,
        );
        let case = format!("{case}, with {}", Value::from(self.policies.clone()));
        wait_for_verdicts(listeners, &all, &case);
        assert_verdicts(listeners, &all, &case);
        self.explain_some(&namespaces, &between_pods);
        [
            between_pods.len(),
            between_pods
                .iter()
                .filter(|probe| !probe.is_allowed)
                .count(),
        ]
    }

    fn explain_some(&mut self, namespaces: &[Value], probes: &[Probe]) {
        let pods = self.pods.iter().map(|pod| &pod.object);
        let saved = json!({ "kind": "List", "items": Vec::from_iter(pods.chain(namespaces).chain(&self.policies)) });
        let desk = &self.visitor[0];
        desk.write("/run/saved.json", &saved.to_string());
        for _ in 0..EXPLAINED_PER_ROUND {
            let probe = &probes[self.maker.dice.below(probes.len())];
            let (from, to, protocol) = (probe.from.address, probe.to, probe.transport.name());
            let (code, text) = run(
                desk,
                &format!("{from} {to} --protocol {protocol} -f /run/saved.json"),
            );
            assert_eq!(code, i32::from(!probe.is_allowed), "{text}\n{saved}");
            assert_eq!(text.contains(" is denied"), !probe.is_allowed, "{text}");
        }
    }

    fn run(&mut self, case: &str) {
        let counts =
            Vec::from_iter((0..ROUNDS).map(|round| self.round(&format!("{case}, round {round}"))));
        let [verdicts, denials] = [0, 1].map(|at| counts.iter().map(|it| it[at]).sum::<usize>());
        println!("{case}: {verdicts} verdicts between pods, {denials} of them denials");
        assert!(verdicts >= 10_000 && (verdicts / 10..verdicts * 9 / 10).contains(&denials));
    }
}

fn probes(
    world: &World,
    (from, client): &(Host, &Value),
    (to, server): &(Host, &Value),
) -> Vec<Probe> {
    // Masquerade needs conntrack to accept a packet, and those for SCTP here have no checksum.
    let is_between_pods = !client.is_null() && !server.is_null();
    let transports = Transport::ALL
        .into_iter()
        .filter(|&it| is_between_pods || it != Transport::Sctp);
    let all = transports.flat_map(|transport| PORTS.map(|port| (transport, port)));
    Vec::from_iter(all.map(|(transport, port)| Probe {
        from: from.clone(),
        to: to.at(port),
        transport,
        is_allowed: world.allows(&Connection {
            from: End {
                address: from.address,
                pod: client,
            },
            to: End {
                address: to.address,
                pod: server,
            },
            protocol: &transport.name(),
            port,
        }),
    }))
}

#[test]
fn random_policies_give_a_plain_evaluators_verdicts_on_both_datapaths() {
    let seed = env::var("OVERLAY_POLICY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut comparison = Comparison::start(seed);
    comparison.run(&format!("eBPF, seed {seed}"));
    for node in &comparison.site.nodes {
        wait_until_fast(node);
        let status = node.status();
        assert!(
            denied_packets(node)[0] > 100 && status.packets("local") > 0,
            "{status:?}"
        );
        assert!(status.packets("encap") > 0, "{status:?}");
    }
    assert!(comparison.site.nodes[1].status().packets("direct_in") > 0);
    assert!(comparison.site.nodes[2].status().packets("decap_xdp") > 0);

    (comparison.site.agents.iter_mut()).for_each(|agent| agent.switch_to(Kernel));
    comparison.run(&format!("the kernel path, seed {seed}"));
    assert!(
        comparison
            .site
            .nodes
            .iter()
            .all(|node| denied_packets(node)[0] == 0)
    );
}
