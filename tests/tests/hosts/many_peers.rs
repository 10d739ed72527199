//! Peer routes get metrics of their own in a large cluster, and lose them in a small one. There a
//! Node's change is also applied by itself.

use std::collections::BTreeSet;

use anyhow::ensure;
use overlay_common::address::{Address, Ipv4};
use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{Connection, EchoServer, Network, NodeSpec, Protocol, VXLAN_DEVICE, wait_for};
use serde_json::{Value, json};

use crate::checks::{PATIENCE, assert_carries, list_nodes, pair, repairs};

const TABLES: &str = "/sys/fs/bpf/overlay/tables-v1";
const PEERS_WITH_ONE_METRIC: usize = 500;

fn made_up(number: usize) -> NodeSpec {
    NodeSpec::new(
        &format!("made-up-{number}"),
        &format!("198.18.{}.{}", number / 250, 1 + number % 250),
        &format!("10.71.{}.{}/28", 128 + number / 16, 16 * (number % 16)),
    )
}

#[test]
fn each_subnet_keeps_one_route_as_the_peers_pass_500_either_way() {
    // The kernel path is the one that needs the routes.
    let network = Network::start([Kernel; 2]);
    network.fabric.sh("ip route add local 198.18.0.0/22 dev lo");
    let [alder, birch] = &network.members;
    let server = EchoServer::start(&birch.pod, 0);
    let connection = Connection::open(Protocol::Udp, &alder.pod, server.address).unwrap();
    for extra in [0, 1, 0] {
        let peers = PEERS_WITH_ONE_METRIC + extra;
        let cluster = Vec::from_iter(pair().into_iter().chain((1..peers).map(made_up)));
        list_nodes(&network.members[..1], &cluster);
        let subnets = BTreeSet::from_iter(
            cluster[1..]
                .iter()
                .map(|peer| peer.pod_cidrs[0].to_string()),
        );
        wait_for(&format!("the routes to {peers} peers"), PATIENCE, || {
            connection.echo(64).expect("no datagram is lost meanwhile");
            let listing = alder
                .node
                .json(&format!("ip -4 -j route show dev {VXLAN_DEVICE}"));
            let routes = listing.as_array().expect("a list of routes");
            ensure!(routes.len() == peers, "there are {}", routes.len());
            let routed =
                BTreeSet::from_iter(routes.iter().filter_map(|route| route["dst"].as_str()));
            ensure!(routed.iter().eq(&subnets), "they lead to {routed:?}");
            let metrics =
                BTreeSet::from_iter(routes.iter().filter_map(|route| route["metric"].as_u64()));
            ensure!(
                metrics.len() == extra * peers,
                "they have {} metrics",
                metrics.len()
            );
            Ok(())
        });
        connection.echo(64).unwrap();
    }
}

#[test]
fn among_many_peers_one_joins_moves_and_leaves_with_no_drift() {
    let network = Network::start([Tc; 2]);
    network.fabric.sh("ip route add local 198.18.0.0/22 dev lo");
    let [alder, birch] = &network.members;
    let [own, real] = pair();
    let crowd = (1..=PEERS_WITH_ONE_METRIC + 10).map(|number| NodeSpec {
        pod_cidrs: vec![
            format!("10.{}.{}.0/24", 72 + number / 256, number % 256)
                .parse()
                .unwrap(),
        ],
        ..made_up(number)
    });
    let crowd = Vec::from_iter(crowd.chain([own]));
    let elsewhere = NodeSpec {
        address: "198.18.3.1".parse().unwrap(),
        ..real.clone()
    };
    for listed in [None, Some(&elsewhere), Some(&real), None] {
        list_nodes(
            &network.members[..1],
            &[&crowd[..], &Vec::from_iter(listed.cloned())].concat(),
        );
        let endpoint = listed.map(|spec| spec.address.to_string());
        wait_for("the peer's new state", PATIENCE, || {
            let peers = alder.node.peers();
            ensure!(
                peers.len() == crowd.len() - 1 + listed.iter().len(),
                "there are {}",
                peers.len()
            );
            let row = peers.iter().find(|peer| peer["name"] == real.name);
            ensure!(
                row.and_then(|row| row["endpoint"].as_str()) == endpoint.as_deref(),
                "it is {row:?}"
            );
            Ok(())
        });
        let holds_address = |command| alder.node.sh(command).contains(&real.address.to_string());
        let is_real = listed.is_some_and(|spec| spec.address == real.address);
        assert_eq!(
            ["bridge fdb show", "nft list table inet overlay"].map(holds_address),
            [is_real; 2]
        );
        // 10.71.2.0/24 has the slot 0x0702.
        let index = alder.node.sh(&format!(
            "bpftool -j map lookup pinned {TABLES}/peer_blocks key 2 7 0 0"
        ));
        let slot = &index.parse::<Value>().expect("JSON")["formatted"]["value"];
        let octets = listed.map_or(json!([0, 0, 0, 0]), |spec| {
            json!(Ipv4::from_ip(spec.address).unwrap().octets)
        });
        assert_eq!(slot["owner"]["endpoint"]["octets"], octets);
        if is_real {
            assert_carries(alder, birch, Tc);
        }
    }
    // A whole pass must find only the damage that starts it.
    alder.node.sh("ip route del 10.72.1.0/24");
    wait_for("the repair", PATIENCE, || {
        repairs(&alder.agent).pop().ok_or("none")
    });
    let repairs = repairs(&alder.agent);
    assert!(
        matches!(&repairs[..], [only] if only.contains("another program changed routes and neighbours (1);")),
        "{repairs:?}"
    );
}

#[test]
fn among_many_peers_the_index_answers_before_the_trie() {
    let mut network = Network::start([Tc; 2]);
    network.fabric.sh("ip route add local 198.18.0.0/22 dev lo");
    let crowd = (1..20).map(|number| NodeSpec {
        pod_cidrs: vec![format!("10.72.{number}.0/24").parse().unwrap()],
        ..made_up(number)
    });
    list_nodes(&network.members[..1], &Vec::from_iter(crowd.chain(pair())));
    let [alder, birch] = &mut network.members;
    wait_for("the crowd", PATIENCE, || {
        (alder.node.peers().len() == 20)
            .then_some(())
            .ok_or("not yet")
    });
    alder.agent.kill();
    alder.node.sh(&format!(
        "bpftool map delete pinned {TABLES}/peers_v4 key 24 0 0 0 10 71 2 0"
    ));
    let counts = || ["encap", "decap"].map(|name| alder.node.status().packets(name));
    let before = counts();
    let server = EchoServer::start(&birch.pod, 0);
    let connection = Connection::open(Protocol::Udp, &alder.pod, server.address).unwrap();
    connection.echo(64).unwrap();
    assert!(counts().iter().zip(before).all(|(now, then)| *now > then));
}
