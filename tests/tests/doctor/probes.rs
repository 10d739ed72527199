//! Faults on the way between nodes, which only probes can find.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use overlay_tests::{
    Agent, EchoServer, Fabric, Flannel, NIC, NODES_FILE, NodeSpec, Offloads, VXLAN_DEVICE, Vtep,
    ping, transfer,
};

use crate::report::Report;
use crate::site::{
    FLAGS, TIMEOUT, assert_mentions, eventually, filter, metric, metrics, routed_pair, start,
    wait_for_health, wait_for_metric, wait_for_readiness,
};

#[test]
fn a_tunnel_port_blocked_one_way_is_an_error_on_both_nodes_with_its_direction() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    let row = wait_for_health(&alder.node, "cedar", "up");
    assert!(row["round_trip_micros"].as_u64() > Some(0), "{row}");

    filter(&network.fabric, "ip saddr 192.0.2.11 udp dport 8472 drop");
    for (member, peer, health, direction) in [
        (alder, "cedar", "blocked_outbound", "from alder to cedar"),
        (cedar, "alder", "blocked_inbound", "(192.0.2.11) to cedar"),
    ] {
        wait_for_health(&member.node, peer, health);
        let report = Report::wait_for(&member.node, &["TunnelBlocked"]);
        let cause = report.assert_cause("error", &["UDP 8472", peer, direction]);
        assert_eq!(cause.peer.as_deref(), Some(peer));
        assert!(member.agent.is_ready());
        let series = format!("overlay_peers{{health=\"{health}\"}}");
        wait_for_metric(&member.agent, &series, 1.0);
        let status = member.node.overlayctl(&["status", "--output=json"]);
        let status: serde_json::Value = status.parse().unwrap();
        assert_eq!(status["unreachable_peers"], 1);
        assert_eq!(status["peer_problems"][0]["peer"], peer);
        assert_eq!(status["peer_problems"][0]["code"], "TunnelBlocked");
        let text = member.node.overlayctl(&["status"]);
        assert_mentions(&text, &["1 unreachable", direction]);
    }
    let route = (alder.node).overlayctl(&["route", "alder-pod", &cedar.pod.address.to_string()]);
    assert_mentions(&route, &["would not arrive", "UDP 8472 is blocked"]);

    filter(&network.fabric, "");
    for member in &network.members {
        Report::wait_for(&member.node, &[]);
    }
}

#[test]
fn a_dead_host_is_told_from_a_port_blocked_both_ways_and_neither_clears_readiness() {
    let mut network = start([NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()]);
    let [alder, birch, cedar] = &mut network.members;
    // The doctor then probes by itself.
    cedar.agent.kill();
    birch.agent.kill();
    network.fabric.sh("ip link set birch down");
    filter(&network.fabric, "udp dport 8472 drop");

    let report = Report::wait_for(
        &cedar.node,
        &["AgentNotRunning", "TunnelBlocked", "PeerDown"],
    );
    assert_mentions(&report.findings[1].message, &["between cedar and alder"]);
    let report = Report::wait_for(&alder.node, &["PeerDown", "TunnelBlocked"]);
    report.assert_cause("error", &["node birch seems to be down", "192.0.2.12"]);
    assert_mentions(&report.findings[1].message, &["between alder and cedar"]);
    assert!(alder.agent.is_ready());
    for code in ["PeerDown", "TunnelBlocked"] {
        alder.agent.process.wait_for_log(code, TIMEOUT);
    }
}

#[test]
fn a_peer_with_no_verdict_yet_does_not_pass_for_healthy() {
    let mut network = routed_pair();
    filter(&network.fabric, "udp dport 8472 drop");
    let alder = &mut network.members[0];
    alder.agent.restart();
    let report = Report::of(&alder.node);
    let is_unchecked = report.not_checked.iter().any(|what| what.contains("peer"));
    assert!(
        report.codes() == ["TunnelBlocked"] || is_unchecked,
        "{report:#?}"
    );
}

#[test]
fn a_tunnel_that_carries_only_pings_is_named() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    wait_for_health(&alder.node, "cedar", "up");
    cedar.node.sh(&format!(
        "iptables -A INPUT -i {VXLAN_DEVICE} ! -p icmp -j DROP"
    ));
    let report = Report::wait_for(&alder.node, &["OnlyPingsPass"]);
    let cause = report.assert_cause("warning", &["cedar", "TCP or UDP"]);
    assert_mentions(&cause.fix, &["ethtool -K", NIC]);
}

#[test]
fn a_tunnel_that_has_just_been_blocked_is_not_said_to_carry_pings() {
    let network = routed_pair();
    let alder = &network.members[0].node;
    wait_for_health(alder, "cedar", "up");
    filter(&network.fabric, "udp dport 8472 drop");
    assert_eq!(Report::of(alder).codes(), ["TunnelBlocked"]);
}

