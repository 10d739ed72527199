//! Life with a real API server, and then without it. One control plane serves all of it.

use std::net::IpAddr;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{
    ControlPlane, Fabric, Member, NodeSpec, NumberedStream, assert_mesh, wait_for, wait_until,
};

use crate::checks::{
    PATIENCE, assert_carries, exchange, pair, problem, renumber, status_json, timed,
    wait_for_problem,
};

const SAVED_TABLE: &str = "/var/lib/overlay/cluster.json";

fn a_repair_is_a_node_event(plane: &ControlPlane, alder: &Member) {
    alder.node.sh("ip link del flannel.1");
    wait_for("the event", PATIENCE, || {
        let events = plane.kubectl(&[
            "get",
            "events",
            "--field-selector=reason=Repaired,involvedObject.name=alder",
        ]);
        events
            .contains("the tunnel device")
            .then_some(())
            .ok_or(events)
    });
}

/// The agent's own connection to the API has the old address too.
fn a_renumbered_node_finds_the_api_again(plane: &ControlPlane, alder: &Member, birch: &Member) {
    let address = IpAddr::from([192, 0, 2, 42]);
    renumber(&birch.node, address);
    plane.set_node_address("birch", address);
    timed("a new node address, through the API", || {
        exchange(&alder.pod, &birch.pod, 64)
    });
    wait_until("the saved table", PATIENCE, || {
        let announced = r#"public-ip":"192.0.2.42""#;
        alder
            .node
            .read(SAVED_TABLE)
            .is_ok_and(|table| table.contains(announced))
    });
}

fn pods_come_and_go(alder: &Member, birch: &Member) {
    let pod = alder.node.add_pod("passing");
    assert_mesh(&[&pod, &birch.pod]);
    pod.delete().unwrap();
    assert_eq!(status_json(&alder.node)["pods"], 1);
}

fn an_agent_starts_on_its_saved_table(alder: &mut Member, birch: &Member) {
    alder.agent.kill();
    // All that a reboot would take, but for the pod.
    alder.node.sh(&format!(
        "ip link del flannel.1; nft flush ruleset; rm -r /sys/fs/bpf/overlay
         touch -d '1 hour ago' {SAVED_TABLE}"
    ));
    alder.agent.restart();
    assert_carries(alder, birch, Tc);
    let age = status_json(&alder.node)["table_age_seconds"].as_u64();
    assert!(
        age.is_some_and(|age| (3600..3900).contains(&age)),
        "{age:?}"
    );
    assert!(alder.node.overlayctl(&["status"]).contains(" s old"));
}

fn a_torn_table_prunes_nothing(plane: &ControlPlane, birch: &mut Member, alder: &Member) {
    birch.agent.kill();
    birch.node.sh(&format!("truncate -s 100 {SAVED_TABLE}"));
    let flags = [
        "--kubeconfig",
        plane.install_agent_kubeconfig(&birch.node),
        "--datapath",
        "kernel",
    ];
    birch.agent = overlay_tests::Agent::spawn(&birch.node, &flags);
    birch
        .agent
        .process
        .wait_for_log("cluster.json is damaged", PATIENCE);
    wait_for_problem(&birch.node, "ApiUnavailable");
    assert!(!birch.agent.is_ready());
    assert_carries(birch, alder, Kernel);
}

#[test]
fn u5_u6_changes_reach_the_api_and_nodes_work_on_while_it_is_down() {
    let fabric = Fabric::new();
    let mut plane = ControlPlane::start(&fabric);
    let join = |plane: &ControlPlane, spec: &NodeSpec, datapath| {
        plane.create(&spec.to_json());
        let node = fabric.add_node(spec);
        let agent = plane.start_agent(&node, datapath);
        Member {
            pod: node.add_pod("pod"),
            agent,
            node,
        }
    };
    let [alder, birch] = pair();
    let (mut alder, mut birch) = (join(&plane, &alder, Tc), join(&plane, &birch, Kernel));
    assert_carries(&alder, &birch, Tc);
    a_repair_is_a_node_event(&plane, &alder);
    a_renumbered_node_finds_the_api_again(&plane, &alder, &birch);

    let stream = NumberedStream::start(&alder.pod, &birch.pod);
    plane.stop_api_server();
    wait_for_problem(&alder.node, "ApiUnavailable");
    assert!(alder.agent.is_ready());
    pods_come_and_go(&alder, &birch);
    stream.finish().assert_lossless();
    an_agent_starts_on_its_saved_table(&mut alder, &birch);
    pods_come_and_go(&alder, &birch);
    a_torn_table_prunes_nothing(&plane, &mut birch, &alder);

    plane.restart_api_server();
    let cedar = join(&plane, &NodeSpec::cedar(), Tc);
    birch.agent.wait_ready();
    assert_carries(&cedar, &alder, Tc);
    assert_carries(&cedar, &birch, Tc);
    wait_until("the alert to end", PATIENCE, || {
        problem(&alder.node, "ApiUnavailable").is_none()
    });
    assert!(status_json(&alder.node)["table_age_seconds"].is_null());
}
