//! Each way that a translated flow's packets can take.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::checks::services::{
    ECHO_PORT, NatMaps, QUIET_PORT, Site, TIMEOUT, assert_close_cleanly,
};
use overlay_tests::checks::{Layout, PATIENCE, Way, exchange_through};
use overlay_tests::{
    Connection, Family, Offloads, Protocol, ProxyMode, Service, ping, wait_for, wait_until,
};

use crate::site::{expose_backends, keep_flows_young, start, start_plain};

#[test]
fn the_kernel_path_carries_none_of_a_translated_flow() {
    for (layout, datapath, mode, way) in [
        (Layout::DUAL, Tc, ProxyMode::Iptables, Way::Tunnel),
        (Layout::DUAL, Xdp, ProxyMode::Nftables, Way::Tunnel),
        (Layout::DIRECT, Tc, ProxyMode::Nftables, Way::Direct),
    ] {
        let mut site = start(layout, datapath, mode);
        for family in Family::BOTH {
            site.use_family(family);
            let [remote, local] =
                expose_backends(&mut site, ECHO_PORT).map(|to| to.cluster_address);
            wait_for("neighbours", PATIENCE, || {
                ping(&site.client, site.remote.pod.address)
            });
            // With offloads off, the backend verifies every checksum.
            for offloads in [Offloads::On, Offloads::Off] {
                for node in [&site.near, &site.far] {
                    node.set_offloads(offloads);
                }
                for pod in [&site.client, &site.neighbour.pod, &site.remote.pod] {
                    pod.set_device_offloads("eth0", offloads);
                }
                let case = format!("{family:?} by {datapath} with offloads {offloads:?}");
                let [near, far] = exchange_through(
                    &site.client,
                    remote,
                    &site.remote.pod,
                    [&site.near, &site.far],
                );
                near.assert_only(way, datapath, &case);
                far.assert_only(way, Tc, &case);
                let [near] =
                    exchange_through(&site.client, local, &site.neighbour.pod, [&site.near]);
                near.assert_only(Way::SameNode, datapath, &case);
            }
        }
        assert_eq!(site.near.status().packets("service_opened"), 16);
    }
}

#[test]
fn a_lasting_flow_has_a_copy_in_conntrack_until_it_ends_and_stays_fast() {
    let mut site = start_plain();
    let services = expose_backends(&mut site, ECHO_PORT);
    let (maps, connections) = (NatMaps::open(&site.near), site.dial_services(&services));
    let copies = |protocol| {
        let list = site
            .near
            .sh(&format!("conntrack -L -p {protocol} --dst-nat"));
        list.lines().count()
    };
    maps.wait_for_copies(&connections);
    assert_eq!(["tcp", "udp"].map(copies), [2, 2]);
    assert!(connections.iter().all(|flow| site.near.translates(flow)));

    // A flush costs them nothing, and the next agent makes the copies again.
    site.near.sh("conntrack -F");
    assert!(connections.iter().all(|flow| site.near.translates(flow)));
    assert!(site.agents[0].process.terminate().success());
    assert_eq!(copies("tcp"), 2);
    site.agents[0].restart();
    site.near.wait_for_ebpf(&services);

    assert_close_cleanly(connections);
    wait_until("the copies to go", PATIENCE, || copies("tcp") == 0);
    site.client.delete().unwrap();
    wait_until("a deleted pod's flows to go", PATIENCE, || maps.is_empty());
    assert_eq!(copies("udp"), 0);
}

/// A flow to [`QUIET_PORT`] that the backend has seen.
struct Conversation {
    client: Connection,
    server: UdpSocket,
}

impl Conversation {
    fn open_each(site: &Site, services: &[Service; 2], port: u16) -> [Self; 2] {
        [0, 1].map(|at| {
            let (pod, to) = (site.backends()[at], services[at].cluster_address);
            let server = pod.run(|| UdpSocket::bind(pod.at(QUIET_PORT))).unwrap();
            server.set_read_timeout(Some(TIMEOUT)).unwrap();
            let client =
                Connection::open_with(Protocol::Udp, &site.client, port, to, TIMEOUT).unwrap();
            client.socket.send(b"hello").unwrap();
            server
                .connect(server.recv_from(&mut [0; 8]).unwrap().1)
                .unwrap();
            Self { client, server }
        })
    }
}

