//! Nodes go from the last release's binaries to this checkout's, and back, and lose nothing.
//!
//! `cargo xtask test --test upgrade` builds that release from git's history.

use std::collections::BTreeMap;

use aya::maps::MapInfo;
use overlay_tests::Build::{Current, Released};
use overlay_tests::checks::services::{
    ECHO_PORT, FlowMaps, NatMaps, PendingReply, QUIET_PORT, Site, assert_close_cleanly,
    assert_work, port_clashes,
};
use overlay_tests::checks::{Layout, PATIENCE, Streams, Way, exchange, while_echoing};
use overlay_tests::{
    Agent, Build, Connection, Datapath, Family, Node, PluginCall, Pod, ProxyMode, Service, Verb,
    ping, wait_for,
};
use serde_json::{Value, json};

/// Those of `near` and `far`.
const DATAPATHS: [Datapath; 2] = [Datapath::Tc, Datapath::Xdp];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Api {
    Reachable,
    /// The agent has only the table that the other build saved.
    Unreachable,
}

#[test]
fn nodes_go_from_the_release_to_this_build_and_back_under_service_connections() {
    let mut site = Site::start_on_api(Released, Layout::DUAL, DATAPATHS, ProxyMode::Iptables);
    let nodes = [site.near.clone(), site.far.clone()];
    let services = Family::BOTH.map(|family| {
        site.use_family(family);
        [ECHO_PORT, QUIET_PORT].map(|port| site.expose_backends(port))
    });
    let mut guests = nodes.each_ref().map(|node| node.add_pod("first-guest"));
    assert_fast_path(&guests);
    // Opened under each build in turn, and silent until the end.
    let mut idle = Vec::new();
    let mut busy = Vec::new();

    for (step, (side, build, api)) in (0..).zip([
        (0, Current, Api::Reachable),
        (1, Current, Api::Unreachable),
        (0, Released, Api::Unreachable),
        (1, Released, Api::Reachable),
    ]) {
        let node = &nodes[side];
        println!("{} goes to {build:?}, with the API {api:?}", node.name());
        let (mut pending, mut pairs) = (Vec::new(), Vec::new());
        for (family, [echoing, quiet]) in Family::BOTH.into_iter().zip(&services) {
            site.use_family(family);
            // From here on the flows are eBPF's, which the release knows nothing of.
            if (1..=2).contains(&step) {
                nodes[0].wait_for_ebpf(echoing.iter().chain(quiet));
            }
            idle.extend(dial_all(&site, echoing));
            busy.extend(dial_all(&site, echoing));
            pending.extend(PendingReply::ask_each(&site, quiet));
            pairs.extend(
                site.backends()
                    .map(|pod| (site.client.using(family), pod.using(family))),
            );
        }
        if (1..=2).contains(&step) {
            assert!(nodes[0].translates(&busy[busy.len() - 8]));
        }
        let streams = Streams::between(&Vec::from_iter(pairs.iter().map(|(from, to)| (from, to))));
        while_echoing(&busy, || {
            // The builds use other packet marks to keep such connections apart.
            port_clashes::around(&mut site, &services[1][0], 61_000 + step * 100, |site| {
                replace_agent(node, &mut site.agents[side], build, api);
            });
            replace_guest(node, &mut guests[side]);
            sweep_flows(node);
        });
        streams.assert_lossless();
        pending.iter().for_each(PendingReply::assert_arrives);
        assert_fast_path(&guests);
    }

    assert_work(&idle);
    assert_close_cleanly(idle);
    assert_close_cleanly(busy);
}

#[test]
fn lasting_service_connections_survive_a_rollback_from_an_agent_that_was_killed() {
    let mut site = Site::start_on_api(Current, Layout::DUAL, DATAPATHS, ProxyMode::Nftables);
    let services = site.expose_backends(ECHO_PORT);
    site.near.wait_for_ebpf(&services);
    let connections = site.dial_services(&services);
    NatMaps::open(&site.near).wait_for_copies(&connections);
    while_echoing(&connections, || site.agents[0].restart_as(Released));
    while_echoing(&connections, || site.agents[0].restart_as(Current));
    site.near.wait_for_ebpf(&services);
    assert!(!connections.iter().any(|flow| site.near.translates(flow)));
    assert_close_cleanly(connections);
}

/// TCP and UDP, through the Services and straight to their backends.
fn dial_all(site: &Site, services: &[Service; 2]) -> impl Iterator<Item = Connection> {
    (site.dial_services(services).into_iter()).chain(site.dial_backends())
}

