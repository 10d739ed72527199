//! A node is ready as soon as it can be, and stays so through repairs that succeed.

use std::thread;
use std::time::{Duration, Instant};

use overlay_tests::checks::live::{PATIENCE, side_by_side, status_json};
use overlay_tests::{Agent, NIC, wait_until};

use crate::one_node::{ON_FILE, boot, poll, poll_until};

#[test]
fn s9_flushing_nftables_again_and_again_never_fails_readyz() {
    const BURSTS: usize = 8;
    /// Long enough to land between the steps of a repair, and well short of a lasting failure.
    const BURST: Duration = Duration::from_millis(700);
    let (_fabric, node) = boot();
    let agent = Agent::start(&node, &ON_FILE);
    let table = || node.try_sh("nft --stateless list table inet overlay");
    let before = table().unwrap();
    let mut refusals = Vec::new();
    thread::scope(|scope| {
        let flusher = scope.spawn(|| {
            for _ in 0..BURSTS {
                let began = Instant::now();
                while began.elapsed() < BURST {
                    node.sh("nft flush ruleset");
                }
                poll_until("overlay's table", || table().is_ok_and(|now| now == before));
                thread::sleep(Duration::from_millis(300));
            }
        });
        while !flusher.is_finished() {
            let answer = agent.get("/readyz").unwrap();
            refusals.extend((answer.0 != 200).then_some(answer));
            thread::sleep(Duration::from_millis(20));
        }
    });
    let count = refusals.len();
    assert_eq!(refusals.first(), None, "/readyz failed {count} times");
}

#[test]
fn an_address_or_a_route_that_comes_late_is_noticed_at_once() {
    /// Too short for the periodic audit to have done the work.
    const BEFORE_THE_AUDIT: Duration = Duration::from_secs(20);
    side_by_side(["address", "route"], |late| {
        let (_fabric, node) = boot();
        let (object, flags) = match late {
            "address" => (format!("192.0.2.11/24 dev {NIC}"), &[][..]),
            _ => (
                "default via 192.0.2.1".to_owned(),
                &["--iface-can-reach=198.51.100.1"][..],
            ),
        };
        node.sh(&format!("ip {late} del {object}"));
        let agent = Agent::spawn(&node, &[&ON_FILE, flags].concat());
        poll("a status", || node.try_overlayctl(&["status"]));
        poll_until("a complaint", || {
            status_json(&node)["problems"][0]["severity"] == "error"
        });
        node.sh(&format!("ip {late} add {object}"));
        wait_until("readiness", BEFORE_THE_AUDIT, || agent.is_ready());
    });
}

#[test]
fn the_kubelet_gets_no_cni_configuration_until_the_host_forwards() {
    const CONFLIST: &str = "/etc/cni/net.d/05-overlay.conflist";
    let (_fabric, node) = boot();
    node.set_net_sysctl("ipv4/ip_forward", "0");
    node.sh("mkdir /run/sysctl; mount --bind -o ro /proc/sys/net /run/sysctl");
    let flags = [&ON_FILE[..], &["--sysctl-dir=/run/sysctl"]].concat();
    let mut agent = Agent::spawn(&node, &flags);
    agent.process.wait_for_log("ip_forward", PATIENCE);
    assert!(!agent.is_ready() && !node.exists(CONFLIST));

    node.sh("mount -o remount,bind,rw /run/sysctl");
    agent.wait_ready();
    assert!(node.exists(CONFLIST));
}
