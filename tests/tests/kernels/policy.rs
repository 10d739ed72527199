//! NetworkPolicy by each verifier and each kernel's nftables.

use std::net::{IpAddr, Ipv6Addr};

use overlay_tests::checks::policy::{
    Listeners, Probe, Transport, assert_verdicts, namespace, network_policy, pod_object, pods_with,
    wait_for_verdicts,
};
use overlay_tests::{
    Agent, Connection, EchoServer, Fabric, Family, MockApi, NodeSpec, Protocol, Stack, wait_until,
};
use serde_json::json;

use crate::site::PATIENCE;

#[test]
#[ignore = "runs in the guests"]
fn both_datapaths_enforce_a_policy_and_each_packet_gets_one_verdict() {
    let (fabric, specs) = (Fabric::new(), NodeSpec::standard([Stack::DUAL; 2]));
    let nodes = specs.each_ref().map(|spec| fabric.add_node(spec));
    let api = MockApi::start(&fabric, &specs);
    // The addresses are those that the pods will get.
    let places = [
        ("client", 0, 2),
        ("stranger", 0, 3),
        ("server", 0, 4),
        ("server-far", 1, 2),
    ];
    let is_server = |name: &str| name.starts_with("server");
    api.add(&namespace("default", json!({}))[..1]);
    api.add(&places.map(|(name, node, host)| {
        let [v4, v6] = Family::BOTH.map(|family| specs[node].pod_cidr_in(family).unwrap());
        let (IpAddr::V4(v4), IpAddr::V6(v6)) = (v4.iter().nth(host).unwrap(), v6.network()) else {
            unreachable!()
        };
        let addresses = [
            v4.into(),
            Ipv6Addr::from_bits(v6.to_bits() | u128::from(v4.to_bits())).into(),
        ];
        let labels = json!({ "app": if is_server(name) { "server" } else { name } });
        pod_object(
            &format!("default/{name}"),
            &specs[node].name,
            labels,
            &addresses,
        )
    }));
    let ports =
        Transport::ALL.map(|it| json!({ "protocol": it.name(), "port": 80, "endPort": 4500 }));
    let blocks = json!([{ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["192.0.2.0/24"] } }, { "ipBlock": { "cidr": "::/0" } }]);
    let spec = json!({ "ingress": [{ "from": [pods_with("app", "client")], "ports": ports }], "egress": [{ "to": blocks }] });
    api.add(&[network_policy("default/all", spec)]);

    let start = |(node, datapath)| {
        Agent::start(
            node,
            &[
                "--kubeconfig",
                api.install_kubeconfig(node),
                "--network-policy=enforce",
                datapath,
            ],
        )
    };
    let _agents = [
        (&nodes[0], "--datapath=tc"),
        (&nodes[1], "--datapath=kernel"),
    ]
    .map(start);
    let [client, stranger, servers @ ..] = places.map(|(name, node, _)| nodes[node].add_pod(name));
    let (mut listeners, mut probes) = (Listeners::default(), Vec::new());
    for (family, server) in Family::BOTH
        .into_iter()
        .flat_map(|it| servers.each_ref().map(|pod| (it, pod.using(it))))
    {
        listeners.add(&server, &[79, 4500]);
        for (from, port, is_allowed) in [
            (&client, 4500, true),
            (&client, 79, false),
            (&stranger, 4500, false),
        ] {
            let (from, to) = (from.using(family), server.at(port));
            probes.extend(Transport::ALL.map(|transport| Probe {
                from: from.clone(),
                to,
                transport,
                is_allowed,
            }));
        }
    }
    listeners.add(&nodes[0], &[80]);
    listeners.add(&client, &[80]);
    probes.extend(
        [
            (&*client, nodes[0].at(80), false),
            (&nodes[0], client.at(80), true),
            (&servers[1], client.at(80), false),
        ]
        .into_iter()
        .flat_map(|(from, to, is_allowed)| Probe::both(from, to, is_allowed)),
    );
    wait_for_verdicts(&listeners, &probes, "the policy");
    wait_until("a denial by eBPF", PATIENCE, || {
        assert_verdicts(&listeners, &probes, "the policy");
        nodes[0].status().packets("local") > 0 && nodes[0].status().packets("policy_denied") > 0
    });
    for server in servers
        .iter()
        .flat_map(|pod| Family::BOTH.map(|family| pod.using(family)))
    {
        let echo = EchoServer::start(&server, 2000);
        let flow = Connection::open(Protocol::Udp, &client, echo.address).unwrap();
        [100, 5000, 100]
            .into_iter()
            .try_for_each(|length| flow.echo(length))
            .unwrap();
    }
}
