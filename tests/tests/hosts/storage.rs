//! A full disk, torn state files and full maps: a clear error, and never a duplicate address.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::ensure;
use aya::maps::{HashMap, Map, MapData};
use overlay_common::abi::TABLES_VERSION;
use overlay_common::address::Ipv4;
use overlay_common::tables;
use overlay_tests::Datapath::Tc;
use overlay_tests::{Member, Network, Node, NodeSpec, Pod, PodSpec, wait_for, wait_until};

use crate::checks::{PATIENCE, assert_carries, list_nodes, status_json, timed, wait_for_exchange};

fn refusal(node: &Node) -> String {
    let outcome = node.try_add_pod(PodSpec::new("refused"));
    outcome.err().expect("ADD is refused").to_string()
}

/// Adds pods, which must work and have addresses that no running pod has.
fn assert_takes_new_pods(alder: &Member, birch: &Member) {
    let pods: Vec<Pod> = (0..3).map(|_| alder.node.add_pod("new")).collect();
    let addresses: BTreeSet<_> = pods
        .iter()
        .chain([&alder.pod])
        .map(|pod| pod.address)
        .collect();
    assert_eq!(addresses.len(), 4, "{addresses:?}");
    for pod in &pods {
        wait_for_exchange(pod, &birch.pod, 64);
        pod.delete().unwrap();
    }
    assert_eq!(status_json(&alder.node)["pods"], 1);
}

#[test]
fn a_full_disk_refuses_new_pods_and_stops_nothing_else() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    let leaving = alder.node.add_pod("leaving");
    // The node's `/var/lib` is a tmpfs of its own.
    alder.node.sh("mount -o remount,size=1m /var/lib");
    let fill = |node: &Node| node.sh("! head -c 2000000 /dev/zero >>/var/lib/filler");
    fill(&alder.node);
    let error = refusal(&alder.node);
    assert!(
        error.contains("/var/lib/overlay") && error.contains("free some space"),
        "{error}"
    );
    leaving.delete().expect("DEL needs no space");
    fill(&alder.node);

    let cluster = [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()];
    list_nodes(std::slice::from_ref(alder), &cluster);
    timed("a new peer on a full disk", || {
        ensure!(
            alder.node.sh("ip route").contains("10.71.3.0/24"),
            "no route"
        );
        Ok(())
    });
    alder
        .agent
        .process
        .wait_for_log("free some space", PATIENCE);
    alder.agent.kill();
    alder
        .node
        .sh("ip link del flannel.1; rm -r /sys/fs/bpf/overlay");
    alder.agent.restart();
    assert_carries(alder, birch, Tc);

    alder.node.sh("rm /var/lib/filler");
    assert_takes_new_pods(alder, birch);
    wait_until("a current status", PATIENCE, || {
        alder.node.peers().len() == 2
    });
}

#[test]
fn torn_state_files_are_named_and_then_replaced() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    for tear in ["truncate -s 0", "truncate -s 9", "shred --exact -n 1"] {
        alder.agent.kill();
        alder.node.sh(&format!(
            "find /var/lib/overlay -type f -exec {tear} {{}} +"
        ));
        let error = refusal(&alder.node);
        assert!(
            error.contains("pod-setup.json is damaged"),
            "{tear}: {error}"
        );
        let error = format!("{:#}", alder.node.try_overlayctl(&["status"]).unwrap_err());
        assert!(error.contains("status.json is damaged"), "{tear}: {error}");
        wait_for_exchange(&alder.pod, &birch.pod, 64);

        alder.agent.restart();
        let lease = alder
            .node
            .read(format!("/var/lib/overlay/leases/{}", alder.pod.address));
        assert!(
            lease
                .unwrap()
                .contains(&alder.pod.sandbox.container_id[..32])
        );
        assert_takes_new_pods(alder, birch);
    }
}

/// Fills a pinned hash map with copies of one of its rows, under unused addresses.
fn fill_map<V: aya::Pod>(node: &Node, name: &str) {
    node.run(|| {
        let pin = format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}/{name}");
        let map = Map::HashMap(MapData::from_pin(pin).unwrap());
        let mut map = HashMap::<_, Ipv4, V>::try_from(map).unwrap();
        let (_, row) = map.iter().next().expect("a row").unwrap();
        let first = Ipv4Addr::new(198, 18, 0, 0).to_bits();
        let mut keys = (first..first + (1 << 17)).map(|bits| Ipv4::from(Ipv4Addr::from(bits)));
        assert!(
            keys.any(|key| map.insert(key, row, 0).is_err()),
            "{name} has no limit"
        );
    });
}

#[test]
fn a_full_map_of_pods_refuses_add_until_the_agent_clears_it() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    alder.agent.kill();
    fill_map::<tables::Pod>(&alder.node, "pods_v4");
    let error = refusal(&alder.node);
    assert!(error.contains("at most 4096"), "{error}");
    assert_eq!(status_json(&alder.node)["pods"], 1);
    assert_carries(alder, birch, Tc);
    alder.agent.restart();
    assert_takes_new_pods(alder, birch);
}

#[test]
fn a_full_map_of_nodes_is_reported_and_its_stale_rows_make_room() {
    let mut network = Network::start([Tc, Tc]);
    fill_map::<u8>(&network.members[0].node, "nodes_v4");
    list_nodes(
        &network.members,
        &[NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()],
    );
    let [alder, birch] = &mut network.members;
    alder
        .agent
        .process
        .wait_for_log("holds at most 65536", PATIENCE);
    assert_carries(alder, birch, Tc);
    wait_for("the new peer", PATIENCE, || {
        let is_routed = alder.node.sh("ip route").contains("10.71.3.0/24");
        (is_routed && alder.agent.is_ready())
            .then_some(())
            .ok_or_else(|| alder.node.overlayctl(&["status"]))
    });
}
