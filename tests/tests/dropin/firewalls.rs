//! Firewalls that were written for flannel, and pods that are cut off by any cause.

use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::guards::{assert_dropped, send, unused_in};
use overlay_tests::checks::live::{exchange, side_by_side, wait_for_exchange};
use overlay_tests::{
    EchoServer, Family, Host, NIC, NODES_FILE, Node, NodeSpec, POD_NETWORK, Protocol, seen_as,
};
use serde_json::Value;

use crate::site::{OVERLAY, Site, Under, assert_finds, text};

fn planned(node: &Node, code: &str) -> Value {
    node.write_nodes_file([node.spec.to_json()]);
    let flags = [
        "plan",
        "--nodes-file",
        NODES_FILE,
        "--pod-network",
        POD_NETWORK,
        "--output=json",
    ];
    let plan: Value = node.overlayctl(&flags).parse().unwrap();
    let mut problems = plan["problems"].as_array().expect("a list").iter();
    (problems.find(|problem| problem["code"] == code).cloned()).unwrap_or_else(|| panic!("{plan}"))
}

fn drop_input_but_flannels(iptables: &str) -> String {
    format!(
        "{iptables} -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
         for device in lo {NIC} flannel.1 cni0; do {iptables} -A INPUT -i $device -j ACCEPT; done
         {iptables} -P INPUT DROP"
    )
}

#[test]
fn f3_plan_and_doctor_name_a_rule_for_flannels_bridge_and_their_fix_works() {
    side_by_side(["iptables-nft", "iptables-legacy"], |iptables| {
        let rules = drop_input_but_flannels(iptables);
        let before = Site::start(Under::Flannel, &[]);
        before.nodes[0].sh(&rules);
        wait_for_exchange(&before.nodes[0].add_pod("pod"), &before.nodes[0], 64);
        let warning = planned(&before.nodes[0], "FirewallNamesOldDevice");
        assert_mentions(text(&warning, "message"), &["-A INPUT -i cni0 -j ACCEPT"]);

        let site = Site::start(OVERLAY[0], &[]);
        let (node, pod) = (&site.nodes[0], site.nodes[0].add_pod("pod"));
        node.sh(&rules);
        assert!(exchange(&pod, node, 64).is_err());
        let found = assert_finds(node, &["FirewallNamesOldDevice", "PodCannotReachNode"]);
        assert_eq!(found[0]["fix"], warning["fix"]);
        node.sh(text(&warning, "fix"));
        wait_for_exchange(&pod, node, 64);
        assert_finds(node, &[]);
    });
}

#[test]
fn f3_the_rules_of_nftables_ufw_and_firewalld_get_fixes_in_their_own_words() {
    let site = Site::start(OVERLAY[0], &[]);
    let node = &site.nodes[0];
    for (rules, undo, fix) in [
        (
            r#"nft 'table inet host { chain input { type filter hook input priority 0
                 iifname { "lo", "cni0" } accept; }; }'"#,
            "nft delete table inet host",
            r#""ovl*" too wherever `nft list chain inet host input` shows cni0"#,
        ),
        (
            "iptables -N ufw-user-input; iptables -A ufw-user-input -i cni0 -j ACCEPT",
            "iptables -A ufw-user-input -i ovl+ -j ACCEPT",
            "ufw allow in on ovl+",
        ),
        (
            r#"nft 'table inet firewalld { chain filter_IN_trusted { accept; }
                 chain filter_IN_policy_allow-host-ipv6 { }
                 chain filter_INPUT_POLICIES {
                   iifname "cni0" jump filter_IN_policy_allow-host-ipv6
                   iifname "cni0" jump filter_IN_trusted; }; }'"#,
            r#"nft 'add rule inet firewalld filter_INPUT_POLICIES iifname "ovl*" jump filter_IN_trusted'"#,
            "firewall-cmd --permanent --zone=trusted --add-interface=ovl+",
        ),
    ] {
        node.sh(rules);
        let found = assert_finds(node, &["FirewallNamesOldDevice"]);
        assert_mentions(text(&found[0], "fix"), &[fix]);
        node.sh(undo);
    }
    assert_finds(node, &[]);
}

