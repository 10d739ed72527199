//! Every kind of traffic that a cluster expects of its pod network.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use overlay_tests::{
    Connection, EchoServer, Family, Host, Node, Protocol, VXLAN_DEVICE, assert_mesh,
    assert_reaches, seen_as, transfer, wait_for,
};
use serde_json::json;

use crate::cluster::{Cluster, ECHO_PORT, HOST_PORT, RealPod, TIMEOUT, Workload};

/// `client` and `neighbour` are on alder, and `server`, which has a hostPort, on birch.
pub struct Pods {
    pub client: RealPod,
    pub neighbour: RealPod,
    pub server: RealPod,
}

impl Pods {
    pub fn start(cluster: &Cluster) -> Self {
        let [alder, birch] = &cluster.nodes;
        let [client, neighbour, server] = cluster.run_pods([
            Workload::new("client", alder),
            Workload::new("neighbour", alder),
            Workload::new("server", birch).host_port(),
        ]);
        Self {
            client,
            neighbour,
            server,
        }
    }

    /// Returns the ClusterIP addresses of `server` and `neighbour`.
    pub fn assert_all_traffic(&self, cluster: &Cluster) -> [SocketAddr; 2] {
        let Self {
            client,
            neighbour,
            server,
        } = self;
        let [alder, birch] = &cluster.nodes;
        let visitor = &cluster.visitor;
        let across = Exposed::new(cluster, server, "Cluster");
        let beside = Exposed::new(cluster, neighbour, "Cluster");
        let local = Exposed::new(cluster, server, "Local");

        assert_mesh(&[client, neighbour, server]);
        assert_fast_path(alder, client, server);
        assert_eq!(client.fetch_name(cluster, server), "server");
        for (node, pod) in [(alder, client), (alder, server), (birch, client)] {
            assert_echoes(node, pod.at(ECHO_PORT));
        }
        assert_reaches(client, alder);
        let outside = EchoServer::start(visitor, 0);
        assert_eq!(assert_echoes(client, outside.address), alder.address);

        assert_eq!(
            assert_echoes(client, across.cluster_address),
            client.address
        );
        assert_eq!(
            assert_echoes(client, beside.cluster_address),
            client.address
        );
        assert_echoes(server, across.cluster_address);
        assert_echoes(alder, across.cluster_address);
        for node in [alder, birch] {
            assert_ne!(
                assert_echoes(visitor, node.at(across.node_port)),
                visitor.address
            );
        }
        assert_eq!(
            assert_echoes(visitor, birch.at(local.node_port)),
            visitor.address
        );
        assert!(
            !connects(visitor, alder.at(local.node_port)),
            "alder has no local backend"
        );

        assert_eq!(assert_echoes(visitor, birch.at(HOST_PORT)), visitor.address);
        assert_echoes(client, birch.at(HOST_PORT));
        [across.cluster_address, beside.cluster_address]
    }

    /// The `families` suite has the rest; this shows that the container's rights and image suffice.
    pub fn assert_ipv6_traffic(&self, cluster: &Cluster) {
        let [client, neighbour, server] =
            [&self.client, &self.neighbour, &self.server].map(|pod| &pod.by_address[1]);
        assert!(client.address.is_ipv6());
        assert_mesh(&[client, neighbour, server]);
        let alder = cluster.nodes[0].using(Family::V6);
        let echo = EchoServer::start(server, 0);
        assert_echoes(&alder, echo.address);
        let outside = EchoServer::start(&cluster.outside_over_ipv6(), 0);
        assert_eq!(assert_echoes(client, outside.address), alder.address);
    }
}

/// A NodePort Service in front of one pod's echo server.
struct Exposed {
    cluster_address: SocketAddr,
    node_port: u16,
}

impl Exposed {
    /// Returns once every kube-proxy has rules for it.
    fn new(cluster: &Cluster, pod: &RealPod, traffic_policy: &str) -> Self {
        let name = format!("{}-{}", pod.name(), traffic_policy.to_lowercase());
        let ports = Protocol::BOTH.map(|protocol| {
            json!({ "name": protocol.name().to_lowercase(), "protocol": protocol.name(), "port": ECHO_PORT })
        });
        let mut stored = cluster.plane.create(&json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": name },
            "spec": {
                "type": "NodePort",
                "externalTrafficPolicy": traffic_policy,
                "selector": { "name": pod.name() },
                "ports": ports,
            },
        }));
        let spec = &mut stored["spec"];
        let address = serde_json::from_value(spec["clusterIP"].take()).expect("a ClusterIP");
        let cluster_address = SocketAddr::new(address, ECHO_PORT);
        for node in &cluster.nodes {
            wait_for(&format!("{name} from {}", node.name()), TIMEOUT, || {
                Connection::open_with(Protocol::Tcp, node, 0, cluster_address, GIVE_UP)
            });
        }
        let node_port = serde_json::from_value(spec["ports"][0]["nodePort"].take());
        Self {
            cluster_address,
            node_port: node_port.expect("a node port"),
        }
    }
}

const GIVE_UP: Duration = Duration::from_millis(500);

pub fn connects(from: &Host, to: SocketAddr) -> bool {
    Connection::open_with(Protocol::Tcp, from, 0, to, GIVE_UP).is_ok()
}

/// UDP and a TCP transfer pass. Returns the address that the server saw.
#[track_caller]
fn assert_echoes(from: &Host, to: SocketAddr) -> IpAddr {
    let seen = transfer(from, to, 1_000_000).and_then(|()| seen_as(Protocol::Udp, from, to));
    match seen {
        Ok(address) => address,
        Err(error) => panic!("{} gets no echo from {to}: {error}", from.name()),
    }
}

/// eBPF carries an exchange between `from`, a pod on `node`, and `to`, a pod elsewhere.
#[track_caller]
pub fn assert_fast_path(node: &Node, from: &Host, to: &Host) {
    let tunnelled = packets_through_tunnel_device(node, from, to);
    assert!(
        tunnelled < ROUND_TRIPS,
        "{tunnelled} packets took the kernel path"
    );
}

#[track_caller]
pub fn assert_kernel_path(node: &Node, from: &Host, to: &Host) {
    let tunnelled = packets_through_tunnel_device(node, from, to);
    assert!(
        tunnelled >= 2 * ROUND_TRIPS,
        "only {tunnelled} packets took the kernel path"
    );
}

const ROUND_TRIPS: u64 = 50;

fn packets_through_tunnel_device(node: &Node, from: &Host, to: &Host) -> u64 {
    let server = EchoServer::start(to, 0);
    let before = node.device_counters(VXLAN_DEVICE);
    let connection = Connection::open(Protocol::Tcp, from, server.address).expect("pods connect");
    for _ in 0..ROUND_TRIPS {
        connection.echo(100).expect("the echo comes back");
    }
    (node.device_counters(VXLAN_DEVICE) - before).packets()
}
