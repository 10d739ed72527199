//! A real API server lets a watch expire only after minutes, so a mock plays that part.

use overlay_tests::{Agent, Fabric, MockApi, NodeSpec, wait_for};

use crate::checks::{PATIENCE, pair};

#[test]
fn an_expired_watch_lists_again_and_catches_up() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let api = MockApi::start(&fabric, &pair());
    let kubeconfig = api.install_kubeconfig(&node);
    let agent = Agent::start(&node, &["--kubeconfig", kubeconfig, "--datapath", "kernel"]);
    let routes = || node.sh("ip -4 route show dev flannel.1");
    assert!(routes().starts_with("10.71.2.0/24"));

    api.set_nodes(&[NodeSpec::alder(), NodeSpec::cedar()]);
    api.expire_watch("nodes");
    wait_for("cedar in place of birch", PATIENCE, || {
        let routes = routes();
        (routes.starts_with("10.71.3.0/24") && routes.lines().count() == 1)
            .then_some(())
            .ok_or(routes)
    });
    assert!(!agent.log().contains("ApiUnavailable"), "{}", agent.log());
}
