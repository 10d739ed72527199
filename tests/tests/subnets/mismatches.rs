//! Peers with another VNI or port, and Windows, which the kernel's VXLAN device plays.

use overlay_tests::{Fabric, Flannel, NodeSpec, Vtep, ping, wait_for};
use serde_json::json;

use crate::cluster::Cluster;
use crate::kernel_peer::{KernelPeer, VNI};
use crate::node_list::{
    NO_EBPF, annotated, flannel_annotations, flannel_node, start_on_file, windows_node,
};
use crate::observe::{PATIENCE, assert_fast, assert_mentions, wait_for_problem};

#[test]
fn n3_a_windows_peer_is_reached_once_the_vni_and_port_match_and_it_has_a_mac() {
    const ROUTER_MAC: &str = "00:15:5d:00:00:14";
    let fabric = Fabric::new();
    let specs = [
        NodeSpec::alder(),
        NodeSpec::new("willow", "192.0.2.14", "10.71.4.0/24"),
    ];
    let [alder, willow] = specs.map(|spec| fabric.add_node(&spec));
    let with_mac = |mac| {
        let annotations = flannel_annotations(willow.address, VNI, mac);
        [
            alder.spec.to_json(),
            annotated(windows_node(&willow.spec), annotations),
        ]
    };
    let fix = "--vni 4096 --port 4789";
    for (flag, code, theirs, ours) in [
        ("--vni=4096", "PortMismatch", "port 4789", "8472"),
        ("--port=4789", "VniMismatch", "VNI 4096", "uses 1"),
    ] {
        let _agent = start_on_file(&alder, &with_mac(ROUTER_MAC), &[flag, NO_EBPF]);
        wait_for_problem(&alder, code, Some("willow"), &["willow", theirs, ours, fix]);
    }

    let _agent = start_on_file(&alder, &with_mac(""), &["--vni=4096", "--port=4789"]);
    wait_for_problem(
        &alder,
        "PeerNotReady",
        Some("willow"),
        &["willow", "VtepMAC"],
    );
    assert_eq!(alder.peers()[0]["state"], "skipped");

    let windows = KernelPeer::install(&willow, "hns", ROUTER_MAC, "10.71.4.2");
    let mac = alder.read("/sys/class/net/flannel.4096/address").unwrap();
    windows.route("10.71.1.0/24", "10.71.1.0", mac.trim(), alder.address);
    alder.write_nodes_file(with_mac(ROUTER_MAC));
    let pa = alder.add_pod("pa");
    assert_fast(&alder, &[&pa], &windows.pod);
    ping(&alder, windows.pod.address).unwrap();
}

#[test]
fn n3_the_manifests_schedule_nothing_on_windows() {
    let cluster = Cluster::borrow();
    for manifest in [
        include_str!("../../../deploy/overlay.yaml"),
        include_str!("../../../deploy/uninstall.yaml"),
    ] {
        let mut documents = manifest.split("\n---\n");
        let daemon_set = documents
            .find(|text| text.contains("\nkind: DaemonSet"))
            .unwrap();
        let selector = "--output=jsonpath={.spec.template.spec.nodeSelector}";
        let arguments = [
            "apply",
            "--dry-run=server",
            "--validate=false",
            "-f-",
            selector,
        ];
        let stored = cluster.plane.kubectl_with_input(&arguments, daemon_set);
        assert_eq!(stored, json!({ "kubernetes.io/os": "linux" }).to_string());
    }
}

#[test]
fn agents_with_another_vni_or_port_name_each_other() {
    let cluster = Cluster::borrow();
    let [alder, birch] = cluster.register([NodeSpec::alder(), NodeSpec::birch()]);
    cluster
        .plane
        .create(&flannel_node(&NodeSpec::cedar(), 7, "02:00:00:00:00:03"));
    let _usual = cluster.start_agents([&alder], &[NO_EBPF]);
    let _unusual = cluster.start_agents([&birch], &[NO_EBPF, "--port=4790"]);
    let words = ["4790", "8472", "--port"];
    wait_for_problem(&alder, "PortMismatch", Some("birch"), &words);
    wait_for_problem(&birch, "PortMismatch", Some("alder"), &words);
    wait_for_problem(
        &alder,
        "VniMismatch",
        Some("cedar"),
        &["VNI 7", "uses 1", "--vni"],
    );
}

/// flannel on Linux publishes no port.
#[test]
fn probes_find_a_flannel_peer_on_another_port() {
    let fabric = Fabric::new();
    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    let flannel = Flannel::install(&birch);
    let flags = [NO_EBPF, "--port=4790", "--peer-probes=true"];
    let _agent = start_on_file(&alder, &[alder.spec.to_json(), flannel.node_json()], &flags);
    flannel.add_peer(&Vtep::of(&alder));
    let problem = wait_for("the probes' verdict", PATIENCE, || {
        let problem = alder.peers()[0]["problem"].as_str().map(str::to_owned);
        problem.ok_or("none yet")
    });
    assert_mentions(&problem, &["birch", "4790", "--port"]);
}
