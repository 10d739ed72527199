//! Calico's blocks. Its CRDs have open schemas here, and a script stands in for calico-ipam.

use anyhow::Context;
use overlay_tests::calico::{IPAM, block, install_ipam, object, pool};
use overlay_tests::checks::live::side_by_side;
use overlay_tests::checks::{Way, exchange};
use overlay_tests::{Datapath, NodeSpec, PluginCall, PodSpec, Verb, ping, wait_until};
use serde_json::json;

use crate::cluster::{Cluster, poll};
use crate::kernel_peer::{KernelPeer, PORT, VNI};
use crate::node_list::{NO_EBPF, list, standard_specs};
use crate::observe::{
    PATIENCE, assert_fast, assert_mentions, report, wait_for_contact, wait_for_problem,
};
use crate::workstation::Workstation;

fn pod_object(name: &str, node: &str, address: &str, cluster: &Cluster) {
    cluster.plane.create(&json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name },
        "spec": { "nodeName": node, "containers": [{ "name": "main", "image": "none" }] },
    }));
    let status = json!({ "podIP": address, "podIPs": [{ "ip": address }] });
    cluster.plane.patch_status(&format!("pod/{name}"), &status);
}

#[test]
fn situation_c_pods_in_calicos_blocks_talk_and_a_workstation_sees_who_owns_which() {
    let cluster = Cluster::borrow();
    let [alder, birch, cedar] = cluster.register([
        NodeSpec::new("alder", "192.0.2.11", "10.2.1.0/24"),
        NodeSpec::new("birch", "192.0.2.12", "10.2.2.0/24"),
        NodeSpec::new("cedar", "198.51.100.13", "10.2.3.0/24"),
    ]);
    let affinity = |cidr, state| {
        object(
            "BlockAffinity",
            json!({ "cidr": cidr, "node": "cedar", "state": state, "deleted": "false" }),
        )
    };
    cluster.plane.create(&list([
        pool("10.2.0.0/16", "ipipMode"),
        block("10.2.56.0/24", "alder"),
        block("10.2.57.0/26", "birch"),
        block("10.2.90.0/26", "birch"),
        affinity("10.2.58.0/26", "confirmed"),
        affinity("10.2.59.0/26", "pending"),
    ]));
    // The first goes to the tunnel. Calico also gives pods a block's first and last address.
    install_ipam(&alder, &["10.2.56.7", "10.2.56.0"]);
    install_ipam(&birch, &["10.2.57.1", "10.2.90.63", "10.2.56.2"]);
    install_ipam(&cedar, &["10.2.58.0", "10.2.58.1"]);
    let _agents = cluster.start_agents([&alder, &birch, &cedar], &[]);
    assert_eq!(report(&alder).subnet_source.as_deref(), Some("calico"));
    let (pa, pb, pc) = (
        alder.add_pod("pa"),
        birch.add_pod("pb"),
        cedar.add_pod("pc"),
    );
    assert_eq!(pb.address.to_string(), "10.2.90.63");
    wait_for_contact(&[&pa, &pb, &pc]);
    assert_fast(&birch, &[&pb], &pa);
    ping(&cedar, pa.address).unwrap();
    let config = birch.json(&format!("cat {IPAM}/last-config"));
    assert_eq!(
        [&config["name"], &config["nodename"]],
        ["k8s-pod-network", "birch"]
    );

    let borrower = birch.add_pod("borrower");
    let lent = json!({ "allocations": [0, null, 1], "attributes": [
        { "secondary": { "node": "alder" } }, { "secondary": { "node": "birch" } },
    ]});
    cluster
        .plane
        .patch("ipamblock/10-2-56-0-24", &json!({ "spec": lent }));
    for (node, pod) in [(&alder, &pa), (&cedar, &pc)] {
        assert_fast(node, &[pod], &borrower);
    }

    pod_object("borrower", "birch", "10.2.56.2", &cluster);
    pod_object("stray", "cedar", "10.2.3.5", &cluster);
    let workstation = Workstation::of(&cluster);
    let rows = workstation.json(&["subnets"]);
    assert_eq!(
        rows[1]["subnets"],
        json!([
            { "subnet": "10.2.56.2/32", "origin": "borrowed from a Calico block" },
            { "subnet": "10.2.57.0/26", "origin": "Calico block" },
            { "subnet": "10.2.90.0/26", "origin": "Calico block" },
        ])
    );
    assert_eq!(rows[1]["pods_outside"], json!([]));
    assert_eq!(
        rows[2]["subnets"],
        json!([{ "subnet": "10.2.58.0/26", "origin": "Calico block" }])
    );
    assert_eq!(
        rows[2]["pods_outside"],
        json!([{ "namespace": "default", "name": "stray", "address": "10.2.3.5" }])
    );
    let table = workstation.overlayctl(&["subnets"]);
    assert_mentions(
        &table,
        &[
            "10.2.56.0/24",
            "podCIDR 10.2.1.0/24 is not used",
            "default/stray",
        ],
    );
    assert_mentions(
        &alder.overlayctl(&["subnets"]),
        &["10.2.56.2/32", "10.2.58.0/26"],
    );
    assert_eq!(workstation.json(&["plan"])["overlaps"], json!([]));

    let refusal = birch
        .try_add_pod(PodSpec::new("one-too-many"))
        .err()
        .unwrap();
    assert_mentions(
        &refusal.to_string(),
        &["calico-ipam", "no more free addresses"],
    );
    let lease = format!(
        "{IPAM}/held/k8s-pod-network.{}",
        borrower.sandbox.container_id
    );
    assert!(birch.exists(&lease));
    borrower.delete().unwrap();
    assert!(!birch.exists(&lease));
}

