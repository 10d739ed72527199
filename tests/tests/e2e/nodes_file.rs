//! `--nodes-file` in place of an API server.

use overlay_tests::Datapath::Tc;
use overlay_tests::checks::{PATIENCE, Streams, peer, wait_for_peer};
use overlay_tests::{
    Agent, Fabric, NODES_FILE, Network, NodeSpec, assert_mesh, ping, wait_for, wait_until,
};
use serde_json::Value;

fn yaml(specs: &[NodeSpec]) -> String {
    let item = |spec: &NodeSpec| {
        let (name, address, range) = (&spec.name, spec.address, spec.pod_cidrs[0]);
        format!(
            "- apiVersion: v1
  kind: Node
  metadata:
    name: {name}
  spec:
    podCIDR: {range}
  status:
    addresses:
    - address: {address}
      type: InternalIP
"
        )
    };
    let items: String = specs.iter().map(item).collect();
    format!("apiVersion: v1\nitems:\n{items}kind: List\n")
}

#[test]
fn the_file_is_read_again_and_a_broken_one_keeps_the_last_table() {
    let network = Network::start([Tc, Tc]);
    let [alder, birch] = &network.members;
    let streams = Streams::between(&[(&alder.pod, &birch.pod)]);
    let specs = [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()];
    let cedar = network.fabric.add_node(&specs[2]);
    let _agent = Agent::start_on_nodes_file(&cedar, &specs, Tc);
    let pc = cedar.add_pod("pc");

    alder.node.write(NODES_FILE, &yaml(&specs));
    wait_for_peer(&alder.node, "cedar", "state", "routed");
    assert_mesh(&[&alder.pod, &pc]);

    let complains = || alder.node.overlayctl(&["status"]).contains(NODES_FILE);
    for damage in [
        format!("echo '{{\"items\": [' > {NODES_FILE}"),
        format!("echo 'not a list' > {NODES_FILE}"),
        format!(": > {NODES_FILE}"),
        format!("rm {NODES_FILE}"),
    ] {
        alder.node.sh(&damage);
        wait_until(&format!("a warning after `{damage}`"), PATIENCE, complains);
        assert!(alder.agent.is_ready());
        assert_eq!(peer(&alder.node, "cedar")["state"], "routed");
        ping(&alder.pod, pc.address).unwrap();
        alder.node.write(NODES_FILE, &yaml(&specs));
        wait_until("the warning to go", PATIENCE, || !complains());
    }

    alder.node.write(NODES_FILE, &yaml(&specs[..2]));
    wait_for_peer(&alder.node, "cedar", "name", Value::Null);
    assert!(ping(&pc, alder.pod.address).is_err());
    streams.assert_lossless();
}

#[test]
fn an_agent_that_starts_on_a_broken_file_prunes_nothing() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    let streams = Streams::between(&[(&alder.pod, &birch.pod), (&alder.node, &birch.pod)]);
    alder.agent.kill();
    alder.node.write(NODES_FILE, "{");
    let mut agent = Agent::spawn(&alder.node, &["--nodes-file", NODES_FILE]);
    agent.process.wait_for_log(NODES_FILE, PATIENCE);
    let (code, _) = wait_for("the HTTP port", PATIENCE, || agent.get("/readyz"));
    assert_eq!(code, 503);
    let specs = [NodeSpec::alder(), NodeSpec::birch()];
    alder.node.write(NODES_FILE, &yaml(&specs));
    agent.wait_ready();
    streams.assert_lossless();
}

#[test]
fn a_node_that_is_not_listed_names_those_that_are() {
    let fabric = Fabric::new();
    let alder = fabric.add_node(&NodeSpec::alder());
    alder.write_nodes_file([NodeSpec::birch().to_json()]);
    let agent = Agent::spawn(&alder, &["--nodes-file", NODES_FILE]);
    wait_for("the reason", PATIENCE, || {
        let (code, reason) = agent.get("/readyz")?;
        let explains = ["alder", "birch", "--node-name"].map(|word| reason.contains(word));
        anyhow::ensure!(code == 503 && explains == [true; 3], "{code}: {reason}");
        Ok(())
    });
}
