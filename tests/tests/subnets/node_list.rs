//! Node objects of other networks, and agents that read them from a file.

use std::fmt::Display;

use overlay_tests::{Agent, NODES_FILE, Node, NodeSpec};
use serde_json::{Value, json};

pub const FLANNEL: &str = "flannel.alpha.coreos.com";
/// For checks that are not about packets: it spares the verifier's work.
pub const NO_EBPF: &str = "--datapath=kernel";

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items) })
}

pub fn without_pod_cidr(spec: NodeSpec) -> NodeSpec {
    NodeSpec {
        pod_cidrs: Vec::new(),
        ..spec
    }
}

pub fn standard_specs() -> [NodeSpec; 3] {
    [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()]
}

pub fn windows_node(spec: &NodeSpec) -> Value {
    let mut object = spec.to_json();
    object["metadata"]["labels"] = json!({ "kubernetes.io/os": "windows" });
    object
}

/// What flanneld publishes.
pub fn flannel_annotations(address: impl Display, vni: u32, mac: &str) -> Value {
    json!({
        format!("{FLANNEL}/kube-subnet-manager"): "true",
        format!("{FLANNEL}/backend-type"): "vxlan",
        format!("{FLANNEL}/public-ip"): address.to_string(),
        format!("{FLANNEL}/backend-data"): format!(r#"{{"VNI":{vni},"VtepMAC":"{mac}"}}"#),
    })
}

pub fn annotated(mut node: Value, annotations: Value) -> Value {
    node["metadata"]["annotations"] = annotations;
    node
}

pub fn flannel_node(spec: &NodeSpec, vni: u32, mac: &str) -> Value {
    annotated(spec.to_json(), flannel_annotations(spec.address, vni, mac))
}

pub fn spawn_on_file(node: &Node, nodes: &[Value], flags: &[&str]) -> Agent {
    node.write_nodes_file(nodes.to_vec());
    Agent::spawn(node, &[&["--nodes-file", NODES_FILE], flags].concat())
}

pub fn start_on_file(node: &Node, nodes: &[Value], flags: &[&str]) -> Agent {
    let mut agent = spawn_on_file(node, nodes, flags);
    agent.wait_ready();
    agent
}
