//! The network settings of the CIS, STIG and dev-sec profiles for Linux, all at once.

use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::live::{side_by_side, wait_for_exchange};
use overlay_tests::{Family, Namespace, Node, Pod, assert_mesh};

use crate::site::{OVERLAY, Site, assert_finds, text};

/// `*` is `all` and `default`. Where the profiles differ, the stricter value.
const HARDENED: &str = "
    ipv4/ip_forward=0 ipv6/conf/all/forwarding=0
    ipv4/conf/*/rp_filter=1 ipv4/conf/*/log_martians=1 ipv4/conf/*/accept_source_route=0
    ipv4/conf/*/accept_redirects=0 ipv4/conf/*/secure_redirects=0 ipv4/conf/*/send_redirects=0
    ipv4/conf/*/arp_ignore=2 ipv4/conf/*/arp_announce=2 ipv4/conf/*/arp_filter=1
    ipv4/conf/*/shared_media=0 ipv4/conf/*/drop_gratuitous_arp=1 ipv4/conf/*/route_localnet=0
    ipv4/conf/*/accept_local=0 ipv4/conf/*/proxy_arp=0
    ipv4/icmp_echo_ignore_broadcasts=1 ipv4/icmp_ignore_bogus_error_responses=1
    ipv4/icmp_ratelimit=100 ipv4/icmp_ratemask=88089
    ipv4/tcp_syncookies=1 ipv4/tcp_rfc1337=1 ipv4/tcp_timestamps=0
    ipv6/conf/*/accept_ra=0 ipv6/conf/*/accept_redirects=0 ipv6/conf/*/accept_source_route=0
    ipv6/conf/*/autoconf=0 ipv6/conf/*/dad_transmits=0 ipv6/conf/*/max_addresses=1
    ipv6/conf/*/router_solicitations=0 ipv6/conf/*/accept_ra_defrtr=0 ipv6/conf/*/accept_ra_pinfo=0";

fn harden(namespace: &Namespace) {
    for setting in HARDENED.split_whitespace() {
        let (name, value) = setting.split_once('=').expect("a setting");
        for devices in ["all", "default"] {
            namespace.set_net_sysctl(&name.replace('*', devices), value);
        }
    }
}

#[track_caller]
fn assert_works(node: &Node, pods: &[Pod; 3]) {
    node.forget_neighbours("all");
    for pod in pods {
        // New namespaces copy the host's IPv4 settings.
        harden(pod);
        pod.forget_neighbours("all");
    }
    for family in Family::BOTH {
        let [one, near, far] = pods.each_ref().map(|pod| pod.using(family));
        // Fragments take the kernel path, which needs forwarding on both nodes.
        wait_for_exchange(&one, &far, 3000);
        assert_mesh(&[&one, &near, &far]);
        wait_for_exchange(&one, &node.using(family), 64);
        wait_for_exchange(node, &near, 64);
    }
    assert_finds(node, &[]);
}

#[test]
fn hardening_before_or_after_pods_start_costs_them_nothing() {
    let cases = OVERLAY
        .into_iter()
        .flat_map(|under| [(under, true), (under, false)]);
    side_by_side(cases, |(under, is_first)| {
        let site = Site::start_after(under, &[], |node| {
            if is_first {
                harden(node)
            }
        });
        let [alder, birch] = &site.nodes;
        let pods = [
            alder.add_pod("one"),
            alder.add_pod("near"),
            birch.add_pod("far"),
        ];
        if !is_first {
            site.nodes.iter().for_each(|node| harden(node));
            // As systemd-sysctl does with a pattern, and as a pod of the last release has it.
            for (pod, level) in pods.iter().zip(["2", "0"]) {
                alder.set_net_sysctl(
                    &format!("ipv4/conf/{}/arp_ignore", pod.host_device()),
                    level,
                );
            }
        }
        assert_works(alder, &pods);
    });
}

#[test]
fn the_doctor_names_a_setting_that_silences_the_gateway() {
    let site = Site::start(OVERLAY[0], &[]);
    let (node, pod) = (&site.nodes[0], site.nodes[0].add_pod("pod"));
    node.set_net_sysctl("ipv4/conf/all/arp_ignore", "8");
    let found = assert_finds(node, &["PodCutOff"]);
    assert_mentions(text(&found[0], "message"), &["ARP", "default/pod"]);
    let fix = text(&found[0], "fix").split('`').nth(1).expect("a command");
    node.sh(fix);
    wait_for_exchange(&pod, node, 64);
    assert_finds(node, &[]);
}
