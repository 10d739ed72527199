//! `--subnet-source allocate`: growth, more pools, full pools, and the end of a claim.

use anyhow::Context;
use ipnetwork::IpNetwork;
use overlay_tests::{Family, NodeSpec, POD_NETWORK, PodSpec, Stack};
use serde_json::json;

use crate::cluster::{Cluster, poll, poll_until};
use crate::node_list::{
    NO_EBPF, flannel_annotations, spawn_on_file, standard_specs, without_pod_cidr,
};
use crate::observe::{assert_fast, report, wait_for_contact, wait_for_problem};

const ALLOCATE: &str = "--subnet-source=allocate";

fn range(text: &str) -> IpNetwork {
    text.parse().unwrap()
}

#[test]
fn a_full_node_claims_another_block_until_the_pool_is_full() {
    let cluster = Cluster::borrow();
    let [alder, birch] = cluster.register([NodeSpec::alder(), NodeSpec::birch()]);
    let pools = "--pod-network=10.73.0.0/28,10.73.1.0/29";
    let _agents = cluster.start_agents([&alder, &birch], &[ALLOCATE, pools]);
    let remote = birch.add_pod("remote");

    // A /29 holds five pods.
    let pods: Vec<_> = (0..10).map(|n| alder.add_pod(&format!("pod{n}"))).collect();
    let subnets = report(&alder).subnets;
    assert_eq!(subnets.len(), 2, "{subnets:?}");
    for subnet in subnets {
        assert_eq!(
            pods.iter()
                .filter(|pod| subnet.contains(pod.address))
                .count(),
            5
        );
    }
    assert_fast(&alder, &[&pods[0], &pods[9]], &remote);
    let words = ["room for 3 nodes", "3 blocks claimed", "--pod-network"];
    assert_eq!(cluster.wait_for_event("PodNetworkFull", &words), "alder");
    assert!(alder.status().ready);

    cluster.add_pool("10.74.0.0/27");
    let late = alder.try_add_pod(PodSpec::new("late")).unwrap();
    assert!(range("10.74.0.0/27").contains(late.address));
    wait_for_contact(&[&late, &remote]);
    assert_eq!(cluster.pod_cidrs(), ["10.71.1.0/24", "10.71.2.0/24"]);
}

#[test]
fn a2_a_full_pool_gives_the_arithmetic_and_a_second_pool_is_added_live() {
    let cluster = Cluster::borrow();
    let flags = [
        ALLOCATE,
        "--pod-network=10.71.0.0/23",
        "--block-size=24",
        NO_EBPF,
    ];
    let [alder, birch, cedar] = standard_specs().map(without_pod_cidr);
    let [alder, birch] = cluster.register([alder, birch]);
    let _agents = cluster.start_agents([&alder, &birch], &flags);
    let (pa, pb) = (alder.add_pod("pa"), birch.add_pod("pb"));
    cluster.wait_for_event(
        "PodNetworkNearlyFull",
        &["room for 2 nodes; the cluster has 2"],
    );
    let before = cluster.claims();

    let [cedar] = cluster.register([cedar]);
    let mut agent = cluster.spawn_agent(&cedar, &flags);
    let words = [
        "10.71.0.0/23",
        "room for 2 nodes; the cluster has 3",
        "/25 (4 nodes of 125 pods)",
    ];
    assert_eq!(cluster.wait_for_event("PodNetworkFull", &words), "cedar");
    assert!(!agent.is_ready());

    // O5: the printed command works twice, and keeps a range that was added before.
    cluster.add_pool("10.244.0.0/31");
    let fix = poll("a fix that knows of that range", || {
        let problems = report(&cedar).problems.into_iter();
        let mut fixes = problems.map(|problem| problem.fix);
        let found = fixes.find(|fix| fix.contains("=10.244.0.0/31,10.245.0.0/16 "));
        found.context("there is none")
    });
    let command = fix.split('`').nth(1).unwrap();
    let kubeconfig = cluster.plane.install_admin_kubeconfig(&cluster.fabric);
    (cluster.fabric).sh(&format!(
        "export KUBECONFIG={kubeconfig}\n{command}\n{command}"
    ));
    agent.wait_ready();
    let pc = cedar.add_pod("pc");
    assert!(range("10.245.0.0/16").contains(pc.address));
    wait_for_contact(&[&pa, &pb, &pc]);
    let after = cluster.claims();
    assert!(
        before.iter().all(|claim| after.contains(claim)),
        "{after:?}"
    );
    assert_eq!(after.len(), 3);
}

#[test]
fn a2_pod_cidrs_that_run_out_are_announced_before_and_after() {
    let cluster = Cluster::borrow();
    let flags = ["--pod-network=10.71.0.0/23", NO_EBPF];
    let [alder] = cluster.register([NodeSpec::alder()]);
    let _agent = cluster.start_agents([&alder], &flags);
    cluster.wait_for_event(
        "PodNetworkNearlyFull",
        &["room for 2 nodes; the cluster has 1"],
    );

    let birch = NodeSpec::new("birch", "192.0.2.12", "10.71.0.0/24");
    let [_, cedar] = cluster.register([birch, without_pod_cidr(NodeSpec::cedar())]);
    let _agent = cluster.spawn_agent(&cedar, &flags);
    cluster.wait_for_event(
        "NoPodCIDR",
        &["room for 2 nodes; the cluster has 3", "/25", "would fit"],
    );
}

