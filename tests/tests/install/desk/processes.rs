//! Agents that run as plain processes, outside the checkout, with the manifest's rights.

use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::policy::{namespace, pod_object};
use overlay_tests::{
    Api, ControlPlane, Daemon, Desk, Fabric, NodeSpec, POD_NETWORK, assert_mesh, wait_for,
};
use serde_json::json;

use crate::cluster::TIMEOUT;
use crate::releases::{copy_cargo_install, unpack_tarball};
use crate::traffic::assert_fast_path;

#[test]
fn the_tarballs_plugin_reports_on_agents_from_the_tarball_and_cargo_install() {
    let fabric = Fabric::new();
    let plane = ControlPlane::start(&fabric);
    let api = Api::open(&fabric, &plane);
    let nodes = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| {
        api.create_node(&spec.to_json()).unwrap();
        fabric.add_node(&spec)
    });
    let directories = [unpack_tarball(&nodes[0]), copy_cargo_install(&nodes[1])];
    let [_alder, mut birch] = [0, 1].map(|index| {
        let mut agent = nodes[index].command(format!("{}/overlay-agent", directories[index]));
        agent.args([
            "--kubeconfig",
            plane.install_agent_kubeconfig(&nodes[index]),
        ]);
        agent.args(["--pod-network", POD_NETWORK]);
        Daemon::spawn(&directories[index], agent)
    });
    let laptop = fabric.add_visitor();
    laptop.sh("mount -t tmpfs tmpfs /opt");
    let desk = Desk {
        programs: unpack_tarball(&laptop).into(),
        ..Desk::of_admin(&laptop, &plane)
    };
    wait_for("both agents", TIMEOUT, || {
        let ran = desk.run("status --timeout 5");
        (ran.code == Some(0))
            .then_some(())
            .ok_or(format!("{ran:?}"))
    });

    (namespace("default", json!({})).iter()).for_each(|it| api.apply(it));
    let [web, db] = [(0, "web"), (1, "db")].map(|(index, name)| {
        let (node, path) = (&nodes[index], format!("default/{name}"));
        api.apply(&pod_object(&path, node.name(), json!({}), &[]));
        let pod = node.add_pod(name);
        api.apply(&pod_object(&path, node.name(), json!({}), &pod.addresses()));
        pod
    });
    assert_mesh(&[&web, &db]);
    assert_fast_path(&nodes[0], &web, &db);
    assert_fast_path(&nodes[1], &db, &web);
    assert_mentions(&desk.text(0, "status"), &["2: 2 ready", "1/253"]);
    assert_mentions(&desk.text(0, "doctor"), &["Examined 2 of 2"]);
    assert_mentions(
        &desk.text(0, "explain web db:80"),
        &["On alder", "On birch"],
    );
    assert_mentions(&desk.text(2, "capture web"), &["plain process"]);

    birch.terminate();
    let silent = desk.text(1, "status --node birch --timeout 1");
    assert_mentions(&silent, &["no answer", "overlay-agent-birch"]);
    let maps = plane.kubectl(&["get", "configmaps", "--namespace=overlay-system"]);
    assert!(!maps.contains("question"), "{maps}");
}
