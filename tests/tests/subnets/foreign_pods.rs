//! Pods that an earlier network started and leased through host-local, under any network's name.

use overlay_tests::checks::live::side_by_side;
use overlay_tests::checks::{Way, exchange};
use overlay_tests::{
    Agent, Datapath, Fabric, Family, Flannel, Node, NodeSpec, Pod, PodSpec, Stack, wait_until,
};
use serde_json::{Value, json};

use crate::node_list::{NO_EBPF, start_on_file};
use crate::observe::{PATIENCE, assert_mentions, wait_for_contact};

const NETWORKS: &str = "/var/lib/cni/networks";
const CANAL: &str = "k8s-pod-network";

fn install(node: &Node, network: &str, mut plugin: Value) {
    match plugin["type"].as_str().unwrap() {
        "calico" => {
            node.write("/opt/cni/bin/calico", include_str!("canal.sh"));
            node.sh("chmod +x /opt/cni/bin/calico");
        }
        real => node.install_cni_plugin(real),
    }
    node.install_cni_plugin("host-local");
    let ranges = (node.spec.pod_cidrs.iter()).map(|subnet| json!([{ "subnet": subnet }]));
    let routes =
        (node.spec.pod_families()).map(|family| json!({ "dst": family.pick("0.0.0.0/0", "::/0") }));
    plugin["mtu"] = json!(1430);
    plugin["ipam"] = json!({
        "type": "host-local", "ranges": Vec::from_iter(ranges), "routes": Vec::from_iter(routes),
    });
    let list = json!({ "name": network, "cniVersion": "0.3.1", "plugins": [plugin] });
    node.write("/etc/cni/net.d/10-earlier.conflist", &list.to_string());
}

/// A node with room for five pods.
fn small_node(fabric: &Fabric) -> Node {
    fabric.add_node(&NodeSpec::new("alder", "192.0.2.11", "10.71.1.0/29"))
}

fn start_alone(node: &Node) -> Agent {
    start_on_file(node, &[node.spec.to_json()], &[NO_EBPF])
}

fn is_leased(network: &str, pod: &Pod) -> bool {
    (pod.sandbox.node).exists(format!("{NETWORKS}/{network}/{}", pod.address))
}

/// Ends it with no DEL, as a power cut does.
fn crash(pod: Pod) {
    let node = pod.sandbox.node.clone();
    let veth = format!("/sys/class/net/{}", pod.host_device());
    drop(pod);
    wait_until("the veth to go", PATIENCE, || !node.exists(&veth));
}

#[track_caller]
fn assert_full(node: &Node) {
    let refusal = node.try_add_pod(PodSpec::new("extra")).err();
    assert_mentions(&refusal.expect("a refusal").to_string(), &["are in use"]);
}

#[test]
fn m9_canals_pods_keep_their_addresses_and_talk_to_new_pods_on_both_datapaths() {
    let fabric = Fabric::new();
    let nodes = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    let flannels = Flannel::install_mesh(&nodes.each_ref());
    let objects = Vec::from_iter(flannels.iter().map(Flannel::node_json));
    let old = nodes.each_ref().map(|node| {
        node.sh("rm /etc/cni/net.d/10-flannel.conflist /opt/cni/bin/host-local");
        install(node, CANAL, json!({ "type": "calico" }));
        node.add_pod("old")
    });
    wait_for_contact(&[&old[0], &old[1]]);
    let [alder, birch] = &nodes;
    let mut agent = start_on_file(alder, &objects, &["--datapath=tc"]);
    let _agent = start_on_file(birch, &objects, &[NO_EBPF]);
    let new = nodes.each_ref().map(|node| node.add_pod("new"));
    assert_eq!(
        new.each_ref().map(|pod| pod.address.to_string()),
        ["10.71.1.3", "10.71.2.3"]
    );
    wait_for_contact(&[&old[0], &new[0], &old[1], &new[1]]);
    wait_for_contact(&[&new[1], &old[1], &new[0], &old[0]]);
    let [fast, slow] = exchange(&new[0], &old[1], [alder, birch]);
    fast.assert_only(Way::Tunnel, Datapath::Tc, "a new pod");
    slow.assert_only(Way::Tunnel, Datapath::Kernel, "Canal's pod");

    let listed: Vec<Value> = alder.overlayctl_json("pods");
    let columns = |pod: &Value| ["device", "path"].map(|key| pod[key].as_str().unwrap().to_owned());
    assert_eq!(
        Vec::from_iter(listed.iter().map(columns)),
        [
            [old[0].host_device(), "kernel".into()],
            [new[0].host_device(), "fast".into()]
        ]
    );

    old[1].delete().unwrap();
    assert!(!is_leased(CANAL, &old[1]) && is_leased(CANAL, &new[1]));
    assert!(!birch.sh("ip route; ip link").contains("cali"));
    new[1].delete().unwrap();
    assert!(!is_leased(CANAL, &new[1]));

    // Back on Canal, host-local's turn has come to the address that overlay gave out.
    agent.process.terminate();
    alder.overlayctl(&["uninstall"]);
    let latest = alder.add_pod("latest");
    assert_eq!(latest.address.to_string(), "10.71.1.4");
    wait_for_contact(&[&old[0], &new[0], &latest]);
}

