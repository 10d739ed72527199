//! Real packets on each path, where a test run of a program cannot show what the kernel does next.

use std::io::{Read, Write};
use std::net::SocketAddr;

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::checks::Way;
use overlay_tests::checks::paths::{assert_way, tunnel_address};
use overlay_tests::{EchoServer, Family, Host, Offloads, Protocol, ping, seen_as, transfer};
use socket2::{Domain, Socket, Type};

use crate::site::{Carried, PATIENCE, TRANSFER_BYTES, assert_exchange, on_shared_network};

#[test]
#[ignore = "runs in the guests"]
fn the_mesh_takes_the_fast_path_with_offloads_on_and_off() {
    on_shared_network(|alder, birch| {
        ping(&alder.pod, birch.pod.address).unwrap();
        for offloads in [Offloads::Off, Offloads::On] {
            for member in [&*alder, &*birch] {
                member.node.set_offloads(offloads);
            }
            let [tc, xdp] = Carried::during([&alder.node, &birch.node], || {
                assert_exchange(&alder.pod, &birch.pod);
                assert_exchange(&birch.pod, &alder.pod);
            });
            tc.assert_fast("decap");
            xdp.assert_fast("decap_xdp");
        }
        let neighbour = alder.node.add_pod("neighbour");
        let [local] = Carried::during([&alder.node], || assert_exchange(&alder.pod, &neighbour));
        assert!(local.bytes("local") > 2 * TRANSFER_BYTES as u64);
        let host = alder
            .node
            .with_address(tunnel_address(&alder.node, Family::V4));
        assert_exchange(&host, &birch.pod);
        neighbour.delete().unwrap();
    });
}

#[test]
#[ignore = "runs in the guests"]
fn ipv6_takes_the_fast_path_with_offloads_on_and_off() {
    on_shared_network(|alder, birch| {
        for offloads in [Offloads::Off, Offloads::On] {
            for member in [&*alder, &*birch] {
                member.node.set_offloads(offloads);
            }
            assert_way([alder, birch], [Tc, Xdp], Family::V6, Way::Tunnel);
        }
    });
}

#[test]
#[ignore = "runs in the guests"]
fn a_translated_flow_comes_back_through_the_stack() {
    on_shared_network(|alder, birch| {
        let server = EchoServer::start(&birch.pod, 0);
        let service = SocketAddr::from(([10, 96, 0, 10], 80));
        alder.node.sh(&format!(
            "nft 'add table ip service
             add chain ip service translate {{ type nat hook prerouting priority dstnat; }}
             add rule ip service translate ip daddr {} meta l4proto {{ tcp, udp }} dnat to {}'",
            service.ip(),
            server.address
        ));
        let [carried] = Carried::during([&alder.node], || {
            for protocol in Protocol::BOTH {
                let seen = seen_as(protocol, &alder.pod, service).unwrap();
                assert_eq!(seen, alder.pod.address);
            }
            transfer(&alder.pod, service, TRANSFER_BYTES).unwrap();
        });
        let through_the_stack = carried.bytes("translated") >= TRANSFER_BYTES as u64;
        assert!(through_the_stack, "{}", carried.summary());
        alder.node.sh("nft delete table ip service");
    });
}

/// Older kernels leave a merged packet marked as tunnelled after its headers are stripped.
#[test]
#[ignore = "runs in the guests"]
fn a_pod_forwards_merged_packets_back_into_the_overlay() {
    on_shared_network(|alder, birch| {
        let server = EchoServer::start(&birch.pod, 0);
        let gateway = alder.node.add_pod("gateway");
        gateway.set_net_sysctl("ipv4/ip_forward", "1");
        gateway.set_net_sysctl("ipv4/conf/all/send_redirects", "0");
        gateway.set_net_sysctl("ipv4/conf/eth0/send_redirects", "0");
        gateway.sh(&format!(
            "nft 'add table ip relay
             add chain ip relay inward {{ type nat hook prerouting priority dstnat; }}
             add chain ip relay outward {{ type nat hook postrouting priority srcnat; }}
             add rule ip relay inward tcp dport 80 dnat to {}
             add rule ip relay outward masquerade'",
            server.address
        ));
        for offloads in [Offloads::Off, Offloads::On] {
            alder.node.set_offloads(offloads);
            // A veth merges by itself only what came in a burst, unless it may wait for more.
            let wait = if offloads == Offloads::Off {
                2_000_000
            } else {
                0
            };
            alder.node.sh(&format!(
                "echo {wait} > /sys/class/net/{}/gro_flush_timeout",
                overlay_tests::NIC
            ));
            let [carried] = Carried::during([&alder.node], || {
                transfer(&birch.pod, gateway.at(80), TRANSFER_BYTES)
                    .unwrap_or_else(|error| panic!("with {offloads:?}: {error}"));
            });
            println!("with offloads {offloads:?}: {}", carried.summary());
            let was_merged = carried.bytes("decap") > 1500 * carried.packets("decap");
            assert!(was_merged || offloads == Offloads::On);
        }
        gateway.delete().unwrap();
    });
}

#[test]
#[ignore = "runs in the guests"]
fn sctp_passes_between_pods_by_the_kernel_path() {
    let open = |host: &Host| {
        let sctp = libc::IPPROTO_SCTP.into();
        let socket = host.run(|| Socket::new(Domain::IPV4, Type::STREAM, Some(sctp)));
        let socket = socket.expect("an SCTP socket");
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        socket
    };
    on_shared_network(|alder, birch| {
        let (client, listener) = (open(&alder.pod), open(&birch.pod));
        let address = birch.pod.at(3868).into();
        listener.bind(&address).unwrap();
        listener.listen(1).unwrap();
        let [carried] = Carried::during([&alder.node], || {
            client.connect_timeout(&address, PATIENCE).unwrap();
            let (server, peer) = listener.accept().unwrap();
            assert_eq!(peer.as_socket().unwrap().ip(), alder.pod.address);
            let message: Vec<_> = (0..10_000_u32).flat_map(u32::to_be_bytes).collect();
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                from.write_all(&message).unwrap();
                let mut received = vec![0; message.len()];
                to.read_exact(&mut received).unwrap();
                assert!(received == message);
            }
        });
        let by_the_kernel = carried
            .packets("other_protocol")
            .min(carried.kernel_packets);
        assert!(by_the_kernel > 0, "{}", carried.summary());
    });
}
