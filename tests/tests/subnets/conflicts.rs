//! Nodes whose subnets or addresses cannot be used, beside nodes that go on working.

use overlay_tests::{Connection, EchoServer, Fabric, NIC, NodeSpec, POD_NETWORK, Protocol, ping};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::footprint::Footprint;
use crate::node_list::{
    FLANNEL, NO_EBPF, annotated, flannel_annotations, flannel_node, list, spawn_on_file,
    standard_specs, start_on_file,
};
use crate::observe::{
    report, routed_subnets, wait_for_contact, wait_for_mesh, wait_for_problem, wait_for_routes,
};

#[test]
fn a3_a_subnet_over_the_underlay_is_refused_before_anything_changes() {
    let fabric = Fabric::new();
    let mut specs = standard_specs();
    specs[1] = NodeSpec::new("birch", "192.0.2.12", "192.0.2.0/25");
    let objects = specs.each_ref().map(NodeSpec::to_json);
    let [alder, birch, cedar] = specs.map(|spec| fabric.add_node(&spec));
    // Like the default route, it covers every pod range and conflicts with none.
    alder.sh("ip route add 10.0.0.0/8 via 192.0.2.1");
    let visitor = fabric.add_visitor();
    let sessions = [&alder, &birch].map(|node| {
        let server = EchoServer::start(node, 22);
        let session = Connection::open(Protocol::Tcp, &visitor, server.address).unwrap();
        session.echo(100).unwrap();
        session
    });
    let before = Footprint::of(&birch);

    let refusing = spawn_on_file(&birch, &objects, &[]);
    let _agents = [&alder, &cedar].map(|node| start_on_file(node, &objects, &[]));
    let words = ["192.0.2.0/25", "192.0.2.0/24", NIC, "delete Node birch"];
    wait_for_problem(&birch, "SubnetOverlapsHost", None, &words);
    wait_for_problem(&alder, "SubnetOverlapsHost", Some("birch"), &words);
    // cedar is on another network, but would lose its way to alder.
    wait_for_problem(
        &cedar,
        "SubnetOverlapsHost",
        Some("birch"),
        &["192.0.2.0/25"],
    );
    assert!(!refusing.is_ready());
    assert_eq!(routed_subnets(&alder), ["10.71.3.0/24"]);
    assert_eq!(routed_subnets(&cedar), ["10.71.1.0/24"]);
    wait_for_mesh(&[&alder.add_pod("pa"), &cedar.add_pod("pc")]);
    for session in sessions {
        session.echo(100_000).unwrap();
    }
    drop(refusing);
    birch.sh("rm -r /var/lib/overlay");
    Footprint::of(&birch).assert_same_as(&before);
}

#[test]
fn a3_a_subnet_over_a_younger_nodes_address_is_refused_behind_a_router_too() {
    let cluster = Cluster::borrow();
    // Of Nodes that were made in the same second, the first by name counts as the older.
    let others = [
        NodeSpec::new("birch", "192.0.2.200", "192.0.2.0/25"),
        NodeSpec::new("willow", "192.0.2.11", "10.71.1.0/24"),
    ];
    cluster
        .plane
        .create(&list(others.map(|spec| spec.to_json())));
    let [cedar] = cluster.register([NodeSpec::cedar()]);
    let assert_refused = || {
        assert_eq!(routed_subnets(&cedar), ["10.71.1.0/24"]);
        let words = ["192.0.2.11", "willow"];
        wait_for_problem(&cedar, "SubnetOverlapsHost", Some("birch"), &words);
        ping(&cedar, cluster.fabric.address).unwrap();
    };
    let agent = cluster.start_agents([&cedar], &[NO_EBPF]);
    assert_refused();
    drop(agent);

    // A file does not tell whether birch has pods, so it takes a pod network to show who is wrong.
    let flags = [NO_EBPF, "--pod-network", POD_NETWORK];
    let _agent = start_on_file(&cedar, &cluster.items("nodes"), &flags);
    assert_refused();
}

