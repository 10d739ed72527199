//! What stops WireGuard is named.

use std::net::UdpSocket;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use overlay_tests::Datapath::Kernel;
use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::live::wait_for_problem;
use overlay_tests::{Guest, Node, NodeSpec, Stack, ping, product_binary, wait_for, wait_until};
use serde_json::Value;

use super::lab::{Lab, wait_for_contact};
use super::underlay::{Beacon, Underlay};
use crate::site::PATIENCE;

#[track_caller]
fn wait_for_finding(node: &Node, code: &str, words: &[&str]) {
    let finding = wait_for(code, PATIENCE, || {
        let output = node
            .command(product_binary("overlayctl"))
            .args(["doctor", "--output=json"])
            .output()?;
        let report: Value = serde_json::from_slice(&output.stdout)?;
        let is_it = |finding: &&Value| {
            finding["code"] == code && words.iter().all(|word| finding.to_string().contains(word))
        };
        let found = report["findings"].as_array().unwrap().iter().find(is_it);
        found.cloned().with_context(|| report.to_string())
    });
    assert_eq!([&finding["severity"], &finding["peer"]], ["error", "birch"]);
}

#[test]
#[ignore = "runs in a guest"]
fn doctor_tells_a_missing_handshake_a_blocked_port_and_a_wrong_key_apart() {
    const BLOCK: &str = "nft 'table bridge wall { chain between { type filter hook forward priority 0; udp dport 51820 drop; }; }'";
    let lab = Lab::new();
    lab.fabric.sh(BLOCK);
    let [alder, mut birch] = lab.pair(
        Stack::IPV4,
        [Kernel; 2],
        "wireguard",
        &["--peer-probes=true"],
    );
    wait_for_finding(
        &alder.node,
        "NoHandshake",
        &["allow UDP to port 51820 on birch"],
    );
    let (_, metrics) = alder.agent.get("/metrics").unwrap();
    assert_mentions(&metrics, &["overlay_wireguard_peers_without_handshake 1"]);
    lab.fabric.sh("nft flush ruleset");
    wait_for_contact(&alder, &birch);

    lab.fabric.sh(BLOCK);
    wait_for_finding(&alder.node, "TunnelBlocked", &["WireGuard's UDP 51820"]);
    lab.fabric.sh("nft flush ruleset");

    birch.agent.kill();
    let _beacon = Beacon::start(&[(&birch.pod, alder.pod.address)]);
    birch
        .node
        .sh("umask 077; wg genkey > /run/other; wg set flannel-wg private-key /run/other");
    wait_for_finding(
        &alder.node,
        "WrongKey",
        &["does not use the WireGuard key that it announces"],
    );
    birch.agent.restart();
    wait_for_contact(&alder, &birch);
}

#[test]
#[ignore = "runs in a guest"]
fn a_port_that_another_program_holds_is_named_and_left_alone() {
    let lab = Lab::new();
    let node = lab.register(&NodeSpec::alder());
    let other = node.run(|| UdpSocket::bind("0.0.0.0:51820")).unwrap();
    let mut agent = lab.spawn(&node, Kernel, "migrate", &[]);
    agent
        .process
        .wait_for_log("run every agent with --wireguard-port", PATIENCE);
    let has_rules = || {
        node.sh("nft list table inet overlay")
            .contains("port 51820")
    };
    assert!(!has_rules());
    drop(other);
    agent.wait_ready();
    wait_until("the port's rules", PATIENCE, has_rules);
}

/// While it lasts, the guest has no WireGuard.
struct WithoutModule(String);

const LOADER: &str = "/proc/sys/kernel/modprobe";

impl WithoutModule {
    fn new(node: &Node) -> Self {
        assert!(Guest::is_this_machine(), "this changes the whole kernel");
        let before = Self(fs::read_to_string(LOADER).unwrap());
        fs::write(LOADER, "/bin/false").unwrap();
        node.sh("[ ! -e /sys/module/wireguard ] || busybox rmmod wireguard");
        before
    }
}

impl Drop for WithoutModule {
    fn drop(&mut self) {
        fs::write(LOADER, &self.0).unwrap();
    }
}

#[test]
#[ignore = "runs in a guest"]
fn a_kernel_without_wireguard_leaves_the_node_unready_and_closed() {
    let lab = Lab::new();
    let [mut alder, mut birch] = lab.pair(Stack::IPV4, [Kernel; 2], "off", &[]);
    wait_for_contact(&alder, &birch);
    let absence = WithoutModule::new(&alder.node);
    alder.agent.kill();
    alder.agent = lab.spawn(&alder.node, Kernel, "wireguard", &[]);
    let (message, fix) = wait_for_problem(&alder.node, "WireGuardUnavailable");
    assert_mentions(
        &(message + &fix),
        &["no WireGuard", "load the wireguard module"],
    );
    assert!(!alder.agent.is_ready());
    let (underlay, _beacon) = (
        Underlay::tap(&lab.fabric),
        Beacon::start(&[(&alder.pod, birch.pod.address)]),
    );
    ping(&alder.node, birch.node.address).unwrap();
    thread::sleep(Duration::from_millis(200));
    underlay
        .take()
        .assert_nothing_in_clear("without the module");

    drop(absence);
    alder.agent.wait_ready();
    assert_mentions(
        &wait_for_problem(&birch.node, "EncryptionMismatch").0,
        &["alder", "--encryption off"],
    );
    birch.agent.set_flag("--encryption", "migrate");
    birch.agent.restart();
    wait_for_contact(&alder, &birch);
    underlay.take().assert_nothing_in_clear("once it is loaded");
}
