//! `kubectl overlay test`

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use overlay_tests::checks::assert_mentions;
use serde_json::{Value, json};

use super::taps::interrupt;
use super::{Shop, desk};
use crate::cluster::{Cluster, TIMEOUT};

fn assert_nothing_is_left(cluster: &Cluster) {
    assert!(
        !cluster
            .plane
            .kubectl(&["get", "namespaces"])
            .contains("overlay-test")
    );
}

pub fn assert_test_passes(cluster: &Cluster) {
    assert_mentions(
        &desk(cluster).text(0, "test"),
        &["on 2 of 2 nodes", "Not tested: DNS"],
    );
    assert_nothing_is_left(cluster);
}

pub fn every_path_is_tested_and_nothing_is_left(
    Shop {
        cluster, desk, web, ..
    }: &Shop,
) {
    let spec = json!({ "clusterIP": "10.96.0.10", "ports": [{ "port": 53, "protocol": "UDP" }] });
    let metadata =
        json!({ "name": "dns", "namespace": "kube-system", "labels": { "k8s-app": "kube-dns" } });
    let service =
        json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": { "name": "dns", "namespace": "kube-system", "labels": { "kubernetes.io/service-name": "dns" } },
        "ports": [{ "name": "", "port": 53, "protocol": "UDP" }], "endpoints": [{ "addresses": [web.address] }],
    });
    cluster
        .plane
        .create(&json!({ "apiVersion": "v1", "kind": "List", "items": [service, slice] }));
    let (socket, is_done) = (
        web.run(|| UdpSocket::bind(web.at(53))).unwrap(),
        AtomicBool::new(false),
    );
    let ran = thread::scope(|scope| {
        scope.spawn(|| answer_queries(&socket, &is_done));
        let ran = desk.run("test --speed --output json");
        is_done.store(true, Ordering::Relaxed);
        ran
    });
    assert_eq!(ran.code, Some(0), "{}{}", ran.stderr, ran.stdout);
    let outcome: Value = ran.stdout.parse().unwrap();
    let checks = outcome["checks"].as_array().unwrap();
    let kinds = BTreeSet::from_iter(checks.iter().map(|it| it["kind"].as_str().unwrap()));
    assert_eq!(
        Vec::from_iter(kinds),
        ["dns", "node", "nodeport", "pod", "policy", "service"]
    );
    assert!(
        outcome["speed"]["bits_per_second"].as_u64() > Some(0),
        "{outcome}"
    );
    assert_nothing_is_left(cluster);
    cluster.plane.kubectl(&[
        "delete",
        "--namespace=kube-system",
        "service/dns",
        "endpointslice/dns",
    ]);

    let mut test = desk.spawn("test --node birch");
    test.wait_for_log("Making", TIMEOUT);
    assert_eq!(interrupt(&mut test), Some(2));
    assert_mentions(&test.log(), &["Removing the namespace", "interrupted"]);
    assert_nothing_is_left(cluster);
}

/// Every name has the address of the API server's Service, and no other record.
fn answer_queries(socket: &UdpSocket, is_done: &AtomicBool) {
    const RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 10, 96, 0, 1];
    socket
        .set_read_timeout(Some(Duration::from_millis(100)))
        .unwrap();
    let mut query = [0; 512];
    while !is_done.load(Ordering::Relaxed) {
        let Ok((length, client)) = socket.recv_from(&mut query) else {
            continue;
        };
        let mut answer = query[..length].to_vec();
        let wants_ipv4 = answer.ends_with(&[0, 1, 0, 1]);
        (answer[2], answer[3], answer[7]) = (0x85, 0x80, wants_ipv4.into());
        answer.extend(RECORD.iter().filter(|_| wants_ipv4));
        socket.send_to(&answer, client).unwrap();
    }
}
