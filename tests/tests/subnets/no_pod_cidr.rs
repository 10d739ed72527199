//! Clusters whose controller manager leaves nodes without a podCIDR.

use std::time::Instant;

use ipnetwork::IpNetwork;
use overlay_tests::checks::live::BEFORE_AUDIT;
use overlay_tests::{Agent, NIC, NodeSpec, POD_NETWORK};
use serde_json::json;

use crate::cluster::{Cluster, poll_until};
use crate::node_list::{NO_EBPF, list, standard_specs, windows_node, without_pod_cidr};
use crate::observe::{
    assert_fast, assert_mentions, report, wait_for_contact, wait_for_mesh, wait_for_problem,
};
use crate::workstation::Workstation;

#[test]
fn situation_a_five_blades_share_a_range_that_the_controller_manager_gives_to_one() {
    const POOL: &str = "10.160.100.0/24";
    let cluster = Cluster::borrow();
    let flags = ["--allocate-node-cidrs", "--cluster-cidr", POOL];
    let _controllers = cluster.controller_manager("node-ipam-controller", &flags);
    let blades = [1, 2, 3, 4, 5].map(|number| {
        // The lab's own address leads to the API server alone.
        let spec = NodeSpec::new(
            &format!("blade{number}"),
            &format!("192.0.2.3{number}"),
            POOL,
        );
        let blade = cluster.fabric.add_node(&without_pod_cidr(spec));
        blade.sh(&format!("ip address add 10.160.16.{number}/23 dev {NIC}"));
        blade
    });
    cluster
        .plane
        .create(&list((1..).zip(&blades).map(|(number, blade)| {
            let address = [10, 160, 16, number].into();
            NodeSpec {
                address,
                ..blade.spec.clone()
            }
            .to_json()
        })));
    let unlucky = cluster.wait_for_event("CIDRNotAvailable", &[]);
    poll_until("the one podCIDR", || cluster.pod_cidrs() == [POOL]);

    let unlucky = blades.iter().find(|blade| blade.name() == unlucky).unwrap();
    let mut waiting = cluster.spawn_agent(unlucky, &[]);
    let words = [
        POOL,
        "too small",
        "room for 1 node; the cluster has 5",
        "/27",
        "--subnet-source allocate",
    ];
    assert_eq!(cluster.wait_for_event("NoPodCIDR", &words), unlucky.name());
    assert!(waiting.process.exit_status().is_none() && !waiting.is_ready());
    waiting.kill();

    let workstation = Workstation::of(&cluster);
    let allocate = ["--subnet-source", "allocate", "--pod-network", POOL];
    let plan = workstation.json(&[&["plan"], &allocate[..]].concat());
    let room = json!({ "prefix": 27, "nodes": 8, "pods_per_node": 29, "pods": 232 });
    assert_eq!(plan["capacity"], room);
    assert_eq!(cluster.claims(), []);

    let _agents = cluster.start_agents(blades.each_ref(), &allocate);
    let pods = blades
        .each_ref()
        .map(|blade| blade.add_pod(&format!("on-{}", blade.name())));
    wait_for_contact(&pods.each_ref().map(|pod| &**pod));
    assert_fast(&blades[4], &[&pods[4]], &pods[0]);
    let pool: IpNetwork = POOL.parse().unwrap();
    let (claims, rows) = (cluster.claims(), workstation.json(&["subnets"]));
    assert_eq!(claims.len(), 5, "{claims:?}");
    let table = cluster.plane.kubectl(&["get", "subnetclaims"]);
    for (index, blade) in blades.iter().enumerate() {
        let [subnet] = report(blade).subnets[..] else {
            panic!("{:?}", report(blade))
        };
        assert!(
            subnet.prefix() == 27 && pool.contains(subnet.ip()),
            "{subnet}"
        );
        assert!(subnet.contains(pods[index].address));
        assert_eq!(
            rows[index]["subnets"],
            json!([{ "subnet": subnet, "origin": "SubnetClaim" }])
        );
        let row = table
            .lines()
            .find(|row| row.contains(blade.name()))
            .unwrap();
        assert_mentions(row, &[&subnet.to_string(), "true"]);
    }
    assert_eq!(cluster.pod_cidrs(), [POOL]);
}

