//! The IPv6 tunnel and the direct routes are repaired, pruned and uninstalled like the rest.

use overlay_tests::Datapath::Tc;
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Layout, PATIENCE, Way, wait_for_peer, wait_for_ping};
use overlay_tests::{NIC, Network, Node, Stack, wait_for};
use serde_json::Value;

fn routes(node: &Node) -> String {
    node.sh("ip route; ip -6 route | grep -v '^fe80'")
}

#[test]
fn what_dual_stack_and_direct_routing_add_is_repaired_pruned_and_uninstalled() {
    let mut network = Network::start_with([Stack::DUAL; 3], [Tc; 3], Layout::DIRECT.flags());
    let [alder, birch, cedar] = &mut network.members;
    let node = &alder.node.clone();
    let sysctl = |name: &str| {
        node.read(format!("/proc/sys/net/ipv6/conf/{name}"))
            .unwrap()
    };
    let accept_ra = format!("{NIC}/accept_ra");
    assert_eq!(sysctl(&accept_ra), "2\n");

    let whole = routes(node);
    for damage in [
        "ip link delete flannel-v6.1",
        "ip route delete 10.71.2.0/24; ip route delete fd71:0:0:2::/64",
        "echo 0 > /proc/sys/net/ipv6/conf/all/forwarding",
    ] {
        node.sh(damage);
        wait_for(&format!("repair after `{damage}`"), PATIENCE, || {
            let now = routes(node);
            (now == whole && sysctl("all/forwarding") == "1\n")
                .then_some(())
                .ok_or(now)
        });
    }
    for (peer, way) in [(&*birch, Way::Direct), (&*cedar, Way::Tunnel)] {
        wait_for_ping(alder, peer);
        for family in [V4, V6] {
            assert_way([alder, peer], [Tc; 2], family, way);
        }
    }

    node.write_nodes_file([node.spec.to_json(), cedar.node.spec.to_json()]);
    wait_for_peer(node, "birch", "name", Value::Null);
    let left = routes(node);
    assert!(
        !left.contains("10.71.2.") && !left.contains("fd71:0:0:2:"),
        "{left}"
    );

    node.write_nodes_file([node, &birch.node].map(|node| node.spec.to_json()));
    wait_for_peer(node, "birch", "direct", true);
    alder.pod.delete().unwrap();
    alder.agent.kill();
    node.overlayctl(&["uninstall"]);
    let left = routes(node) + &node.sh("ip address; nft list ruleset");
    for trace in ["10.71.", "fd71:", "flannel", "overlay"] {
        assert!(!left.contains(trace), "{trace} is left in {left}");
    }
    assert_eq!(
        [sysctl("all/forwarding"), sysctl(&accept_ra)],
        ["0\n", "1\n"]
    );
}
