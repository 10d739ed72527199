//! Checksums as a real wire would carry them.

use std::net::SocketAddr;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{Capture, Connection, EchoServer, Host, Network, Offloads, Protocol};

use crate::checks::kernel_counter;

/// Like older kube-proxies, the rules leave the mark on, so the tunnel packet matches them too.
/// Masquerading that as well would spoil its checksum.
#[test]
fn p1_checksums_are_valid_through_a_mark_and_masquerade_service() {
    let network = Network::start([Tc, Kernel]);
    let service = SocketAddr::from(([10, 96, 0, 10], 80));
    let capture = Capture::start(&network.fabric, "alder", "udp port 8472");
    let [alder, birch] = &network.members;
    for node in [&alder.node, &birch.node] {
        node.set_offloads(Offloads::Off);
        // GRO in the switch would merge frames, and leave their checksums to be redone.
        network
            .fabric
            .sh(&format!("ethtool -K {} gro off", node.name()));
    }
    for (member, other) in [(alder, birch), (birch, alder)] {
        let server = EchoServer::start(&other.pod, 0);
        let translate = format!(
            "ip daddr {} meta l4proto {{ tcp, udp }} meta mark set 0x4000 dnat to {}",
            service.ip(),
            server.address
        );
        member.node.sh(&format!(
            "nft 'add table ip proxy
             add chain ip proxy own {{ type nat hook output priority -100; }}
             add chain ip proxy pods {{ type nat hook prerouting priority -100; }}
             add chain ip proxy leaving {{ type nat hook postrouting priority 100; }}
             add rule ip proxy own {translate}
             add rule ip proxy pods {translate}
             add rule ip proxy leaving meta mark & 0x4000 != 0 meta l4proto {{ tcp, udp }} masquerade fully-random'"
        ));
        let ways: [(&Host, _); 3] = [
            (&member.node, service),
            (&member.pod, service),
            (&member.pod, server.address),
        ];
        for (from, to) in ways {
            for (protocol, length) in [(Protocol::Udp, 1001), (Protocol::Tcp, 20_001)] {
                let echoed =
                    Connection::open(protocol, from, to).and_then(|flow| flow.echo(length));
                echoed.unwrap_or_else(|error| {
                    panic!("{protocol:?} from {} to {to}: {error}", from.name())
                });
            }
        }
    }
    let packets = capture.finish();
    packets.assert_valid_vxlan();
    let outer_checksums = packets.fields(
        "ip.src == 10.71.1.0 || ip.src == 10.71.1.2",
        &["udp.checksum.status"],
    );
    // Both kinds were there: 1 is the kernel's valid checksum, and 3 the fast path's absent one.
    for status in ["1", "3"] {
        assert!(
            outer_checksums.iter().any(|row| row[0].starts_with(status)),
            "{outer_checksums:?}"
        );
    }
    for member in &network.members {
        for counter in ["UdpInCsumErrors", "TcpInCsumErrors"] {
            assert_eq!(
                [&*member.node, &member.pod].map(|host| kernel_counter(host, counter)),
                [0; 2]
            );
        }
    }
}
