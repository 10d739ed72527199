//! A pod sends only from its own address, and only nodes send into the tunnel.

use overlay_tests::Stack;
use overlay_tests::checks::{Layout, guards};

#[test]
fn a_pod_cannot_send_from_another_address() {
    guards::a_pod_cannot_send_from_another_address(Layout::IPV4);
}

#[test]
fn every_datapath_refuses_a_tunnel_packet_from_the_wrong_sender() {
    guards::only_its_node_may_tunnel_for_a_pod(Stack::IPV4);
}
