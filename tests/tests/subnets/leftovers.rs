//! What reboots and deleted Nodes leave behind: leases, pods, bridges and routes.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use overlay_tests::{
    Fabric, Flannel, NIC, Node, NodeSpec, PluginCall, Pod, PodSpec, VXLAN_DEVICE, Verb, ping,
    wait_until,
};
use serde_json::json;

use crate::cluster::Cluster;
use crate::node_list::{NO_EBPF, start_on_file};
use crate::observe::{
    PATIENCE, assert_mentions, routed_subnets, wait_for_contact, wait_for_problem, wait_for_routes,
};

const LEASES: &str = "/var/lib/overlay/leases";

/// Adds the thirteen pods that a /28 holds, and sees the next refused.
fn fill(node: &Node) -> Vec<Pod> {
    let pods: Vec<_> = (0..13).map(|n| node.add_pod(&format!("pod{n}"))).collect();
    assert_eq!(
        BTreeSet::from_iter(pods.iter().map(|pod| pod.address)).len(),
        13
    );
    let refusal = node.try_add_pod(PodSpec::new("extra")).err().unwrap();
    assert_mentions(
        &refusal.to_string(),
        &["13 addresses", "10.71.1.0/28", "maxPods"],
    );
    pods
}

/// Ends the pods with no DEL.
fn destroy(node: &Node, pods: Vec<Pod>) {
    drop(pods);
    wait_until("the veths to go", PATIENCE, || {
        node.sh("ip -o link show type veth")
            .lines()
            .all(|link| link.contains(NIC))
    });
}

#[test]
fn a5_capacity_returns_after_each_of_twenty_hard_reboots() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::new("alder", "192.0.2.11", "10.71.1.0/28"));
    node.sh("rm /opt/cni/bin/portmap /opt/cni/bin/bandwidth");
    node.write("/run/boot-id", "first\n");
    node.sh("mount --bind /run/boot-id /proc/sys/kernel/random/boot_id");
    let mut agent = start_on_file(&node, &[node.spec.to_json()], &[NO_EBPF]);
    let mut pods = fill(&node);
    for boot in 1..=20 {
        agent.kill();
        if boot == 7 {
            node.sh(&format!("truncate -s 10 {LEASES}/{}", pods[3].address));
        }
        destroy(&node, pods);
        node.sh(&format!(
            "echo boot-{boot} > /run/boot-id; ip link delete {VXLAN_DEVICE}"
        ));
        agent.restart();
        pods = fill(&node);
    }
    ping(&pods[0], pods[12].address).unwrap();

    // So that only the plugin can free a lease.
    agent.kill();
    let leased = || {
        let names = node.list(LEASES).unwrap().into_iter();
        Vec::from_iter(names.filter(|name| name.starts_with("10.")))
    };
    let config = node.cni_configs().remove(0);
    let (kept, vanished) = (pods.remove(0), pods.remove(0));
    let del = PluginCall::new(&node, Verb::Del, config.clone()).on(&vanished.sandbox);
    drop(vanished);
    del.run().unwrap();
    assert_eq!(leased().len(), 12);
    let mut gc = PluginCall::new(&node, Verb::Gc, config);
    gc.config["cniVersion"] = "1.1.0".into();
    gc.config["cni.dev/valid-attachments"] =
        json!([{ "containerID": kept.sandbox.container_id, "ifname": "eth0" }]);
    gc.run().unwrap();
    assert_eq!(leased(), [kept.address.to_string()]);
}

