//! What is checked between the stations.

use std::net::{IpAddr, SocketAddr};

use overlay_agent::desk::trial::{DENIED_PORT, PORT, Trial};
use serde::Serialize;

use super::site::Station;
use crate::answers::Peer;

const SMALL: usize = 8;
/// Several full segments, even with jumbo frames.
const STREAM: usize = 32 << 10;
const KUBELET_PORT: u16 = 10250;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Pod,
    Node,
    Service,
    NodePort,
    Dns,
    Policy,
    Encryption,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Pod,
        Self::Node,
        Self::Service,
        Self::NodePort,
        Self::Dns,
        Self::Policy,
        Self::Encryption,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Sender {
    Pod,
    Node,
}

#[derive(Serialize)]
pub struct Check {
    pub kind: Kind,
    /// Nodes, as is `to`.
    pub from: String,
    pub to: String,
    pub sender: Sender,
    /// Such as `full-sized UDP to 10.244.1.2:7000`.
    pub what: String,
    pub full_sized: bool,
    #[serde(skip)]
    pub trial: Option<Trial>,
    pub failure: Option<String>,
    pub cause: Option<String>,
}

impl Check {
    pub fn new(kind: Kind, [from, to]: [&str; 2], sender: Sender, trial: Trial) -> Self {
        let full_sized =
            matches!(trial, Trial::Tcp(_, length) | Trial::Udp(_, length) if length > SMALL);
        let size = if full_sized { "full-sized" } else { "small" };
        let what = match &trial {
            Trial::Tcp(to, _) => format!("{size} TCP to {to}"),
            Trial::Udp(to, _) => format!("{size} UDP to {to}"),
            Trial::Reach(to) => format!("TCP to {to}"),
            Trial::Denied(to) => format!("denied TCP to {to}"),
            Trial::Resolve(name, _) => format!("looking up {name}"),
        };
        Self {
            kind,
            from: from.into(),
            to: to.into(),
            sender,
            what,
            full_sized,
            trial: Some(trial),
            failure: None,
            cause: None,
        }
    }
}

/// TCP and UDP, small and full-sized.
fn echoes(address: IpAddr, [tcp, udp]: [u16; 2], mtu: usize) -> [Trial; 4] {
    let headers = if address.is_ipv4() { 28 } else { 48 };
    let [tcp, udp] = [tcp, udp].map(|port| SocketAddr::new(address, port));
    [
        Trial::Tcp(tcp, SMALL),
        Trial::Tcp(tcp, STREAM),
        Trial::Udp(udp, SMALL),
        Trial::Udp(udp, mtu.saturating_sub(headers)),
    ]
}

pub fn between(stations: &[Station], dns: Option<&(String, IpAddr)>) -> Vec<Check> {
    let mut checks = Vec::new();
    for (from, to) in stations
        .iter()
        .flat_map(|from| stations.iter().map(move |to| (from, to)))
    {
        let ends = [from.member.name.as_str(), &to.member.name];
        let (is_local, mtu) = (
            ends[0] == ends[1],
            from.agent.mtu.min(to.agent.mtu).unwrap_or(1280),
        );
        let shared = |all: &[IpAddr]| {
            Vec::from_iter(
                all.iter()
                    .copied()
                    .filter(|it| from.open.iter().any(|own| own.is_ipv4() == it.is_ipv4())),
            )
        };
        let each = |all: &[IpAddr], ports| {
            Vec::from_iter(
                shared(all)
                    .into_iter()
                    .flat_map(|it| echoes(it, ports, mtu)),
            )
        };
        let mut add = |kind, sender, trials: Vec<Trial>| {
            checks.extend(
                trials
                    .into_iter()
                    .map(|it| Check::new(kind, ends, sender, it)),
            )
        };
        let node = to.member.address.as_slice();
        add(
            Kind::Pod,
            Sender::Pod,
            each(if is_local { &to.guarded } else { &to.open }, [PORT; 2]),
        );
        add(Kind::Node, Sender::Node, each(&to.open, [PORT; 2]));
        add(Kind::Service, Sender::Pod, each(&to.cluster_ips, [PORT; 2]));
        add(Kind::NodePort, Sender::Pod, each(node, to.node_ports));
        if is_local {
            add(
                Kind::Node,
                Sender::Pod,
                shared(node)
                    .into_iter()
                    .map(|it| Trial::Reach((it, KUBELET_PORT).into()))
                    .collect(),
            );
            add(
                Kind::Dns,
                Sender::Pod,
                dns.iter()
                    .map(|(name, address)| Trial::Resolve(name.clone(), *address))
                    .collect(),
            );
        }
        if to.agent.enforces() {
            // Silence proves nothing unless the allowed port answers.
            let both = |it| {
                [
                    Trial::Tcp(SocketAddr::new(it, PORT), SMALL),
                    Trial::Denied(SocketAddr::new(it, DENIED_PORT)),
                ]
            };
            add(
                Kind::Policy,
                Sender::Pod,
                shared(&to.guarded).into_iter().flat_map(both).collect(),
            );
        }
    }
    checks
}

/// From what the agent on `from` says after the traffic: the way to each peer, and its handshake.
pub fn encryption(from: &str, nodes: &[String], peers: &[Peer]) -> Vec<Check> {
    let check = |to: &String| {
        let peer = peers.iter().find(|it| it.name == *to);
        let failure = match peer.map(|it| (it.transport.as_deref(), it.handshake_seconds_ago)) {
            Some((Some("wireguard"), Some(_))) => None,
            Some((Some("wireguard"), None)) => Some("there has been no handshake"),
            Some((Some(_), _)) => Some("the packets go in clear"),
            _ => Some("that node is not routed"),
        };
        Check {
            kind: Kind::Encryption,
            from: from.into(),
            to: to.clone(),
            sender: Sender::Pod,
            what: "WireGuard".into(),
            full_sized: false,
            trial: None,
            failure: failure.map(String::from),
            cause: None,
        }
    };
    nodes.iter().filter(|&to| to != from).map(check).collect()
}

pub fn omissions(stations: &[Station], has_dns: bool) -> Vec<&'static str> {
    let all = [
        (!has_dns, "DNS, because kube-system has no DNS Service"),
        (
            stations.iter().any(|it| !it.agent.enforces()),
            "policy, on nodes that do not enforce it",
        ),
        (
            stations.iter().any(|it| !it.agent.encrypts()),
            "encryption, which is off",
        ),
    ];
    all.into_iter()
        .filter_map(|(applies, what)| applies.then_some(what))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_sized_datagram_fills_the_mtu_in_either_family() {
        for (address, payload) in [("10.0.0.1", 1422), ("fd00::1", 1402)] {
            let address: IpAddr = address.parse().unwrap();
            assert_eq!(
                echoes(address, [1, 2], 1450)[3],
                Trial::Udp((address, 2).into(), payload)
            );
        }
    }

    #[test]
    fn only_a_handshake_through_wireguard_counts_as_encrypted() {
        let peer = |name: &str, transport: &str, handshake_seconds_ago| Peer {
            name: name.into(),
            transport: Some(transport.into()),
            mtu: None,
            handshake_seconds_ago,
        };
        let peers = [
            peer("b", "wireguard", Some(3)),
            peer("c", "wireguard", None),
            peer("d", "vxlan", Some(3)),
        ];
        let checks = encryption("a", &["a", "b", "c", "d", "e"].map(String::from), &peers);
        assert_eq!(
            Vec::from_iter(checks.iter().map(|it| it.failure.as_deref())),
            [
                None,
                Some("there has been no handshake"),
                Some("the packets go in clear"),
                Some("that node is not routed")
            ]
        );
    }
}
