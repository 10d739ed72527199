//! Flows that outlive a change, or that have packets which the fast path cannot carry.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use aya::maps::{Array, Map, MapData};
use overlay_common::address::Ipv4;
use overlay_common::policy::{FLOWS_PER_POD, pod_slot};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::policy::pods_with;
use overlay_tests::checks::{Layout, PATIENCE, Way, exchange, while_echoing};
use overlay_tests::{
    Connection, EchoServer, Family, Host, Node, NumberedStream, Protocol, transfer, wait_until,
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::site::{Member, Site, denied_packets, wait_until_fast};

const PINS: &str = "/sys/fs/bpf/overlay/flows-v1-policy";

/// Both are isolated both ways, and only the client may connect.
fn allow_client_to_server(site: &Site) -> [Value; 3] {
    let rule = |selected, direction: &str, peers: &str, other| {
        let mut spec = pods_with("app", selected);
        spec[direction] = json!([{ peers: [pods_with("app", other)] }]);
        site.policy(&format!("shop/{direction}"), spec)
    };
    [
        rule("server", "ingress", "from", "client"),
        rule("client", "egress", "to", "server"),
        site.deny_all("shop"),
    ]
}

fn client_and_server(site: &mut Site) -> [Member; 2] {
    [(0, "shop/client"), (1, "shop/server")].map(|(node, name)| site.add_pod(node, name))
}

#[track_caller]
fn wait_until_isolated(site: &Site, [client, server]: &[Member; 2]) {
    let alder = Host::clone(&site.nodes[0]);
    site.wait_for(
        "isolation",
        &[
            (client, server, 80, true),
            (server, client, 80, false),
            (&alder, server, 80, false),
        ],
    );
    site.nodes.iter().for_each(wait_until_fast);
}

/// The client's end and the server's.
fn silent_connection(client: &Host, server: &Host, port: u16) -> (TcpListener, [TcpStream; 2]) {
    let listener = server.run(|| TcpListener::bind(server.at(port))).unwrap();
    let near = client
        .run(|| TcpStream::connect_timeout(&server.at(port), PATIENCE))
        .unwrap();
    near.set_read_timeout(Some(PATIENCE)).unwrap();
    let far = listener.accept().unwrap().0;
    (listener, [near, far])
}

#[track_caller]
fn assert_server_is_heard((_, [near, far]): &mut (TcpListener, [TcpStream; 2])) {
    far.write_all(b"news").unwrap();
    near.read_exact(&mut [0; 4]).expect("the server's news");
}

#[test]
fn allowed_connections_outlive_isolation_restarts_and_a_change_of_datapath() {
    let mut site = Site::start(Layout::DUAL, &[Tc, Xdp]);
    site.nodes.iter().for_each(|node| node.keep_receive_queue());
    let pods = client_and_server(&mut site);
    let pairs = Family::BOTH.map(|family| pods.each_ref().map(|pod| pod.using(family)));
    let mut silent = pairs
        .each_ref()
        .map(|[client, server]| silent_connection(client, server, 7001));
    let servers = pairs
        .each_ref()
        .map(|[_, server]| EchoServer::start(server, 7000));
    let open = |protocol| {
        servers
            .each_ref()
            .map(|it| Connection::open(protocol, &pods[0], it.address).unwrap())
    };
    let (early, backwards) = (
        open(Protocol::Tcp),
        silent_connection(&pods[1], &pods[0], 7002),
    );
    while_echoing(&early, || {
        allow_client_to_server(&site);
        wait_until_isolated(&site, &pods);
    });
    silent.iter_mut().for_each(assert_server_is_heard);
    // Its server may open connections to its client, but that is not who opened this one.
    let before = denied_packets(&site.nodes[0]);
    (&backwards.1[1]).write_all(b"news").unwrap();
    wait_until("a denial", PATIENCE, || {
        denied_packets(&site.nodes[0]) != before
    });
    drop(backwards);
    for [client, server] in &pairs {
        let counts = exchange(client, server, [&site.nodes[0], &site.nodes[1]]);
        counts[0].assert_only(Way::Tunnel, Tc, "under policy");
        counts[1].assert_only(Way::Tunnel, Xdp, "under policy");
    }

    let busy = Vec::from_iter([early, open(Protocol::Udp)].into_iter().flatten());
    let stream = NumberedStream::start(&pods[0], &pods[1]);
    while_echoing(&busy, || {
        site.agents.iter_mut().for_each(|agent| agent.restart());
        // Each changes the classes and the rules, but not this verdict.
        for port in 9000..9010 {
            let from = [
                pods_with("app", "client"),
                pods_with("round", &port.to_string()),
            ];
            let rules = json!([{ "from": from }, { "ports": [{ "port": port }] }]);
            site.policy(
                "shop/ingress",
                json!({ "podSelector": { "matchLabels": { "app": "server" } }, "ingress": rules }),
            );
        }
        for datapaths in [[Kernel; 2], [Tc, Xdp]] {
            (site.agents.iter_mut().zip(datapaths)).for_each(|(agent, to)| agent.switch_to(to));
            silent.iter_mut().for_each(assert_server_is_heard);
            site.assert(
                "after a switch",
                &[
                    (&pods[0], &pods[1], 80, true),
                    (&pods[1], &pods[0], 80, false),
                ],
            );
        }
    });
    stream.finish().assert_lossless();

    site.policy(
        "shop/ingress",
        json!({ "podSelector": { "matchLabels": { "app": "server" } } }),
    );
    site.wait_for("the revocation", &[(&pods[0], &pods[1], 80, false)]);
    for connection in &busy {
        connection
            .socket
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        assert!(
            connection.echo(10).is_err(),
            "{connection} outlives its rule"
        );
    }
    // As if the agent had died in the middle of its next write.
    site.agents[1].kill();
    site.nodes[1].sh(&format!(
        "bpftool map update pinned {PINS}/policy_gate key 0 0 0 0 value 1 0 0 1 0 0 0 0"
    ));
    for connection in &busy {
        assert!(
            connection.echo(10).is_err(),
            "{connection} passes during a pause"
        );
    }
}

fn send_bare_ack(from: &Host, source_port: u16, to: &Host) {
    let socket = from.run(|| {
        Socket::new(
            Domain::for_address(to.at(0)),
            Type::RAW,
            Some(libc::IPPROTO_TCP.into()),
        )
    });
    let ports = [source_port, 40_000].map(u16::to_be_bytes).concat();
    let segment = [&ports[..], &[0; 8], &[0x50, 0x10, 1, 0], &[0; 4]].concat();
    socket.unwrap().send_to(&segment, &to.at(0).into()).unwrap();
}

#[test]
fn fragments_options_and_errors_follow_their_flow_and_nothing_else_passes_as_a_reply() {
    let mut site = Site::start(Layout::DUAL, &[Tc, Tc]);
    let pods = client_and_server(&mut site);
    let [near, far] =
        [(1, "bank/near"), (0, "bank/far")].map(|(node, name)| site.add_pod(node, name));
    allow_client_to_server(&site);
    wait_until_isolated(&site, &pods);
    let birch = &site.nodes[1];
    for family in Family::BOTH {
        let [client, server] = pods.each_ref().map(|pod| pod.using(family));
        let echo = EchoServer::start(&server, 7000);
        for lengths in [[9000, 100], [100, 9000]] {
            let flow = Connection::open(Protocol::Udp, &client, echo.address).unwrap();
            lengths
                .into_iter()
                .try_for_each(|length| flow.echo(length))
                .unwrap();
        }
        // A small request, whose reply alone is in fragments.
        let socket = server.run(|| UdpSocket::bind(server.at(7001))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let flow = Connection::open(Protocol::Udp, &client, server.at(7001)).unwrap();
        flow.socket.send(b"?").unwrap();
        socket
            .send_to(&[0; 9000], socket.recv_from(&mut [0]).unwrap().1)
            .unwrap();
        assert_eq!((&flow.socket).read(&mut [0; 9001]).unwrap(), 9000);
        let closed = Connection::open(Protocol::Udp, &client, server.at(7002)).unwrap();
        assert_eq!(
            closed.echo(10).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );

        let arrivals = || server.device_counters("eth0").rx_bytes;
        let before = arrivals();
        for stranger in [&near, &far] {
            let flow = Connection::open(Protocol::Udp, stranger, server.at(7001)).unwrap();
            let denied = denied_packets(birch).iter().sum::<u64>();
            flow.socket.send(&[0; 9000]).unwrap();
            if family == Family::V4 {
                const NO_OPERATIONS: [u8; 4] = [1; 4];
                // SAFETY: the length is that of the options.
                let set = unsafe {
                    let socket = std::os::fd::AsRawFd::as_raw_fd(&flow.socket);
                    libc::setsockopt(
                        socket,
                        libc::IPPROTO_IP,
                        libc::IP_OPTIONS,
                        NO_OPERATIONS.as_ptr().cast(),
                        4,
                    )
                };
                assert_eq!(set, 0);
            }
            flow.socket.send(&[0; 1000]).unwrap();
            wait_until("both denials", PATIENCE, || {
                denied_packets(birch).iter().sum::<u64>() >= denied + 2
            });
        }
        assert!(
            arrivals() - before < 500,
            "a fragment, or a packet with options, got in"
        );

        // The server may answer the client from that port, but there is nothing to answer.
        let [by_ebpf, _] = denied_packets(birch);
        send_bare_ack(&server, 80, &client);
        send_bare_ack(&near.using(family), 80, &server);
        wait_until("both denials", PATIENCE, || {
            denied_packets(birch)[0] >= by_ebpf + 2
        });
    }

    // Each node's kernel says that the pod's packets are too big.
    let echo = EchoServer::start(&pods[1], 7000);
    for (node, other) in [(0, 1), (1, 0)] {
        let subnet = site.nodes[other].spec.pod_cidrs[0];
        site.nodes[node].sh(&format!(
            "ip route replace {} dev {} mtu 1300",
            site.nodes[other].address,
            overlay_tests::NIC
        ));
        wait_until("a smaller MTU", PATIENCE, || {
            (site.nodes[node].sh(&format!("ip route show {subnet}"))).contains("mtu")
        });
    }
    transfer(&pods[0], echo.address, 300_000).unwrap();
}

fn permits(node: &Node) -> usize {
    node.json(&format!("bpftool --json map dump pinned {PINS}/permits_v4"))
        .as_array()
        .unwrap()
        .len()
}

#[test]
fn a_pod_over_its_quota_gets_no_new_flows_and_ended_flows_go_without_an_agent() {
    let mut site = Site::start(Layout::IPV4, &[Tc]);
    let pods = ["shop/client", "shop/server"].map(|name| site.add_pod(0, name));
    let ([client, server], alder) = (&pods, site.nodes[0].clone());
    let echo = EchoServer::start(server, 7000);
    allow_client_to_server(&site);
    site.wait_for(
        "isolation",
        &[(client, server, 80, true), (server, client, 80, false)],
    );
    wait_until_fast(&alder);
    let held = Connection::open(Protocol::Tcp, client, echo.address).unwrap();

    // One socket makes a flow for each port.
    let sockets = [(); 5].map(|()| client.run(|| UdpSocket::bind(client.at(0))).unwrap());
    for (socket, port) in sockets
        .iter()
        .flat_map(|it| (10_000..=u16::MAX).map(move |port| (it, port)))
    {
        socket.send_to(b"", server.at(port)).unwrap();
    }
    overlay_tests::checks::live::wait_for_problem(&alder, "PolicyFlowsFull");
    site.agents[0].kill();
    let before = alder.status().packets("policy_flows_full");
    site.assert("a full quota", &[(client, server, 80, false)]);
    assert_eq!(alder.status().packets("policy_flows_full"), before + 2);
    held.echo(1000).unwrap();
    let usage = alder
        .run(|| MapData::from_pin(format!("{PINS}/policy_usage")))
        .unwrap();
    let usage: Array<_, u64> = Map::Array(usage).try_into().unwrap();
    let std::net::IpAddr::V4(address) = client.address else {
        unreachable!()
    };
    assert_eq!(
        usage.get(&pod_slot(Ipv4::from(address)), 0).unwrap(),
        FLOWS_PER_POD
    );

    alder.set_net_sysctl("netfilter/nf_conntrack_udp_timeout", "1");
    site.agents[0].restart();
    site.wait_for("room", &[(client, server, 80, true)]);
    wait_until("the sweep", PATIENCE, || {
        overlay_tests::checks::live::problem(&alder, "PolicyFlowsFull").is_none()
    });

    site.agents[0].kill();
    const CONNECTIONS: usize = 20_000;
    let listener = server.run(|| TcpListener::bind(server.at(7001))).unwrap();
    client.run(|| {
        for _ in 0..CONNECTIONS {
            let _near = TcpStream::connect(server.at(7001)).unwrap();
            drop(listener.accept().unwrap());
        }
    });
    // Each has two entries, since both of its ends are here.
    assert!(permits(&alder) < CONNECTIONS, "{}", permits(&alder));
    held.echo(1000).unwrap();
}
