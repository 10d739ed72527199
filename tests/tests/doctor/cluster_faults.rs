//! Faults in the Nodes and in the agent's settings.

use overlay_tests::{Agent, Daemon, Fabric, NIC, NodeSpec, product_binary};
use serde_json::json;

use crate::report::Report;
use crate::site::{
    FLAGS, assert_mentions, routed_pair, shell, wait_for_health, wait_for_readiness,
};

#[test]
fn a_healthy_cluster_has_no_findings() {
    let mut network = routed_pair();
    network.assert_mesh();
    let [alder, cedar] = &mut network.members;
    // With no probes of the agent's to go by, the doctor sends its own.
    let [file_flag, file, ..] = FLAGS;
    for datapath in ["xdp", "kernel"] {
        cedar
            .agent
            .restart_with(&[file_flag, file, "--datapath", datapath]);
        wait_for_health(&alder.node, "cedar", "up");
        for node in [&alder.node, &cedar.node] {
            let report = Report::of(node);
            assert!(
                report.findings.is_empty() && report.not_checked.is_empty(),
                "{report:#?}"
            );
        }
    }
    assert_eq!(alder.node.overlayctl(&["doctor"]), "No problems found.\n");
}

#[test]
fn bad_nodes_are_named() {
    let network = routed_pair();
    let alder = &network.members[0];
    let [own, peer] = [NodeSpec::alder(), NodeSpec::cedar()].map(|spec| spec.to_json());
    let mut without_range = own.clone();
    without_range["spec"] = json!({});
    let on_the_lan = NodeSpec::new("alder", "192.0.2.11", "192.0.2.128/25").to_json();
    let twin = NodeSpec::new("dogwood", "192.0.2.14", "10.71.3.128/25").to_json();
    let mut other_vni = peer.clone();
    other_vni["metadata"]["annotations"] = json!({
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/public-ip": "198.51.100.13",
        "flannel.alpha.coreos.com/backend-data": r#"{"VNI":7,"VtepMAC":"02:00:00:00:00:07"}"#,
    });

    for (nodes, code, words, stays_ready) in [
        (
            vec![&without_range, &peer],
            "NoPodCIDR",
            ["alder has no spec.podCIDR", "--allocate-node-cidrs"],
            false,
        ),
        (
            vec![&own, &peer, &twin],
            "SubnetOverlap",
            ["dogwood's subnet 10.71.3.128/25", "of node cedar"],
            true,
        ),
        (
            vec![&on_the_lan, &peer],
            "SubnetOverlapsHost",
            ["192.0.2.0/24", NIC],
            false,
        ),
        (
            vec![&own, &other_vni],
            "VniMismatch",
            ["cedar uses VNI 7", "uses 1"],
            true,
        ),
        (vec![&peer], "NodeNotFound", ["\"alder\"", "cedar"], false),
    ] {
        alder.node.write_nodes_file(nodes.into_iter().cloned());
        Report::wait_for(&alder.node, &[code]).assert_cause("error", &words);
        wait_for_readiness(&alder.agent, stays_ready);
    }
    let text = shell(&alder.node, "! overlayctl doctor").unwrap();
    assert_mentions(
        &text,
        &["Error", "\n  Evidence: ", "\n  Fix: ", "Not checked: "],
    );
    alder.node.write_nodes_file([own, peer]);
    Report::wait_for(&alder.node, &[]);
}

#[test]
fn an_agent_that_never_ran_a_wrong_nic_and_a_kernel_that_refuses_ebpf_are_named() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    node.write_nodes_file([node.spec.to_json()]);
    Report::wait_for(&node, &["NoStatus"]).assert_cause("error", &["/var/lib/overlay"]);

    let agent = Agent::spawn(&node, &[&FLAGS[..], &["--iface=bond7"]].concat());
    Report::wait_for(&node, &["NoInterface"]).assert_cause("error", &["bond7", NIC]);
    drop(agent);
    Report::wait_for(&node, &["NoInterface", "AgentNotRunning"]);

    let mut command = node.command("setpriv");
    command.args(["--bounding-set=-bpf,-sys_admin", "--inh-caps=-all"]);
    command.arg(product_binary("overlay-agent")).args(FLAGS);
    let _agent = Daemon::spawn("overlay-agent without CAP_BPF", command);
    Report::wait_for(&node, &["FastPathUnavailable"]).assert_cause("warning", &["kernel path"]);
}
