//! What a node says of itself, and whether its pods talk.

use anyhow::{Context, ensure};
use ipnetwork::IpNetwork;
pub use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{
    EchoServer, Host, Node, Protocol, VXLAN_DEVICE, assert_mesh, ping, seen_as, wait_for,
};
use serde::Deserialize;

/// The part of `overlayctl status` that is about addresses and the tunnel.
#[derive(Debug, Deserialize)]
pub struct Report {
    pub subnet_source: Option<String>,
    pub subnets: Vec<IpNetwork>,
    pub pod_network: Vec<IpNetwork>,
    pub interface: Option<String>,
    pub mtu: Option<u32>,
    pub vni: Option<u32>,
    pub port: Option<u16>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Deserialize)]
pub struct Problem {
    pub code: String,
    pub peer: Option<String>,
    pub message: String,
    pub fix: String,
}

#[derive(Debug, Deserialize)]
struct Peer {
    state: String,
    #[serde(default)]
    subnets: Vec<IpNetwork>,
}

pub fn report(node: &Node) -> Report {
    node.overlayctl_json("status")
}

/// Waits for a problem, of the node itself or of a peer, that has every one of `words`.
#[track_caller]
pub fn wait_for_problem(node: &Node, code: &str, peer: Option<&str>, words: &[&str]) {
    let what = format!("{} to report {code} with {words:?}", node.name());
    wait_for(&what, PATIENCE, || {
        let status = node.try_overlayctl(&["status", "--output", "json"])?;
        let Report { problems, .. } = serde_json::from_str(&status)?;
        (problems.iter())
            .filter(|problem| problem.code == code && problem.peer.as_deref() == peer)
            .map(|problem| format!("{} {}", problem.message, problem.fix))
            .find(|text| words.iter().all(|word| text.contains(word)))
            .with_context(|| format!("it has {problems:#?}"))
    });
}

/// Gives routes time to spread. Then each pair must talk over TCP with its own addresses.
#[track_caller]
pub fn wait_for_contact(hosts: &[&Host]) {
    for (index, from) in hosts.iter().enumerate() {
        for to in &hosts[index + 1..] {
            let what = format!("{} to reach {}", from.name(), to.name());
            wait_for(&what, PATIENCE, || ping(from, to.address));
            let server = EchoServer::start(to, 0);
            let seen = seen_as(Protocol::Tcp, from, server.address).expect(&what);
            assert_eq!(seen, from.address);
        }
    }
}

/// The same, and then the whole check of a mesh, which costs far more.
#[track_caller]
pub fn wait_for_mesh(hosts: &[&Host]) {
    wait_for_contact(hosts);
    assert_mesh(hosts);
}

/// Checks a mesh of the node's `own` pods and a peer's, which must cross its fast path both ways.
#[track_caller]
pub fn assert_fast(node: &Node, own: &[&Host], remote: &Host) {
    // The routes may come before the maps, and carry the whole check. The status comes last.
    let what = format!("{} to list {}'s subnet", node.name(), remote.name());
    wait_for(&what, PATIENCE, || {
        let peers: Vec<Peer> = node.overlayctl_json("peers");
        let routed = peers.iter().filter(|peer| peer.state == "routed");
        let mut subnets = routed.flat_map(|peer| &peer.subnets);
        let is_listed = subnets.any(|subnet| subnet.contains(remote.address));
        ensure!(is_listed, "it has {peers:?}");
        Ok(())
    });
    let before = node.status();
    wait_for_mesh(&[own, &[remote]].concat());
    let after = node.status();
    for counter in ["encap", "decap"] {
        let (name, moved) = (
            node.name(),
            after.packets(counter) - before.packets(counter),
        );
        assert!(
            moved >= 50,
            "{name} counted {moved} of {counter}: {after:?}"
        );
    }
}

/// The destinations of the kernel's routes to peers.
pub fn routed_subnets(node: &Node) -> Vec<String> {
    let routes = node.sh(&format!("ip -4 route show dev {VXLAN_DEVICE}"));
    let to_peers = routes.lines().filter(|route| route.contains("onlink"));
    to_peers
        .filter_map(|route| route.split(' ').next())
        .map(str::to_owned)
        .collect()
}

#[track_caller]
pub fn wait_for_routes(node: &Node, expected: &[&str]) {
    wait_for(
        &format!("{} to route {expected:?}", node.name()),
        PATIENCE,
        || {
            let routed = routed_subnets(node);
            ensure!(routed == expected, "it routes {routed:?}");
            Ok(())
        },
    );
}
