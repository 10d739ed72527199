//! The fast path writes the next hop's MAC itself, and must never hold on to a dead one.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{Connection, EchoServer, Fabric, NIC, NodeSpec, Protocol};

use crate::checks::{exchange, join, side_by_side, timed, tunnelled, wait_for_fast_path};

#[test]
fn u9_a_flushed_changed_or_replaced_next_hop_is_found_again() {
    side_by_side([Tc, Kernel], |datapath| {
        let (fabric, cluster) = (Fabric::new(), [NodeSpec::alder(), NodeSpec::cedar()]);
        let flags = ["--datapath", &datapath.to_string()];
        let [alder, cedar] = cluster
            .each_ref()
            .map(|spec| join(fabric.add_node(spec), &cluster, &flags));
        // The kernel's own recovery takes up to a minute by default. Both paths obey these.
        for (key, value) in [
            ("base_reachable_time_ms", "500"),
            ("delay_first_probe_time", "1"),
            ("retrans_time_ms", "200"),
        ] {
            alder
                .node
                .set_net_sysctl(&format!("ipv4/neigh/{NIC}/{key}"), value);
        }
        let server = EchoServer::start(&cedar.pod, 0);
        let connection = Connection::open(Protocol::Udp, &alder.pod, server.address).unwrap();
        for round in 1..=3 {
            for node in [&alder.node, &cedar.node] {
                node.forget_neighbours(&format!("dev {NIC}"));
            }
            connection.echo(64).expect("the first packet waits for ARP");
            let fast = if datapath == Tc { round } else { 0 };
            assert_eq!(tunnelled(&alder.node), [fast; 2]);
        }

        let recovers = |what: &str| {
            timed(&format!("{datapath}: {what}"), || {
                exchange(&alder.pod, &cedar.pod, 64)
            });
            if datapath == Tc {
                wait_for_fast_path(&alder, &cedar.pod);
            }
        };
        fabric.sh("ip link set lan0 address 02:fa:00:00:00:77");
        recovers("a router with a new MAC");
        alder
            .node
            .sh(&format!("ip link set {NIC} address 02:fa:00:00:00:78"));
        fabric.forget_neighbours("dev lan0");
        recovers("a NIC with a new MAC");
        fabric.sh("ip address del 192.0.2.1/24 dev lan0
                   ip address add 192.0.2.2/24 dev lan0
                   ip link set lan0 address 02:fa:00:00:00:79");
        alder.node.sh("ip route replace default via 192.0.2.2");
        recovers("another router");
    });
}
