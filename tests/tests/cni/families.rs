//! Dual-stack and IPv6-only pods.

use std::collections::BTreeSet;

use overlay_tests::{EchoServer, Family, NodeSpec, Protocol, Stack, Verb, ping, seen_as};
use serde_json::{Value, json};

use crate::lifecycle::{VERSIONS, all_at_once};
use crate::site::{Site, assert_fails, code, lease_path};

fn site(stack: Stack) -> Site {
    Site::on(NodeSpec::alder().with_stack(stack))
}

#[test]
fn a_dual_stack_result_has_ipv4_first_in_each_version_whatever_the_nodes_order() {
    let pods = &[Family::V6, Family::V4];
    let site = site(Stack {
        pods,
        ..Stack::DUAL
    });
    let before = site.traces();
    for (version, host) in VERSIONS.into_iter().zip(2..) {
        let sandbox = site.sandbox();
        let mut add = site.call(Verb::Add).on(&sandbox);
        add.config["cniVersion"] = json!(version);
        let result = add.run().expect(version);
        let mut ips = json!([
            { "address": format!("10.71.1.{host}/24"), "gateway": "10.71.1.1", "interface": 1 },
            // It ends in the IPv4 address.
            { "address": format!("fd71::1:0:0:a47:10{host}/64"), "gateway": "fe80::1", "interface": 1 },
        ]);
        if version.starts_with("0.") {
            (ips[0]["version"], ips[1]["version"]) = (json!("4"), json!("6"));
        }
        assert_eq!(result["ips"], ips, "in {version}");
        assert_eq!(
            result["routes"],
            json!([
                { "dst": "0.0.0.0/0", "gw": "10.71.1.1" },
                { "dst": "10.71.1.0/24", "gw": "10.71.1.1" },
                { "dst": "::/0", "gw": "fe80::1" },
                { "dst": "fd71:0:0:1::/64", "gw": "fe80::1" },
            ])
        );
        assert_eq!(sandbox.namespace.mtu("eth0"), 1430);
        site.delete(&sandbox);
        assert_eq!(site.traces(), before, "after DEL in {version}");
    }
}

#[test]
fn ipv6_addresses_work_as_add_returns_and_go_with_del_even_if_the_lease_is_torn() {
    for stack in [Stack::IPV6, Stack::DUAL] {
        let site = site(stack);
        let first = site.add();
        let before = site.traces();
        let pod = site.add();
        assert_eq!(pod.addresses().len(), stack.pods.len());
        assert_eq!(
            pod.sandbox
                .namespace
                .sh("ip address show tentative scope global"),
            ""
        );
        let sent = site.node.status().packets("local");
        for &family in stack.pods {
            let (client, server) = (
                pod.using(family),
                EchoServer::start(&first.using(family), 0),
            );
            let seen = seen_as(Protocol::Udp, &client, server.address);
            assert_eq!(seen.expect("an echo"), client.address);
        }
        let carried = site.node.status().packets("local") - sent;
        assert_eq!(carried, 2 * stack.pods.len() as u64, "all on the fast path");
        site.node.write(lease_path(pod.address), "");
        site.delete(&pod.sandbox);
        assert_eq!(site.traces(), before, "{stack:?}");
    }
}

#[test]
fn check_names_damage_to_the_ipv6_side_alone() {
    let site = site(Stack::DUAL);
    for (is_in_pod, script, subject) in [
        (true, "ip address delete ADDRESS/64 dev eth0", "its address"),
        (true, "ip -6 route delete default", "default route"),
        (false, "ip route delete ADDRESS", "route from the host"),
    ] {
        let pod = site.add();
        assert_eq!(site.check(&pod).expect("CHECK"), Value::Null);
        let address = pod.using(Family::V6).address.to_string();
        let place = if is_in_pod {
            &pod.sandbox.namespace
        } else {
            &site.node
        };
        place.sh(&script.replace("ADDRESS", &address));
        for word in [subject, &address] {
            assert_fails(site.check(&pod), code::CHECK_FAILED, word);
        }
    }
}

/// A range this small cannot hold the IPv4 address, so each pod's IPv6 address is searched for.
#[test]
fn parallel_adds_share_out_a_small_ipv6_range_and_a_full_one_is_named() {
    const RANGE: &str = "fd71:0:0:1::/124";
    let mut spec = NodeSpec::alder().with_stack(Stack::DUAL);
    spec.pod_cidrs[1] = RANGE.parse().expect("a range");
    let site = Site::on(spec);
    let sandboxes = Vec::from_iter((0..13).map(|_| site.sandbox()));
    let (pods, _) = all_at_once(sandboxes, |sandbox| site.try_add(sandbox).expect("ADD"));
    let addresses = BTreeSet::from_iter(pods.iter().flat_map(|pod| pod.addresses()));
    let before = site.traces();
    assert_eq!((addresses.len(), &addresses), (26, &before.map_entries));
    assert_fails(site.try_add(site.sandbox()), code::SUBNET_FULL, RANGE);
    assert_eq!(site.traces(), before);

    site.delete(&pods[4].sandbox);
    let [freed, reused] = [&pods[4], &site.add()].map(|pod| pod.using(Family::V6).address);
    assert_eq!(reused, freed);
}

#[test]
fn a_torn_lease_does_not_free_a_running_pods_address_in_a_small_ipv6_range() {
    let mut spec = NodeSpec::alder().with_stack(Stack::DUAL);
    spec.pod_cidrs[1] = "fd71:0:0:1::/120".parse().expect("a range");
    let site = Site::on(spec);
    let running = site.add();
    site.node.write(lease_path(running.address), "");
    let next = site.add();
    let [old, new] = [&running, &next].map(|pod| pod.using(Family::V6));
    assert_ne!(new.address, old.address);
    ping(&new, old.address).expect("the running pod still answers");
}