#[test]
fn a_claim_goes_with_its_node_and_the_block_is_used_again() {
    let cluster = Cluster::borrow();
    let flags = [
        ALLOCATE,
        "--pod-network=10.71.0.0/23",
        "--block-size=24",
        NO_EBPF,
    ];
    let [alder, birch, cedar] = standard_specs().map(without_pod_cidr);
    let [alder, birch] = cluster.register([alder, birch]);
    let [mut on_alder, on_birch] = cluster.start_agents([&alder, &birch], &flags);
    let (kept, freed) = (report(&alder).subnets, report(&birch).subnets);
    let owners = || Vec::from_iter(cluster.claims().into_iter().map(|claim| claim.node));

    // No garbage collector runs yet, so this is the other agents' doing.
    drop(on_birch);
    cluster.plane.delete("node/birch");
    poll_until("birch's claim to go", || owners() == ["alder"]);
    let [cedar] = cluster.register([cedar]);
    let on_cedar = cluster.start_agents([&cedar], &flags);
    assert_eq!(report(&cedar).subnets, freed);
    on_alder.restart();
    assert_eq!(report(&alder).subnets, kept);
    wait_for_contact(&[&alder.add_pod("pa"), &cedar.add_pod("pc")]);

    drop((on_alder, on_cedar));
    let _controllers = cluster.controller_manager("garbage-collector-controller", &[]);
    cluster.plane.delete("node/cedar");
    poll_until("the garbage collector", || owners() == ["alder"]);
}

#[test]
fn a4_blocks_skip_the_underlay_and_the_service_ranges() {
    let cluster = Cluster::borrow();
    let [alder] = cluster.register([without_pod_cidr(NodeSpec::alder())]);
    alder.sh("ip link add storage up type bridge; ip address add 10.97.0.5/23 dev storage");
    // The API server's own Service range is the pool's first half.
    let pool = [
        "--pod-network=10.96.0.0/15",
        "--service-network=10.97.2.0/24",
    ];
    let _agent = cluster.start_agents([&alder], &[ALLOCATE, pool[0], pool[1], NO_EBPF]);
    assert_eq!(report(&alder).subnets, [range("10.97.3.0/24")]);
}

#[test]
fn every_flannel_peer_is_named_even_one_that_went_back_to_it() {
    let cluster = Cluster::borrow();
    let flags = [ALLOCATE, "--pod-network", POD_NETWORK, NO_EBPF];
    let [alder, birch, cedar] = cluster.register(standard_specs());
    let [_agent, on_birch] = cluster.start_agents([&alder, &birch], &flags);
    poll_until("birch to announce itself", || {
        cluster
            .plane
            .get("node/birch")
            .to_string()
            .contains("OverlayIsUp")
    });
    drop(on_birch);
    for (node, mac) in [(&cedar, "02:00:00:00:00:03"), (&birch, "02:00:00:00:00:02")] {
        let resource = format!("node/{}", node.name());
        let annotations = flannel_annotations(node.address, 1, mac);
        cluster.plane.patch(
            &resource,
            &json!({ "metadata": { "annotations": annotations } }),
        );
        let up =
            json!({ "type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp" });
        cluster
            .plane
            .patch_status(&resource, &json!({ "conditions": [up] }));
        let words = [node.name(), "podCIDR"];
        wait_for_problem(
            &alder,
            "FlannelPeerCannotReachClaims",
            Some(node.name()),
            &words,
        );
    }
}

#[test]
fn allocating_without_a_pool_or_an_api_names_what_is_missing() {
    let cluster = Cluster::borrow();
    let [alder] = cluster.register([without_pod_cidr(NodeSpec::alder())]);
    let agent = cluster.spawn_agent(&alder, &[ALLOCATE]);
    cluster.wait_for_event("NoPodNetwork", &["--pod-network"]);
    drop(agent);
    let _agent = spawn_on_file(&alder, &[alder.spec.to_json()], &[ALLOCATE]);
    wait_for_problem(&alder, "SubnetSourceUnavailable", None, &["--kubeconfig"]);
}

#[test]
fn a_node_that_switches_to_allocate_claims_the_block_of_its_running_pods() {
    let cluster = Cluster::borrow();
    let [birch] = cluster.register([NodeSpec::birch()]);
    let agent = cluster.start_agents([&birch], &[NO_EBPF]);
    let running = birch.add_pod("running");
    drop(agent);
    let _agent = cluster.start_agents([&birch], &[ALLOCATE, "--pod-network", POD_NETWORK, NO_EBPF]);
    assert_eq!(report(&birch).subnets, birch.spec.pod_cidrs);
    wait_for_contact(&[&running, &birch.add_pod("new")]);
}

#[test]
fn each_node_claims_a_block_of_each_family_whatever_its_underlay() {
    let cluster = Cluster::borrow();
    let specs = NodeSpec::standard([Stack::DUAL, Stack::IPV4]);
    let nodes = cluster.register(specs.map(without_pod_cidr));
    let pools = "--pod-network=fd73::/48,10.73.0.0/16";
    let _agents = cluster.start_agents(nodes.each_ref(), &[ALLOCATE, pools]);
    let pods = nodes.each_ref().map(|node| node.add_pod("pod"));
    let claims = cluster.claims();
    assert_eq!(claims.len(), 4, "{claims:?}");
    for (family, pool, prefix) in [
        (Family::V4, "10.73.0.0/16", 24),
        (Family::V6, "fd73::/48", 64),
    ] {
        let [pa, pb] = pods.each_ref().map(|pod| pod.using(family));
        for (node, pod) in nodes.iter().zip([&pa, &pb]) {
            let claim = claims
                .iter()
                .find(|claim| claim.subnet.contains(pod.address))
                .unwrap();
            assert_eq!((&*claim.node, claim.subnet.prefix()), (node.name(), prefix));
            assert!(range(pool).contains(pod.address));
        }
        assert_fast(&nodes[0], &[&pa], &pb);
    }
}
