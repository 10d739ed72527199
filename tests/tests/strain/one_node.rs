//! alder on a nodes file, and what its kernel and `overlayctl` say about it.

use std::thread;
use std::time::Duration;

use anyhow::Context;
use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::live::status_json;
use overlay_tests::{Fabric, NODES_FILE, Node, NodeSpec, product_binary, wait_for};
use serde_json::Value;

pub const ON_FILE: [&str; 2] = ["--nodes-file", NODES_FILE];
pub const STATE_DIR: &str = "/var/lib/overlay";

/// alder, alone in its nodes file, with no agent yet.
pub fn boot() -> (Fabric, Node) {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    list_peers(&node, &[]);
    (fabric, node)
}

pub fn list_peers(node: &Node, peers: &[NodeSpec]) {
    node.write_nodes_file(peers.iter().chain([&node.spec]).map(NodeSpec::to_json));
}

pub fn has_route(node: &Node, peer: &NodeSpec) -> bool {
    let routes = node.sh(&format!("ip route show {}", peer.pod_cidrs[0]));
    !routes.is_empty()
}

pub fn has_map_entry(node: &Node, peer: &NodeSpec) -> bool {
    let range = peer.pod_cidrs[0];
    let octets = range.ip().to_string().replace('.', " ");
    let lookup = format!(
        "bpftool map lookup pinned /sys/fs/bpf/overlay/tables-v*/peers_v4 key {} 0 0 0 {octets}",
        range.prefix()
    );
    node.try_sh(&lookup).is_ok()
}

/// The doctor's findings, whatever its exit code.
pub fn findings(node: &Node) -> Vec<Value> {
    let mut doctor = node.command(product_binary("overlayctl"));
    let output = doctor.args(["doctor", "--output=json"]).output().unwrap();
    let mut report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("the doctor gave no report: {output:?}"));
    serde_json::from_value(report["findings"].take()).expect("a list")
}

pub fn codes(findings: &[Value]) -> Vec<&str> {
    let codes = findings.iter().map(|finding| finding["code"].as_str());
    codes.map(|code| code.expect("a code")).collect()
}

/// The first problem or finding whose message has one of `names`.
pub fn naming(problems: &[Value], names: &[&str]) -> anyhow::Result<Value> {
    let has_name = |problem: &&Value| {
        let message = problem["message"].as_str().expect("a message");
        names.iter().any(|name| message.contains(name))
    };
    let found = problems.iter().find(has_name).cloned();
    found.with_context(|| format!("none of {names:?} in {problems:#?}"))
}

#[track_caller]
pub fn wait_for_problem_naming(node: &Node, names: &[&str]) -> Value {
    poll("a problem in the status", || {
        let status = status_json(node);
        naming(status["problems"].as_array().expect("a list"), names)
    })
}

/// As [`wait_for`], at a pace that suits attempts which start processes.
#[track_caller]
pub fn poll<T>(what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> T {
    let rest = |_: &anyhow::Error| thread::sleep(Duration::from_millis(200));
    wait_for(what, PATIENCE, || attempt().inspect_err(rest))
}

#[track_caller]
pub fn poll_until(what: &str, mut condition: impl FnMut() -> bool) {
    poll(what, || condition().then_some(()).context("not yet"));
}
