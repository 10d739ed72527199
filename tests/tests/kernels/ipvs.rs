//! The real kube-proxy in IPVS mode, which a build machine's kernel may lack.

use std::net::SocketAddr;

use overlay_tests::checks::services::{ECHO_PORT, NatMaps, assert_close_cleanly, assert_work};
use overlay_tests::{
    Agent, Connection, EchoServer, Fabric, KubeProxy, MockApi, NodeSpec, Protocol, service_objects,
    wait_until,
};

use crate::site::PATIENCE;

#[test]
#[ignore = "runs in a guest"]
fn ebpf_and_ipvs_each_keep_their_flows_and_a_chosen_scheduler_gets_all() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let api = MockApi::start_on(&node, std::slice::from_ref(&node.spec));
    let kubeconfig = api.install_kubeconfig(&node);
    let mut agent = Agent::start(&node, &["--kubeconfig", kubeconfig, "--services", "off"]);
    let [client, backend] = ["client", "backend"].map(|name| node.add_pod(name));
    let _server = EchoServer::start(&backend, ECHO_PORT);
    let to = SocketAddr::from(([10, 96, 0, 10], 80));
    let ports = Protocol::BOTH.map(|protocol| (protocol, to.port(), ECHO_PORT));
    api.set_services([service_objects("echo", to.ip(), &ports, &[backend.address])]);

    let mut proxy = KubeProxy::daemon(&node, kubeconfig, "ipvs", &[]);
    proxy.wait_for("IPVS to have the backend", 5 * PATIENCE, |_| {
        let table = node.read("/proc/thread-self/net/ip_vs")?;
        anyhow::ensure!(table.matches(":1F90 ").count() == 2, "{table}");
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
