//! The policies of the rows that have some.

use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::policy::{
    Listeners, Probe, assert_verdicts, namespace, network_policy, pod_object, pods_with,
};
use overlay_tests::{Host, Node, Pod, wait_until};
use serde_json::{Value, json};

use crate::made_up;
use crate::row::Row;

const RULES: u32 = 1000;

/// Each node has a `pod`, which carries the traffic, and a `stranger`, which none allows.
pub fn objects(row: Row, nodes: &[Node; 2]) -> Vec<Value> {
    let mut objects = vec![namespace("default", json!({}))[0].clone()];
    for (node, (name, host)) in nodes
        .iter()
        .flat_map(|node| [(node, ("pod", 2)), (node, ("stranger", 3))])
    {
        let address = Vec::from_iter(node.spec.pod_cidrs[0].iter().nth(host));
        objects.push(pod_object(
            &format!("default/{name}-{}", node.name()),
            node.name(),
            json!({ "app": name }),
            &address,
        ));
    }
    let others = (1..RULES).filter(|_| row == Row::ManyRules).map(|number| {
        let block = json!({ "ipBlock": { "cidr": format!("{}/32", made_up::address(number)) } });
        (
            json!([block, pods_with("app", &number.to_string())]),
            json!([{ "port": 10_000 + number }]),
        )
    });
    let all = Vec::from_iter(others.chain([(
        json!([pods_with("app", "pod")]),
        json!(["TCP", "UDP"].map(|it| json!({ "protocol": it }))),
    )]));
    let rules = |key: &str| {
        Value::from_iter(
            all.iter()
                .map(|(peers, ports)| json!({ key: peers, "ports": ports })),
        )
    };
    let mut spec = pods_with(
        "app",
        if row == Row::Unselected {
            "stranger"
        } else {
            "pod"
        },
    );
    (spec["ingress"], spec["egress"]) = (rules("from"), rules("to"));
    objects.push(network_policy("default/bench", spec));
    objects
}

/// Starts the strangers, and proves that each node's programs enforce the policy.
pub fn finish(row: Row, nodes: &[Node; 2], ends: &[Host; 2]) -> [Pod; 2] {
    let strangers = nodes
        .each_ref()
        .map(|node| node.add_pod(&format!("stranger-{}", node.name())));
    for (at, node) in nodes.iter().enumerate() {
        let isolated: &Host = if row == Row::Unselected {
            &strangers[at]
        } else {
            &ends[at]
        };
        let mut listeners = Listeners::default();
        listeners.add(isolated, &[9]);
        let probes = Probe::both(
            &strangers[usize::from(row == Row::Unselected) ^ at],
            isolated.at(9),
            false,
        );
        wait_until("the fast path", PATIENCE, || {
            assert_verdicts(&listeners, &probes, "the policy");
            let rows = node.sh("bpftool map dump pinned /sys/fs/bpf/overlay/tables-v1/pods_v4");
            !rows.contains("\"kernel_path\": 1")
        });
    }
    strangers
}
