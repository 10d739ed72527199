//! Other users of the packet mark never meet ours.

use overlay_tests::Datapath::Tc;
use overlay_tests::checks::services::port_clashes::assert_second_flow_moves;
use overlay_tests::{Member, NODES_FILE, Network};

use crate::checks::{assert_carries, side_by_side};

/// Both of our marks get set: one for a clash of ports, and one for fragments.
#[track_caller]
fn assert_unharmed([alder, birch]: &[Member; 2], port: u16) {
    assert_carries(alder, birch, Tc);
    assert_second_flow_moves(&alder.node, &alder.pod, &birch.pod, port);
}

#[test]
fn m7a_m7b_rules_for_the_marks_of_kubespan_and_kube_vip_see_no_packet_of_ours() {
    const KUBESPAN: &str =
        "ip route add blackhole default table 180; ip rule add fwmark 0x40/0x60 lookup 180";
    const KUBE_VIP: &str = "iptables-nft -t nat -A POSTROUTING -s 10.71.1.0/24 -m mark --mark 64/64 -j SNAT --to-source 192.0.2.200";
    side_by_side([KUBESPAN, KUBE_VIP], |rule| {
        let network = Network::start([Tc; 2]);
        network.members[0].node.sh(rule);
        assert_unharmed(&network.members, 40_000);
    });
}

#[test]
fn m7a_the_marks_can_be_moved_out_of_anothers_way() {
    let mut network = Network::start([Tc; 2]);
    let alder = &mut network.members[0];
    alder
        .agent
        .restart_with(&["--nodes-file", NODES_FILE, "--mark-mask=0x80000001"]);
    alder
        .node
        .sh("for bit in 0x8 0x10; do ip rule add fwmark $bit/$bit blackhole; done");
    assert_unharmed(&network.members, 40_000);

    // The first start still answered to the programs that it replaced.
    let alder = &mut network.members[0];
    alder.agent.restart();
    let table = alder.node.sh("nft list table inet overlay");
    for bit in ["mark & 0x00000001 ", "mark & 0x7fffffff"] {
        assert!(table.contains(bit), "{table}");
    }
    assert_unharmed(&network.members, 40_001);
}