#[test]
fn m9_only_running_pods_hold_addresses_whatever_network_leased_them() {
    let bridge = json!({ "type": "bridge", "bridge": "cni0", "isGateway": true });
    let cases = [
        (CANAL, json!({ "type": "calico" })),
        ("kindnet", json!({ "type": "ptp" })),
        ("containerd-net", bridge),
    ];
    side_by_side(cases, |(network, plugin)| {
        let fabric = Fabric::new();
        let node = small_node(&fabric);
        let is_routed = plugin["type"] != "bridge";
        install(&node, network, plugin);
        let [running, deleted, gone, late] = ["a", "b", "c", "d"].map(|name| node.add_pod(name));
        let freed = [gone.address, late.address];
        node.sh(&format!("ip link delete {}", late.host_device()));
        crash(gone);
        // Those of the last boot, and one that was written before the clock was set.
        node.sh(&format!("touch -d 2001-01-01 {NETWORKS}/{network}/10.*"));
        node.forget_neighbours("all");
        if is_routed {
            node.sh(&format!("rm {NETWORKS}/{network}/{}", running.address));
        }
        let _agent = start_alone(&node);

        let new = ["e", "f", "g"].map(|name| node.add_pod(name));
        assert_full(&node);
        let given = new.each_ref().map(|pod| pod.address);
        assert!(freed.iter().all(|address| given.contains(address)));
        late.delete().unwrap();
        assert!(new.iter().all(|pod| is_leased(network, pod)));

        deleted.delete().unwrap();
        assert!(!is_leased(network, &deleted));
        let heir = node.add_pod("heir");
        assert_eq!(heir.address, deleted.address);
        wait_for_contact(&[&running, &heir, &new[0]]);
    });
}

#[test]
fn m9_a_routed_pods_ipv6_address_is_not_given_out() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder().with_stack(Stack::IPV6));
    install(&node, "kindnet", json!({ "type": "ptp" }));
    let old = node.add_pod("old");
    let _agent = start_alone(&node);
    let new = node.add_pod("new");
    assert_eq!(new.family(), Family::V6);
    assert_ne!(new.address, old.address);
    wait_for_contact(&[&old, &new]);
}

#[test]
fn m9_del_leaves_the_lease_of_a_pods_second_interface() {
    let fabric = Fabric::new();
    let node = small_node(&fabric);
    let _agent = start_alone(&node);
    let storage = format!("{NETWORKS}/storage");
    node.write(format!("{storage}/last_reserved_ip.0"), "203.0.113.2");
    node.write(format!("{NETWORKS}/stray-file"), "");
    let pod = node.add_pod("pod");
    let lease = format!("{}\r\nnet1", pod.sandbox.container_id);
    node.write(format!("{storage}/203.0.113.2"), &lease);
    let untouched = ["203.0.113.2", "last_reserved_ip.0"];
    assert_eq!(node.list(&storage).unwrap(), untouched);
    pod.delete().unwrap();
    assert_eq!(node.list(&storage).unwrap(), untouched);
}
