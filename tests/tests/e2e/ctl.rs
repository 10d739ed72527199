//! `overlayctl status` and `overlayctl peers`.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{Fabric, NIC, Network, Node, NodeSpec, Vtep, ping};
use serde_json::{Value, json};

/// Asserts that one line of a table holds all these words.
#[track_caller]
fn assert_row(table: &str, words: &[&str]) {
    let holds_all = |line: &str| {
        let cells: Vec<_> = line.split([' ', ',']).collect();
        words.iter().all(|word| cells.contains(word))
    };
    assert!(table.lines().any(holds_all), "no {words:?} in\n{table}");
}

#[track_caller]
fn assert_fields(object: &Value, expected: &Value) {
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&object[field], value, "{field} of {object}");
    }
}

fn assert_lists_peers(node: &Node, others: [&Node; 2]) {
    let (rows, table) = (node.peers(), node.overlayctl(&["peers"]));
    assert_eq!(rows.len(), others.len());
    assert_row(&table, &["NODE", "SUBNETS", "ENDPOINT", "STATE"]);
    for (row, other) in rows.iter().zip(others) {
        let Vtep {
            address,
            subnet,
            mac,
        } = Vtep::of(other);
        let expected = json!({
            "name": other.name(), "subnets": [subnet], "endpoint": address, "vtep_mac": mac,
            "state": "routed",
        });
        assert_fields(row, &expected);
        let (address, subnet) = (address.to_string(), subnet.to_string());
        assert_row(&table, &[other.name(), &subnet, &address, &mac, "routed"]);
    }
}

#[test]
fn status_and_peers_describe_the_node_with_the_agent_up_or_down() {
    let mut network = Network::start([Tc, Kernel, Tc]);
    let [alder, birch, cedar] = &mut network.members;
    assert_row(&birch.node.overlayctl(&["status"]), &["Datapath", "kernel"]);
    for (pings, running) in [(1, true), (2, false)] {
        if !running {
            alder.agent.kill();
        }
        ping(&alder.pod, cedar.pod.address).unwrap();
        let status: Value = alder.node.overlayctl_json("status");
        let expected = json!({
            "node": "alder", "ready": running, "agent_running": running, "datapath": "tc",
            "subnets": ["10.71.1.0/24"], "interface": NIC, "endpoint": "192.0.2.11", "vni": 1,
            "port": 8472, "mtu": 1450, "peers": 2, "pods": 1, "problems": [],
        });
        assert_fields(&status, &expected);
        let decap = json!({ "action": "fast", "packets": pings });
        assert_fields(&status["counters"]["decap"], &decap);

        let table = alder.node.overlayctl(&["status"]);
        assert_eq!(table.contains("not running"), !running, "{table}");
        assert_row(&table, &["Subnets", "10.71.1.0/24"]);
        assert_row(&table, &["Interface", NIC]);
        assert_row(&table, &["fast", "decap", &pings.to_string()]);
        assert_lists_peers(&alder.node, [&birch.node, &cedar.node]);
    }
}

#[test]
fn a_lone_node_has_an_empty_array_of_peers() {
    let network = Network::start([Tc]);
    let peers: Value = network.members[0].node.overlayctl_json("peers");
    assert_eq!(peers, json!([]));
}

#[test]
fn overlayctl_says_where_it_looked_if_no_agent_ever_ran() {
    let node = Fabric::new().add_node(&NodeSpec::alder());
    for (arguments, word) in [
        (&["status"][..], "/var/lib/overlay"),
        (
            &["peers", "--state-dir", "/run/elsewhere"],
            "/run/elsewhere",
        ),
        (&["peers", "--output", "xml"], "xml"),
    ] {
        let error = node.try_overlayctl(arguments).unwrap_err();
        let printed = error.root_cause().to_string();
        assert!(printed.contains(word), "{arguments:?}: {printed}");
    }
}
