//! The real kube-proxy in IPVS mode, which a build machine's kernel may lack.

use std::net::SocketAddr;

use overlay_tests::checks::policy::{
    Listeners, Probe, assert_verdicts, namespace, network_policy, pod_object, pods_with,
};
use overlay_tests::checks::services::{ECHO_PORT, NatMaps, assert_close_cleanly, assert_work};
use overlay_tests::{
    Agent, Connection, EchoServer, Fabric, KubeProxy, MockApi, NodeSpec, Protocol, service_objects,
    wait_until,
};
use serde_json::json;

use crate::site::PATIENCE;

#[test]
#[ignore = "runs in a guest"]
fn ebpf_and_ipvs_each_keep_their_flows_and_a_chosen_scheduler_gets_all() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let api = MockApi::start_on(&node, std::slice::from_ref(&node.spec));
    let kubeconfig = api.install_kubeconfig(&node);
    // IPVS takes its packets past the forward hook, and gives Services addresses of the host.
    let egress = json!([{ "to": [pods_with("app", "backend")], "ports": Protocol::BOTH.map(|it| json!({ "protocol": it.name(), "port": ECHO_PORT })) }]);
    api.add(&["client", "backend"].map(|name| {
        pod_object(
            &format!("default/{name}"),
            node.name(),
            json!({ "app": name }),
            &[],
        )
    }));
    api.add(&[
        namespace("default", json!({}))[0].clone(),
        network_policy(
            "default/out",
            json!({ "policyTypes": ["Egress"], "egress": egress }),
        ),
    ]);
    let mut agent = Agent::start(
        &node,
        &[
            "--kubeconfig",
            kubeconfig,
            "--services",
            "off",
            "--network-policy=enforce",
        ],
    );
    let [client, backend] = ["client", "backend"].map(|name| node.add_pod(name));
    let _server = EchoServer::start(&backend, ECHO_PORT);
    let to = SocketAddr::from(([10, 96, 0, 10], 80));
    let ports = Protocol::BOTH
        .map(|protocol| [(protocol, to.port(), ECHO_PORT), (protocol, 81, 81)])
        .concat();
    api.set_services([service_objects("echo", to.ip(), &ports, &[backend.address])]);

    let mut proxy = KubeProxy::daemon(&node, kubeconfig, "ipvs", &[]);
    proxy.wait_for("IPVS to have the backend", 5 * PATIENCE, |_| {
        let table = node.read("/proc/thread-self/net/ip_vs")?;
        anyhow::ensure!(table.matches("-> 0A").count() == 4, "{table}");
        Ok(())
    });
    let dial = || {
        let flows = Protocol::BOTH.map(|protocol| Connection::open(protocol, &client, to).unwrap());
        assert!(
            flows
                .iter()
                .all(|flow| flow.seen_as().unwrap().ip() == client.address)
        );
        Vec::from(flows)
    };
    let of_ipvs = dial();
    let mut listeners = Listeners::default();
    listeners.add(&backend, &[81]);
    assert_verdicts(
        &listeners,
        &Probe::both(&client, (to.ip(), 81).into(), false),
        "another port through IPVS",
    );
    assert!(
        node.overlayctl(&["drops"])
            .contains(&format!("default/backend ({})", backend.at(81)))
    );

    agent.set_flag("--services", "auto");
    agent.restart();
    node.wait_for_owner(to.ip(), None);
    let of_ebpf = dial();
    assert!(of_ebpf.iter().all(|flow| node.translates(flow)));
    assert!(!of_ipvs.iter().any(|flow| node.translates(flow)));

    proxy.kill();
    let _proxy = KubeProxy::daemon(&node, kubeconfig, "ipvs", &["--ipvs-scheduler=sh"]);
    node.wait_for_owner(to.ip(), Some("ipvs_scheduler"));

    // Netfilter translates a copy before IPVS could see it.
    agent.set_flag("--services", "off");
    agent.restart();
    let maps = NatMaps::open(&node);
    wait_until("an empty map", PATIENCE, || maps.is_empty());
    for flows in [of_ebpf, of_ipvs] {
        assert_work(&flows);
        assert_close_cleanly(flows);
    }
}