/// Another test's child process may hold the closed socket for a moment, so one datagram is too few.
fn wait_for_refusal(socket: &socket2::Socket, name: &str) {
    wait_until(&format!("a refusal for {name}"), TIMEOUT, || {
        (socket.send(b"anyone?")).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
}

/// The answer to a datagram that nobody listens for must find the socket that sent it.
fn assert_refusals_arrive(
    site: &Site,
    services: &[Service; 2],
    port: u16,
    prepare: impl Fn(&Connection, &UdpSocket),
) {
    for Conversation { client, server } in Conversation::open_each(site, services, port) {
        prepare(&client, &server);
        drop(server);
        wait_for_refusal(&client.socket, &client.to_string());
    }
    for Conversation { client, server } in Conversation::open_each(site, services, port + 1) {
        prepare(&client, &server);
        let name = client.to_string();
        drop(client);
        wait_for_refusal(&server.into(), &format!("the backend of {name}"));
    }
}

fn assert_fragments_pass(connections: &[Connection]) {
    for flow in connections
        .iter()
        .filter(|flow| flow.protocol() == Protocol::Udp)
    {
        for length in [3000, 9000, 60_000, 100] {
            (flow.echo(length)).unwrap_or_else(|error| panic!("{length} bytes by {flow}: {error}"));
        }
    }
}

#[test]
fn icmp_errors_and_fragments_pass_both_ways_with_and_without_a_copy() {
    for (layout, datapath) in [(Layout::DUAL, Xdp), (Layout::DIRECT, Tc)] {
        let mut site = start(layout, datapath, ProxyMode::Iptables);
        let services = Family::BOTH.map(|family| {
            site.use_family(family);
            [ECHO_PORT, QUIET_PORT].map(|port| expose_backends(&mut site, port))
        });
        for knob in ["ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"] {
            site.client.set_net_sysctl(knob, "0");
        }
        for has_copies in [true, false] {
            let maps = match has_copies {
                true => NatMaps::open(&site.near),
                false => keep_flows_young(&mut site),
            };
            let prepare = |client: &Connection, server: &UdpSocket| {
                wait_until("a copy", PATIENCE, || {
                    client.socket.send(b"again").unwrap();
                    server.recv(&mut [0; 8]).unwrap();
                    let flags = maps.flags(client).expect("eBPF has the flow");
                    (flags & overlay_common::services::flag::COPIED != 0) == has_copies
                });
            };
            for (family, [echoing, quiet]) in Family::BOTH.into_iter().zip(&services) {
                println!("{family:?} by {datapath}, with copies: {has_copies}");
                site.use_family(family);
                let connections = site.dial_services(echoing);
                if has_copies {
                    maps.wait_for_copies(&connections);
                }
                assert_fragments_pass(&connections);
                assert!(connections.iter().all(|flow| site.near.translates(flow)));
                assert_refusals_arrive(&site, quiet, 5000 + 2 * u16::from(has_copies), prepare);

                // A flow that begins with a fragment is kube-proxy's, also for its later packets.
                let late =
                    Connection::open(Protocol::Udp, &site.client, echoing[0].cluster_address)
                        .unwrap();
                late.echo(5000).unwrap();
                assert!(!site.near.translates(&late));
            }
        }
    }
}

#[test]
fn the_hosts_own_too_big_reaches_the_client() {
    let mut site = start(Layout::DUAL, Tc, ProxyMode::Iptables);
    let services = Family::BOTH.map(|family| {
        site.use_family(family);
        expose_backends(&mut site, ECHO_PORT)
    });
    let maps = keep_flows_young(&mut site);
    // Both ends then offer segments that the tunnel cannot carry.
    let mtu = site.client.mtu("eth0");
    for pod in [&site.client, &site.remote.pod] {
        pod.sh("ip link set eth0 mtu 1500");
        (pod.sandbox.node).sh(&format!("ip link set {} mtu 1500", pod.host_device()));
    }
    for [remote, _] in &services {
        let to: SocketAddr = remote.cluster_address;
        let connection = Connection::open(Protocol::Tcp, &site.client, to).unwrap();
        connection.echo(200_000).unwrap();
        assert!(maps.flags(&connection).is_some());
        let route = site.client.sh(&format!("ip route get {}", to.ip()));
        assert!(route.contains(&format!("mtu {mtu}")), "{route}");
    }
    assert!(site.near.status().packets("too_big") >= 2);
}
