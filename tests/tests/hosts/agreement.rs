//! The same sound and spoiled packets go through each datapath, and pods must get the same bytes.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpEcn, Ipv4HeaderSlice};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{Datapath, Host, NIC, Network};

use crate::checks::{PATIENCE, wait_for_exchange};
use crate::frames::{Flow, INNER_IP, IP, Link, Packet, VXLAN};
use crate::wire::{Port, mac, tunnel, v4};
use overlay_tests::Dice;

const SEED: u64 = 0x5eed;
const BATCHES: u16 = 60;
/// Few enough for every queue on the way.
const BATCH: u16 = 50;
const ECN: [IpEcn; 4] = [
    IpEcn::NotEct,
    IpEcn::Ect0,
    IpEcn::Ect1,
    IpEcn::CongestionExperienced,
];

/// What a pod's IP layer accepts, without any padding after it.
type Received = BTreeSet<Vec<u8>>;

/// Each packet has a flow and an id of its own, so that none depends on another.
fn packet(dice: &mut Dice, from: Ipv4Addr, to: Ipv4Addr, serial: u16) -> Packet {
    let flow = Flow::new(from, to).with_client_port(20_000 + serial);
    let length = dice.pick(&[0, 1, 17, 64, 700, 1410]);
    let payload = dice.bytes(length);
    let packet = match dice.below(10) {
        0..=2 => flow.udp_with(&payload),
        3..=4 => flow.tcp_with(&payload),
        5 => flow.syn(),
        6 => flow.echo_request(),
        7 => flow.port_unreachable(),
        8 => flow.sctp(),
        _ => flow.udp().with_options(),
    };
    let packet = packet.with_ttl(dice.pick(&[0, 1, 2, 3, 64, 64, 64, 64, 64, 255]));
    let packet = packet
        .with_ecn(dice.pick(&ECN))
        .with(|ip| ip.identification = serial);
    match dice.below(10) {
        0 => packet.cut_to(dice.below(packet.body.len())),
        _ => packet,
    }
}

/// Spoils half of the frames, from `start` on. Their pod's packet begins at `ip`.
fn spoil(dice: &mut Dice, mut frame: Vec<u8>, start: usize, ip: usize) -> Vec<u8> {
    let at = start + dice.below(frame.len().min(ip + 40) - start);
    match dice.below(10) {
        0 => frame.truncate(at),
        1 => frame.extend(
            dice.bytes(9)
                .iter()
                .take(1464_usize.saturating_sub(frame.len())),
        ),
        2 => frame[at] ^= 1 << dice.below(8),
        3..=4 => {
            frame[at] ^= 1 << dice.below(8);
            // A sender that means it has a valid checksum.
            let length = usize::from(frame[ip] & 0xf) * 4;
            if let Some(header) = frame[ip..].get_mut(..length.max(20)) {
                header[10..12].fill(0);
                let sum = checksum(header);
                header[10..12].copy_from_slice(&sum);
            }
        }
        _ => {}
    }
    frame
}

/// Of the bytes themselves: a parsed header has lost its reserved bit.
fn checksum(header: &[u8]) -> [u8; 2] {
    Sum16BitWords::new()
        .add_slice(header)
        .ones_complement()
        .to_ne_bytes()
}

fn accepted(frame: &[u8]) -> Option<Vec<u8>> {
    let header = Ipv4HeaderSlice::from_slice(&frame[IP..]).ok()?;
    let packet = frame[IP..].get(..header.total_len().into())?;
    let is_sound = checksum(header.slice()) == [0, 0];
    (is_sound && packet.len() >= header.slice().len()).then(|| packet.to_vec())
}

/// Sends the seeded packets from `from`'s address, in the frames that `wrap` makes.
fn deliveries(
    port: &Port,
    from: &Host,
    to: &Host,
    wrap: impl Fn(&Packet, Option<&mut Dice>) -> Vec<u8>,
) -> Received {
    let (mut dice, mut received) = (Dice(SEED), Received::new());
    let ear = Port::open(to, "eth0");
    for batch in 0..BATCHES {
        for serial in batch * BATCH..(batch + 1) * BATCH {
            let packet = packet(&mut dice, v4(from), v4(to), serial);
            port.send(&wrap(&packet, Some(&mut dice)));
        }
        let last = format!("the end of batch {batch}");
        port.send(&wrap(
            &Flow::new(v4(from), v4(to)).udp_with(last.as_bytes()),
            None,
        ));
        loop {
            let frame = ear.receive(PATIENCE).expect(&last);
            received.extend(accepted(&frame));
            if frame.ends_with(last.as_bytes()) {
                break;
            }
        }
    }
    // The last packet may have overtaken those that the kernel path carries.
    while let Some(frame) = ear.receive(Duration::from_millis(300)) {
        received.extend(accepted(&frame));
    }
    // A node's errors about packets of an earlier round are no deliveries.
    received.retain(|packet| !matches!(packet[12..16], [10, 71, _, 0 | 1]));
    received
}

fn received_with(datapath: Datapath) -> [(&'static str, Received); 3] {
    let network = Network::start([datapath; 2]);
    let [alder, birch] = &network.members;
    let neighbour = alder.node.add_pod("neighbour");
    for pod in [&neighbour, &birch.pod] {
        wait_for_exchange(&alder.pod, pod, 3000);
    }
    // Pods that answered would send packets of their own.
    for pod in [&alder.pod, &neighbour, &birch.pod] {
        pod.sh("iptables -t raw -P PREROUTING DROP");
    }
    let tunnel = tunnel(&birch.node, &alder.node);
    let from_wire = deliveries(
        &Port::open(&birch.node, NIC),
        &birch.pod,
        &alder.pod,
        |packet, dice| {
            let Some(dice) = dice else {
                return tunnel.frame(packet);
            };
            let frame = tunnel
                .with(|tunnel| tunnel.ecn = dice.pick(&ECN))
                .frame(packet);
            spoil(dice, frame, VXLAN, INNER_IP)
        },
    );
    let link = Link {
        from: mac(&alder.pod, "eth0"),
        to: mac(&alder.node, &alder.pod.host_device()),
    };
    let port = Port::open(&alder.pod, "eth0");
    let [to_remote, to_local] = [&birch.pod, &neighbour].map(|to| {
        deliveries(&port, &alder.pod, to, |packet, dice| match dice {
            Some(dice) => spoil(dice, link.frame(packet), IP, IP),
            None => link.frame(packet),
        })
    });
    let fast = alder.node.status().fast_packets();
    assert_eq!(
        fast > u64::from(BATCHES * BATCH) / 2,
        datapath != Kernel,
        "{fast} took the fast path"
    );
    [
        ("from the wire", from_wire),
        ("to another node", to_remote),
        ("on one node", to_local),
    ]
}

#[test]
fn every_datapath_gives_a_pod_the_same_packets() {
    let expected = received_with(Kernel);
    let mut differences = Vec::new();
    for datapath in [Tc, Xdp] {
        for ((way, kernel), (_, fast)) in expected.iter().zip(received_with(datapath)) {
            println!(
                "{way}: {} of {} arrive",
                kernel.len(),
                BATCHES * (BATCH + 1)
            );
            assert!(kernel.len() > usize::from(BATCHES * BATCH) / 4);
            for packet in kernel.symmetric_difference(&fast) {
                let only = if kernel.contains(packet) {
                    "misses"
                } else {
                    "adds"
                };
                let head = &packet[..packet.len().min(40)];
                differences.push(format!("{way}, {datapath} {only} {head:02x?}"));
            }
        }
    }
    assert!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences.join("\n")
    );
}
