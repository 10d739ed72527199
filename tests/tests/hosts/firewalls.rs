//! Firewalls that drop forwarded packets.

use anyhow::ensure;
use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{NODES_FILE, Network, ping, wait_until};

use crate::checks::{
    PATIENCE, assert_carries, exchange, problem, side_by_side, timed, wait_for_exchange,
    wait_for_fast_path, wait_for_problem,
};

const DROPS: &str = "FirewallDropsForwarding";

#[test]
fn p4_a_drop_policy_in_iptables_gets_narrow_rules_that_come_back_and_can_be_refused() {
    side_by_side(["iptables-nft", "iptables-legacy"], |iptables| {
        let mut network = Network::start([Kernel, Tc]);
        let visitor = network.fabric.add_visitor();
        let [alder, birch] = &mut network.members;
        let node = alder.node.clone();
        let rules = || node.sh(&format!("{iptables} -w -S FORWARD"));
        for change in ["-P FORWARD DROP", "-F"] {
            node.sh(&format!("{iptables} -w {change}"));
            timed(&format!("{iptables} {change}"), || {
                ensure!(rules().matches("ACCEPT").count() == 4, "{}", rules());
                Ok(())
            });
            assert_carries(alder, birch, Kernel);
            wait_for_exchange(&alder.pod, &visitor, 64);
        }
        // The node is still no router for others.
        node.set_net_sysctl(
            &format!("ipv4/conf/{}/send_redirects", overlay_tests::NIC),
            "0",
        );
        visitor.sh("ip route add 198.51.100.1 via 192.0.2.11");
        visitor.sh("! ping -n -c 1 -W 0.2 198.51.100.1");
        wait_until("the policy's counter", PATIENCE, || {
            !node
                .sh(&format!("{iptables} -w -nvL FORWARD"))
                .contains("policy DROP 0 packets")
        });

        alder.agent.restart_with(&[
            "--nodes-file",
            NODES_FILE,
            "--datapath",
            "kernel",
            "--iptables-forward-rules=false",
        ]);
        assert_eq!(rules().trim(), "-P FORWARD DROP");
        assert!(exchange(&alder.pod, &birch.pod, 64).is_err());
        ping(&visitor, node.address).unwrap();
    });
}

#[test]
fn p4_a_drop_in_another_table_is_named_with_a_fix_that_works() {
    let network = Network::start([Tc, Tc]);
    let [alder, birch] = &network.members;
    for (script, name) in [
        (
            "nft 'add table inet site; add chain inet site pass { type filter hook forward priority 0; policy drop; }'",
            "inet site",
        ),
        ("iptables -A FORWARD -j REJECT", "-A FORWARD -j REJECT"),
    ] {
        alder.node.sh(script);
        let (message, fix) = wait_for_problem(&alder.node, DROPS);
        assert!(message.contains(name), "{message}");
        // The fast path meets no firewall, and fragments do.
        wait_for_fast_path(alder, &birch.pod);
        assert!(exchange(&alder.pod, &birch.pod, 3000).is_err());

        alder.node.sh(&fix);
        assert_carries(alder, birch, Tc);
        wait_until("the problem to go", PATIENCE, || {
            problem(&alder.node, DROPS).is_none()
        });
    }
}
