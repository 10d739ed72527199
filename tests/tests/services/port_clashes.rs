//! A direct and a Service connection from one source port to one backend both work.

use overlay_tests::checks::services::{
    ECHO_PORT, Site, TIMEOUT, assert_close_cleanly, assert_work, port_clashes,
};
use overlay_tests::{Connection, Datapath, EchoServer, Protocol, ProxyMode};

#[test]
fn both_connections_work_in_either_order_and_across_a_switch_of_datapath() {
    for (datapath, mode) in [
        (Datapath::Tc, ProxyMode::Iptables),
        (Datapath::Xdp, ProxyMode::Nftables),
    ] {
        let mut site = Site::start(datapath, mode);
        let services = site.expose_backends(ECHO_PORT);
        port_clashes::in_either_order(&site, &services);
        port_clashes::across_a_switch_of_datapath(&mut site, &services);
    }
}

fn clash_with_a_full_map(open_before: usize, mode: ProxyMode) {
    let mut site = Site::start(Datapath::Tc, mode);
    let services = site.expose_backends(ECHO_PORT);
    port_clashes::with_a_full_map(&site, &services, open_before);
}

#[test]
fn both_connections_work_when_the_map_is_full_from_the_start() {
    clash_with_a_full_map(0, ProxyMode::Iptables);
}

#[test]
fn both_connections_work_when_the_map_fills_between_them() {
    clash_with_a_full_map(1, ProxyMode::Nftables);
}

#[test]
fn a_service_spares_more_direct_connections_from_one_port_than_can_be_remembered() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Nftables);
    let services = site.expose_backends(ECHO_PORT);
    let others = [(); 6].map(|()| EchoServer::start(&site.remote.pod, 0));
    let targets = (others.iter().map(|server| server.address))
        .chain(site.backends().map(|pod| pod.at(ECHO_PORT)))
        .chain(services.iter().map(|service| service.cluster_address));
    let open = |to| Connection::open_with(Protocol::Tcp, &site.client, 40_000, to, TIMEOUT);
    let connections: Vec<_> = targets.map(|to| open(to).unwrap()).collect();
    assert!(site.near.status().packets("untracked_dial") > 0);
    assert_work(&connections);
    assert_close_cleanly(connections);
}
