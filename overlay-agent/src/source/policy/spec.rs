//! Reads a policy's spec. A part that is unknown or invalid fails closed, and is named in
//! [`Policy::flaws`].

use std::collections::HashSet;

use serde_json::Value;

use crate::model::limits::{POLICY_BLOCKS_WITH_EXCEPT, POLICY_CIDRS, Size};
use crate::model::policy::labels::{Selector, Term};
use crate::model::policy::{Action, Namespaces, Peer, Pods, Policy, Ports, Rule, Tier};
use crate::model::services::Protocol;
use crate::model::subnet::{Subnet, listed};
use crate::model::text::printable_within;

/// Says what is wrong with a part.
type Read<T> = Result<T, String>;

const DIRECTIONS: [(&str, &str); 2] = [("ingress", "from"), ("egress", "to")];

pub fn network_policy(namespace: &str, name: &str, spec: &Value) -> Policy {
    let mut reader = Reader::default();
    let own = || Namespaces::Named(namespace.into());
    let subject = fields(spec, &["podSelector", "policyTypes", "ingress", "egress"])
        .and_then(|()| selector(&spec["podSelector"]));
    let types = list(&spec["policyTypes"]).and_then(|types| {
        match types.iter().find(|it| *it != "Ingress" && *it != "Egress") {
            Some(other) => Err(format!("{} is neither Ingress nor Egress", shown(other))),
            None => Ok(types),
        }
    });
    let (subject, types) = (
        reader.keep("spec", subject),
        reader.keep("policyTypes", types),
    );
    let rules = DIRECTIONS.map(|(direction, peers_key)| {
        let is_listed = match types {
            Some([]) => direction == "ingress" || list(&spec[direction]) != Ok(&[]),
            Some(types) => (types.iter()).any(|it| {
                it.as_str()
                    .is_some_and(|it| it.eq_ignore_ascii_case(direction))
            }),
            None => true,
        };
        is_listed.then(|| {
            let all = reader
                .keep(direction, list(&spec[direction]))
                .filter(|_| subject.is_some());
            Vec::from_iter((1..).zip(all.unwrap_or_default()).map(|(number, rule)| {
                let place = format!("{direction} rule {number}");
                let is_sound = reader
                    .keep(&place, fields(rule, &[peers_key, "ports"]))
                    .is_some();
                Rule {
                    name: None,
                    action: Action::Accept,
                    peers: match is_sound {
                        true => {
                            reader.any_of(&place, &rule[peers_key], |it| Ok([peer(it, own())?]))
                        }
                        false => Some(Vec::new()),
                    },
                    ports: reader.any_of(&place, &rule["ports"], |it| Ok([ports(it)?])),
                }
            }))
        })
    });
    reader.finish(Policy {
        name: format!("{namespace}/{name}"),
        tier: Tier::NetworkPolicy,
        priority: 0,
        subject: Pods {
            namespaces: own(),
            pods: subject.unwrap_or_default(),
        },
        rules,
        flaws: Vec::new(),
    })
}

pub fn cluster_policy(name: &str, spec: &Value) -> Policy {
    let mut reader = Reader::default();
    let subject = fields(spec, &["tier", "priority", "subject", "ingress", "egress"])
        .and_then(|()| cluster_pods(&spec["subject"]));
    let tier = match spec["tier"].as_str() {
        Some("Admin") => Ok(Tier::Admin),
        Some("Baseline") => Ok(Tier::Baseline),
        _ => Err(format!(
            "{} is neither Admin nor Baseline",
            shown(&spec["tier"])
        )),
    };
    let priority = (spec["priority"].as_i64())
        .ok_or_else(|| format!("{} is not a number", shown(&spec["priority"])));
    let (subject, tier) = (reader.keep("spec", subject), reader.keep("tier", tier));
    let priority = reader.keep("priority", priority);
    let is_sound = subject.is_some() && tier.is_some() && priority.is_some();
    let rules = DIRECTIONS.map(|(direction, peers_key)| {
        let all = reader
            .keep(direction, list(&spec[direction]))
            .unwrap_or(&[Value::Null]);
        let rules = (1..).zip(all).map(|(number, rule)| {
            let mut rule =
                reader.cluster_rule(&format!("{direction} rule {number}"), rule, peers_key);
            // It may then bind more pods than its author meant, or outrank other policies.
            match rule.action {
                _ if is_sound => {}
                Action::Accept => rule.peers = Some(Vec::new()),
                _ => rule.action = Action::Deny,
            }
            rule
        });
        Some(Vec::from_iter(rules)).filter(|rules| !rules.is_empty())
    });
    reader.finish(Policy {
        name: name.into(),
        tier: tier.unwrap_or(Tier::Admin),
        priority: priority.unwrap_or(0),
        subject: subject.unwrap_or(Pods {
            namespaces: Namespaces::Matching(Selector::default()),
            pods: Selector::default(),
        }),
        rules,
        flaws: Vec::new(),
    })
}

