//! Nodes whose agents probe each other, and what the tests ask of them.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, ensure};
pub use overlay_tests::checks::assert_mentions;
use overlay_tests::{
    Agent, Daemon, Fabric, Member, NODES_FILE, Network, Node, NodeSpec, POD_NETWORK,
    product_binary, wait_for, wait_until,
};
use serde_json::Value;

/// Some verdicts take 15 s of probes, even on an idle machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub const FLAGS: [&str; 5] = [
    "--nodes-file",
    NODES_FILE,
    "--peer-probes=true",
    "--pod-network",
    POD_NETWORK,
];

/// alder and cedar, whose packets cross the fabric's router, where a test can filter them.
pub fn routed_pair() -> Network<2> {
    start([NodeSpec::alder(), NodeSpec::cedar()])
}

/// Each node gets a pod that is named after it, such as `alder-pod`.
pub fn start<const N: usize>(specs: [NodeSpec; N]) -> Network<N> {
    let fabric = Fabric::new();
    let spawned = specs.each_ref().map(|spec| {
        let node = fabric.add_node(spec);
        node.write_nodes_file(specs.iter().map(NodeSpec::to_json));
        (Agent::spawn(&node, &FLAGS), node)
    });
    let members = spawned.map(|(mut agent, node)| {
        agent.wait_ready();
        let pod = node.add_pod(&format!("{}-pod", node.name()));
        Member { pod, agent, node }
    });
    Network { members, fabric }
}

/// Replaces the rules for packets that enter the fabric's router.
pub fn filter(fabric: &Fabric, rules: &str) {
    fabric.sh(&format!(
        "nft 'add table ip lab; delete table ip lab; add table ip lab
              add chain ip lab entry {{ type filter hook prerouting priority 0; {rules}
              }}'"
    ));
}

/// As [`wait_for`], for attempts that start a process and so should not run back to back.
#[track_caller]
pub fn eventually<T, E: Display>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    wait_for(what, TIMEOUT, || {
        attempt().inspect_err(|_| thread::sleep(Duration::from_millis(250)))
    })
}

/// Waits until `overlayctl peers` gives this health, and returns the peer's row.
#[track_caller]
pub fn wait_for_health(node: &Node, peer: &str, health: &str) -> Value {
    eventually(&format!("{peer} to be {health}"), || {
        let row = node.peers().into_iter().find(|row| row["name"] == peer);
        let row = row.context("not listed")?;
        ensure!(row["health"] == health, "{row}");
        Ok(row)
    })
}

pub fn spawn_overlayctl(node: &Node, arguments: &str) -> Daemon {
    let mut command = node.command(product_binary("overlayctl"));
    command.args(arguments.split(' '));
    Daemon::spawn(&format!("overlayctl {arguments}"), command)
}

/// Runs a script that has `overlayctl` on its path.
pub fn shell(node: &Node, script: &str) -> anyhow::Result<String> {
    let binary = product_binary("overlayctl");
    let directory = binary.parent().expect("a file has a directory").display();
    node.try_sh(&format!("PATH='{directory}':$PATH\n{script}"))
}

pub fn metrics(agent: &Agent) -> String {
    let (code, text) = agent.get("/metrics").expect("the agent serves HTTP");
    assert_eq!(code, 200, "{text}");
    text
}

/// The value of a series, given with its labels.
#[track_caller]
pub fn metric(agent: &Agent, series: &str) -> f64 {
    let text = metrics(agent);
    let mut values = text.lines().filter_map(|line| line.strip_prefix(series));
    let value = values.find_map(|rest| rest.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in\n{text}"))
}

/// The status file and the HTTP port need not change in the same instant.
#[track_caller]
pub fn wait_for_metric(agent: &Agent, series: &str, expected: f64) {
    eventually(&format!("{series} to be {expected}"), || {
        let value = metric(agent, series);
        (value == expected).then_some(()).ok_or(value)
    });
}

#[track_caller]
pub fn wait_for_readiness(agent: &Agent, expected: bool) {
    wait_until(&format!("readiness to be {expected}"), TIMEOUT, || {
        agent.is_ready() == expected
    });
}

pub fn checkout_file(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}
