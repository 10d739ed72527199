//! A running cluster turns encryption on, replaces a key, and turns it off.

use std::thread::sleep;
use std::time::Duration;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::{exchange, wait_for_fast_path, wait_for_problem};
use overlay_tests::checks::{assert_mentions, while_echoing};
use overlay_tests::{
    Agent, Build, Connection, EchoServer, Family, Member, NumberedStream, Protocol, Stack,
    wait_until,
};

use super::lab::{Lab, connect, public_key, wait_for_contact, wait_for_transport};
use super::underlay::Underlay;
use crate::site::PATIENCE;

const MODE: &str = "overlay.internal/encryption";

/// One rolling update.
fn roll(lab: &Lab, members: &mut [Member; 2], mode: &str) {
    for member in members {
        member.agent.set_flag("--encryption", mode);
        member.agent.restart();
        wait_until("the annotation", PATIENCE, || {
            lab.annotation(&member.node, MODE).as_str().unwrap_or("off") == mode
        });
    }
}

#[test]
#[ignore = "runs in a guest"]
fn two_rolling_updates_each_way_and_a_new_key_lose_no_connection() {
    let lab = Lab::new();
    let mut members = lab.pair(Stack::DUAL, [Tc, Kernel], "off", &[]);
    let [alder, birch] = &members;
    wait_for_contact(alder, birch);
    let (nodes, pods) = (
        members.each_ref().map(|it| it.node.clone()),
        members.each_ref().map(|it| it.pod.using(Family::V4)),
    );
    let mut connections = Vec::new();
    for family in Family::BOTH {
        let [pa, pb] = [alder, birch].map(|member| member.pod.using(family));
        connections.extend([
            connect(&pa, &pb),
            connect(&pb, &pa),
            connect(&alder.node, &pb),
        ]);
    }
    // As kube-proxy does for a NodePort.
    let (server, visitor) = (EchoServer::start(&birch.pod, 0), lab.fabric.add_visitor());
    alder.node.sh(&format!(
        "nft 'table ip proxy {{
             chain in {{ type nat hook prerouting priority dstnat; tcp dport 30080 dnat to {}; }}
             chain out {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
         }}'",
        server.address
    ));
    connections.push(Connection::open(Protocol::Tcp, &visitor, alder.node.at(30_080)).unwrap());
    let underlay = Underlay::tap(&lab.fabric);

    while_echoing(&connections, || {
        roll(&lab, &mut members, "migrate");
        wait_for_transport(&nodes[0], &nodes[1], "wireguard");
        assert_mentions(
            &nodes[0].overlayctl(&["status"]),
            &["migrate; 1 of 1 peers"],
        );
        let seen = underlay.take();
        assert!(seen.vxlan > 0 && seen.wireguard > 0, "{seen:?}");

        roll(&lab, &mut members, "wireguard");
        wait_for_fast_path(&members[0], &pods[1]);
        let (old, streams) = (
            public_key(&nodes[0]),
            [[0, 1], [1, 0]].map(|[from, to]| NumberedStream::start(&pods[from], &pods[to])),
        );
        let printed = nodes[0].overlayctl(&["rotate-key"]);
        wait_for_contact(&members[1], &members[0]);
        sleep(Duration::from_millis(100));
        let new = public_key(&nodes[0]);
        assert!(new != old && printed.contains(&new), "{printed}");
        assert_eq!(nodes[1].sh("wg show flannel-wg peers").trim(), new);
        for report in streams.map(NumberedStream::finish) {
            // Each stands for a millisecond of the guest's clock, which no other work can slow.
            println!(
                "A new key lost {} of {} packets.",
                report.lost.len(),
                report.sent
            );
            assert!(report.lost.len() < 1000);
        }

        roll(&lab, &mut members, "migrate");
        underlay
            .take()
            .assert_nothing_in_clear("from the end of one migrate to the end of the next");
        roll(&lab, &mut members, "off");
        wait_for_transport(&nodes[0], &nodes[1], "vxlan");
        wait_for_fast_path(&members[0], &pods[1]);
        wait_until("WireGuard to leave no trace", PATIENCE, || {
            let listings = nodes
                .each_ref()
                .map(|node| node.sh("ip link; ip rule; ip -6 rule; nft list ruleset; ip route"));
            !(["flannel-wg", "blackhole", "unreachable 10.71.0.0"].iter())
                .any(|word| listings.concat().contains(word))
        });
    });
}

#[test]
#[ignore = "runs in a guest"]
fn a_node_that_is_rolled_back_is_refused_and_works_once_all_have_turned_encryption_off() {
    let lab = Lab::new();
    let [mut alder, mut birch] = lab.pair(Stack::IPV4, [Kernel; 2], "wireguard", &[]);
    wait_for_contact(&alder, &birch);
    let key = public_key(&alder.node);
    alder.agent.kill();
    let flags = [
        "--kubeconfig",
        lab.api.install_kubeconfig(&alder.node),
        "--datapath=kernel",
    ];
    let mut stopped = Agent::spawn_as(
        Build::Released,
        &alder.node,
        &[&flags[..], &["--encryption=wireguard"]].concat(),
    );
    stopped.process.wait_for_log("--encryption", PATIENCE);
    wait_for_contact(&alder, &birch);

    let mut released = Agent::spawn_as(Build::Released, &alder.node, &flags);
    released.wait_ready();
    assert_mentions(
        &wait_for_problem(&birch.node, "EncryptionMismatch").0,
        &["alder"],
    );
    assert!(exchange(&birch.pod, &alder.pod, 64).is_err());
    birch.agent.set_flag("--encryption", "off");
    birch.agent.restart();
    wait_for_contact(&alder, &birch);

    released.kill();
    alder.agent.set_flag("--encryption", "migrate");
    alder.agent.restart();
    wait_for_contact(&alder, &birch);
    assert_eq!(public_key(&alder.node), key);
}
