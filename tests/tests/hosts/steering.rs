//! Tunnel packets go where the host's output chains and routing rules would send them.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::Way;
use overlay_tests::{Family, Member, Network, Stack};

use crate::checks::{problem, wait_for_exchange, wait_for_problem};
use crate::host_rules::{DATAPATHS, assert_fast, wait_for_datapath};

/// Stands for KubeSpan's WireGuard device.
const SPAN: &str = "span0";
const ECHOES: u64 = 20;

/// Each marks packets, for a routing rule or for none, but gives no tunnel packet another route.
const HARMLESS: &str = r#"
    # Tailscale.
    ip rule add fwmark 0x80000/0xff0000 lookup main priority 5210
    ip rule add fwmark 0x80000/0xff0000 unreachable priority 5250
    iptables-nft -A FORWARD -i tailscale0 -j MARK --set-xmark 0x40000/0xff0000
    iptables-nft -t mangle -A OUTPUT -m conntrack --ctstate NEW -j CONNMARK --save-mark --mask 0xff0000
    # kube-proxy, on a host that routes by its mark.
    ip rule add fwmark 0x4000/0x4000 lookup 180
    iptables-nft -t nat -A OUTPUT -j MARK --set-xmark 0x4000/0x4000
    # Calico with WireGuard.
    ip rule add not fwmark 0x100000/0x100000 lookup 1
    ip route add 10.99.0.0/16 dev span0 table 1
    iptables-nft -t mangle -A OUTPUT -j MARK --set-xmark 0x100000/0x100000
    # Other traffic for the second uplink.
    for iptables in iptables-nft iptables-legacy; do
        mark="$iptables -t mangle -A OUTPUT -j MARK --set-xmark 0x40/0x60"
        $mark -p tcp --dport 25
        $mark -p udp --dport 53 -m comment --comment 'not -p udp'
        $mark -m owner --uid-owner 4321
        $mark -d 203.0.113.0/24
        $mark ! -d 192.0.2.0/24 -p udp
        $mark -m mark --mark 0x7
        $iptables -t mangle -A OUTPUT -j CONNMARK --restore-mark --mask 0x60
    done
    nft 'table inet other {
        chain proxy {
            ip daddr { 10.0.0.0/8, 192.0.2.0/24 } return
            ip6 daddr 2001:db8::/32 return
            meta l4proto udp meta mark set 0x40
        }
        chain output {
            type route hook output priority mangle + 1;
            meta skuid 4321 meta mark set 0x40
            ct mark 5 meta mark set ct mark
            udp dport { 53, 123 } meta mark set 0x40
            udp dport 5000-6000 meta mark set 0x40
            udp dport != 1000-9000 ip daddr 192.0.2.0/24 meta mark set 0x40
            ip daddr { 192.0.2.0/29, 192.0.2.13-192.0.2.20 } udp dport 8472 meta mark set 0x40
            udp dport 8472 jump proxy
        }
    }'"#;

const KUBESPAN: &str = r#"nft 'table inet span {
    chain outgoing {
        type route hook output priority filter;
        meta mark & 0x60 == 0x20 accept
        oifname "lo" accept
        ip daddr { 192.0.2.12/31, 198.51.100.0/24 } meta mark set meta mark & 0xffffff9f ^ 0x40 accept
    }
}'"#;

const BY_PORT: &str = "nft 'table ip6 span {
    chain steer { udp dport 8000-9000 meta mark set 0x40; }
    chain outgoing { type route hook output priority filter; ip6 daddr { ::/0 } goto steer; }
}'";

#[track_caller]
fn assert_steered([alder, birch]: &[Member; 2], family: Family, chain: &str) {
    wait_for_datapath(&alder.node, Kernel, chain);
    let (message, _) = wait_for_problem(&alder.node, "TunnelRerouted");
    assert!(message.contains(chain), "{message}");
    let [near, far] = [alder, birch].map(|member| member.pod.using(family));
    wait_for_exchange(&near, &far, 64);
    let sent = || alder.node.device_counters(SPAN).tx_bytes;
    let before = sent();
    (0..ECHOES).for_each(|_| wait_for_exchange(&near, &far, 1000));
    assert!(sent() - before > ECHOES * 1000, "{chain}");
}

#[test]
fn m7c_tunnel_packets_follow_the_marks_that_steer_them_and_other_marks_cost_nothing() {
    let network = Network::start_with([Stack::DUAL; 2], DATAPATHS, &[]);
    let members @ [alder, birch] = &network.members;
    let node = &alder.node;
    node.connect(SPAN, &birch.node, SPAN);
    for (node, number) in [(node, 1), (&birch.node, 2)] {
        for device in ["all", SPAN] {
            node.set_net_sysctl(&format!("ipv4/conf/{device}/rp_filter"), "0");
        }
        node.sh(&format!(
            "ip address add 172.16.0.{number}/24 dev {SPAN}
             ip address add fd00::{number}/64 dev {SPAN} nodad"
        ));
    }
    let rule = |verb: &str| {
        format!("for v in 4 6; do ip -$v rule {verb} fwmark 0x40/0x60 lookup 180; done")
    };
    let undo = |command: &str| {
        node.sh(command);
        wait_for_datapath(node, Tc, command);
        assert_eq!(problem(node, "TunnelRerouted"), None);
    };
    node.sh(HARMLESS);
    node.sh(
        "ip route add default via 172.16.0.2 table 180; ip route add default via fd00::2 table 180",
    );

    // Whichever of the chain, the rule and the route comes last.
    node.sh(KUBESPAN);
    node.sh(&rule("add"));
    assert_steered(members, Family::V4, "table inet span");
    undo("ip route delete default table 180");
    node.sh("ip route add default via 172.16.0.2 table 180");
    assert_steered(members, Family::V4, "table inet span");
    undo("nft delete table inet span");
    node.sh(BY_PORT);
    assert_steered(members, Family::V6, "table ip6 span");
    undo("nft delete table ip6 span");

    for (program, chain) in [
        ("iptables-nft", "table ip mangle"),
        ("iptables-legacy", "iptables-legacy"),
    ] {
        node.sh(&format!(
            "{program} -t mangle -N SPAN
             {program} -t mangle -A SPAN -d 192.0.2.12 -m owner ! --uid-owner 4321 -j MARK --set-xmark 0x40/0x60
             {program} -t mangle -A OUTPUT -p udp --dport 8472 -j SPAN"
        ));
        assert_steered(members, Family::V4, chain);
        undo(&format!(
            "{program} -t mangle -I SPAN -p udp --dport 8472 -j RETURN"
        ));
    }
    assert_fast(members, Way::Tunnel);
}

#[test]
fn m7c_a_directly_routed_peer_that_the_host_steers_gets_the_kernel_path_too() {
    let network = Network::start_with([Stack::IPV4; 2], DATAPATHS, &["--direct-routing"]);
    let node = &network.members[0].node;
    node.connect(SPAN, &network.members[1].node, SPAN);
    node.sh(KUBESPAN);
    node.sh(&format!(
        "ip route add default dev {SPAN} table 180; ip rule add fwmark 0x40/0x60 lookup 180"
    ));
    wait_for_datapath(node, Kernel, "KubeSpan");
    wait_for_problem(node, "TunnelRerouted");
}