#[test]
fn a_calico_vxlan_peer_is_reached_and_taken_over_and_one_with_no_tunnel_is_named() {
    // Calico derives it from the name, and annotates nothing.
    const MAC_OF_NODE1: &str = "66:f9:37:c3:7e:94";
    let cluster = Cluster::borrow();
    let [alder, node1, _] = cluster.register([
        NodeSpec::alder(),
        NodeSpec::new("node1", "192.0.2.12", "10.71.2.0/24"),
        NodeSpec::cedar(),
    ]);
    cluster.plane.kubectl(&[
        "annotate",
        "node/node1",
        "projectcalico.org/IPv4Address=192.0.2.12/24",
        "projectcalico.org/IPv4VXLANTunnelAddr=10.2.57.9",
    ]);
    cluster.plane.kubectl(&[
        "annotate",
        "node/cedar",
        "projectcalico.org/IPv4Address=198.51.100.13/24",
    ]);
    cluster.plane.create(&list([
        pool("10.2.0.0/16", "vxlanMode"),
        object("IPPool", json!({ "cidr": "10.3.0.0/16" })),
        block("10.2.56.0/26", "alder"),
        block("10.2.57.0/26", "node1"),
        block("10.3.0.0/26", "cedar"),
    ]));
    let peer = KernelPeer::install(&node1, "vxlan.calico", MAC_OF_NODE1, "10.2.57.10");
    node1.sh("ip address add 10.2.57.9/32 dev vxlan.calico; ip route add blackhole 10.2.57.0/26 proto 80");
    install_ipam(&alder, &["10.2.56.1", "10.2.56.2"]);
    let _agent = cluster.start_agents([&alder], &["--subnet-source=calico"]);
    assert_eq!(
        (report(&alder).vni, report(&alder).port),
        (Some(VNI), Some(PORT))
    );

    // As Felix would, from the annotations alone.
    let [address, tunnel, mac] = poll("alder's annotations", || {
        let annotations = cluster.plane.get("node/alder")["metadata"]["annotations"].take();
        let read = |key| {
            Some(
                annotations[format!("projectcalico.org/{key}")]
                    .as_str()?
                    .to_owned(),
            )
        };
        let all = || {
            Some([
                read("IPv4Address")?,
                read("IPv4VXLANTunnelAddr")?,
                read("VXLANTunnelMACAddr")?,
            ])
        };
        all().with_context(|| annotations.to_string())
    });
    assert_eq!([&address, &tunnel], ["192.0.2.11/24", "10.2.56.1"]);
    peer.route("10.2.56.0/26", &tunnel, &mac, alder.address);
    let pa = alder.add_pod("pa");
    assert_fast(&alder, &[&pa], &peer.pod);
    ping(&alder, peer.pod.address).unwrap();
    ping(&node1, pa.address).unwrap();
    let words = [
        "cedar",
        "unreachable",
        "kubectl patch ippool 10-3-0-0-16",
        "vxlanMode",
    ];
    wait_for_problem(&alder, "CalicoPeerWithoutVXLAN", Some("cedar"), &words);

    install_ipam(&node1, &["10.2.57.11"]);
    let _agent = cluster.start_agents([&node1], &[]);
    let newcomer = node1.add_pod("newcomer");
    assert_eq!(newcomer.address.to_string(), "10.2.57.11");
    wait_for_contact(&[&pa, &peer.pod, &newcomer]);
}