#[derive(Default)]
struct Reader {
    flaws: Vec<String>,
}

impl Reader {
    fn keep<T>(&mut self, place: &str, read: Read<T>) -> Option<T> {
        read.map_err(|why| self.flaws.push(format!("{place}: {why}")))
            .ok()
    }

    /// An empty list matches everything. An entry that cannot be read is left out.
    fn any_of<T: IntoIterator>(
        &mut self,
        place: &str,
        entries: &Value,
        read: impl Fn(&Value) -> Read<T>,
    ) -> Option<Vec<T::Item>> {
        let entries = self.keep(place, list(entries));
        (entries != Some(&[])).then(|| {
            let entries = entries.unwrap_or_default().iter();
            entries
                .filter_map(|it| self.keep(place, read(it)))
                .flatten()
                .collect()
        })
    }

    /// As the API asks, a Deny or Pass that is not understood denies everything.
    fn cluster_rule(&mut self, place: &str, rule: &Value, peers_key: &str) -> Rule {
        let flaws_before = self.flaws.len();
        let action = fields(rule, &["name", "action", peers_key, "protocols"]).and_then(|()| {
            match rule["action"].as_str() {
                Some("Accept") => Ok(Action::Accept),
                Some("Deny") => Ok(Action::Deny),
                Some("Pass") => Ok(Action::Pass),
                _ => Err(format!(
                    "the action {} is not Accept, Deny or Pass",
                    shown(&rule["action"])
                )),
            }
        });
        let action = self.keep(place, action);
        let peers = self.any_of(place, &rule[peers_key], cluster_peers);
        let peers = self.keep(
            place,
            peers.ok_or_else(|| format!("`{peers_key}` is empty")),
        );
        let mut read = Rule {
            name: rule["name"].as_str().map(Into::into),
            action: action.unwrap_or(Action::Deny),
            peers: peers.filter(|_| action.is_some()).or(Some(Vec::new())),
            ports: self.any_of(place, &rule["protocols"], |it| Ok([cluster_ports(it)?])),
        };
        if self.flaws.len() > flaws_before && rule["action"] != "Accept" {
            (read.action, read.peers, read.ports) = (Action::Deny, None, None);
        }
        read
    }

    fn finish(mut self, mut policy: Policy) -> Policy {
        let cidrs = |rule: &Rule| {
            let count = |peer: &Peer| match peer {
                Peer::Block { except, .. } => 1 + except.len(),
                _ => 0,
            };
            rule.peers.iter().flatten().map(count).sum::<usize>()
        };
        let count: usize = policy.rules.iter().flatten().flatten().map(cidrs).sum();
        let rules = policy.rules.iter().flatten().flatten();
        let peers = rules.flat_map(|rule| rule.peers.iter().flatten());
        let has_except =
            |peer: &&Peer| matches!(peer, Peer::Block { except, .. } if !except.is_empty());
        let with_except = HashSet::<_>::from_iter(peers.filter(has_except)).len();
        let sizes = [
            (count, "CIDRs", POLICY_CIDRS),
            (
                with_except,
                "ipBlocks with `except`",
                POLICY_BLOCKS_WITH_EXCEPT,
            ),
        ];
        if let Some((count, what, limit)) =
            sizes.into_iter().find(|(count, _, limit)| count > limit)
        {
            (self.flaws).push(format!("it has {count} {what}, and the limit is {limit}"));
            for rule in policy
                .rules
                .iter_mut()
                .flatten()
                .flatten()
                .filter(|rule| cidrs(rule) > 0)
            {
                match rule.action {
                    Action::Accept => rule.peers = Some(Vec::new()),
                    _ => (rule.action, rule.peers) = (Action::Deny, None),
                }
            }
        }
        policy.flaws = self.flaws;
        policy
    }
}