fn replace_agent(node: &Node, agent: &mut Agent, build: Build, api: Api) {
    let before = (map_ids(node), leases(node));
    assert_builds_see_the_same(node);
    assert!(agent.process.terminate().success());
    if api == Api::Unreachable {
        node.sh("nft 'add table inet outage
            add chain inet outage out { type filter hook output priority 0; }
            add rule inet outage out tcp dport 6443 reject with tcp reset'");
    }
    agent.restart_as(build);
    if api == Api::Unreachable {
        assert!(view(node, build, "status")["table_age_seconds"].is_u64());
        node.sh("nft delete table inet outage");
    }

    // A build may add a map of its own.
    let mut kept = map_ids(node);
    kept.retain(|pin, _| before.0.contains_key(pin));
    assert_eq!((kept, leases(node)), before);
    assert_eq!(node.exists(NatMaps::directory()), build == Current);
    // Had its own programs not loaded, the release's would still set 0x40.
    let clash = if build == Current {
        "0x00000048"
    } else {
        "0x00000040"
    };
    let rules = node.sh("nft list chain inet overlay to_other_node");
    assert!(rules.contains(&format!("mark & {clash}")), "{rules}");
    let plugin = build.binary("overlay-cni");
    node.sh(&format!(
        "cmp /opt/cni/bin/overlay-cni '{}'",
        plugin.display()
    ));
    wait_for("a status without problems", PATIENCE, || {
        let status = view(node, build, "status");
        (status["problems"] == json!([]))
            .then_some(())
            .ok_or(status)
    });
    assert!(!agent.log().contains("damaged"), "{}", agent.log());
    assert_builds_see_the_same(node);
}

/// One build's plugin checks and deletes the pod that the other's added.
fn replace_guest(node: &Node, guest: &mut Pod) {
    let old = std::mem::replace(guest, node.add_pod("guest"));
    // Ours alone, since Debian's bandwidth plugin crashes on CHECK.
    let mut check = PluginCall::new(node, Verb::Check, node.cni_configs().remove(0));
    check.config["prevResult"] = old.result.clone();
    check.on(&old.sandbox).run().expect("CHECK");
    let device = old.host_device();
    old.delete().expect("DEL");
    assert!(!node.exists(format!("/sys/class/net/{device}")));
    for address in old.addresses() {
        assert!(!leases(node).contains_key(&address.to_string()));
    }
}

/// A sweep must keep the flows that the other build's programs recorded.
fn sweep_flows(node: &Node) {
    let mut maps = FlowMaps::open(node);
    maps.sweep();
    maps.close();
}

fn assert_fast_path(pods: &[Pod; 2]) {
    for family in Family::BOTH {
        let [from, to] = pods.each_ref().map(|pod| pod.using(family));
        let nodes = pods.each_ref().map(|pod| &pod.sandbox.node);
        // Neighbours get resolved, which is the kernel's work.
        wait_for("the guests", PATIENCE, || ping(&from, to.address));
        for (counts, datapath) in exchange(&from, &to, nodes).iter().zip(DATAPATHS) {
            counts.assert_only(Way::Tunnel, datapath, "the guests' traffic");
        }
    }
}

fn view(node: &Node, build: Build, name: &str) -> Value {
    let overlayctl = build.binary("overlayctl");
    node.json(&format!("'{}' {name} --output json", overlayctl.display()))
}

/// Either overlayctl reads the files and pins, whichever agent wrote them.
fn assert_builds_see_the_same(node: &Node) {
    for (name, fields) in [
        (
            "status",
            &[
                "node",
                "ready",
                "agent_running",
                "datapath",
                "subnets",
                "peers",
                "pods",
            ][..],
        ),
        (
            "peers",
            &["name", "subnets", "endpoint", "vtep_mac", "state"],
        ),
        ("pods", &["name", "path"]),
    ] {
        let [released, current] = [Released, Current].map(|build| {
            let rows = match view(node, build, name) {
                Value::Array(rows) => rows,
                row => vec![row],
            };
            let cells = rows
                .iter()
                .flat_map(|row| fields.iter().map(|&field| row[field].clone()));
            cells.collect::<Vec<_>>()
        });
        assert!(
            !released.is_empty() && !released.contains(&Value::Null),
            "{name}: {released:?}"
        );
        assert_eq!(current, released, "overlayctl {name}");
    }
}

/// Of every pinned map, by path. An id stays only if the map was opened and not made anew.
fn map_ids(node: &Node) -> BTreeMap<String, u32> {
    // Programs are pinned beside them.
    let pins = node.sh("find /sys/fs/bpf/overlay/*-v1 -type f ! -name 'overlay_*'");
    let id = |pin: &str| node.run(|| MapInfo::from_pin(pin)).expect(pin).id();
    let ids = BTreeMap::from_iter(pins.lines().map(|pin| (pin.to_owned(), id(pin))));
    assert!(
        ids.keys().any(|pin| pin.ends_with("/stack_flows_v4")),
        "{ids:?}"
    );
    ids
}

fn leases(node: &Node) -> BTreeMap<String, String> {
    const DIRECTORY: &str = "/var/lib/overlay/leases";
    let names = node.list(DIRECTORY).expect("the leases").into_iter();
    let with_text = |name| {
        let text = node.read(format!("{DIRECTORY}/{name}")).expect("a lease");
        (name, text)
    };
    names.map(with_text).collect()
}