#[test]
fn a_cross_subnet_pool_routes_directly_on_the_link_and_tunnels_across_the_router() {
    let cluster = Cluster::borrow();
    let nodes = cluster.register(standard_specs());
    let mut objects = vec![pool("10.2.0.0/16", "vxlanMode")];
    objects[0]["spec"]["vxlanMode"] = json!("CrossSubnet");
    for (node, number) in nodes.iter().zip(56..) {
        objects.push(block(&format!("10.2.{number}.0/26"), node.name()));
        install_ipam(
            node,
            &[&format!("10.2.{number}.1"), &format!("10.2.{number}.2")],
        );
    }
    cluster.plane.create(&list(objects));
    let _agents = cluster.start_agents(nodes.each_ref(), &[]);
    let [pa, pb, pc] = nodes.each_ref().map(|node| node.add_pod("pod"));
    // Each sends with no tunnel only once the other has published that it takes such packets.
    for node in &nodes[..2] {
        wait_until("a direct peer", PATIENCE, || {
            node.peers()[0]["direct"] == true
        });
    }
    wait_for_contact(&[&pa, &pb, &pc]);
    for (pod, way) in [(&pb, Way::Direct), (&pc, Way::Tunnel)] {
        let [counts] = exchange(&pa, pod, [&nodes[0]]);
        counts.assert_only(way, Datapath::Tc, pod.sandbox.node.name());
    }
}

#[test]
fn blocks_of_departed_nodes_leave_pod_cidrs_in_use_and_a_missing_plugin_is_named() {
    let cluster = Cluster::borrow();
    let [alder] = cluster.register([NodeSpec::alder()]);
    cluster.plane.create(&block("10.2.57.0/26", "departed"));
    let agent = cluster.start_agents([&alder], &[NO_EBPF]);
    assert_eq!(report(&alder).subnet_source.as_deref(), Some("node"));
    drop(agent);

    cluster.plane.create(&block("10.2.56.0/26", "alder"));
    let _agent = cluster.spawn_agent(&alder, &[NO_EBPF]);
    cluster.wait_for_event("NoIPAMPlugin", &["calico-ipam", "--subnet-source node"]);
}

#[test]
fn the_address_of_a_pod_that_went_without_del_goes_back_to_calico() {
    let cluster = Cluster::borrow();
    let nodes = cluster.register([NodeSpec::alder(), NodeSpec::birch()]);
    cluster.plane.create(&list([
        block("10.2.56.0/26", "alder"),
        block("10.2.57.0/26", "birch"),
    ]));
    install_ipam(&nodes[0], &["10.2.56.1", "10.2.56.2", "10.2.56.3"]);
    install_ipam(&nodes[1], &["10.2.57.1", "10.2.57.2", "10.2.57.3"]);
    let [_running, mut stopped] = cluster.start_agents(nodes.each_ref(), &[NO_EBPF]);
    stopped.kill();
    side_by_side([("the agent", 0), ("GC", 1)], |(collector, index)| {
        let node = &nodes[index];
        let holders = || node.list(format!("{IPAM}/held")).unwrap();
        let _staying = node.add_pod("staying");
        let before = holders();
        let crashed = node.add_pod("crashed");
        assert_eq!(holders().len(), before.len() + 1);
        let veth = format!("/sys/class/net/{}", crashed.host_device());
        drop(crashed);
        wait_until("the veth to go", PATIENCE, || !node.exists(&veth));
        if collector == "GC" {
            let mut gc = PluginCall::new(node, Verb::Gc, node.cni_configs().remove(0));
            gc.config["cniVersion"] = json!("1.1.0");
            gc.run().expect("GC");
        }
        let what = format!("{collector} to release that address alone");
        wait_until(&what, PATIENCE, || holders() == before);
    });
}
