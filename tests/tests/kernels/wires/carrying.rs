//! What goes through WireGuard.

use std::net::SocketAddr;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::status_json;
use overlay_tests::checks::policy::{
    Listeners, Probe, namespace, network_policy, pod_object, wait_for_verdicts,
};
use overlay_tests::checks::services::draw_port;
use overlay_tests::checks::taps::assert_captures_all;
use overlay_tests::checks::{Way, assert_mentions, exchange_through};
use overlay_tests::{Connection, EchoServer, Family, NodeSpec, Protocol, Stack, service_objects};
use serde_json::json;

use super::lab::{Lab, public_key, wait_for_contact, wait_for_transport};
use super::underlay::Underlay;

const OPEN: u16 = 8080;
const CLOSED: u16 = 8081;

#[test]
#[ignore = "runs in a guest"]
fn services_policy_and_both_families_work_and_the_key_stays_on_the_node() {
    let lab = Lab::new();
    let frontends = ["10.96.0.10:80", "[fd96::10]:80"].map(|it| it.parse::<SocketAddr>().unwrap());
    let backends = ["10.71.2.2", "fd71:0:0:2::a47:202"].map(|it| it.parse().unwrap());
    let ports = Protocol::BOTH.map(|protocol| (protocol, 80, OPEN));
    lab.api.set_services([0, 1].map(|at| {
        service_objects(
            ["four", "six"][at],
            frontends[at].ip(),
            &ports,
            &backends[at..=at],
        )
    }));
    let allowed = Protocol::BOTH.map(|it| json!({ "protocol": it.name(), "port": OPEN }));
    lab.api.add(&namespace("default", json!({}))[..1]);
    lab.api
        .add(&NodeSpec::standard([Stack::DUAL; 2]).map(|spec| {
            pod_object(
                &format!("default/on-{}", spec.name),
                &spec.name,
                json!({}),
                &[],
            )
        }));
    lab.api.add(&[network_policy(
        "default/one-port",
        json!({ "ingress": [{ "ports": allowed }] }),
    )]);
    let underlay = Underlay::tap(&lab.fabric);
    let [alder, birch] = lab.pair(
        Stack::DUAL,
        [Tc, Kernel],
        "wireguard",
        &["--network-policy=enforce"],
    );
    wait_for_transport(&alder.node, &birch.node, "wireguard");
    assert_eq!(alder.pod.mtu("eth0"), 1420);

    let mut listeners = Listeners::default();
    for (family, frontend) in Family::BOTH.into_iter().zip(frontends) {
        let [pa, pb] = [&alder, &birch].map(|member| member.pod.using(family));
        let servers = [&pa, &pb].map(|pod| EchoServer::start(pod, OPEN));
        let nodes = [&alder.node, &birch.node];
        let [fast, slow] = exchange_through(&pa, servers[1].address, &pb, nodes);
        fast.assert_only(Way::Tunnel, Tc, "eBPF to and from WireGuard");
        slow.assert_only(Way::Direct, Kernel, "the host's routes to WireGuard");
        for (from, server) in [(&pa, 1), (&pb, 0), (&alder.node, 1), (&birch.node, 0)] {
            // The longer comes in fragments.
            let flow = Connection::open(Protocol::Udp, from, servers[server].address).unwrap();
            [100, 4000, 100]
                .into_iter()
                .try_for_each(|length| flow.echo(length))
                .unwrap();
        }

        alder.node.wait_for_owner(frontend.ip(), None);
        assert_captures_all(&alder.node, &pa, &format!("--pod {}", pa.address), || {
            for protocol in Protocol::BOTH {
                let flow = Connection::open(protocol, &pa, frontend).unwrap();
                assert_eq!(flow.seen_as().unwrap().ip(), pa.address);
                assert!(alder.node.translates(&flow), "{flow}");
            }
        });
        [&pa, &pb]
            .into_iter()
            .for_each(|pod| listeners.add(pod, &[CLOSED]));
        let denied =
            [(&pa, &pb), (&pb, &pa)].map(|(from, to)| Probe::both(from, to.at(CLOSED), false));
        wait_for_verdicts(
            &listeners,
            denied.as_flattened(),
            "a port that no rule allows",
        );
    }
    assert!(alder.node.status().packets("policy_denied") > 0);
    let seen = underlay.take();
    seen.assert_nothing_in_clear("under load");
    assert!(seen.wireguard > 1000, "{seen:?}");

    let (node, key) = (&alder.node, public_key(&alder.node));
    assert_mentions(&node.overlayctl(&["status"]), &["1 of 1 peers", &key]);
    assert_mentions(
        &node.overlayctl(&["route", "10.71.1.2", "10.71.2.2"]),
        &["flannel-wg"],
    );
    assert!(node.peers()[0]["handshake_seconds_ago"].is_number());
    assert_eq!(status_json(node)["problems"], json!([]));
    let metrics = alder.agent.get("/metrics").unwrap().1;
    assert_mentions(
        &metrics,
        &[r#"overlay_peers_by_transport{transport="wireguard"} 1"#],
    );

    // The kernel sets a few bits at each end of the key.
    let private = node.sh("wg show flannel-wg private-key")[4..40].to_owned();
    let holders = node.sh(&format!(
        "grep -rlF -e '{private}' /var/lib /run /etc/cni | xargs stat -c '%a %U %n'"
    ));
    assert_eq!(holders, "600 root /var/lib/overlay/wireguard-key.json\n");
    let shown = ["status", "peers", "doctor"].map(|view| node.overlayctl(&[view, "--output=json"]));
    let public = [
        alder.agent.log(),
        lab.api.node("alder").to_string(),
        metrics,
    ];
    assert!(
        !public
            .iter()
            .chain(&shown)
            .any(|text| text.contains(&private))
    );
}

#[test]
#[ignore = "runs in a guest"]
fn a_flow_that_is_masqueraded_to_wireguards_port_gets_its_replies() {
    let lab = Lab::new();
    let [alder, birch] = lab.pair(Stack::DUAL, [Kernel; 2], "wireguard", &[]);
    wait_for_transport(&alder.node, &birch.node, "wireguard");
    for (family, port) in Family::BOTH.into_iter().zip([51_820, 51_821]) {
        let on_host_network = EchoServer::start(&birch.node.using(family), 0);
        draw_port(&alder.node, on_host_network.address, port);
        let flow = Connection::open(Protocol::Udp, &alder.pod, on_host_network.address).unwrap();
        assert_eq!(flow.seen_as().unwrap(), alder.node.using(family).at(port));
        flow.echo(1000).unwrap();
    }
    // WireGuard's own packets stay untracked.
    alder.node.sh("conntrack --flush");
    wait_for_contact(&alder, &birch);
    let tracked = alder
        .node
        .sh("conntrack --dump --family ipv4; conntrack --dump --family ipv6");
    let of_wireguard =
        ["sport=51820 dport=51820", "sport=51821 dport=51821"].map(|ports| tracked.contains(ports));
    assert_eq!(of_wireguard, [false; 2], "{tracked}");
}
