//! What the agent writes to the API, and what it makes of Nodes that are not in order.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::checks::{Cluster, PATIENCE, peer, wait_for_peer, wait_for_ping};
use overlay_tests::{
    Agent, ControlPlane, Fabric, Family, NodeSpec, POD_NETWORK, Vtep, assert_mesh, wait_for,
    wait_until,
};
use serde_json::{Value, json};

/// Longer than the time between two of the agent's audits.
const IDLE: Duration = Duration::from_secs(32);

fn announced_vtep(node: &Value) -> Result<Vtep> {
    Vtep::announced(node, Family::V4)
}

fn condition(plane: &ControlPlane, kind: &str) -> Value {
    let node = plane.get("node/alder");
    let mut conditions = node["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    let found = conditions.find(|condition| condition["type"] == kind);
    found.map_or(Value::Null, |condition| condition["status"].clone())
}

/// The server's counts of requests that write Nodes or events, even those that change nothing.
fn writes(plane: &ControlPlane) -> Vec<String> {
    let metrics = plane.kubectl(&["get", "--raw", "/metrics"]);
    let has_any = |line: &str, label: &str, values: &[&str]| {
        (values.iter()).any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    (metrics.lines())
        .filter(|line| line.starts_with("apiserver_request_total{"))
        .filter(|line| has_any(line, "resource", &["nodes", "events"]))
        .filter(|line| !has_any(line, "verb", &["GET", "LIST", "WATCH"]))
        .map(str::to_owned)
        .collect()
}

#[test]
fn the_agent_announces_its_node_and_then_writes_nothing() {
    // Not the shared cluster, which would be of no use to other tests during the long wait.
    let fabric = Fabric::new();
    let plane = &ControlPlane::start(&fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    let mut object = node.spec.to_json();
    object["metadata"]["annotations"] = json!({ "example.com/owner": "someone" });
    object["status"]["conditions"] = json!([
        { "type": "Ready", "status": "True" },
        { "type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated" },
    ]);
    plane.create(&object);
    let mut agent = plane.start_agent(&node, Tc);

    wait_until("NetworkUnavailable to clear", PATIENCE, || {
        condition(plane, "NetworkUnavailable") == "False"
    });
    let announced = wait_for("the annotations", PATIENCE, || {
        announced_vtep(&plane.get("node/alder"))
    });
    let stored = plane.get("node/alder");
    assert_eq!(announced.address, node.address);
    assert_eq!(announced.mac, Vtep::of(&node).mac);
    assert_eq!(
        stored["metadata"]["annotations"]["example.com/owner"],
        "someone"
    );
    assert_eq!(condition(plane, "Ready"), "True");

    let before = writes(plane);
    assert!(before.iter().any(|line| line.contains("PATCH")));
    agent.restart();
    let _pod = node.add_pod("pa");
    thread::sleep(IDLE);
    assert_eq!(writes(plane), before);

    let key = "flannel.alpha.coreos.com/public-ip";
    plane.patch(
        "node/alder",
        &json!({ "metadata": { "annotations": { key: null } } }),
    );
    wait_for("the annotation to return", PATIENCE, || {
        announced_vtep(&plane.get("node/alder"))
    });
}

#[test]
fn a_node_without_a_pod_range_says_so_and_starts_when_it_arrives() {
    let cluster = Cluster::borrow();
    let plane = &cluster.plane;
    let birch = cluster.join(&NodeSpec::birch(), Tc);
    let node = cluster.fabric.add_node(&NodeSpec::alder());
    let mut object = node.spec.to_json();
    let ranges = object["spec"].take();
    plane.create(&object);
    let kubeconfig = plane.install_agent_kubeconfig(&node);
    let flags = ["--kubeconfig", kubeconfig, "--pod-network", POD_NETWORK];
    let mut agent = Agent::spawn(&node, &flags);

    agent.process.wait_for_log("no spec.podCIDR", PATIENCE);
    let events = || {
        let mut events = plane.get("events")["items"].as_array().unwrap().clone();
        events.retain(|event| event["reason"] == "NoPodCIDR");
        events
    };
    wait_until("the event", PATIENCE, || !events().is_empty());
    assert_eq!(agent.get("/healthz").unwrap().0, 200);
    let (code, reason) = agent.get("/readyz").unwrap();
    assert_eq!(code, 503);
    assert!(reason.contains("--allocate-node-cidrs"), "{reason}");
    assert!(node.overlayctl(&["status"]).contains("no spec.podCIDR"));
    assert!(node.list("/etc/cni/net.d").unwrap_or_default().is_empty());
    assert_eq!(condition(plane, "NetworkUnavailable"), Value::Null);

    plane.patch("node/alder", &json!({ "spec": ranges }));
    agent.wait_ready();
    wait_for_peer(&birch.node, "alder", "state", "routed");
    assert_mesh(&[&node.add_pod("pa"), &birch.pod]);
    assert_eq!(agent.log().matches("no spec.podCIDR").count(), 1);
    let [event] = events().try_into().expect("one event");
    assert_eq!(event["involvedObject"]["kind"], "Node");
    assert_eq!(event["involvedObject"]["name"], "alder");
}

#[test]
fn malformed_and_overlapping_nodes_are_skipped_and_logged_once() {
    let cluster = Cluster::borrow();
    let plane = &cluster.plane;
    let alder = cluster.join(&NodeSpec::alder(), Tc);
    let birch = cluster.join(&NodeSpec::birch(), Xdp);
    wait_for("birch's annotations", PATIENCE, || {
        announced_vtep(&plane.get("node/birch"))
    });
    let node =
        |name, host: u8, range| NodeSpec::new(name, &format!("192.0.2.{host}"), range).to_json();
    let mut no_address = node("no-address", 31, "10.71.31.0/24");
    no_address["status"].take();
    let mut bad_annotation = node("bad-annotation", 32, "10.71.32.0/24");
    bad_annotation["metadata"]["annotations"] = json!({
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/public-ip": "192.0.2.32",
        "flannel.alpha.coreos.com/backend-data": "{not json",
    });
    let items = [
        no_address,
        bad_annotation,
        node("same-as-birch", 33, "10.71.2.0/24"),
        node("inside-alder", 34, "10.71.1.0/25"),
        node("around-both", 35, "10.71.0.0/20"),
        node("over-the-lan", 36, "192.0.2.0/25"),
    ];
    plane.create(&json!({ "apiVersion": "v1", "kind": "List", "items": items }));
    let names = items
        .each_ref()
        .map(|item| item["metadata"]["name"].as_str().unwrap());
    for name in names {
        wait_for_peer(&alder.node, name, "state", "skipped");
    }

    // Later passes meet the same Nodes again.
    let cedar = cluster.join(&NodeSpec::cedar(), Tc);
    wait_for_ping(&alder, &cedar);
    wait_for_ping(&birch, &cedar);
    assert_mesh(&[&alder.pod, &birch.pod, &cedar.pod]);
    for member in [&alder, &birch, &cedar] {
        assert!(member.agent.is_ready());
        let log = member.agent.log();
        for name in names {
            let lines = log.lines().filter(|line| line.contains(name));
            assert_eq!(lines.count(), 1, "{name} in {log}");
            assert!(peer(&member.node, name)["problem"].is_string());
        }
    }
    plane.set_node_address("no-address", [192, 0, 2, 31].into());
    wait_for_peer(&alder.node, "no-address", "state", "routed");
}