#[test]
fn a_silent_narrow_hop_is_measured_once_and_its_mtu_applied() {
    const NARROW_HOP: &str = "ip length > 1380 drop";
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    for node in [&alder.node, &cedar.node] {
        node.set_offloads(Offloads::Off);
        // The filter must see frames as the wire has them.
        (network.fabric).sh(&format!("ethtool -K {} gro off", node.name()));
    }
    filter(&network.fabric, NARROW_HOP);
    let large_ping = format!("ping -c 1 -W 1 -M do -s 1400 {}", cedar.pod.address);
    assert!(alder.pod.try_sh(&large_ping).is_err());

    for (member, peer) in [(alder, "cedar"), (cedar, "alder")] {
        let report = Report::wait_for(&member.node, &["NarrowPath"]);
        report.assert_cause("warning", &[peer, "1380 bytes"]);
        eventually("the lower MTU", || {
            let row = &member.node.peers()[0];
            ensure!(row["path_mtu"] == 1380 && row["mtu"] == 1330, "{row}");
            Ok(())
        });
        wait_for_metric(&member.agent, "overlay_peers_narrow", 1.0);
    }
    // The search is over, so only every other probe is large again.
    let large = "ip saddr 192.0.2.11 udp dport 8472 ip length > 500 counter";
    let began = Instant::now();
    filter(&network.fabric, &format!("{large}\n{NARROW_HOP}"));
    thread::sleep(Duration::from_secs(3));
    let probes = counters(&network.fabric)[0];
    assert!(probes <= 1 + began.elapsed().as_secs() / 4, "{probes}");

    let server = EchoServer::start(&cedar.pod, 0);
    transfer(&alder.pod, server.address, 1_000_000).expect("full-sized segments adapt");
    assert_mentions(&alder.pod.sh("ip route get 10.71.3.2"), &["mtu 1330"]);
}

#[test]
fn a_flannel_peer_is_probed_too() {
    let fabric = Fabric::new();
    let [alder, cedar] = [NodeSpec::alder(), NodeSpec::cedar()].map(|spec| fabric.add_node(&spec));
    let flannel = Flannel::install(&cedar);
    alder.write_nodes_file([alder.spec.to_json(), flannel.node_json()]);
    let _agent = Agent::start(&alder, &FLAGS);
    flannel.add_peer(&Vtep::of(&alder));
    wait_for_health(&alder, "cedar", "up");

    // Small and full-sized probes take turns, so two in a row include one that is built by hand.
    let rules = ["saddr", "daddr"].map(|end| format!("ip {end} 192.0.2.11 udp dport 8472 counter"));
    filter(&fabric, &rules.join("\n"));
    eventually("an answer to every probe", || {
        let counts = counters(&fabric);
        ensure!(counts[0] >= 2 && counts[1] >= counts[0], "{counts:?}");
        Ok(())
    });
    assert_eq!(Report::of(&alder).codes(), [""; 0]);

    cedar.sh("iptables -A INPUT -p udp --dport 8472 -j DROP");
    let report = Report::wait_for(&alder, &["TunnelBlocked"]);
    report.assert_cause("error", &["UDP 8472", "between alder and cedar"]);
}

/// The packets that each of the router's rules has counted.
fn counters(fabric: &Fabric) -> Vec<u64> {
    let listing = fabric.sh("nft list table ip lab");
    let counts = listing.split(" packets ").skip(1);
    counts
        .filter_map(|rest| rest.split(' ').next()?.parse().ok())
        .collect()
}

/// alder's tunnel packets a second that match `selector`, over the time that `least` of them take.
fn probe_rate(fabric: &Fabric, selector: &str, least: u64) -> f64 {
    let began = Instant::now();
    let rule = format!("ip saddr 192.0.2.11 udp dport 8472 {selector} counter");
    filter(fabric, &rule);
    let count = eventually(&format!("{least} probes"), || {
        let count = counters(fabric)[0];
        (count >= least).then_some(count).ok_or(count)
    });
    let rate = count as f64 / began.elapsed().as_secs_f64();
    eprintln!("{rate:.1} tunnel probes a second with {selector}");
    rate
}

#[test]
fn the_probe_rate_and_the_number_of_metrics_do_not_grow_with_the_cluster() {
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    // alder's answers to cedar's probes would count too.
    cedar.agent.kill();
    alder
        .agent
        .restart_with(&["--nodes-file", NODES_FILE, "--peer-probes=true"]);
    wait_for_health(&alder.node, "cedar", "up");
    let rate = probe_rate(&network.fabric, "ip daddr 198.51.100.13", 4);
    assert!(rate <= 1.0);
    let series = metrics(&alder.agent).lines().count();

    // The fabric has no route to these, so none answers.
    let absent = (0..1000).map(|n| {
        let (high, low) = (n / 250, n % 250 + 1);
        let (address, subnet) = (
            format!("198.18.{high}.{low}"),
            format!("10.8{high}.{low}.0/24"),
        );
        NodeSpec::new(&format!("absent-{n}"), &address, &subnet)
    });
    let specs = [NodeSpec::alder(), NodeSpec::cedar()]
        .into_iter()
        .chain(absent);
    alder
        .node
        .write_nodes_file(specs.map(|spec| spec.to_json()));
    eventually("the new peers", || {
        let peers = metric(&alder.agent, "overlay_peers{health=\"unknown\"}");
        (peers > 0.0).then_some(()).ok_or("not seen")
    });
    let rate = probe_rate(&network.fabric, "ip daddr 198.18.0.0/16", 400);
    // A window may hold one tick of ten probes more than its length accounts for.
    assert!(rate <= 104.0);
    assert_eq!(metrics(&alder.agent).lines().count(), series);
    assert!(alder.agent.is_ready());
}

#[test]
fn a_nic_without_carrier_clears_readiness_and_hides_the_peers() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    network.fabric.sh("ip link set alder down");
    let report = Report::wait_for(&alder.node, &["InterfaceDown"]);
    report.assert_cause("error", &[NIC, "no carrier"]);
    assert_mentions(&report.not_checked.join("\n"), &["peers"]);
    eventually("unreadiness", || {
        let (code, reason) = alder.agent.get("/readyz")?;
        ensure!(code == 503 && reason.contains("no carrier"), "{reason}");
        Ok(())
    });
    assert_eq!(metric(&alder.agent, "overlay_ready"), 0.0);

    network.fabric.sh("ip link set alder up");
    Report::wait_for(&alder.node, &[]);
    wait_for_readiness(&alder.agent, true);
    eventually("traffic", || ping(&alder.pod, cedar.pod.address));
}
