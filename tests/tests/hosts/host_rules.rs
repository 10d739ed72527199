//! The host's own rules bind pod traffic as they would with no eBPF.

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Way, wait_for_ping};
use overlay_tests::{Datapath, Family, Member, Network, Node, Stack, wait_until};

use crate::checks::{
    BEFORE_AUDIT, exchange, problem, repairs, side_by_side, wait_for_exchange, wait_for_problem,
};

pub const DATAPATHS: [Datapath; 2] = [Tc, Xdp];

#[track_caller]
pub fn wait_for_datapath(node: &Node, datapath: Datapath, case: &str) {
    wait_until(&format!("{datapath:?} for {case}"), BEFORE_AUDIT, || {
        node.status().datapath == Some(datapath)
    });
}

#[track_caller]
pub fn assert_fast([alder, birch]: &[Member; 2], way: Way) {
    wait_for_ping(alder, birch);
    for family in Family::BOTH {
        wait_for_exchange(&alder.pod.using(family), &birch.pod.using(family), 64);
        assert_way([alder, birch], DATAPATHS, family, way);
    }
}

fn refused_by_ipsec(node: &Node) -> u64 {
    let table = node.read("/proc/thread-self/net/xfrm_stat").unwrap();
    let numbers = table.split_whitespace().flat_map(str::parse::<u64>);
    numbers.sum()
}

/// With no SA, the kernel drops what these cover. Each has the node that gets it.
fn policies(way: Way) -> Vec<(usize, Family, String)> {
    let require = |selector: &str| format!("add {selector} tmpl proto esp mode transport");
    let (alder, birch) = (0, 1);
    match way {
        Way::Tunnel => vec![
            (
                alder,
                Family::V4,
                require("src 192.0.2.11 dst 192.0.2.12 dir out"),
            ),
            (
                birch,
                Family::V4,
                require("src 192.0.2.11 dst 192.0.2.12 dir in"),
            ),
            (
                alder,
                Family::V6,
                require("src 2001:db8:71::/64 dst 2001:db8:71::11 proto udp dport 8472 dir in"),
            ),
            (
                birch,
                Family::V6,
                require("src fd71:0:0:1::/64 dst fd71:0:0:2::/64 dir fwd"),
            ),
        ],
        _ => vec![
            (
                alder,
                Family::V4,
                "add src 10.71.1.0/24 dst 10.71.2.0/24 dir out action block".into(),
            ),
            (
                birch,
                Family::V4,
                require("src 10.71.1.0/24 dst 10.71.2.0/24 dir fwd"),
            ),
            (alder, Family::V6, "setdefault fwd block".into()),
        ],
    }
}

#[test]
fn m1_no_packet_gets_past_an_ipsec_policy_and_unrelated_policies_cost_nothing() {
    side_by_side([Way::Tunnel, Way::Direct], |way| {
        let flags = Vec::from_iter((way == Way::Direct).then_some("--direct-routing"));
        let network = Network::start_with([Stack::DUAL; 2], DATAPATHS, &flags);
        let members = &network.members;
        for Member { node, .. } in members {
            node.sh("ip xfrm policy add src 0.0.0.0/0 dst 172.16.0.0/12 dir out tmpl proto esp
                ip xfrm policy add src 192.0.2.0/24 dst 192.0.2.0/24 proto tcp dport 2049 dir in tmpl proto esp
                ip xfrm policy add src 192.0.2.0/24 dst 192.0.2.0/24 dir out priority 9 action allow
                ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 dir out if_id 7 tmpl proto esp");
        }
        for (side, family, policy) in policies(way) {
            let node = &members[side].node;
            let [near, far] = members.each_ref().map(|member| member.pod.using(family));
            wait_for_exchange(&near, &far, 64);
            node.sh(&format!("ip xfrm policy {policy}"));
            wait_for_datapath(node, Kernel, &policy);
            let (message, _) = wait_for_problem(node, "IPsecPolicyApplies");
            assert!(!message.contains("172.16"), "{message}");
            let before = refused_by_ipsec(node);
            assert!(exchange(&near, &far, 64).is_err(), "{policy}");
            assert!(exchange(&far, &near, 64).is_err(), "{policy}");
            assert!(refused_by_ipsec(node) > before, "{policy}");

            let selector = policy.split(" tmpl").next().unwrap();
            let undo = (selector.replace("add", "delete"))
                .replace(" action block", "")
                .replace("block", "accept");
            node.sh(&format!("ip xfrm policy {undo}"));
            wait_for_datapath(node, DATAPATHS[side], &undo);
            assert_eq!(problem(node, "IPsecPolicyApplies"), None);
        }
        assert_fast(members, way);
        for member in members {
            assert_eq!(repairs(&member.agent), [""; 0]);
        }
    });
}
