//! Flows that would look alike on the wire, and ports that are used again.

use std::io;

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::checks::Layout;
use overlay_tests::checks::services::{
    ECHO_PORT, NatMaps, Site, TIMEOUT, assert_work, port_clashes,
};
use overlay_tests::{Connection, EchoServer, Family, Protocol, ProxyMode, Service};

use crate::site::{
    WITNESS_PORT, expose, expose_backends, keep_flows_young, parse, set_backends, set_mode, start,
    start_plain, witnesses,
};

#[test]
fn a_direct_and_a_service_flow_from_one_port_stay_apart() {
    for (datapath, family) in [(Tc, Family::V4), (Xdp, Family::V6)] {
        let mut site = start(Layout::DUAL, datapath, ProxyMode::Iptables);
        site.use_family(family);
        let services = expose_backends(&mut site, ECHO_PORT);
        port_clashes::in_either_order(&site, &services);
        assert_eq!(site.near.status().packets("service_opened"), 16);
        port_clashes::across_a_switch_of_datapath(&mut site, &services);

        // With no copy, conntrack cannot see the clash by itself.
        site.near.wait_for_ebpf(&services);
        keep_flows_young(&mut site);
        port_clashes::around(&mut site, &services, 43_000, |_| ());
    }
}

fn open_from(site: &Site, port: u16, service: &Service) -> [Connection; 2] {
    let to = service.cluster_address;
    Protocol::BOTH.map(|how| Connection::open_with(how, &site.client, port, to, TIMEOUT).unwrap())
}

#[test]
fn several_services_of_one_backend_share_a_port_whoever_owns_them() {
    let mut site = start_plain();
    let backend = site.far.add_pod("shared");
    let _server = EchoServer::start(&backend, ECHO_PORT);
    let [one, two, sticky] =
        ["one", "two", "sticky"].map(|name| expose(&mut site, name, ECHO_PORT, &[&backend]));
    let affinity = serde_json::json!({ "spec": { "sessionAffinity": "ClientIP" } });
    site.plane()
        .patch(&format!("service/{}", sticky.name), &affinity);
    (site.near).wait_for_owner(sticky.cluster_address.ip(), Some("session_affinity"));

    let (mut all, mut seen) = (Vec::new(), Vec::new());
    for (port, order) in [
        (44_000, [&one, &two, &sticky]),
        (44_001, [&sticky, &one, &two]),
    ] {
        for service in order {
            for connection in open_from(&site, port, service) {
                assert_eq!(
                    site.near.translates(&connection),
                    service.name != sticky.name
                );
                let from = (connection.protocol(), connection.seen_as().unwrap());
                assert!(
                    from.1.ip() == site.client.address && !seen.contains(&from),
                    "{from:?}"
                );
                seen.push(from);
                all.push(connection);
            }
        }
    }
    // Their copies must have the moved ports too.
    set_mode(&mut site, "off");
    let maps = NatMaps::open(&site.near);
    overlay_tests::wait_until("an empty map", TIMEOUT, || maps.is_empty());
    assert_work(&all);
    let now = all
        .iter()
        .map(|flow| (flow.protocol(), flow.seen_as().unwrap()));
    assert_eq!(Vec::from_iter(now), seen);
}

#[test]
fn a_new_connection_from_a_closed_ones_port_chooses_again() {
    let mut site = start_plain();
    let (pods, _servers) = witnesses::<2>(&site);
    let service = expose(&mut site, "reuse", WITNESS_PORT, &[&pods[0]]);
    for backend in pods.iter().cycle().take(4) {
        set_backends(&mut site, &service, &[backend]);
        // The server closes first, so the client's port is free once its FIN is answered.
        let connection = overlay_tests::wait_for("the port", TIMEOUT, || {
            Connection::open_with(
                Protocol::Tcp,
                &site.client,
                45_000,
                service.cluster_address,
                TIMEOUT,
            )
        });
        let answer = io::read_to_string(&connection.socket).unwrap();
        assert_eq!(parse(&answer).unwrap().0, backend.at(WITNESS_PORT));
    }
    assert_eq!(site.near.status().packets("service_opened"), 4);
}
