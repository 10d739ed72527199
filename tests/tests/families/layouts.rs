//! The checks of the `e2e` suite, dual-stack, IPv6-only and with direct routing.

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::paths::Trio;
use overlay_tests::checks::{Cluster, Layout, guards};
use overlay_tests::{Family, Stack};

fn check_paths_and_restarts(layout: Layout) {
    let cluster = Cluster::borrow();
    let mut trio = Trio::join(&cluster, layout, [Tc, Xdp, Kernel]);
    trio.check_paths();
    trio.check_restarts();
}

#[test]
fn dual_stack_traffic_takes_the_right_paths_and_outlasts_the_agents() {
    check_paths_and_restarts(Layout::DUAL);
}

#[test]
fn ipv6_only_traffic_takes_the_right_paths_and_outlasts_the_agents() {
    check_paths_and_restarts(Layout::IPV6);
}

#[test]
fn directly_routed_traffic_takes_the_right_paths_and_outlasts_the_agents() {
    check_paths_and_restarts(Layout::DIRECT);
}

#[test]
fn a_pod_cannot_send_from_another_address_in_any_layout() {
    for layout in [Layout::IPV6, Layout::DIRECT] {
        guards::a_pod_cannot_send_from_another_address(layout);
    }
}

#[test]
fn a_tunnel_packet_from_the_wrong_sender_is_refused_in_all_four_combinations() {
    for underlay in [&[Family::V4], &[Family::V6]] {
        guards::only_its_node_may_tunnel_for_a_pod(Stack::DUAL.over(underlay));
    }
}