fn shown(value: &Value) -> String {
    printable_within(&value.to_string(), Size(80))
}

fn list(value: &Value) -> Read<&[Value]> {
    match value {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        other => Err(format!("{} is not a list", shown(other))),
    }
}

/// Checks that a map, which may be absent, has no other keys than these.
fn fields(value: &Value, known: &[&str]) -> Read<()> {
    let mut keys = value.as_object().into_iter().flat_map(|map| map.keys());
    match keys.find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(format!(
            "overlay knows no field {} there, only {}",
            shown(&key.as_str().into()),
            listed(known)
        )),
        None if value.is_object() || value.is_null() => Ok(()),
        None => Err(format!("{} is not a map", shown(value))),
    }
}

/// The one field that a map has.
fn only_field<'a>(value: &'a Value, known: &[&str]) -> Read<(&'a str, &'a Value)> {
    fields(value, known)?;
    let mut set = value
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, it)| !it.is_null());
    match (set.next(), set.next()) {
        (Some((key, value)), None) => Ok((key, value)),
        _ => Err(format!(
            "{} must have exactly one of {}",
            shown(value),
            listed(known)
        )),
    }
}

fn text(value: &Value) -> Read<String> {
    (value.as_str().map(Into::into))
        .ok_or_else(|| format!("{} is not a string; quote it", shown(value)))
}

fn selector(value: &Value) -> Read<Selector> {
    fields(value, &["matchLabels", "matchExpressions"])?;
    let labels = &value["matchLabels"];
    if !labels.is_object() {
        fields(labels, &[])?;
    }
    let equalities = labels
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| {
            Ok(Term {
                key: key.clone(),
                values: Some(vec![text(value)?]),
                is_negated: false,
            })
        });
    let expressions = list(&value["matchExpressions"])?.iter().map(|term| {
        fields(term, &["key", "operator", "values"])?;
        let values = list(&term["values"])?
            .iter()
            .map(text)
            .collect::<Read<Vec<_>>>()?;
        let (values, is_negated) = match (term["operator"].as_str(), values.is_empty()) {
            (Some("In"), false) => (Some(values), false),
            (Some("NotIn"), false) => (Some(values), true),
            (Some("Exists"), true) => (None, false),
            (Some("DoesNotExist"), true) => (None, true),
            _ => {
                return Err(format!(
                    "{} is neither In or NotIn with values, nor Exists or DoesNotExist without",
                    shown(term)
                ));
            }
        };
        Ok(Term {
            key: text(&term["key"])?,
            values,
            is_negated,
        })
    });
    equalities
        .chain(expressions)
        .collect::<Read<_>>()
        .map(Selector)
}

fn cidr(value: &Value) -> Read<Subnet> {
    let parsed = value.as_str().and_then(|text| text.parse::<Subnet>().ok());
    // Some programs take such a range for IPv4.
    let is_plain = |range: &Subnet| range.first().to_canonical() == range.first();
    (parsed.filter(is_plain))
        .ok_or_else(|| format!("{} is not a CIDR like 10.0.0.0/8", shown(value)))
}

