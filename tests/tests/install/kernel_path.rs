//! The fast path stands aside for whatever needs the host stack.

use std::io::{Read, Write};
use std::thread;
use std::time::Instant;

use anyhow::{Context, ensure};
use overlay_tests::{
    Connection, Datapath, EchoServer, Host, Node, NodeSpec, PodSpec, Protocol, checks, ping,
    wait_for, wait_until,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{Cluster, ECHO_PORT, TIMEOUT, Workload};
use crate::traffic::{Pods, assert_fast_path, assert_kernel_path, connects};

const OPT_OUT: &str = "overlay.internal/datapath";

#[derive(Debug, Deserialize)]
struct PodRow {
    name: String,
    path: String,
    reason: Option<String>,
}

/// Waits until `overlayctl pods` shows the pod on this path, for a reason that holds `word`.
#[track_caller]
fn wait_for_path(node: &Node, pod: &Host, path: &str, word: &str) {
    wait_for(
        &format!("{} on the {path} path", pod.name()),
        TIMEOUT,
        || {
            let rows: Vec<PodRow> = node.overlayctl_json("pods");
            let row = rows
                .into_iter()
                .find(|row| row.name == pod.name())
                .context("not listed")?;
            let reason = row.reason.as_deref().unwrap_or_default().to_lowercase();
            ensure!(row.path == path && reason.contains(word), "{row:?}");
            Ok(())
        },
    );
}

fn network_policy(namespace: &str) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": { "name": "guard", "namespace": namespace },
        "spec": { "podSelector": {} },
    })
}

/// Does what a policy enforcer would.
fn deny(node: &Node, rule: &str) {
    node.sh(&format!(
        "nft 'add table ip enforcer
              add chain ip enforcer forward {{ type filter hook forward priority -10; }}
              add rule ip enforcer forward {rule} counter drop'"
    ));
}

fn denied_packets(node: &Node) -> u64 {
    let listing = node.json("nft --json list table ip enforcer");
    let objects = listing["nftables"].as_array().into_iter().flatten();
    (objects
        .filter_map(|object| object["rule"]["expr"].as_array())
        .flatten())
    .filter_map(|expression| expression["counter"]["packets"].as_u64())
    .sum()
}

pub fn assert_annotations_opt_out(cluster: &Cluster, pods: &Pods) {
    let Pods {
        client,
        neighbour,
        server,
    } = pods;
    let alder = &cluster.nodes[0];
    let annotate = |object, change: &str| {
        cluster
            .plane
            .kubectl(&["annotate", object, &format!("{OPT_OUT}{change}")]);
    };

    annotate("pod/client", "=kernel");
    wait_for_path(alder, client, "kernel", "annotat");
    assert_kernel_path(alder, client, server);
    assert_fast_path(alder, neighbour, server);
    annotate("pod/client", "-");

    annotate("node/alder", "=kernel");
    wait_for_path(alder, neighbour, "kernel", "node");
    assert_kernel_path(alder, neighbour, server);
    annotate("node/alder", "-");

    for pod in [client, neighbour] {
        wait_for_path(alder, pod, "fast", "");
        assert_fast_path(alder, pod, server);
    }
}

pub fn assert_bandwidth_is_limited(cluster: &Cluster, pods: &Pods) {
    let birch = &cluster.nodes[1];
    let [limited] = cluster.run_pods([Workload::new("limited", birch)
        .annotation("kubernetes.io/ingress-bandwidth", "40M")
        .annotation("kubernetes.io/egress-bandwidth", "40M")]);
    wait_for_path(birch, &limited, "kernel", "bandwidth");
    let connection = Connection::open(Protocol::Tcp, &pods.client, limited.at(ECHO_PORT));
    let connection = connection.expect("a limited pod still answers");
    let shapers = || {
        let qdiscs: Vec<Value> =
            serde_json::from_value(birch.json("tc -json -stats qdisc")).expect("a list");
        qdiscs.into_iter().filter(|qdisc| qdisc["kind"] == "tbf")
    };
    // The runtime grants a first burst of 512 MiB, which must be spent before the rate shows.
    echo_mebibytes(&connection, 512);
    wait_until("the burst to be spent", TIMEOUT, || {
        echo_mebibytes(&connection, 4);
        shapers().any(|shaper| shaper["overlimits"] != 0)
    });
    let begun = Instant::now();
    echo_mebibytes(&connection, 8);
    let megabits = (8 * 8 * MEBIBYTE) as f64 / 1e6 / begun.elapsed().as_secs_f64();
    cluster.passed(&format!("a pod limited to 40 Mbit/s got {megabits:.0}"));
    assert!(megabits < 50.0);
    let shaped_all = |shaper: &Value| shaper["bytes"].as_u64() > Some(512 << 20);
    assert_eq!(
        shapers().filter(shaped_all).count(),
        2,
        "one for each direction"
    );
}

const MEBIBYTE: usize = 1 << 20;

/// Unlike the lab's transfers it checks no byte, and so is quick in any build.
fn echo_mebibytes(connection: &Connection, count: usize) {
    let mut socket = &connection.socket;
    thread::scope(|scope| {
        scope.spawn(move || {
            let block = vec![0; MEBIBYTE];
            (0..count).try_for_each(|_| socket.write_all(&block))
        });
        let mut block = vec![0; MEBIBYTE];
        (0..count).try_for_each(|_| socket.read_exact(&mut block))
    })
    .expect("the echo comes back");
}

#[test]
fn another_enforcer_sees_a_new_pods_first_packet_with_the_agent_down() {
    let shared = checks::Cluster::borrow();
    let checks::Cluster { plane, fabric } = &*shared;
    let alder = fabric.add_node(&NodeSpec::alder());
    plane.create(&alder.spec.to_json());
    plane.create(&network_policy("kube-public"));
    let mut agent = plane.start_agent_with(&alder, Datapath::Tc, &["--network-policy=off"]);
    agent.kill();

    let [free, target] = ["free", "target"].map(|name| alder.add_pod(name));
    deny(&alder, &format!("ip daddr {}", target.address));
    let spec = PodSpec {
        kubernetes_namespace: "kube-public".to_owned(),
        ..PodSpec::new("guarded")
    };
    let guarded = alder.try_add_pod(spec).expect("ADD needs no agent");
    assert!(ping(&guarded, target.address).is_err());
    assert_eq!(denied_packets(&alder), 1);
    ping(&free, target.address).expect("other namespaces keep the fast path");
    wait_for_path(&alder, &guarded, "kernel", "policy");

    let kubeconfig = plane.install_agent_kubeconfig(&alder);
    agent.restart_with(&[
        "--kubeconfig",
        kubeconfig,
        "--datapath=kernel",
        "--network-policy=off",
    ]);
    wait_for_path(&alder, &free, "kernel", "datapath is kernel");
    let server = EchoServer::start(&target, 0);
    assert!(
        !connects(&free, server.address),
        "the flag opts the whole node out"
    );
}
