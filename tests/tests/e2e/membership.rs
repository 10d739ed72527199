//! Nodes join, change and leave, and traffic between the others loses nothing.

use std::time::Instant;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::{Cluster, PATIENCE, Streams, wait_for_peer, wait_for_ping};
use overlay_tests::{Datapath, Member, NIC, NodeSpec, Vtep, assert_talk, ping, wait_until};
use serde_json::{Value, json};

const NEW_ADDRESS: &str = "192.0.2.22";
const NEW_VTEP_MAC: &str = "02:00:5e:00:00:42";

fn converge(step: &str, changed: &Member, others: [&Member; 2]) {
    let start = Instant::now();
    for other in others {
        wait_for_ping(other, changed);
    }
    println!("{step}: reachable after {:?}", start.elapsed());
    for other in others {
        assert_talk(&other.pod, &changed.pod);
    }
}

fn birch_joins_changes_and_leaves([first, changing, last]: [Datapath; 3]) {
    let cluster = Cluster::borrow();
    let alder = cluster.join(&NodeSpec::alder(), first);
    let cedar = cluster.join(&NodeSpec::cedar(), last);
    let others = [&alder, &cedar];
    wait_for_ping(&alder, &cedar);
    let streams = Streams::between(&[(&alder.pod, &cedar.pod)]);

    let birch = cluster.join(&NodeSpec::birch(), changing);
    converge("joining", &birch, others);

    birch.node.sh(&format!(
        "ip address flush dev {NIC}
         ip address add {NEW_ADDRESS}/24 dev {NIC}
         ip route replace default via {}",
        cluster.fabric.address
    ));
    let address = NEW_ADDRESS.parse().unwrap();
    cluster.plane.set_node_address("birch", address);
    for other in others {
        wait_for_peer(&other.node, "birch", "endpoint", NEW_ADDRESS);
    }
    converge("a new address", &birch, others);

    let data = format!(r#"{{"VNI":1,"VtepMAC":"{NEW_VTEP_MAC}"}}"#);
    let annotations = json!({ "flannel.alpha.coreos.com/backend-data": data });
    let patch = json!({ "metadata": { "annotations": annotations } });
    cluster.plane.patch("node/birch", &patch);
    for other in others {
        wait_for_peer(&other.node, "birch", "vtep_mac", NEW_VTEP_MAC);
    }
    wait_until("birch to take the MAC", PATIENCE, || {
        Vtep::of(&birch.node).mac == NEW_VTEP_MAC
    });
    converge("a new tunnel MAC", &birch, others);

    birch.node.set_net_sysctl("ipv4/conf/all/arp_notify", "1");
    let new_nic_mac = format!("ip link set {NIC} address 02:00:5e:00:00:43");
    birch.node.sh(&new_nic_mac);
    converge("a new NIC MAC", &birch, others);

    cluster.plane.delete("node/birch");
    for other in others {
        wait_for_peer(&other.node, "birch", "name", Value::Null);
        let tables = other
            .node
            .sh("ip route; ip neighbour show nud permanent; bridge fdb");
        for trace in ["10.71.2.", "192.0.2.12", NEW_ADDRESS, NEW_VTEP_MAC] {
            assert!(!tables.contains(trace), "{trace} is left in {tables}");
        }
        assert!(ping(&other.pod, birch.pod.address).is_err());
    }
    streams.assert_lossless();
}

#[test]
fn a_tc_node_joins_changes_and_leaves_without_disturbing_the_others() {
    birch_joins_changes_and_leaves([Tc, Tc, Kernel]);
}

#[test]
fn a_kernel_node_joins_changes_and_leaves_without_disturbing_the_others() {
    birch_joins_changes_and_leaves([Xdp, Kernel, Tc]);
}
