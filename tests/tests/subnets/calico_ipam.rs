//! What calico-ipam asks of its caller.

use overlay_tests::{Node, NodeSpec, PodSpec, ping};

use crate::calico::{IPAM, block, install_ipam};
use crate::cluster::{Cluster, poll_until};
use crate::node_list::NO_EBPF;
use crate::observe::{assert_mentions, wait_for_problem};

const MANIFEST: &str = include_str!("../../../deploy/overlay.yaml");

/// A node with a whole block to give out, and no tunnel address yet.
fn new_node(cluster: &Cluster) -> Node {
    let [node] = cluster.register([NodeSpec::alder()]);
    cluster.plane.create(&block("10.2.56.0/24", "alder"));
    let free = Vec::from_iter((1..255).map(|host| format!("10.2.56.{host}")));
    install_ipam(&node, &Vec::from_iter(free.iter().map(String::as_str)));
    node
}

fn held(node: &Node) -> Vec<String> {
    let all = node.sh(&format!("find {IPAM}/held -type f -exec cat {{}} +"));
    all.lines().map(str::to_owned).collect()
}

#[test]
fn m3_a_node_holds_one_tunnel_address_however_its_earlier_tries_ended() {
    let cluster = Cluster::borrow();
    let node = new_node(&cluster);
    node.write(format!("{IPAM}/lose-answers"), "");
    let mut agent = cluster.spawn_agent(&node, &[NO_EBPF]);
    wait_for_problem(&node, "ApplyFailed", None, &["deadline exceeded"]);
    poll_until("the failed ADD to be undone", || held(&node).is_empty());

    // As if it were killed after ADD, twice, before it could save the address.
    agent.kill();
    let handle = format!("{IPAM}/held/k8s-pod-network.overlay-tunnel-alder");
    node.write(handle, "10.2.56.0\n10.2.56.255\n");
    node.sh(&format!("rm {IPAM}/lose-answers"));
    agent.restart();
    let tunnel = node.json("ip -j -4 address show dev vxlan.calico");
    let tunnel = [tunnel[0]["addr_info"][0]["local"].as_str().unwrap()];
    assert_eq!(held(&node), tunnel);
    agent.restart();
    assert_eq!(held(&node), tunnel);

    node.write(format!("{IPAM}/lose-answers"), "");
    assert!(node.try_add_pod(PodSpec::new("unlucky")).is_err());
    assert_eq!(held(&node), tunnel);
    node.sh(&format!("rm {IPAM}/lose-answers"));
    ping(&node, node.add_pod("pod").address).unwrap();

    // Calico has lost track of a pod that it started.
    node.sh("ip link add cali0 up type veth; ip route add 10.2.56.0 dev cali0");
    node.write(format!("{IPAM}/free"), "10.2.56.0\n");
    let refusal = node.try_add_pod(PodSpec::new("twin")).err().unwrap();
    assert_mentions(&refusal.to_string(), &["10.2.56.0", "a running pod"]);
}

/// The root file system is read-only, and ADD fails unless it can write its marker there.
#[test]
fn m3_the_agents_container_has_room_for_calico_ipams_files() {
    assert_mentions(MANIFEST, &["mountPath: /var/run/calico\n"]);
}
