//! Running out of room for flows may cost speed, but never a connection.

use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::{
    ECHO_PORT, FlowMaps, PendingReply, QUIET_PORT, Site, assert_close_cleanly, assert_work,
};
use overlay_tests::{Connection, Datapath, Protocol, ProxyMode, Service, transfer, wait_until};

/// Thousands of short flows, direct and translated.
fn flood(site: &Site, services: &[Service; 2]) {
    let direct = site.backends().map(|pod| pod.at(ECHO_PORT));
    let translated = services.each_ref().map(|service| service.cluster_address);
    site.client.run(|| {
        for target in direct.into_iter().chain(translated) {
            for port in 20_000..21_000 {
                let socket = std::net::UdpSocket::bind(site.client.at(port)).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                socket.send_to(b"flood", target).unwrap();
                let (_, replier) = socket.recv_from(&mut [0; 8]).unwrap();
                assert_eq!(replier, target, "the reply to port {port}");
            }
        }
    });
    for target in direct.into_iter().chain(translated) {
        for _ in 0..50 {
            transfer(&site.client, target, 10).unwrap();
        }
    }
}

fn connections_outlast_a_full_map(datapath: Datapath, mode: ProxyMode) {
    let mut site = Site::start(datapath, mode);
    let services = site.expose_backends(ECHO_PORT);
    let quiet = site.expose_backends(QUIET_PORT);
    let mut maps = FlowMaps::of(&site);
    let dial_all = || [site.dial_backends(), site.dial_services(&services)];
    let ([direct, translated], only_closed) = (dial_all(), dial_all());
    assert!(direct.iter().all(|flow| site.is_fast(flow)));
    assert!(!translated.iter().any(|flow| site.is_fast(flow)));
    let recorded_requests = PendingReply::ask_each(&site, &quiet);

    maps.iter_mut().for_each(FlowMaps::fill);
    flood(&site, &services);
    assert!(site.near.status().packets("flow_map_full") > 0);
    maps[0].sweep();

    only_closed.into_iter().for_each(assert_close_cleanly);
    assert_work(&direct);
    assert_work(&translated);
    assert!(!direct.iter().any(|flow| site.is_fast(flow)));
    for request in recorded_requests {
        request.assert_arrives();
    }
    maps[0].fill();
    let unrecorded = site.dial_services(&services);
    let unrecorded_requests = PendingReply::ask_each(&site, &quiet);
    assert!(!maps[0].holds(&unrecorded[0], site.remote.pod.at(ECHO_PORT)));
    maps[0].sweep();
    for request in &unrecorded_requests {
        request.assert_arrives();
    }

    maps.iter_mut().for_each(FlowMaps::make_room);
    wait_until("the pods to return to the fast path", PATIENCE, || {
        direct.iter().all(|flow| site.is_fast(flow))
    });
    for request in &unrecorded_requests {
        request.assert_arrives();
    }
    for connections in [direct, translated, unrecorded] {
        assert_work(&connections);
        assert_close_cleanly(connections);
    }
}

#[test]
fn connections_outlast_a_full_map_and_speed_returns_with_tc_and_iptables() {
    connections_outlast_a_full_map(Datapath::Tc, ProxyMode::Iptables);
}

#[test]
fn connections_outlast_a_full_map_and_speed_returns_with_xdp_and_nftables() {
    connections_outlast_a_full_map(Datapath::Xdp, ProxyMode::Nftables);
}

#[test]
fn a_flood_of_flows_leaves_idle_connections_on_their_paths() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Nftables);
    let services = site.expose_backends(ECHO_PORT);
    let quiet = site.expose_backends(QUIET_PORT);
    let (direct, translated) = (site.dial_backends(), site.dial_services(&services));
    let requests = PendingReply::ask_each(&site, &quiet);
    flood(&site, &services);
    requests.iter().for_each(PendingReply::assert_arrives);
    assert!(direct.iter().all(|flow| site.is_fast(flow)));
    assert_work(&translated);
    assert_close_cleanly(direct);
    assert_close_cleanly(translated);
}

#[test]
fn ended_flows_leave_the_map_and_idle_ones_stay() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Iptables);
    let [service, _] = site.expose_backends(ECHO_PORT);
    let maps = FlowMaps::open(&site.near);
    for timeout in ["tcp_timeout_time_wait", "udp_timeout"] {
        let key = format!("netfilter/nf_conntrack_{timeout}");
        site.near.set_net_sysctl(&key, "5");
    }
    let backend = site.remote.pod.at(ECHO_PORT);
    let [idle, closed, expired] = [Protocol::Tcp, Protocol::Tcp, Protocol::Udp].map(|protocol| {
        let flow = Connection::open(protocol, &site.client, service.cluster_address).unwrap();
        flow.echo(10).unwrap();
        assert!(maps.holds(&flow, backend));
        flow
    });
    closed.socket.shutdown(std::net::Shutdown::Write).unwrap();
    // Nothing hurries the agent here, so this waits for its regular sweep.
    wait_until("the ended flows to go", 2 * PATIENCE, || {
        !maps.holds(&closed, backend) && !maps.holds(&expired, backend)
    });
    assert!(maps.holds(&idle, backend));
    idle.echo(10).unwrap();
    idle.close().unwrap();
}

#[test]
fn services_keep_working_with_the_agents_down_even_if_the_map_fills() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Iptables);
    let services = site.expose_backends(ECHO_PORT);
    let (direct, old) = (site.dial_backends(), site.dial_services(&services));
    site.agents.iter_mut().for_each(|agent| agent.kill());

    let new = site.dial_services(&services);
    assert!(direct.iter().all(|flow| site.is_fast(flow)));
    let newcomer = site.near.add_pod("newcomer");
    for service in &services {
        transfer(&newcomer, service.cluster_address, 100_000).unwrap();
    }
    FlowMaps::open(&site.near).fill();
    let unrecorded = site.dial_services(&services);
    assert!(site.near.status().packets("flow_map_full") > 0);
    for connections in [direct, old, new, unrecorded] {
        assert_work(&connections);
        assert_close_cleanly(connections);
    }
}