fn peer(value: &Value, own: Namespaces) -> Read<Peer> {
    fields(value, &["podSelector", "namespaceSelector", "ipBlock"])?;
    let given = |key: &str| Some(&value[key]).filter(|it| !it.is_null());
    match (
        given("ipBlock"),
        given("namespaceSelector"),
        given("podSelector"),
    ) {
        (Some(block), None, None) => {
            fields(block, &["cidr", "except"])?;
            Ok(Peer::Block {
                cidr: cidr(&block["cidr"])?,
                except: list(&block["except"])?
                    .iter()
                    .map(cidr)
                    .collect::<Read<_>>()?,
            })
        }
        (Some(_), ..) | (None, None, None) => {
            Err("a peer needs either an ipBlock or selectors".into())
        }
        (None, namespaces, _) => Ok(Peer::Pods(Pods {
            namespaces: namespaces
                .map(selector)
                .transpose()?
                .map_or(own, Namespaces::Matching),
            pods: selector(&value["podSelector"])?,
        })),
    }
}

fn port_number(value: &Value) -> Read<u16> {
    let number = value.as_u64().and_then(|it| u16::try_from(it).ok());
    (number.filter(|&it| it != 0))
        .ok_or_else(|| format!("{} is not a port from 1 to 65535", shown(value)))
}

fn port_range(protocol: Protocol, first: &Value, last: &Value) -> Read<Ports> {
    let range = port_number(first)?..=port_number(last)?;
    match range.is_empty() {
        true => Err(format!(
            "the ports {first} to {last} are in the wrong order"
        )),
        false => Ok(Ports::Range(protocol, range)),
    }
}

fn ports(value: &Value) -> Read<Ports> {
    fields(value, &["protocol", "port", "endPort"])?;
    let name = Some(&value["protocol"])
        .filter(|it| !it.is_null())
        .map(text)
        .transpose()?;
    let protocol = Protocol::named(name.as_deref()).ok_or_else(|| {
        format!(
            "the protocol {} is not TCP, UDP or SCTP",
            shown(&value["protocol"])
        )
    })?;
    match (&value["port"], &value["endPort"]) {
        (Value::Null, Value::Null) => Ok(Ports::Range(protocol, 0..=u16::MAX)),
        (Value::String(name), _) if name.parse::<u32>().is_ok() => Err(format!(
            "the port {name:?} is in quotes, which makes it a name"
        )),
        (Value::String(name), Value::Null) => Ok(Ports::Named(Some(protocol), name.clone())),
        (port, Value::Null) => port_range(protocol, port, port),
        (first, last) => port_range(protocol, first, last),
    }
}

fn cluster_pods(value: &Value) -> Read<Pods> {
    let (namespaces, pods) = match only_field(value, &["namespaces", "pods"])? {
        ("namespaces", namespaces) => (namespaces, &Value::Null),
        (_, both) => {
            fields(both, &["namespaceSelector", "podSelector"])?;
            (&both["namespaceSelector"], &both["podSelector"])
        }
    };
    Ok(Pods {
        namespaces: Namespaces::Matching(selector(namespaces)?),
        pods: selector(pods)?,
    })
}

fn cluster_peers(value: &Value) -> Read<Vec<Peer>> {
    let block = |value| {
        let except = Vec::new();
        cidr(value).map(|cidr| Peer::Block { cidr, except })
    };
    match only_field(value, &["namespaces", "pods", "nodes", "networks"])? {
        ("nodes", nodes) => Ok(vec![Peer::Nodes(selector(nodes)?)]),
        ("networks", networks) => list(networks)?.iter().map(block).collect(),
        _ => Ok(vec![Peer::Pods(cluster_pods(value)?)]),
    }
}

fn cluster_ports(value: &Value) -> Read<Ports> {
    let (kind, details) = only_field(value, &["tcp", "udp", "sctp", "destinationNamedPort"])?;
    let Some(protocol) = Protocol::named(Some(&kind.to_uppercase())) else {
        return Ok(Ports::Named(None, text(details)?));
    };
    let (_, port) = only_field(details, &["destinationPort"])?;
    match only_field(port, &["number", "range"])? {
        ("number", number) => port_range(protocol, number, number),
        (_, range) => {
            fields(range, &["start", "end"])?;
            port_range(protocol, &range["start"], &range["end"])
        }
    }
}
