//! Pods send all the while, and one thing after another goes wrong.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use etherparse::PacketBuilder;
use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::wait_for_peer;
use overlay_tests::{Family, Host, Member, NIC, NodeSpec, Stack, VXLAN_DEVICE};
use serde_json::Value;

use super::lab::{Lab, public_key, wait_for_contact};
use super::underlay::{Beacon, Underlay};

/// A few rounds of the beacon.
const A_WHILE: Duration = Duration::from_millis(100);

#[test]
#[ignore = "runs in a guest"]
fn with_wireguard_the_underlay_never_holds_the_pods_bytes() {
    go_through_every_event("wireguard");
}

#[test]
fn with_encryption_off_the_same_tap_sees_them() {
    go_through_every_event("off");
}

fn go_through_every_event(mode: &str) {
    let (lab, is_encrypted) = (Lab::new(), mode != "off");
    let (underlay, visitor) = (Underlay::tap(&lab.fabric), lab.fabric.add_visitor());
    let [mut alder, mut birch] = lab.pair(Stack::DUAL, [Tc, Kernel], mode, &[]);
    let doomed = alder.node.add_pod("doomed");
    let on_cedar = ["10.71.3.2", "fd71:0:0:3::a47:302"].map(|it| it.parse().unwrap());
    let [[a4, a6], [b4, b6]] =
        [&alder, &birch].map(|it| Family::BOTH.map(|family| it.pod.using(family).address));
    let routes: [(&Host, _); 8] = [
        (&alder.pod, b4),
        (&alder.pod, b6),
        (&birch.pod, a4),
        (&birch.pod, a6),
        (&doomed, b4),
        (&alder.node, b6),
        (&alder.pod, on_cedar[0]),
        (&alder.pod, on_cedar[1]),
    ];
    let _beacon = Beacon::start(&routes);
    let judge = |event: &str| {
        sleep(A_WHILE);
        let seen = underlay.take();
        println!("{event}: {seen:?}");
        match is_encrypted {
            true => seen.assert_nothing_in_clear(event),
            false => assert!(seen.secrets > 0, "{event}: {seen:?}"),
        }
    };
    let judge_arrivals = |event: &str, alder: &Member, birch: &Member| {
        judge(event);
        let [wrapped, bare] = arrivals_in_clear(alder, birch, &visitor);
        assert!(
            !is_encrypted || (wrapped, bare) == (false, false),
            "{event}: {wrapped}, {bare}"
        );
        underlay.take();
        wrapped
    };
    let devices = Family::BOTH.map(|it| {
        if is_encrypted {
            it.wireguard_device()
        } else {
            it.vxlan_device()
        }
    });
    let delete_devices = devices
        .map(|name| format!("ip link delete {name}\n"))
        .concat();
    wait_for_contact(&alder, &birch);
    assert_eq!(
        judge_arrivals("the agents start", &alder, &birch),
        !is_encrypted
    );
    let key = is_encrypted.then(|| public_key(&alder.node));

    // Other marks take other programs, so the agent replaces them as in an upgrade.
    let program = || {
        alder
            .node
            .sh("stat -c %i /sys/fs/bpf/overlay/tables-v1/overlay_pod")
    };
    let before = program();
    alder.agent.set_flag("--mark-mask", "0x300");
    alder.agent.restart();
    assert_ne!(program(), before);
    wait_for_contact(&alder, &birch);
    judge("the programs are replaced");

    for script in [&delete_devices, "nft flush ruleset"] {
        alder.node.sh(script);
        birch.node.sh(script);
        wait_for_contact(&alder, &birch);
        judge(&format!("the agents repair `{}`", script.trim()));
    }
    doomed.delete().unwrap();
    judge("a pod terminates");

    alder.agent.kill();
    birch.agent.kill();
    wait_for_contact(&alder, &birch);
    judge_arrivals("the agents are dead", &alder, &birch);
    for script in ["nft flush ruleset", &delete_devices] {
        alder.node.sh(script);
        birch.node.sh(script);
        judge_arrivals(
            &format!("nobody repairs `{}`", script.trim()),
            &alder,
            &birch,
        );
    }
    alder.agent.restart();
    birch.agent.restart();
    wait_for_contact(&alder, &birch);
    assert_eq!(is_encrypted.then(|| public_key(&alder.node)), key);
    judge("the agents start again");

    let node = lab.register(&NodeSpec::cedar().with_stack(Stack::DUAL));
    judge("a new node has no agent");
    let agent = lab.start(&node, Kernel, mode, &[]);
    let cedar = Member {
        pod: node.add_pod("on-cedar"),
        agent,
        node,
    };
    assert_eq!(cedar.pod.addresses(), on_cedar);
    wait_for_contact(&alder, &cedar);
    judge("a new node joins");
    lab.api.delete_node("birch");
    wait_for_peer(&alder.node, "birch", "name", Value::Null);
    judge("a Node is deleted");
    alder.agent.switch_to(Kernel);
    wait_for_contact(&alder, &cedar);
    judge("the programs are removed");
}

/// Whether alder's pod gets a datagram with the address of birch's: in VXLAN from birch, and bare from
/// the visitor.
fn arrivals_in_clear(alder: &Member, birch: &Member, visitor: &Host) -> [bool; 2] {
    let listener = alder.pod.run(|| UdpSocket::bind(alder.pod.at(0))).unwrap();
    listener.set_read_timeout(Some(3 * A_WHILE)).unwrap();
    let (to, has_arrived) = (listener.local_addr().unwrap(), || {
        listener.recv(&mut [0; 8]).is_ok()
    });

    let mac = alder
        .node
        .read(format!("/sys/class/net/{VXLAN_DEVICE}/address"));
    let digits =
        u64::from_str_radix(&mac.unwrap_or("2".into()).trim().replace(':', ""), 16).unwrap();
    let mut frame = vec![8, 0, 0, 0, 0, 0, 1, 0];
    PacketBuilder::ethernet2(
        [2, 0, 0, 0, 0, 1],
        digits.to_be_bytes()[2..].try_into().unwrap(),
    )
    .ipv4([10, 71, 2, 2], [10, 71, 1, 2], 64)
    .udp(7, to.port())
    .write(&mut frame, b"forged")
    .unwrap();
    let sender = birch
        .node
        .run(|| UdpSocket::bind(birch.node.at(0)))
        .unwrap();
    sender.send_to(&frame, alder.node.at(8472)).unwrap();
    let wrapped = has_arrived();

    let (source, router) = (birch.pod.address, alder.node.address);
    visitor.sh(&format!(
        "ip address replace {source}/32 dev lo; ip route replace {} via {router} dev {NIC}",
        to.ip()
    ));
    let sender = visitor.run(|| UdpSocket::bind((source, 0))).unwrap();
    sender.send_to(b"forged", to).unwrap();
    [wrapped, has_arrived()]
}
