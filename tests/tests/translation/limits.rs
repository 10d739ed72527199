//! Full maps, odd objects and missing rights cost speed, and nothing else.

use overlay_tests::checks::services::{ECHO_PORT, NatMaps, assert_close_cleanly, assert_work};
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{
    ControlPlane, Datapath, Fabric, Node, NodeSpec, seen_as, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::site::{expose_backends, start_plain};

fn problem(node: &Node, code: &str) -> Option<String> {
    let status: Value = node.overlayctl_json("status");
    assert_eq!(status["ready"], true);
    let problems = status["problems"].as_array().unwrap();
    let found = problems.iter().find(|problem| problem["code"] == code)?;
    Some(format!("{} {}", found["message"], found["fix"]))
}

fn wait_for_problem(node: &Node, code: &str) -> String {
    wait_for(code, PATIENCE, || problem(node, code).ok_or("not yet"))
}

#[test]
fn a_full_map_evicts_nothing_and_leaves_new_flows_to_kube_proxy_for_life() {
    let mut site = start_plain();
    let services = expose_backends(&mut site, ECHO_PORT);
    let (mut maps, early) = (NatMaps::open(&site.near), site.dial_services(&services));
    maps.fill();
    let late = site.dial_services(&services);
    assert!(site.near.status().packets("service_map_full") > 0);
    assert_mentions(
        &wait_for_problem(&site.near, "TooManyServiceFlows"),
        &["262144"],
    );
    assert!(early.iter().all(|flow| site.near.translates(flow)));

    maps.make_room();
    assert_work(&late);
    site.near.wait_for_ebpf(&services);
    assert!(!late.iter().any(|flow| site.near.translates(flow)));
    assert!((site.dial_services(&services).iter()).all(|flow| site.near.translates(flow)));
    wait_until("the problem to go", PATIENCE, || {
        problem(&site.near, "TooManyServiceFlows").is_none()
    });
    assert_close_cleanly(early);
    assert_close_cleanly(late);
}

fn slice(service: &str, number: usize, kind: &str, ports: Value, addresses: Vec<String>) -> Value {
    let endpoints = Vec::from_iter(
        addresses
            .iter()
            .map(|address| json!({ "addresses": [address] })),
    );
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": { "name": format!("{service}-{number}"), "labels": { "kubernetes.io/service-name": service } },
        "addressType": kind, "ports": ports, "endpoints": endpoints,
    })
}

/// With a control plane of its own, since kube-proxy would take long over the large Service.
#[test]
fn no_odd_or_oversized_service_stops_the_others_and_a_missing_right_is_named() {
    let fabric = Fabric::new();
    let plane = ControlPlane::start(&fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    let large = NodeSpec::new("large", "192.0.2.50", "10.71.128.0/17");
    plane.create(&json!({ "apiVersion": "v1", "kind": "List", "items": [node.spec.to_json(), large.to_json()] }));
    let mut agent = plane.start_agent(&node, Datapath::Tc);
    let [client, server] = ["client", "server"].map(|name| node.add_pod(name));
    let _server = overlay_tests::EchoServer::start(&server, ECHO_PORT);

    let odd = ["huge", "names", "zeros", "portless"]
        .map(|name| plane.create_service(name, ECHO_PORT, &[]));
    let ports =
        json!([{ "name": "tcp", "port": 80 }, { "name": "udp", "protocol": "UDP", "port": 80 }]);
    let mut slices = Vec::from_iter((0..11).map(|number| {
        let address = |index: usize| format!("10.71.{}.{}", 128 + index / 250, 1 + index % 250);
        let addresses = (number * 1000..(number + 1) * 1000).map(address);
        slice("huge", number, "IPv4", ports.clone(), addresses.collect())
    }));
    slices.extend([
        slice(
            "names",
            0,
            "FQDN",
            ports.clone(),
            vec!["db.example.com".into()],
        ),
        slice(
            "zeros",
            0,
            "IPv4",
            ports.clone(),
            vec!["10.71.128.1".into(), "10.71.128.010".into()],
        ),
        slice(
            "portless",
            0,
            "IPv4",
            json!([{ "name": "tcp" }]),
            vec!["10.71.128.1".into()],
        ),
        slice(
            "no-such-service",
            0,
            "IPv4",
            ports,
            vec!["10.71.128.1".into()],
        ),
    ]);
    plane.create(&json!({ "apiVersion": "v1", "kind": "List", "items": slices }));
    let good = plane.create_service("good", ECHO_PORT, &[&server]);
    node.wait_for_ebpf([&good]);
    for (service, reason) in
        odd.iter()
            .zip(["capacity", "no_backends", "odd_address", "no_backends"])
    {
        node.wait_for_owner(service.cluster_address.ip(), Some(reason));
    }
    let seen = seen_as(overlay_tests::Protocol::Tcp, &client, good.cluster_address);
    assert_eq!(seen.unwrap(), client.address);
    assert_mentions(
        &wait_for_problem(&node, "TooManyServices"),
        &["default/huge", "10000"],
    );

    // A change rewrites its own Service alone, and a restart none.
    let rows_of_good = || {
        let dump = node.json(&format!(
            "bpftool -j map dump pinned {}/frontends",
            NatMaps::directory()
        ));
        let mut rows = dump.as_array().unwrap().clone();
        rows.retain(|row| row["formatted"]["value"]["count"] == 1);
        rows
    };
    let before = rows_of_good();
    plane.delete("endpointslice/huge-10");
    let rows = node.wait_for_owner(odd[0].cluster_address.ip(), None);
    assert!(rows.iter().all(|row| row.backends.len() == 10_000));
    wait_until("the problem to go", PATIENCE, || {
        problem(&node, "TooManyServices").is_none()
    });
    agent.restart();
    node.wait_for_ebpf([&good]);
    assert_eq!((before.len(), rows_of_good()), (2, before.clone()));

    // As after `kubectl set image`, with the role of the release before.
    let mut role = plane.get("clusterrole/overlay");
    (role["rules"].as_array_mut().unwrap()).retain(|rule| rule["resources"][0] != "endpointslices");
    plane.patch("clusterrole/overlay", &json!({ "rules": role["rules"] }));
    agent.restart();
    assert_mentions(
        &wait_for_problem(&node, "ServicesUnknown"),
        &["EndpointSlices", "manifest"],
    );
    assert_eq!(
        node.overlayctl_json::<Value>("services")["reason"],
        "not_listed"
    );
}