#[test]
fn a4_a_service_range_inside_the_pod_network_warns_and_only_a_collision_fails() {
    const SERVICES: &str = "10.71.240.0/20";
    let flags = [
        "--pod-network",
        POD_NETWORK,
        "--service-network",
        SERVICES,
        NO_EBPF,
    ];
    let fabric = Fabric::new();
    let mut specs = standard_specs();
    specs[2] = NodeSpec::new("cedar", "198.51.100.13", "10.71.241.0/24");
    let objects = specs.each_ref().map(NodeSpec::to_json);
    let [alder, birch, cedar] = specs.map(|spec| fabric.add_node(&spec));
    let agents = [&alder, &birch].map(|node| start_on_file(node, &objects[..2], &flags));
    wait_for_problem(
        &alder,
        "ServiceRangeInPodNetwork",
        None,
        &[SERVICES, POD_NETWORK],
    );

    let refusing = spawn_on_file(&cedar, &objects, &flags);
    let words = ["10.71.241.0/24", SERVICES, "delete Node cedar"];
    wait_for_problem(&cedar, "SubnetOverlapsServices", None, &words);
    alder.write_nodes_file(objects);
    wait_for_problem(&alder, "SubnetOverlapsServices", Some("cedar"), &words);
    assert!(!refusing.is_ready() && agents.iter().all(|agent| agent.is_ready()));
    assert_eq!(routed_subnets(&alder), ["10.71.2.0/24"]);
    wait_for_contact(&[&alder.add_pod("pa"), &birch.add_pod("pb")]);
}

/// Each with the code of its problem, and the value that the message must show.
fn bad_peers() -> Vec<(Value, &'static str, &'static str)> {
    let spec = |name, number: u8, address: &str| {
        NodeSpec::new(name, address, &format!("10.71.{number}.0/24"))
    };
    let spoiled = |name, number, key: &str, value: &str| {
        let spec = spec(name, number, &format!("192.0.2.{number}"));
        let mut annotations =
            flannel_annotations(spec.address, 1, &format!("02:00:00:00:00:{number}"));
        annotations[format!("{FLANNEL}/{key}")] = value.into();
        annotated(spec.to_json(), annotations)
    };
    let mut virtual_node = spec("virtual", 31, "192.0.2.31").to_json();
    virtual_node["status"] = json!({});
    let multicast = flannel_node(&spec("group-mac", 37, "192.0.2.37"), 1, "01:00:5e:00:00:01");
    vec![
        (virtual_node, "NoNodeAddress", "--node-ip"),
        (
            spec("on-loopback", 32, "127.0.0.1").to_json(),
            "NoNodeAddress",
            "127.0.0.1",
        ),
        (
            spec("unroutable", 33, "203.0.113.33").to_json(),
            "NoRouteToPeer",
            "203.0.113.33",
        ),
        (
            spoiled("torn-data", 34, "backend-data", "{\"VNI\":"),
            "BadAnnotation",
            "backend-data",
        ),
        (
            spoiled("named-ip", 35, "public-ip", "node35.lan"),
            "BadAnnotation",
            "node35.lan",
        ),
        (
            spoiled("other-backend", 36, "backend-type", "host-gw"),
            "BadAnnotation",
            "host-gw",
        ),
        (multicast, "BadAnnotation", "01:00:5e:00:00:01"),
    ]
}

#[test]
fn a8_each_bad_peer_is_reported_once_and_the_mesh_works() {
    let fabric = Fabric::new();
    let [alder, birch, cedar] = standard_specs().map(|spec| fabric.add_node(&spec));
    alder.sh("ip route delete default; ip route add 198.51.100.0/24 via 192.0.2.1");
    let bad = bad_peers();
    let mut objects: Vec<_> = bad.iter().map(|(object, ..)| object.clone()).collect();
    objects.extend([&alder, &birch].map(|node| node.spec.to_json()));
    let agent = start_on_file(&alder, &objects, &[]);

    // Later passes meet the same Nodes again.
    objects.push(cedar.spec.to_json());
    alder.write_nodes_file(objects.clone());
    let _agents = [&birch, &cedar].map(|node| start_on_file(node, &objects, &[NO_EBPF]));
    // The unroutable one keeps its entry, so that it works as soon as the host has a route.
    wait_for_routes(&alder, &["10.71.2.0/24", "10.71.3.0/24", "10.71.33.0/24"]);
    let pods = [&alder, &birch, &cedar].map(|node| node.add_pod("pod"));
    wait_for_mesh(&pods.each_ref().map(|pod| &**pod));
    ping(&alder, pods[2].address).unwrap();

    let log = agent.log();
    for (object, code, value) in &bad {
        let name = object["metadata"]["name"].as_str().unwrap();
        wait_for_problem(&alder, code, Some(name), &[name, value]);
        assert_eq!(
            log.lines().filter(|line| line.contains(name)).count(),
            1,
            "{name} in {log}"
        );
    }
    assert_eq!(report(&alder).problems.len(), bad.len());
    assert!(agent.is_ready());
}
