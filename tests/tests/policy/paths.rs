//! The verdict is the same by every way into or out of a pod.

use std::net::SocketAddr;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::policy::{Probe, assert_verdicts, pods_with, wait_for_verdicts};
use overlay_tests::checks::{Layout, PATIENCE, Way, exchange_through};
use overlay_tests::{EchoServer, Family, KubeProxy, Protocol, ProxyMode, ping, wait_until};
use serde_json::json;

use crate::site::{Site, denied_packets, has_policy_rules, wait_until_fast};

#[test]
fn services_node_ports_and_host_ports_are_judged_by_their_true_ends() {
    let mut site = Site::start(Layout::IPV4, &[Tc, Xdp]);
    let modes = [ProxyMode::Iptables, ProxyMode::Nftables];
    let mut proxies = [0, 1].map(|at| KubeProxy::spawn(&site.plane, &site.nodes[at], modes[at]));
    let [client, stranger] = ["shop/client", "shop/stranger"].map(|name| site.add_pod(0, name));
    let servers = [(0, "shop/near"), (1, "shop/far")].map(|(node, name)| {
        site.add_pod_with(node, name, |spec| {
            spec.host_port(Protocol::Tcp, 7001, 80)
                .host_port(Protocol::Udp, 7001, 80)
        })
    });
    let [welcome, unwelcome] = [98, 97].map(|last| {
        site.fabric
            .add_host(&format!("visitor-{last}"), [192, 0, 2, last].into())
    });
    let [near, far, closed] =
        [("near", 80, 0), ("far", 80, 1), ("closed", 81, 1)].map(|(name, port, at)| {
            let service = site.plane.create_service(name, port, &[&servers[at]]);
            proxies
                .iter_mut()
                .for_each(|proxy| proxy.wait_for_service(&service, &[&servers[at]]));
            service
        });
    site.deny_all("shop");
    let ports =
        Protocol::BOTH.map(|it| json!({ "protocol": it.name(), "port": 80, "endPort": 80 }));
    let ports = [
        &ports[..],
        &Protocol::BOTH.map(|it| json!({ "protocol": it.name(), "port": 7000 })),
    ]
    .concat();
    let both = json!({ "matchExpressions": [{ "key": "app", "operator": "In", "values": ["near", "far"] }] });
    let from = json!([pods_with("app", "client"), { "ipBlock": { "cidr": "192.0.2.98/32" } }]);
    site.policy(
        "shop/in",
        json!({ "podSelector": both, "ingress": [{ "from": from }] }),
    );
    site.policy("shop/out", json!({ "policyTypes": ["Egress"], "egress": [{ "to": [{ "podSelector": both }], "ports": ports }] }));

    let [alder, birch] = [0, 1].map(|at| site.nodes[at].clone());
    let cases: [(&overlay_tests::Host, SocketAddr, bool); 15] = [
        (&client, near.cluster_address, true),
        (&client, far.cluster_address, true),
        (&client, closed.cluster_address, false),
        (&client, alder.at(near.node_port), true),
        (&client, alder.at(closed.node_port), false),
        (&client, alder.at(7001), true),
        (&stranger, near.cluster_address, false),
        (&stranger, far.cluster_address, false),
        // Both are masqueraded to the node's own address, which may always connect.
        (&stranger, alder.at(near.node_port), false),
        (&unwelcome, birch.at(far.node_port), false),
        (&unwelcome, birch.at(7001), false),
        (&welcome, birch.at(far.node_port), true),
        (&welcome, birch.at(7001), true),
        // birch sees alder's tunnel address.
        (&welcome, alder.at(far.node_port), false),
        (&birch, far.cluster_address, true),
    ];
    let probes = Vec::from_iter(
        cases
            .iter()
            .flat_map(|&(from, to, is_allowed)| Probe::both(from, to, is_allowed)),
    );
    wait_for_verdicts(&site.listeners, &probes, "the policies");

    alder.wait_for_ebpf([&near, &far]);
    site.nodes.iter().for_each(wait_until_fast);
    assert_verdicts(&site.listeners, &probes, "Services in eBPF");
    let _echo = EchoServer::start(&servers[1], 7000);
    let echo = site.plane.create_service("echo", 7000, &[&servers[1]]);
    alder.wait_for_ebpf([&echo]);
    let counts = exchange_through(&client, echo.cluster_address, &servers[1], [&alder, &birch]);
    counts[0].assert_only(Way::Tunnel, Tc, "through a Service under policy");
    counts[1].assert_only(Way::Tunnel, Xdp, "through a Service under policy");

    site.agents[0].set_flag("--services", "off");
    site.agents[0].restart();
    assert_verdicts(&site.listeners, &probes, "kube-proxy's Services");
    site.agents
        .iter_mut()
        .for_each(|agent| agent.switch_to(Kernel));
    assert_verdicts(&site.listeners, &probes, "the kernel path");
    for service in [near, far, closed, echo] {
        site.plane.delete(&format!("service/{}", service.name));
    }
}

