//! Packet tests: frames go through the agent's pinned programs by `BPF_PROG_TEST_RUN`.
//!
//! They need no cluster and start two agents in all, so they also suit an emulated kernel.

mod address;
mod decap;
mod direct;
mod encap;
mod flows;
mod frames;
mod inspection;
mod kinds;
mod maps;
mod mutation;
mod nic_sums;
mod oracle;
mod outer;
mod peers;
mod program;
mod rig;
mod service_maps;
mod services;
mod sweep;
mod table;

use overlay_common::outcome::Outcome;

use crate::program::Hook;
use crate::rig::{ALIKE, ALL, Families, Lane, MIXED, Rig};
use crate::table::Row;

type Table = fn(&Lane) -> Vec<Row>;

/// Makes a test of each table, and lists the tables for the test of their coverage.
macro_rules! tables {
    ($($test:ident: $families:ident, $rows:expr,)+) => {
        const TABLES: &[(&[Families], Table)] = &[$(($families, $rows),)+];
        $(
            #[test]
            fn $test() {
                Rig::shared(|rig| table::check(rig, $families, $rows));
            }
        )+
    };
}

tables! {
    packets_for_other_nodes_are_encapsulated: ALL, encap::to_other_nodes,
    flannel_over_ipv6_is_left_to_the_kernel: ALIKE, encap::to_flannel,
    the_longest_prefix_picks_the_node: ALL, encap::longest_prefix,
    packets_for_this_node_are_routed_to_their_pod: ALIKE, encap::to_this_node,
    sizes_are_judged_by_the_segment_and_the_path: ALL, encap::sizes,
    a_pod_sends_only_from_its_own_address: ALIKE, encap::senders,
    what_a_pod_sends_to_the_kernel_is_untouched: ALL, encap::hand_offs,
    tc_delivers_tunnel_packets: ALL, |lane| decap::deliveries(lane, Hook::Wire),
    tc_follows_rfc_6040: ALL, |lane| decap::congestion(lane, Hook::Wire),
    tc_checks_the_sender: ALL, |lane| decap::senders(lane, Hook::Wire),
    tc_hands_tunnel_packets_on_untouched: ALL, |lane| decap::hand_offs(lane, Hook::Wire),
    tc_passes_foreign_traffic_uncounted: ALIKE, |lane| decap::foreign(lane, Hook::Wire),
    xdp_strips_tunnel_packets: ALL, |lane| decap::deliveries(lane, Hook::Xdp),
    xdp_follows_rfc_6040: ALL, |lane| decap::congestion(lane, Hook::Xdp),
    xdp_checks_the_sender: ALL, |lane| decap::senders(lane, Hook::Xdp),
    xdp_hands_tunnel_packets_on_untouched: ALL, |lane| decap::hand_offs(lane, Hook::Xdp),
    xdp_passes_foreign_traffic_uncounted: ALIKE, |lane| decap::foreign(lane, Hook::Xdp),
    tc_delivers_only_what_xdp_signed: ALIKE, decap::signatures,
    packets_for_a_direct_peer_leave_with_no_tunnel: ALIKE, direct::departures,
    packets_from_a_direct_peer_go_straight_to_their_pod: ALIKE, direct::arrivals,
    a_bare_packet_is_taken_only_from_a_direct_peers_link: ALIKE, direct::senders,
    a_flow_that_left_by_the_nic_comes_back_through_the_stack: ALIKE, direct::translated_flows,
    a_peer_with_no_address_of_the_pods_family_is_not_direct: MIXED, direct::unavailable,
    a_flow_that_left_the_stack_comes_back_through_it: ALL, flows::recorded,
    other_traffic_from_the_stack_keeps_the_fast_path: ALIKE, flows::not_recorded,
    a_direct_connection_is_protected_from_services: ALIKE, flows::dials,
    a_full_flow_map_costs_only_speed: ALIKE, flows::overflow,
    a_service_is_translated_through_the_tunnel: ALL, services::through_the_tunnel,
    a_service_is_translated_on_this_node_and_link: ALIKE, services::on_this_node_and_link,
    a_service_flow_can_cross_the_kernel_path: ALIKE, services::by_the_kernel_path,
    a_service_flow_has_one_owner_and_one_backend: ALIKE, services::owners,
}

/// Outcomes that no test run can bring about, and why.
const OUT_OF_REACH: &[(Outcome, &str)] = &[(
    Outcome::RewriteFailed,
    "it needs a resize that succeeds and yet leaves the headers outside the linear area",
)];

#[test]
fn every_outcome_has_a_row_or_a_reason_why_not() {
    let rows: Vec<_> = Rig::shared(|rig| {
        let rows_of = |&(families, table): &(_, Table)| {
            rig.lanes(families).flat_map(move |lane| table(&lane))
        };
        TABLES.iter().flat_map(rows_of).collect()
    });
    for &outcome in Outcome::ALL {
        let has_row = rows.iter().any(|row| row.counter == Some(outcome));
        match OUT_OF_REACH.iter().find(|(listed, _)| *listed == outcome) {
            None => assert!(
                has_row,
                "{outcome:?} needs a row, or a place in OUT_OF_REACH"
            ),
            Some((_, why)) => assert!(!has_row, "{outcome:?} has a row, although {why}"),
        }
    }
}
