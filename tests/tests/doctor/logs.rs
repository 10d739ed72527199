//! The agent's log.

use std::collections::BTreeSet;

use overlay_tests::NodeSpec;
use serde_json::Value;

use crate::site::{FLAGS, TIMEOUT, eventually, metric, routed_pair, wait_for_health};

#[test]
fn the_log_is_json_on_request_and_quiet_while_nothing_changes() {
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    let twin = NodeSpec::new("dogwood", "192.0.2.14", "10.71.3.0/25");
    let specs = [&alder.node.spec, &cedar.node.spec, &twin];
    alder.node.write_nodes_file(specs.map(NodeSpec::to_json));
    alder
        .agent
        .restart_with(&[&FLAGS[..], &["--log-format=json"]].concat());
    alder.agent.process.wait_for_log("ready: ", TIMEOUT);
    wait_for_health(&alder.node, "cedar", "up");

    let log = alder.agent.log();
    let lines = log
        .lines()
        .map(|line| line.parse::<Value>().unwrap_or_else(|_| panic!("{line}")));
    let mut codes = BTreeSet::new();
    for line in lines {
        assert!(
            ["timestamp", "level", "message"]
                .iter()
                .all(|key| line[key].is_string()),
            "{line}"
        );
        codes.extend(line["code"].as_str().map(str::to_owned));
    }
    assert_eq!(Vec::from_iter(codes), ["SubnetOverlap"]);

    // A change to any device makes the agent read everything back, as its periodic audit does.
    for round in 0..3 {
        let passes = || metric(&alder.agent, "overlay_reconcile_duration_seconds_count");
        let before = passes();
        alder
            .node
            .sh(&format!("ip link add spare{round} type bridge"));
        eventually("a pass", || {
            (passes() > before).then_some(()).ok_or("none yet")
        });
    }
    network.assert_mesh();
    assert_eq!(network.members[0].agent.log(), log);
}