#[test]
fn the_doctor_notices_a_pod_that_is_cut_off_by_a_rule_that_it_cannot_read() {
    Site::each(OVERLAY, &["--peer-probes=true"], |site| {
        let [alder, birch] = &site.nodes;
        let (_well, pod) = (alder.add_pod("well"), alder.add_pod("unlucky"));
        let (v4, v6) = (pod.address, pod.using(Family::V6).address);
        // The other node's own firewall is no fault of the pods'.
        birch.sh("iptables -A INPUT -p tcp --dport 9 -j REJECT");
        assert_finds(alder, &[]);
        for (node, hook, packets, codes, words) in [
            (
                alder,
                "output",
                format!("ip daddr {v4} ct state new"),
                &["PodCutOff"][..],
                "the node cannot reach",
            ),
            (
                alder,
                "input",
                format!("ip6 saddr {v6} meta l4proto tcp"),
                &["PodCannotReachNode"],
                "cannot reach this node",
            ),
            (
                alder,
                "forward",
                format!("ip saddr {v4} oifname {NIC}"),
                &["PodCannotReachNode"],
                "outside the pod network",
            ),
            (
                birch,
                "input",
                format!("ip saddr {v4}"),
                &["PodCutOff"],
                "other nodes' pod subnets",
            ),
        ] {
            node.sh(&format!(
                "nft 'table inet hidden {{ chain inner {{ {packets} drop; }}
                      chain entry {{ type filter hook {hook} priority 5; jump inner; }}; }}'"
            ));
            let message = text(&assert_finds(alder, codes)[0], "message").to_owned();
            assert_mentions(&message, &[words, "default/unlucky"]);
            assert!(!message.contains("default/well"), "{message}");
            node.sh("nft delete table inet hidden");
        }
    });
}

fn seen_by(server: &Host, client: &Host) -> [std::net::IpAddr; 2] {
    let server = EchoServer::start(server, 0);
    Protocol::BOTH.map(|protocol| seen_as(protocol, client, server.address).unwrap())
}

#[test]
fn f5_listed_destinations_see_the_pods_own_address_and_others_the_nodes() {
    let spared = "192.0.2.98/32,192.0.2.12/32,2001:db8::/32";
    Site::each(OVERLAY, &["--non-masquerade-cidrs", spared], |site| {
        let [alder, birch] = &site.nodes;
        let (pod, far) = (alder.add_pod("pod"), birch.add_pod("far"));
        let storage = site
            .fabric
            .add_host("storage", "192.0.2.98".parse().unwrap());
        let visitor = site.fabric.add_dual_stack_visitor();
        storage.sh(&format!("ip route add {POD_NETWORK} via {}", alder.address));
        assert_eq!(seen_by(&storage, &pod), [pod.address; 2]);
        assert_eq!(seen_by(birch, &pod), [pod.address; 2]);
        assert_eq!(seen_by(&visitor, &pod), [alder.address; 2]);

        let (network, via) = (Family::V6.pod_network(), alder.using(Family::V6).address);
        visitor.sh(&format!("ip route add {network} via {via}"));
        let pod_v6 = pod.using(Family::V6);
        assert_eq!(
            seen_by(&visitor.twin(Family::V6), &pod_v6),
            [pod_v6.address; 2]
        );

        // Only the listed addresses take other nodes' pod addresses from the wire.
        visitor.sh(&format!("ip route add {POD_NETWORK} via {}", birch.address));
        let forged = unused_in(NodeSpec::alder(), Family::V4);
        assert_dropped(birch, "spoofed_source", &[()], |()| {
            send(&visitor, forged, far.at(9), b"forged")
        });
        assert_finds(alder, &[]);
    });
}

#[test]
fn f5_plan_and_doctor_name_an_exception_that_flannel_obeyed() {
    const EXCEPTION: &str = "iptables -t nat -I POSTROUTING -d 192.0.2.98/32 -j ACCEPT";
    const FIX: &str = "--non-masquerade-cidrs 192.0.2.98/32";
    let before = Site::start(Under::Flannel, &[]);
    before.nodes[0].sh(EXCEPTION);
    let warning = planned(&before.nodes[0], "MasqueradeExceptionIgnored");
    assert!(text(&warning, "fix").ends_with(FIX), "{warning}");

    let mut site = Site::start(OVERLAY[0], &[]);
    site.nodes[0].sh(EXCEPTION);
    let found = assert_finds(&site.nodes[0], &["MasqueradeExceptionIgnored"]);
    assert!(text(&found[0], "fix").ends_with(FIX), "{found:?}");
    let flags = Vec::from_iter(
        ["--nodes-file", NODES_FILE]
            .into_iter()
            .chain(FIX.split(' ')),
    );
    site.agents[0].restart_with(&flags);
    assert_finds(&site.nodes[0], &[]);
}
