//! Real ESP, which a build machine's kernel may lack.

use std::io::Read;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::live::{wait_for_exchange, wait_for_fast_path};
use overlay_tests::{Connection, EchoServer, Family, Member, Protocol, wait_until};
use socket2::{Domain, Socket, Type};

use crate::site::{PATIENCE, on_shared_network, problem};

const ECHOES: usize = 50;
const KEY: &str = "0x000102030405060708090a0b0c0d0e0f10111213";

#[derive(Debug, Default)]
struct Captured {
    esp: usize,
    bare_vxlan: usize,
}

/// What `near`'s devices carry, either way, while its pod talks to `far`'s.
fn capture(near: &Member, far: &Member, family: Family) -> Captured {
    let (from, to) = (near.pod.using(family), far.pod.using(family));
    wait_for_exchange(&from, &to, 64);
    let server = EchoServer::start(&to, 0);
    let flow = Connection::open(Protocol::Udp, &from, server.address).unwrap();
    let everything = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
    let open = || Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(everything));
    let mut tap = near.node.run(open).unwrap();
    let (mut captured, mut packet) = (Captured::default(), [0; 64]);
    for _ in 0..ECHOES {
        flow.echo(200).unwrap();
        while tap.read(&mut packet).is_ok() {
            let (protocol, port) = match packet[0] >> 4 {
                4 => (packet[9], &packet[22..24]),
                6 => (packet[6], &packet[42..44]),
                _ => continue,
            };
            match i32::from(protocol) {
                libc::IPPROTO_ESP => captured.esp += 1,
                libc::IPPROTO_UDP if port == 8472_u16.to_be_bytes() => captured.bare_vxlan += 1,
                _ => {}
            }
        }
    }
    println!("{family:?}: {captured:?}");
    captured
}

fn require_esp(own: &Member, other: &Member) {
    for family in Family::BOTH {
        let [own_address, other_address] =
            [own, other].map(|member| member.node.using(family).address);
        for (direction, from, to) in [
            ("in", other_address, own_address),
            ("out", own_address, other_address),
        ] {
            own.node.sh(&format!(
                "ip xfrm state add src {from} dst {to} proto esp spi 0x1000 aead 'rfc4106(gcm(aes))' {KEY} 128
                 ip xfrm policy add src {from} dst {to} proto udp dport 8472 dir {direction} tmpl proto esp"
            ));
        }
    }
}

#[test]
#[ignore = "runs in a guest"]
fn m1_every_tunnel_packet_is_in_esp_once_a_policy_asks_for_it() {
    on_shared_network(|alder, birch| {
        let pairs = [(&*alder, &*birch), (&*birch, &*alder)];
        let wait_for_datapaths = |datapaths: [_; 2]| {
            wait_until("the datapaths", PATIENCE, || {
                pairs.map(|(own, _)| own.node.status().datapath) == datapaths.map(Some)
            });
        };
        assert!(capture(alder, birch, Family::V4).bare_vxlan >= 2 * ECHOES);

        pairs
            .iter()
            .for_each(|(own, other)| require_esp(own, other));
        wait_for_datapaths([Kernel; 2]);
        assert!(problem(&birch.node, "IPsecPolicyApplies").contains("covers the tunnel"));
        for family in Family::BOTH {
            let captured = capture(alder, birch, family);
            assert!(
                captured.esp >= 2 * ECHOES && captured.bare_vxlan == 0,
                "{captured:?}"
            );
        }

        for (own, _) in pairs {
            own.node.sh("ip xfrm policy flush; ip xfrm state flush");
        }
        wait_for_datapaths([Tc, Xdp]);
        pairs
            .iter()
            .for_each(|(own, other)| wait_for_fast_path(own, &other.pod));
    });
}
