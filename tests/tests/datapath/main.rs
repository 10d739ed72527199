//! Packet tests: frames go through the agent's pinned programs by `BPF_PROG_TEST_RUN`.
//!
//! They need no cluster and start two agents in all, so they also suit an emulated kernel.

mod decap;
mod encap;
mod flows;
mod frames;
mod inspection;
mod maps;
mod mutation;
mod outer;
mod program;
mod rig;
mod table;

use overlay_common::outcome::Outcome;

use crate::program::Hook;
use crate::rig::Rig;
use crate::table::Row;

/// Makes a test of each table, and lists the tables for the test of their coverage.
macro_rules! tables {
    ($($test:ident: $rows:expr,)+) => {
        const TABLES: &[fn(&Rig) -> Vec<Row>] = &[$($rows,)+];
        $(
            #[test]
            fn $test() {
                Rig::shared(|rig| table::check(rig, $rows));
            }
        )+
    };
}

tables! {
    packets_for_other_nodes_are_encapsulated: encap::to_other_nodes,
    the_longest_prefix_picks_the_node: encap::longest_prefix,
    packets_for_this_node_are_routed_to_their_pod: encap::to_this_node,
    sizes_are_judged_by_the_segment_and_the_path: encap::sizes,
    a_route_mtu_holds_without_a_lock: encap::unlocked_route_mtu,
    a_pod_sends_only_from_its_own_address: encap::senders,
    what_a_pod_sends_to_the_kernel_is_untouched: encap::hand_offs,
    tc_delivers_tunnel_packets: |rig| decap::deliveries(rig, Hook::Wire),
    tc_follows_rfc_6040: |rig| decap::congestion(rig, Hook::Wire),
    tc_checks_the_sender: |rig| decap::senders(rig, Hook::Wire),
    tc_hands_tunnel_packets_on_untouched: |rig| decap::hand_offs(rig, Hook::Wire),
    tc_passes_foreign_traffic_uncounted: |rig| decap::foreign(rig, Hook::Wire),
    xdp_strips_tunnel_packets: |rig| decap::deliveries(rig, Hook::Xdp),
    xdp_follows_rfc_6040: |rig| decap::congestion(rig, Hook::Xdp),
    xdp_checks_the_sender: |rig| decap::senders(rig, Hook::Xdp),
    xdp_hands_tunnel_packets_on_untouched: |rig| decap::hand_offs(rig, Hook::Xdp),
    xdp_passes_foreign_traffic_uncounted: |rig| decap::foreign(rig, Hook::Xdp),
    tc_delivers_only_what_xdp_signed: decap::signatures,
    a_flow_that_left_the_stack_comes_back_through_it: flows::recorded,
    other_traffic_from_the_stack_keeps_the_fast_path: flows::not_recorded,
    a_direct_connection_is_protected_from_services: flows::dials,
    a_full_flow_map_costs_only_speed: flows::overflow,
}

/// Outcomes that no test run can bring about, and why.
const OUT_OF_REACH: &[(Outcome, &str)] = &[(
    Outcome::RewriteFailed,
    "it needs a resize that succeeds and yet leaves the headers outside the linear area",
)];

#[test]
fn every_outcome_has_a_row_or_a_reason_why_not() {
    let rows: Vec<_> = Rig::shared(|rig| TABLES.iter().flat_map(|table| table(rig)).collect());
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
