//! The checks of the `services` suite, dual-stack, IPv6-only and with direct routing.

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::Layout;
use overlay_tests::checks::services::sources::Routes;
use overlay_tests::checks::services::{
    ECHO_PORT, PendingReply, QUIET_PORT, Site, assert_close_cleanly, assert_work, port_clashes,
};
use overlay_tests::{Connection, Family, Offloads, Protocol, ProxyMode};

use crate::packets::{OPTION_HEADERS, add_option_header};

fn check_sources(layout: Layout, mode: ProxyMode) {
    let mut site = Site::start_in(layout, Tc, mode);
    let settings = [
        ([Tc, Tc], Offloads::On),
        ([Xdp, Tc], Offloads::Off),
        ([Kernel, Xdp], Offloads::Off),
    ];
    Routes::of(&mut site).assert_work_on(&mut site, &settings);
}

#[test]
fn every_way_into_a_service_works_dual_stack() {
    check_sources(Layout::DUAL, ProxyMode::Iptables);
}

#[test]
fn every_way_into_a_service_works_ipv6_only() {
    check_sources(Layout::IPV6, ProxyMode::Nftables);
}

#[test]
fn every_way_into_a_service_works_with_direct_routing() {
    check_sources(Layout::DIRECT, ProxyMode::Iptables);
}

#[test]
fn the_expected_sources_are_those_of_a_flannel_node() {
    for layout in [Layout::DUAL, Layout::DIRECT] {
        let mut site = Site::on_flannel(layout, ProxyMode::Nftables);
        Routes::of(&mut site).assert_sources(&format!("flannel as {layout:?}"));
    }
}

fn check_traps(layout: Layout, mode: ProxyMode) {
    let mut site = Site::start_in(layout, Tc, mode);
    for &family in layout.stack.pods {
        println!("{family:?}");
        site.use_family(family);
        let services = site.expose_backends(ECHO_PORT);
        let quiet = site.expose_backends(QUIET_PORT);
        site.assert_closed_ports_refuse(&quiet);
        let (direct, translated) = (site.dial_backends(), site.dial_services(&services));
        let requests = PendingReply::ask_each(&site, &quiet);

        port_clashes::in_either_order(&site, &services);
        port_clashes::across_a_switch_of_datapath(&mut site, &services);

        // The backend speaks first, so only conntrack can have told the fast path of these flows.
        requests.iter().for_each(PendingReply::assert_arrives);
        assert!(direct.iter().all(|flow| site.is_fast(flow)));
        assert!(!translated.iter().any(|flow| site.is_fast(flow)));
        assert_close_cleanly(direct);
        assert_close_cleanly(translated);
    }
}

#[test]
fn port_clashes_late_replies_and_closed_ports_are_handled_dual_stack() {
    check_traps(Layout::DUAL, ProxyMode::Nftables);
}

#[test]
fn port_clashes_late_replies_and_closed_ports_are_handled_ipv6_only() {
    check_traps(Layout::IPV6, ProxyMode::Iptables);
}

#[test]
fn port_clashes_late_replies_and_closed_ports_are_handled_with_direct_routing() {
    check_traps(Layout::DIRECT, ProxyMode::Nftables);
}

#[test]
fn ipv6_connections_outlast_a_full_map_with_direct_routing() {
    let mut site = Site::start_in(Layout::DIRECT, Tc, ProxyMode::Iptables);
    site.use_family(Family::V6);
    let services = site.expose_backends(ECHO_PORT);
    let idle = [site.dial_backends(), site.dial_services(&services)];
    port_clashes::with_a_full_map(&site, &services, 1);
    for connections in idle {
        assert_work(&connections);
        assert_close_cleanly(connections);
    }
}

#[test]
fn a_service_answers_a_flow_that_starts_with_extension_headers() {
    let mut site = Site::start_in(Layout::IPV6, Tc, ProxyMode::Nftables);
    for service in site.expose_backends(ECHO_PORT) {
        for length in [100, 9000] {
            let to = service.cluster_address;
            let flow = Connection::open(Protocol::Udp, &site.client, to).unwrap();
            for header in OPTION_HEADERS {
                add_option_header(&flow, header);
            }
            // The reply has none, and would skip netfilter unless the request was recorded.
            flow.echo(length).unwrap();
            flow.echo(100).unwrap();
        }
    }
}
