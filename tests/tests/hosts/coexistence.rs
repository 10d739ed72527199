//! Other programs and filters on the same NIC.

use anyhow::ensure;
use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::{
    Connection, EchoServer, Fabric, Host, NIC, Network, NumberedStream, Offloads, Protocol,
    assert_mesh, wait_for,
};

use crate::checks::{
    PATIENCE, assert_carries, assert_datapath, join, pair, repairs, set_mtu, timed,
    wait_for_exchange, wait_for_pod_mtu, wait_for_problem,
};
use crate::foreign::{Place, Program};

const DATAGRAMS: u64 = 100;

fn send_datagrams(from: &Host, to: &Host) {
    let server = EchoServer::start(to, 0);
    let connection = Connection::open(Protocol::Udp, from, server.address).unwrap();
    (0..DATAGRAMS).for_each(|_| connection.echo(64).unwrap());
}

#[test]
fn p5_xdp_is_optional_and_gives_way_to_a_program_that_is_there() {
    let fabric = Fabric::new();
    let [alder, birch] = pair().map(|spec| fabric.add_node(&spec));
    let theirs = Program::counting_all(&alder, NIC, Place::Xdp);
    let alder = join(alder, &pair(), &["--datapath", "xdp"]);
    let birch = join(birch, &pair(), &[]);
    assert_datapath(&birch.node, Tc);
    assert!(birch.node.json(&format!("ip -j link show dev {NIC}"))[0]["xdp"].is_null());

    let (message, _) = wait_for_problem(&alder.node, "XdpUnavailable");
    assert!(message.contains(NIC), "{message}");
    assert_datapath(&alder.node, Tc);
    assert_carries(&alder, &birch, Tc);
    send_datagrams(&birch.pod, &alder.pod);
    assert!(theirs.count() >= DATAGRAMS);
}

#[test]
fn p5_xdp_takes_jumbo_frames_and_stays_attached_over_a_restart() {
    let mut network = Network::start([Xdp, Tc]);
    for member in &network.members {
        set_mtu(&network.fabric, &member.node, 9000);
        member.node.set_offloads(Offloads::Off);
    }
    network
        .members
        .iter()
        .for_each(|member| wait_for_pod_mtu(member, 8950));
    let [alder, birch] = &mut network.members;
    wait_for("a jumbo frame through XDP", PATIENCE, || {
        let bytes = || alder.node.status().counters["decap_xdp"].bytes;
        let before = bytes();
        wait_for_exchange(&birch.pod, &alder.pod, 8922);
        (bytes() - before >= 9000)
            .then_some(())
            .ok_or("another path took it")
    });
    assert_mesh(&[&alder.pod, &birch.pod]);

    let link = "bpftool -j link show pinned /sys/fs/bpf/overlay/links/*-overlay_xdp";
    let before = alder.node.json(link)["id"].as_u64().unwrap();
    let stream = NumberedStream::start(&birch.node, &alder.node);
    alder.agent.restart();
    stream.finish().assert_lossless();
    // On most drivers a new attachment, unlike a swapped program, resets the link.
    assert_eq!(alder.node.json(link)["id"], before);
    assert_eq!(
        alder.node.json(&format!("ip -j link show dev {NIC}"))[0]["mtu"],
        9000
    );
    assert_datapath(&alder.node, Xdp);
}

#[test]
fn p7_other_programs_and_filters_see_their_packets_and_outlive_ours() {
    let fabric = Fabric::new();
    let [alder, birch] = pair().map(|spec| fabric.add_node(&spec));
    let earlier = Program::counting_all(&alder, NIC, Place::Last);
    alder.sh(&format!(
        "ip link add mirror up type veth peer name monitor
         ip link set monitor up
         tc qdisc add dev {NIC} clsact
         tc filter add dev {NIC} ingress protocol ip u32 match u32 0 0 action mirred egress mirror dev mirror"
    ));
    let [mut alder, birch] = [alder, birch].map(|node| join(node, &pair(), &[]));
    let later = Program::counting_all(&alder.node, NIC, Place::Last);
    let node = alder.node.clone();
    // Which of the three saw all that was sent.
    let seen = |from: &Host, to: &Host| {
        let counts = || {
            [
                earlier.count(),
                later.count(),
                node.device_counters("mirror").tx_packets,
            ]
        };
        let before = counts();
        send_datagrams(from, to);
        let after = counts();
        [0, 1, 2].map(|index| after[index] - before[index] >= DATAGRAMS)
    };
    assert_eq!(seen(&birch.node, &node), [true; 3]);
    assert_eq!(seen(&birch.pod, &alder.pod), [true, false, false]);

    node.sh("bpftool link detach pinned /sys/fs/bpf/overlay/links/*-overlay_wire");
    timed("a detached program", || {
        ensure!(!repairs(&alder.agent).is_empty(), "no repair is logged");
        Ok(())
    });
    assert_carries(&alder, &birch, Tc);
    assert_eq!(seen(&birch.node, &node), [true; 3]);

    alder.pod.delete().unwrap();
    alder.agent.kill();
    node.overlayctl(&["uninstall"]);
    assert!(!node.exists("/sys/fs/bpf/overlay"));
    assert_eq!(seen(&birch.node, &node), [true; 3]);
}