#[test]
fn a6_a_node_that_rejoins_with_another_subnet_starts_pods_and_cuts_off_the_old_ones() {
    let fabric = Fabric::new();
    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    Flannel::install(&alder);
    let bridged = alder.add_pod("bridged");
    let objects = [&alder, &birch].map(|node| node.spec.to_json());
    let _agents = [&alder, &birch].map(|node| start_on_file(node, &objects, &[]));
    let (pa, pb) = (alder.add_pod("pa"), birch.add_pod("pb"));
    wait_for_contact(&[&bridged, &pa, &pb]);

    let mut rejoined = NodeSpec::new("alder", "192.0.2.11", "10.71.9.0/24").to_json();
    rejoined["metadata"]["uid"] = "second-life".into();
    let cedar = fabric.add_node(&NodeSpec::new("cedar", "198.51.100.13", "10.71.1.0/24"));
    let objects = [rejoined, birch.spec.to_json(), cedar.spec.to_json()];
    alder.write_nodes_file(objects.clone());
    birch.write_nodes_file(objects.clone());
    let _agent = start_on_file(&cedar, &objects, &[]);
    let stranded = [&bridged, &pa].map(|pod| pod.address.to_string());
    let words = ["default/pa", &stranded[0], &stranded[1], "delete them"];
    wait_for_problem(&alder, "StrandedPods", None, &words);
    assert_mentions(
        &alder.overlayctl(&["subnets"]),
        &["default/pa", &stranded[0]],
    );

    let (new, heir) = (alder.add_pod("new"), cedar.add_pod("heir"));
    assert_eq!(
        (new.address.to_string(), heir.address),
        ("10.71.9.2".into(), bridged.address)
    );
    wait_for_contact(&[&new, &pb, &heir]);
    for target in [&new, &pb] {
        let listener = target.run(|| UdpSocket::bind(target.at(0))).unwrap();
        listener.set_read_timeout(Some(PATIENCE)).unwrap();
        // The heir's datagram comes last, and must be the first to arrive.
        for sender in [&bridged, &pa, &heir] {
            let socket = sender.run(|| UdpSocket::bind(sender.at(0))).unwrap();
            socket
                .send_to(sender.name().as_bytes(), listener.local_addr().unwrap())
                .unwrap();
        }
        let mut name = [0; 16];
        let length = listener.recv(&mut name).unwrap();
        assert_eq!(String::from_utf8_lossy(&name[..length]), "heir");
    }

    for pod in [&bridged, &pa] {
        pod.delete().unwrap();
    }
    wait_until("the warning to go", PATIENCE, || {
        !alder.overlayctl(&["status"]).contains("cut off")
    });
}

#[test]
fn a7_stale_routes_are_swept_only_after_a_complete_list_and_foreign_ones_stay() {
    let cluster = Cluster::borrow();
    let gone = NodeSpec::new("gone", "192.0.2.15", "10.71.5.0/24");
    let [alder, _birch, _gone] = cluster.register([NodeSpec::alder(), NodeSpec::birch(), gone]);
    let agent = cluster.start_agents([&alder], &[]);
    let pa = alder.add_pod("pa");
    alder.sh(&format!(
        "ip route add 10.71.200.0/24 via 192.0.2.1 proto static
         ip route add 10.71.201.0/24 dev {VXLAN_DEVICE} proto static"
    ));
    let foreign = || alder.sh("ip route show proto static");
    let tunnel = || alder.sh(&format!("bridge fdb show dev {VXLAN_DEVICE} | sort"));
    let (foreign_before, tunnel_before) = (foreign(), tunnel());
    assert_mentions(&tunnel_before, &["192.0.2.12", "192.0.2.15"]);
    drop(agent);

    cluster.plane.kubectl(&["delete", "node", "birch", "gone"]);
    let [heir] = cluster.register([NodeSpec::new("heir", "198.51.100.14", "10.71.2.0/24")]);
    // With neither the API nor a saved table, the agent knows of no Node at all.
    alder.sh("rm -f /var/lib/overlay/cluster.json; ip rule add dport 6443 unreachable");
    let mut agent = cluster.spawn_agent(&alder, &[]);
    wait_for_problem(&alder, "ApiUnavailable", None, &["--api-server"]);
    assert_eq!(routed_subnets(&alder), ["10.71.2.0/24", "10.71.5.0/24"]);
    assert_eq!(tunnel(), tunnel_before);

    alder.sh("ip rule delete dport 6443 unreachable");
    agent.wait_ready();
    wait_for_routes(&alder, &["10.71.2.0/24"]);
    assert!(
        tunnel()
            .lines()
            .all(|entry| entry.contains("198.51.100.14")),
        "{}",
        tunnel()
    );
    assert_eq!(
        alder
            .sh(&format!("ip -4 neighbour show dev {VXLAN_DEVICE}"))
            .lines()
            .count(),
        1
    );
    assert_eq!(foreign(), foreign_before);
    let _agent = cluster.start_agents([&heir], &[NO_EBPF]);
    wait_for_contact(&[&pa, &heir.add_pod("on-heir")]);
}
