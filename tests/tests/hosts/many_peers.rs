//! Peer routes get metrics of their own in a large cluster, and lose them in a small one.

use std::collections::BTreeSet;

use anyhow::ensure;
use overlay_tests::Datapath::Kernel;
use overlay_tests::{Connection, EchoServer, Network, NodeSpec, Protocol, VXLAN_DEVICE, wait_for};

use crate::checks::{PATIENCE, list_nodes, pair};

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