#[test]
fn situation_b_a_mixed_cluster_without_pod_cidrs_allocates_or_takes_the_planned_ones() {
    let cluster = Cluster::borrow();
    let controllers = cluster.controller_manager("node-ipam-controller,ttl-controller", &[]);
    let nodes = cluster.register([NodeSpec::alder(), NodeSpec::cedar()].map(without_pod_cidr));
    let windows = without_pod_cidr(NodeSpec::new("willow", "192.0.2.14", POD_NETWORK));
    cluster.plane.create(&windows_node(&windows));
    poll_until("the controller manager to see every Node", || {
        let has_ttl = |node: &serde_json::Value| node.to_string().contains("kubernetes.io/ttl");
        cluster.items("nodes").iter().all(has_ttl)
    });

    let mut waiting = cluster.spawn_agent(&nodes[0], &[]);
    let words = [
        "0 of 3 nodes",
        "--allocate-node-cidrs",
        "--subnet-source allocate",
        "--pod-network",
    ];
    assert_eq!(cluster.wait_for_event("NoPodCIDR", &words), "alder");
    assert!(waiting.process.exit_status().is_none() && !waiting.is_ready());
    waiting.kill();

    let allocate = ["--subnet-source=allocate", "--pod-network", POD_NETWORK];
    let agents = cluster.start_agents(nodes.each_ref(), &allocate);
    let pods = nodes.each_ref().map(|node| node.add_pod("allocated"));
    wait_for_mesh(&[&pods[0], &pods[1]]);
    let words = ["willow", "podCIDR", "overlayctl plan"];
    wait_for_problem(
        &nodes[0],
        "FlannelPeerCannotReachClaims",
        Some("willow"),
        &words,
    );
    assert!(cluster.pod_cidrs().is_empty());
    pods.iter().for_each(|pod| pod.delete().unwrap());
    drop((agents, controllers));

    let plan = Workstation::of(&cluster).json(&["plan", "--pod-network", POD_NETWORK]);
    let commands: Vec<String> = serde_json::from_value(plan["pod_cidr_commands"].clone()).unwrap();
    assert_eq!(commands.len(), 3, "{plan:#}");
    let kubeconfig = cluster.plane.install_admin_kubeconfig(&cluster.fabric);
    cluster.fabric.sh(&format!(
        "export KUBECONFIG={kubeconfig}\n{}",
        commands.join("\n")
    ));
    let given = ["10.71.0.0/24", "10.71.1.0/24", "10.71.2.0/24"];
    assert_eq!(cluster.pod_cidrs(), given);

    // They are safe: a controller manager that begins to assign starts, and goes on from them.
    let flags = ["--allocate-node-cidrs", "--cluster-cidr", POD_NETWORK];
    let mut controllers = cluster.controller_manager("node-ipam-controller", &flags);
    let _agents = cluster.start_agents(nodes.each_ref(), &[]);
    let pods = nodes.each_ref().map(|node| node.add_pod("planned"));
    wait_for_mesh(&[&pods[0], &pods[1]]);
    cluster.plane.create(
        &without_pod_cidr(NodeSpec {
            name: "yew".into(),
            ..windows
        })
        .to_json(),
    );
    let all = [&given[..], &["10.71.3.0/24"]].concat();
    poll_until("a podCIDR for yew", || cluster.pod_cidrs() == all);
    assert_eq!(controllers.exit_status(), None);
}

#[test]
fn a1_agents_wait_for_their_pod_cidrs_and_refuse_a_duplicate() {
    let cluster = Cluster::borrow();
    let nodes = cluster.register(standard_specs().map(without_pod_cidr));
    let [mut alder, mut birch, mut cedar] = nodes
        .each_ref()
        .map(|node| cluster.spawn_agent(node, &[NO_EBPF]));
    for node in &nodes {
        cluster.wait_for_event("NoPodCIDR", &[node.name(), "--allocate-node-cidrs"]);
    }
    assert!(![&alder, &birch, &cedar].into_iter().any(Agent::is_ready));

    let patches = [
        ("alder", &mut alder, "10.71.1.0/24"),
        ("birch", &mut birch, "10.72.0.0/16"),
    ];
    let delays = patches.map(|(name, agent, cidr)| {
        cluster.set_pod_cidr(name, cidr);
        let patched = Instant::now();
        agent.wait_ready();
        patched.elapsed()
    });
    println!("ready {delays:?} after the patches");
    assert!(delays.iter().all(|&delay| delay < BEFORE_AUDIT));

    cluster.set_pod_cidr("cedar", "10.72.0.0/16");
    let words = ["birch", "cedar", "10.72.0.0/16"];
    assert_eq!(cluster.wait_for_event("SubnetOverlap", &words), "cedar");
    wait_for_problem(&nodes[0], "SubnetOverlap", Some("cedar"), &words);
    assert!(cedar.process.exit_status().is_none() && !cedar.is_ready());
    wait_for_contact(&[&nodes[0].add_pod("pa"), &nodes[1].add_pod("pb")]);
}
