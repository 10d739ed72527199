//! NetworkPolicies and ClusterNetworkPolicies in one form, and the pods that they speak of.

pub mod labels;
pub mod mode;
pub mod ports;
pub mod rows;
pub mod sources;

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::Serialize;

use self::labels::{Labels, Selector};
use super::services::{Port, Protocol};
use super::subnet::{Subnet, listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

/// In the order in which they decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// With its namespace, if it has one.
    pub name: String,
    pub tier: Tier,
    pub priority: i64,
    pub subject: Pods,
    /// By [`Direction`]. `None` if it says nothing of that one.
    pub rules: [Option<Vec<Rule>>; 2],
    /// What could not be read as written. Each such part allows nothing.
    pub flaws: Vec<String>,
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        self.rules[direction as usize].as_deref()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.tier {
            Tier::NetworkPolicy => write!(f, "NetworkPolicy {}", self.name),
            _ => write!(f, "ClusterNetworkPolicy {}", self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: Option<String>,
    pub action: Action,
    /// `None` matches every address.
    pub peers: Option<Vec<Peer>>,
    /// `None` matches every protocol.
    pub ports: Option<Vec<Ports>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Action {
    Accept,
    Deny,
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Pods(Pods),
    Nodes(Selector),
    Block { cidr: Subnet, except: Vec<Subnet> },
}

impl Peer {
    /// `holder` comes with the labels of its namespace.
    pub fn matches(&self, address: IpAddr, holder: Option<(&Holder, &Labels)>) -> bool {
        match (self, holder) {
            (Self::Block { cidr, except }, _) => {
                cidr.contains(address) && !except.iter().any(|range| range.contains(address))
            }
            (Self::Pods(pods), Some((pod, namespace))) => pods.selects(pod, namespace),
            (Self::Nodes(nodes), Some((node, _))) => node.is_node() && nodes.matches(&node.labels),
            (_, None) => false,
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pods(pods) => pods.fmt(f),
            Self::Nodes(nodes) => nodes.describe("nodes", f),
            Self::Block { cidr, except } if except.is_empty() => cidr.fmt(f),
            Self::Block { cidr, except } => write!(f, "{cidr} except {}", listed(except)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pods {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Namespaces {
    Named(String),
    Matching(Selector),
}

impl Namespaces {
    pub fn include(&self, name: &str, labels: &Labels) -> bool {
        match self {
            Self::Named(wanted) => wanted == name,
            Self::Matching(selector) => selector.matches(labels),
        }
    }
}

impl Pods {
    pub fn selects(&self, pod: &Holder, namespace: &Labels) -> bool {
        !pod.is_node()
            && self.namespaces.include(&pod.namespace, namespace)
            && self.pods.matches(&pod.labels)
    }
}

impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.pods.describe("pods", f)?;
        f.write_str(" in ")?;
        match &self.namespaces {
            Namespaces::Named(name) => write!(f, "namespace {name}"),
            Namespaces::Matching(selector) => selector.describe("namespaces", f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ports {
    Range(Protocol, RangeInclusive<u16>),
    /// As the destination pod names it. With no protocol, the pod's own counts.
    Named(Option<Protocol>, String),
}

impl Ports {
    /// The numbers that it stands for at a destination with these named ports.
    pub fn at<'a>(
        &'a self,
        named: &'a [Port],
    ) -> impl Iterator<Item = (Protocol, RangeInclusive<u16>)> + 'a {
        let range = match self {
            Self::Range(protocol, range) => Some((*protocol, range.clone())),
            Self::Named(..) => None,
        };
        let by_name = named.iter().filter(move |port| {
            matches!(self, Self::Named(protocol, name)
                if **name == *port.name && protocol.is_none_or(|it| it == port.protocol))
        });
        (range.into_iter()).chain(by_name.map(|port| (port.protocol, port.number..=port.number)))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Range(protocol, range) => match (*range.start(), *range.end()) {
                (0, u16::MAX) => write!(f, "any {protocol} port"),
                (first, last) if first == last => write!(f, "{first}/{protocol}"),
                (first, last) => write!(f, "{first}-{last}/{protocol}"),
            },
            Self::Named(None, name) => write!(f, "the port named {name}"),
            Self::Named(Some(protocol), name) => write!(f, "the {protocol} port named {name}"),
        }
    }
}

/// A pod or a Node, which holds addresses. Host-network and finished pods are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    /// Empty for a Node.
    pub namespace: Box<str>,
    pub labels: Labels,
    pub named_ports: Box<[Port]>,
    pub addresses: Box<[IpAddr]>,
    /// Of two that have one address, the greater counts: whether it is not terminating, and when it
    /// was created.
    pub precedence: (bool, i64),
    /// As the runtime knows the pod.
    pub uid: mode::UidTag,
}

impl Holder {
    pub fn is_node(&self) -> bool {
        self.namespace.is_empty()
    }
}
