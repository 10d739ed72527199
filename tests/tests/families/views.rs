//! Every view of `overlayctl` on a dual-stack node with a direct and a tunnelled peer.

use std::thread;
use std::time::Duration;

use overlay_tests::Datapath::Tc;
use overlay_tests::Family::V6;
use overlay_tests::checks::guards::{send, unused_in};
use overlay_tests::checks::taps::{assert_captures_all, finish, interrupt, listen};
use overlay_tests::checks::{PATIENCE, assert_mentions, wait_for_peer};
use overlay_tests::{
    Family, NODES_FILE, Network, Node, NodeSpec, Stack, ping, product_binary, wait_for,
};
use serde_json::{Value, json};

/// One lab serves all views, since none disturbs another.
#[test]
fn every_view_shows_both_families() {
    let pools = Family::BOTH.map(|family| format!("--pod-network={}", family.pod_network()));
    let flags = [
        "--direct-routing",
        "--peer-probes=true",
        &pools[0],
        &pools[1],
    ];
    let network = Network::start_with([Stack::DUAL; 3], [Tc; 3], &flags);
    check_tables(&network, &pools);
    check_route(&network);
    check_taps_and_drops(&network);
    check_doctor(&network);
}

/// A view has these words, both as a table and as JSON.
#[track_caller]
fn assert_shows(node: &Node, view: &[&str], words: &[&str]) {
    for format in ["--output=table", "--output=json"] {
        assert_mentions(&node.overlayctl(&[view, &[format]].concat()), words);
    }
}

fn check_tables(network: &Network<3>, pools: &[String; 2]) {
    let [alder, ..] = &network.members;
    let node = &alder.node;
    let own = [
        "10.71.1.0/24",
        "fd71:0:0:1::/64",
        "192.0.2.11",
        "2001:db8:71::11",
    ];
    assert_shows(node, &["status"], &own);
    assert_shows(node, &["status"], &["10.71.0.0/16", "fd71::/48"]);
    let status: Value = node.overlayctl_json("status");
    assert_eq!(
        json!([status["pods"], status["peers"], status["mtu"]]),
        json!([1, 2, 1430])
    );

    let others = [
        "10.71.2.0/24",
        "fd71:0:0:2::/64",
        "10.71.3.0/24",
        "fd71:0:0:3::/64",
    ];
    assert_shows(node, &["peers"], &others);
    assert_shows(
        node,
        &["peers"],
        &["198.51.100.13", "2001:db8:72::13", "direct"],
    );
    let addresses = Vec::from_iter(alder.pod.addresses().iter().map(ToString::to_string));
    assert_shows(node, &["pods"], &[&addresses[0], &addresses[1], "fast"]);
    assert_shows(node, &["subnets"], &others);
    assert_shows(
        node,
        &["plan", "--nodes-file", NODES_FILE, &pools[0], &pools[1]],
        &others,
    );

    for peer in ["birch", "cedar"] {
        wait_for_peer(node, peer, "health", "up");
    }
    let report: Value = node.overlayctl_json("doctor");
    assert_eq!(
        json!([report["healthy"], report["findings"]]),
        json!([true, []])
    );
}

/// A peer that only IPv6 does not reach is named by that address.
fn check_doctor(network: &Network<3>) {
    (network.fabric).sh("nft 'add table ip6 lab
        add chain ip6 lab entry { type filter hook prerouting priority 0; udp dport 8472 drop; }'");
    let node = &network.members[0].node;
    let report = wait_for("the doctor's finding", PATIENCE, || {
        thread::sleep(Duration::from_millis(250));
        let mut doctor = node.command(product_binary("overlayctl"));
        let report = String::from_utf8(doctor.arg("doctor").output().unwrap().stdout).unwrap();
        report
            .contains("2001:db8:72::13")
            .then(|| report.clone())
            .ok_or(report)
    });
    assert_mentions(&report, &["cedar", "8472"]);
}

fn check_route(network: &Network<3>) {
    let [alder, birch, cedar] = &network.members;
    let [pa, pb, pc] = [alder, birch, cedar].map(|at| at.pod.using(V6).address.to_string());
    for (ends, path, words) in [
        ([&*pa, &pb], "fast", &["node birch", "no tunnel"][..]),
        (["pa", &pb], "fast", &[&pa]),
        (
            [&pa, &pc],
            "fast",
            &["node cedar", "VXLAN", "[2001:db8:72::13]:8472"],
        ),
        ([&pc, &pa], "fast", &["node cedar", "default/pa"]),
        ([&pa, "2001:db8:71::99"], "kernel", &["masqueraded"]),
        ([&pa, "fd71:0:0:1::99"], "none", &["no pod has it"]),
    ] {
        let arguments = ["route", ends[0], ends[1], "--output=json"];
        let route: Value = alder.node.overlayctl(&arguments).parse().unwrap();
        assert_eq!(route["path"], path, "{route:#}");
        assert_mentions(&alder.node.overlayctl(&arguments[..3]), words);
    }
    let across = alder.node.try_overlayctl(&["route", &pa, "10.71.2.2"]);
    assert_mentions(&across.unwrap_err().root_cause().to_string(), &["famil"]);
}

/// Runs a tap that stops by itself, and returns what it printed.
fn check_taps_and_drops(network: &Network<3>) {
    let [alder, birch, cedar] = &network.members;
    let [pa, pb, pc] = [alder, birch, cedar].map(|member| member.pod.using(V6));
    let node = &alder.node;

    // Either address stands for the whole pod, and naming it twice doubles nothing.
    let flags = format!("--pod={} --pod=10.71.1.2", pa.address);
    assert_captures_all(node, &pa, &flags, || {
        for family in Family::BOTH {
            for other in [birch, cedar] {
                ping(&pa, other.pod.using(family).address).unwrap();
            }
            ping(node, alder.pod.using(family).address).unwrap();
        }
    });
    // Replies come by another way than requests, and follow them all the same.
    let capture = listen(node, "capture --pod=10.71.1.2 --write=/run/pods.pcap");
    ping(&pa, pb.address).unwrap();
    ping(&pa, pc.address).unwrap();
    interrupt(capture);
    let seen = node.sh("tshark -n -r /run/pods.pcap -Y icmpv6.echo.identifier -T fields -E separator=, -e ipv6.src -e ipv6.dst -e icmpv6.type");
    let (pa_at, pb_at, pc_at) = (pa.address, pb.address, pc.address);
    let expected = [pb_at, pc_at].map(|at| format!("{pa_at},{at},128\n{at},{pa_at},129\n"));
    assert_eq!(seen, expected.concat());

    let forged = unused_in(NodeSpec::alder(), V6);
    let trace = listen(node, &format!("trace --drops --count=1 --address {pc_at}"));
    send(&pa, forged, pc.at(7000), b"forged");
    let log = finish(trace);
    let words = [
        "spoofed_source",
        &forged.to_string(),
        &format!("{}", pc.at(7000)),
        "cedar",
    ];
    assert_mentions(&log, &words);
    let mut drops: Vec<Value> = node.overlayctl_json("drops");
    drops.retain(|row| row["packets"] != 0);
    assert_eq!(
        Vec::from_iter(drops.iter().map(|row| &row["reason"])),
        ["spoofed_source"]
    );
}
