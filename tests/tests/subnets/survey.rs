//! `overlayctl plan` and `subnets`, run by an ordinary user.

use overlay_tests::{NodeSpec, POD_NETWORK};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::node_list::{list, standard_specs, windows_node, without_pod_cidr};
use crate::observe::assert_mentions;
use crate::workstation::Workstation;

fn saved(nodes: impl IntoIterator<Item = Value>) -> (Workstation, String) {
    let workstation = Workstation::offline();
    let flag = format!("--nodes-file={}", workstation.save(list(nodes).to_string()));
    (workstation, flag)
}

#[test]
fn plan_shows_what_fits_and_every_overlap() {
    let (workstation, file) = saved(
        [
            NodeSpec::alder(),
            NodeSpec::new("birch", "192.0.2.12", "10.71.1.0/24"),
            NodeSpec::new("cedar", "198.51.100.13", "10.71.241.0/24"),
            NodeSpec::new("damson", "198.51.100.14", "192.0.2.12/30"),
        ]
        .map(|spec| spec.to_json()),
    );
    let plan = [
        "plan",
        &file,
        "--pod-network",
        POD_NETWORK,
        "--service-network=10.71.240.0/20",
    ];
    let overlaps = [
        "10.71.1.0/24 of node birch overlaps 10.71.1.0/24 of node alder",
        "10.71.241.0/24 of node cedar overlaps the Service range 10.71.240.0/20",
        "the address 192.0.2.12 of node birch overlaps 192.0.2.12/30 of node damson",
    ];
    assert_eq!(workstation.json(&plan)["overlaps"], json!(overlaps));
    assert_mentions(&workstation.overlayctl(&plan), &overlaps);

    let file = workstation.save(list(standard_specs().map(|spec| spec.to_json())).to_string());
    let room = json!({ "prefix": 24, "nodes": 240, "pods_per_node": 253, "pods": 60_720 });
    assert_eq!(workstation.json(&plan)["capacity"], room);
    let table = workstation.overlayctl(&["subnets", "--nodes-file", file]);
    let row = table.lines().find(|row| row.starts_with("cedar")).unwrap();
    assert_mentions(row, &["10.71.3.0/24", "podCIDR"]);
}

#[test]
fn plan_says_who_gets_no_block_and_why() {
    let mut nodes = standard_specs()
        .map(|spec| without_pod_cidr(spec).to_json())
        .to_vec();
    nodes.push(windows_node(&without_pod_cidr(NodeSpec::new(
        "willow",
        "192.0.2.14",
        POD_NETWORK,
    ))));
    let (workstation, file) = saved(nodes);
    let arguments = [
        "plan",
        &file,
        "--subnet-source=allocate",
        "--pod-network=10.71.0.0/23",
        "--block-size=24",
    ];
    let plan = workstation.json(&arguments);
    let subnets = [0, 1, 2, 3].map(|index| plan["nodes"][index]["subnets"].clone());
    assert_eq!(
        json!(subnets),
        json!([["10.71.0.0/24"], ["10.71.1.0/24"], [], []])
    );
    let text = workstation.overlayctl(&arguments);
    assert_mentions(
        &text,
        &[
            "room for 2 nodes; the cluster has 3",
            "/25",
            "willow uses flannel",
        ],
    );
    // Nothing is installed yet, so there is no agent whose log could help.
    assert!(!text.contains("of the agent on"), "{text}");
}

#[test]
fn plan_suggests_pod_cidrs_only_if_all_fit_and_no_name_could_harm_a_shell() {
    let commands = |name: &str, pool: &str| {
        let newcomer = NodeSpec {
            name: name.into(),
            ..without_pod_cidr(NodeSpec::birch())
        };
        let specs = [
            NodeSpec::alder(),
            newcomer,
            without_pod_cidr(NodeSpec::cedar()),
        ];
        let (workstation, file) = saved(specs.map(|spec| spec.to_json()));
        workstation.json(&["plan", &file, "--pod-network", pool])["pod_cidr_commands"].take()
    };
    let given = commands("birch", "10.71.0.0/22");
    assert_mentions(
        given[0].as_str().unwrap(),
        &["kubectl patch node birch", "10.71.0.0/24"],
    );
    assert_mentions(
        given[1].as_str().unwrap(),
        &["kubectl patch node cedar", "10.71.2.0/24"],
    );
    assert_eq!(commands("birch", "10.71.0.0/23"), json!([]));
    assert_eq!(commands("birch; echo", "10.71.0.0/22"), json!([]));
}

#[test]
fn plan_suggests_no_pod_cidr_outside_the_controller_managers_range() {
    let cluster = Cluster::borrow();
    cluster
        .plane
        .create(&without_pod_cidr(NodeSpec::alder()).to_json());
    let command = ["kube-controller-manager", "--cluster-cidr=10.73.0.0/16"];
    cluster.plane.create(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": command[0], "labels": { "component": command[0] } },
        "spec": { "containers": [{ "name": "main", "image": "none", "command": command }] },
    }));
    let workstation = Workstation::of(&cluster);
    assert_mentions(
        &workstation.overlayctl(&["plan"]),
        &["kubectl patch node alder", "10.73.0.0/24"],
    );
    let outside = workstation.overlayctl(&["plan", "--pod-network", POD_NETWORK]);
    assert_mentions(
        &outside,
        &[
            "--cluster-cidr 10.73.0.0/16",
            "makes kube-controller-manager crash",
        ],
    );
    assert!(!outside.contains("kubectl patch"), "{outside}");
}

#[test]
fn with_no_cluster_to_read_the_flags_are_named() {
    for view in ["plan", "subnets"] {
        let complaint = Workstation::offline().try_overlayctl(&[view]).unwrap_err();
        assert_mentions(&complaint, &["--kubeconfig", "--nodes-file"]);
    }
}