#[test]
fn ping_needs_a_rule_without_ports_and_no_other_source_gets_past_egress() {
    let mut site = Site::start(Layout::DUAL, &[Tc, Tc]);
    let [client, server] =
        [(0, "shop/client"), (1, "bank/server")].map(|(node, name)| site.add_pod(node, name));
    site.deny_all("shop");
    let to_server =
        json!([{ "namespaceSelector": {}, "podSelector": { "matchLabels": { "app": "server" } } }]);
    let with = |ports| json!({ "policyTypes": ["Egress"], "egress": [{ "to": to_server, "ports": ports }] });
    let pings = |from: &overlay_tests::Host, to: &str| {
        from.try_sh(&format!("ping -n -c 1 -W 0.3 {to}")).is_ok()
    };
    site.policy(
        "shop/out",
        with(json!([{ "protocol": "TCP", "port": 80 }, { "protocol": "UDP", "port": 80 }])),
    );
    site.wait_for(
        "one port",
        &[(&client, &server, 80, true), (&client, &server, 81, false)],
    );
    wait_until_fast(&site.nodes[0]);
    let before = denied_packets(&site.nodes[0]);
    for to in server.addresses() {
        assert!(!pings(&client, &to.to_string()));
    }
    // The gateway, from the pod's link-local address.
    wait_until("link-local addresses", PATIENCE, || {
        !(client.sh("ip -6 address show dev eth0")).contains("tentative")
    });
    assert!(!pings(&client, "fe80::1%eth0"));
    assert_eq!(denied_packets(&site.nodes[0])[1], before[1] + 3);

    site.policy("shop/out", with(json!([])));
    site.wait_for("every port", &[(&client, &server, 81, true)]);
    for family in Family::BOTH {
        let [from, to] = [&client, &server].map(|pod| pod.using(family));
        ping(&from, to.address).unwrap();
        assert!(
            !pings(&to, &from.address.to_string()),
            "a reply grants no ping the other way"
        );
        ping(&site.nodes[0], from.address).unwrap();
    }
    let before = denied_packets(&site.nodes[0]);
    client.forget_neighbours("to ::/0 nud all");
    site.nodes[0].forget_neighbours(&format!("to ::/0 dev {} nud all", client.host_device()));
    ping(&client, server.using(Family::V6).address).unwrap();
    assert_eq!(
        denied_packets(&site.nodes[0]),
        before,
        "neighbour discovery passes"
    );
}

/// The rules look only at the ranges that have an isolated pod, and at first there is none.
#[test]
fn the_kernel_path_judges_the_first_pod_that_a_node_isolates() {
    let mut site = Site::start(Layout::DUAL, &[Kernel]);
    let [client, open] = ["bank/client", "bank/open"].map(|name| site.add_pod(0, name));
    site.deny_all("shop");
    wait_until("the rules", PATIENCE, || has_policy_rules(&site.nodes[0]));
    let closed = site.add_pod(0, "shop/closed");
    let node = site.nodes[0].clone();
    wait_until("the pod's rows", PATIENCE, || {
        (node.try_sh("nft list set inet overlay policy_pods_v6 | grep elements")).is_ok()
    });
    for family in Family::BOTH {
        let [client, open, closed] = [&client, &open, &closed].map(|pod| pod.using(family));
        let cases = [
            (&client, &open, 80, true),
            (&client, &closed, 80, false),
            (&closed, &open, 80, false),
        ];
        site.assert("a first isolated pod", &cases);
    }
    assert!(!site.agents[0].log().contains("putting back"));
}
