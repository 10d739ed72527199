//! The API's rules, applied to one connection and straight to the JSON. It shares nothing with the
//! agent's compiler.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde_json::Value;

pub struct World<'a> {
    pub namespaces: &'a [Value],
    pub policies: &'a [Value],
}

#[derive(Clone, Copy)]
pub struct End<'a> {
    pub address: IpAddr,
    /// Its Pod object, or null.
    pub pod: &'a Value,
}

pub struct Connection<'a> {
    pub from: End<'a>,
    pub to: End<'a>,
    pub protocol: &'a str,
    pub port: u16,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    equalities.all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(|term| {
            let value = &labels[term["key"].as_str().unwrap()];
            match term["operator"].as_str().unwrap() {
                "In" => list(&term["values"]).contains(value),
                "NotIn" => !list(&term["values"]).contains(value),
                "Exists" => !value.is_null(),
                _ => value.is_null(),
            }
        })
}

fn is_in(cidr: &Value, address: IpAddr) -> bool {
    cidr.as_str()
        .unwrap()
        .parse::<IpNetwork>()
        .unwrap()
        .contains(address)
}

impl World<'_> {
    pub fn allows(&self, connection: &Connection) -> bool {
        self.end_allows(
            connection,
            connection.from,
            connection.to,
            ["egress", "to", "Egress"],
        ) && self.end_allows(
            connection,
            connection.to,
            connection.from,
            ["ingress", "from", "Ingress"],
        )
    }

    fn end_allows(
        &self,
        connection: &Connection,
        own: End,
        other: End,
        [rules, peers, kind]: [&str; 3],
    ) -> bool {
        if own.pod.is_null() {
            return true;
        }
        let by_tier = |tier: &str| {
            let specs = self.policies.iter().map(|policy| &policy["spec"]);
            let mut specs = Vec::from_iter(
                specs.filter(|it| it["tier"] == tier && self.has_pod(&it["subject"], own)),
            );
            specs.sort_by_key(|spec| spec["priority"].as_u64());
            let first = specs
                .iter()
                .flat_map(|spec| list(&spec[rules]))
                .find(|rule| {
                    let has_peer = |peer: &Value| {
                        self.has_pod(peer, other)
                            || list(&peer["networks"])
                                .iter()
                                .any(|it| is_in(it, other.address))
                    };
                    let ports = list(&rule["protocols"]);
                    list(&rule[peers]).iter().any(has_peer)
                        && (ports.is_empty() || ports.iter().any(|it| connection.has_protocol(it)))
                });
            first
                .filter(|rule| rule["action"] != "Pass")
                .map(|rule| rule["action"] == "Accept")
        };
        let namespace = &own.pod["metadata"]["namespace"];
        let isolating = Vec::from_iter(self.policies.iter().filter(|policy| {
            let (spec, types) = (&policy["spec"], list(&policy["spec"]["policyTypes"]));
            policy["metadata"]["namespace"] == *namespace
                && selects(&spec["podSelector"], &own.pod["metadata"]["labels"])
                && match types.is_empty() {
                    true => kind == "Ingress" || !list(&spec["egress"]).is_empty(),
                    false => types.contains(&kind.into()),
                }
        }));
        let by_namespace = (!isolating.is_empty()).then(|| {
            isolating
                .iter()
                .flat_map(|policy| list(&policy["spec"][rules]))
                .any(|rule| {
                    let (peers, ports) = (list(&rule[peers]), list(&rule["ports"]));
                    (peers.is_empty()
                        || peers
                            .iter()
                            .any(|peer| self.has_peer(peer, namespace, other)))
                        && (ports.is_empty() || ports.iter().any(|port| connection.has_port(port)))
                })
        });
        by_tier("Admin")
            .or(by_namespace)
            .or(by_tier("Baseline"))
            .unwrap_or(true)
    }

    fn is_in_namespaces(&self, selector: &Value, end: End) -> bool {
        let name = &end.pod["metadata"]["namespace"];
        let own = self
            .namespaces
            .iter()
            .find(|it| it["metadata"]["name"] == *name);
        own.is_some_and(|own| {
            let mut labels = own["metadata"]["labels"].clone();
            labels["kubernetes.io/metadata.name"] = name.clone();
            selects(selector, &labels)
        })
    }

    /// For a ClusterNetworkPolicy's subject or peer.
    fn has_pod(&self, which: &Value, end: End) -> bool {
        let pods = &which["pods"];
        which["namespaces"].is_object() && self.is_in_namespaces(&which["namespaces"], end)
            || pods.is_object()
                && self.is_in_namespaces(&pods["namespaceSelector"], end)
                && selects(&pods["podSelector"], &end.pod["metadata"]["labels"])
    }

    fn has_peer(&self, peer: &Value, namespace: &Value, end: End) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            return is_in(&block["cidr"], end.address)
                && !list(&block["except"])
                    .iter()
                    .any(|it| is_in(it, end.address));
        }
        let is_in_namespace = match peer.get("namespaceSelector") {
            Some(selector) => self.is_in_namespaces(selector, end),
            None => end.pod["metadata"]["namespace"] == *namespace,
        };
        is_in_namespace && selects(&peer["podSelector"], &end.pod["metadata"]["labels"])
    }
}

impl Connection<'_> {
    fn is_named(&self, name: &Value) -> bool {
        list(&self.to.pod["spec"]["containers"][0]["ports"])
            .iter()
            .any(|port| {
                port["name"] == *name
                    && port["protocol"] == self.protocol
                    && port["containerPort"] == self.port
            })
    }

    fn is_between(&self, first: &Value, last: &Value) -> bool {
        first
            .as_u64()
            .zip(last.as_u64())
            .is_some_and(|(first, last)| (first..=last).contains(&self.port.into()))
    }

    fn has_port(&self, port: &Value) -> bool {
        let number = &port["port"];
        port["protocol"].as_str().unwrap_or("TCP") == self.protocol
            && (number.is_null()
                || *number == self.port
                || self.is_between(number, &port["endPort"])
                || self.is_named(number))
    }

    fn has_protocol(&self, protocol: &Value) -> bool {
        let port = &protocol[self.protocol.to_lowercase()]["destinationPort"];
        port["number"] == self.port
            || self.is_between(&port["range"]["start"], &port["range"]["end"])
            || self.is_named(&protocol["destinationNamedPort"])
    }
}
