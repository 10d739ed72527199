//! A flanneld that was left running beside the agent. `sleep` stands in for its process.

use overlay_tests::checks::live::problem;
use overlay_tests::{Daemon, Fabric, Node, NodeSpec, wait_until};
use serde_json::json;

use crate::cluster::Cluster;
use crate::node_list::{NO_EBPF, start_on_file};
use crate::observe::{PATIENCE, assert_mentions, wait_for_problem};

const CODE: &str = "FlanneldRunning";

fn start_flanneld(node: &Node) -> Daemon {
    node.sh("ln -s $(command -v sleep) /opt/flanneld");
    let mut command = node.command("/opt/flanneld");
    command.arg("600");
    Daemon::spawn("flanneld", command)
}

fn wait_for_no_finding(node: &Node) {
    wait_until("the finding to go", PATIENCE, || {
        problem(node, CODE).is_none()
    });
}

#[test]
fn f9_a_flanneld_process_on_this_node_is_named_until_it_ends() {
    let fabric = Fabric::new();
    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    let _elsewhere = start_flanneld(&birch);
    let mut agent = start_on_file(&alder, &[alder.spec.to_json()], &[NO_EBPF]);
    let doctor = || alder.overlayctl(&["doctor", "--output=json"]);
    assert!(!doctor().contains(CODE));

    let mut flanneld = start_flanneld(&alder);
    let process = format!("process {}", flanneld.pid());
    assert_mentions(&doctor(), &[CODE, &process]);
    agent.restart();
    wait_for_problem(
        &alder,
        CODE,
        None,
        &["flanneld", &process, "stop and disable"],
    );
    assert_eq!(alder.overlayctl(&["doctor"]).matches(&process).count(), 1);
    flanneld.kill();
    wait_for_no_finding(&alder);
}

#[test]
fn f9_flannelds_pod_is_named_where_its_process_cannot_be_seen() {
    let cluster = Cluster::borrow();
    let [alder, _birch] = cluster.register([NodeSpec::alder(), NodeSpec::birch()]);
    let set_phase = |name: &str, phase: &str| {
        (cluster.plane).patch_status(&format!("pod/{name}"), &json!({ "phase": phase }));
    };
    let start_pod = |name: &str, node: &str| {
        let owner =
            json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "canal", "uid": "1" });
        cluster.plane.create(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name, "ownerReferences": [owner] },
            "spec": { "nodeName": node, "hostNetwork": true, "containers": [
                { "name": "calico-node", "image": "none" },
                { "name": "kube-flannel", "image": "none", "command": ["/opt/bin/flanneld"] },
            ]},
        }));
        set_phase(name, "Running");
    };
    start_pod("canal-a", "birch");
    let _agent = cluster.start_agents([&alder], &[NO_EBPF]);
    alder.write("/etc/cni/net.d/10-canal.conflist", "{}");
    start_pod("canal-b", "alder");
    let words = ["flanneld", "pod default/canal-b", "DaemonSet default/canal"];
    wait_for_problem(&alder, CODE, None, &words);
    assert_eq!(cluster.wait_for_event(CODE, &words), "alder");
    set_phase("canal-b", "Failed");
    wait_for_no_finding(&alder);

    start_pod("canal-c", "alder");
    wait_for_problem(&alder, CODE, None, &["default/canal-c"]);
    cluster
        .plane
        .kubectl(&["delete", "pod", "canal-c", "--force"]);
    wait_for_no_finding(&alder);
}
