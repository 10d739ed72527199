//! ClusterNetworkPolicy. Its subject is the namespace x.

use overlay_tests::checks::policy::Transport::{self, Tcp, Udp};
use overlay_tests::checks::policy::{Probe, assert_verdicts, cluster_policy, network_policy};
use serde_json::{Value, json};

use super::{Grid, Try};

const BOTH: [&str; 2] = ["ingress", "egress"];

fn namespace(name: &str) -> Value {
    json!({ "namespaces": { "matchLabels": { "ns": name } } })
}

/// Each rule is an action, a peer and its protocols.
fn policy(tier: &str, priority: u16, directions: &[&str], rules: &[(&str, Value, Value)]) -> Value {
    let mut spec = json!({ "tier": tier, "priority": priority, "subject": namespace("x") });
    for &direction in directions {
        let peers = if direction == "ingress" { "from" } else { "to" };
        let rule = |(action, peer, protocols): &(&str, Value, Value)| json!({ "action": action, peers: [peer], "protocols": protocols });
        spec[direction] = rules.iter().map(rule).collect();
    }
    cluster_policy(&format!("{tier}-{priority}").to_lowercase(), spec)
}

fn whole(action: &'static str, name: &str) -> (&'static str, Value, Value) {
    (action, namespace(name), json!([]))
}

fn port(transport: Transport, number: u16) -> Value {
    json!({ transport.name().to_lowercase(): { "destinationPort": { "number": number } } })
}

/// Whether rules of these directions apply to it, with a peer in that namespace.
fn is_with(it: Try, directions: &[&str], peer: &str) -> bool {
    directions.contains(&"ingress") && it.is_to("x") && it.is_from(peer)
        || directions.contains(&"egress") && it.is_from("x") && it.is_to(peer)
}

pub fn check(grid: &mut Grid) {
    for tier in ["Admin", "Baseline"] {
        for directions in [&BOTH[..1], &BOTH[1..], &BOTH] {
            rules_of_one_policy(grid, tier, directions);
        }
        peers_of_egress(grid, tier);
    }
    tiers(grid);
}

/// Every try has all three protocols.
fn rules_of_one_policy(grid: &mut Grid, tier: &str, directions: &[&str]) {
    let mut check = |case: &str, rules: &[_], is_denied: &dyn Fn(Try) -> bool| {
        let policies = vec![policy(tier, 5, directions, rules)];
        grid.check(&format!("{tier} {directions:?}: {case}"), policies, |it| {
            !is_denied(it)
        });
    };
    let with = |it, peer| is_with(it, directions, peer);
    let in_order = [
        whole("Accept", "y"),
        whole("Deny", "y"),
        whole("Deny", "z"),
        whole("Accept", "z"),
    ];
    check("the first rule decides", &in_order, &|it| with(it, "z"));
    check(
        "Pass comes before a later Deny",
        &[whole("Pass", "y"), whole("Deny", "y"), whole("Deny", "z")],
        &|it| with(it, "z"),
    );
    let ports = json!(Transport::ALL.map(|it| port(it, if it == Udp { 81 } else { 80 })));
    let is_listed = |it: Try| (it.port == 81) == (it.transport == Udp);
    for action in ["Accept", "Pass"] {
        let rules = [
            (action, namespace("y"), ports.clone()),
            whole("Deny", "y"),
            ("Deny", namespace("z"), ports.clone()),
        ];
        check(&format!("{action} and Deny of some ports"), &rules, &|it| {
            with(it, if is_listed(it) { "z" } else { "y" })
        });
    }
    let rules = [
        (
            "Accept",
            namespace("y"),
            json!([{ "destinationNamedPort": "udp-80" }]),
        ),
        whole("Deny", "y"),
    ];
    check("a named port", &rules, &|it| {
        with(it, "y") && !it.is_on(Udp, 80)
    });
}

fn peers_of_egress(grid: &mut Grid, tier: &str) {
    let networks = |cidrs: Value| json!({ "networks": cidrs });
    let rules = [
        ("Accept", networks(grid.cidrs("y/a").into()), json!([])),
        ("Deny", networks(json!(["0.0.0.0/0", "::/0"])), json!([])),
    ];
    grid.check(
        "networks",
        vec![policy(tier, 5, &["egress"], &rules)],
        |it| !it.is_from("x") || it.is_to("y/a"),
    );

    let (nodes, birch) = (
        json!({ "nodes": {} }),
        json!({ "nodes": { "matchLabels": { "kubernetes.io/hostname": "birch" } } }),
    );
    let rules = [
        ("Accept", birch, json!([port(Tcp, 80)])),
        ("Pass", nodes.clone(), json!([port(Udp, 81)])),
        ("Deny", nodes, json!([])),
    ];
    grid.check("nodes", vec![policy(tier, 5, &["egress"], &rules)], |_| {
        true
    });
    let mut probes = Vec::new();
    for (node, port) in grid
        .cluster
        .nodes
        .iter()
        .flat_map(|node| [(node, 80), (node, 81)])
    {
        let [mut tcp, mut udp] = Probe::both(grid.pod("x/a"), node.at(port), false);
        (tcp.is_allowed, udp.is_allowed) = (node.name() == "birch" && port == 80, port == 81);
        probes.extend([tcp, udp]);
    }
    assert_verdicts(&grid.listeners, &probes, "nodes");
}

fn tiers(grid: &mut Grid) {
    let [admin, baseline] = ["Admin", "Baseline"]
        .map(|tier| move |priority, action| policy(tier, priority, &BOTH, &[whole(action, "y")]));
    let only_with = |name: &str| {
        let peers = json!([{ "namespaceSelector": { "matchLabels": { "ns": name } } }]);
        network_policy(
            "x/only",
            json!({ "ingress": [{ "from": peers }], "egress": [{ "to": peers }] }),
        )
    };
    let (with, is_apart) = (
        |it, peer| is_with(it, &BOTH, peer),
        |it: Try| !it.is_from("x") && !it.is_to("x"),
    );
    grid.check(
        "an admin's Deny outranks a NetworkPolicy",
        vec![admin(5, "Deny"), only_with("y")],
        is_apart,
    );
    grid.check(
        "so does an Accept",
        vec![admin(5, "Accept"), only_with("z")],
        |it| is_apart(it) || with(it, "y") || with(it, "z"),
    );
    let passed = vec![admin(5, "Pass"), only_with("y"), baseline(5, "Deny")];
    grid.check("Pass leads to the NetworkPolicy", passed, |it| {
        is_apart(it) || with(it, "y")
    });
    grid.check(
        "or else to the baseline",
        vec![admin(5, "Pass"), baseline(5, "Deny")],
        |it| !with(it, "y"),
    );
    grid.check(
        "a lower priority comes first",
        vec![admin(50, "Deny"), admin(60, "Accept")],
        |it| !with(it, "y"),
    );
    let passed = vec![
        admin(40, "Pass"),
        admin(50, "Deny"),
        baseline(5, "Accept"),
        baseline(6, "Deny"),
    ];
    grid.check("Pass skips the rest of its tier", passed, |_| true);
}
