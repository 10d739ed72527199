//! Multicast and broadcast between the pods of a node.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use overlay_tests::checks::Cluster;
use overlay_tests::checks::PATIENCE;
use overlay_tests::{Datapath, Family, Host, NodeSpec, PodSpec, wait_until};
use serde_json::json;

use crate::site::{EACH, OVERLAY, Site, Under};

const GROUPS: [&str; 5] = [
    "224.0.0.251",
    "239.255.0.1",
    "255.255.255.255",
    "10.71.1.255",
    "ff05::fb",
];

struct Member(UdpSocket, SocketAddr);

impl Member {
    fn join(host: &Host, group: &str) -> Self {
        let group: IpAddr = group.parse().unwrap();
        let socket = host.run(|| UdpSocket::bind((Family::of(group).unspecified(), 0)));
        let socket = socket.unwrap();
        match group {
            IpAddr::V4(group) if !group.is_multicast() => {}
            IpAddr::V4(group) => socket
                .join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED)
                .unwrap(),
            IpAddr::V6(group) => socket.join_multicast_v6(&group, 0).unwrap(),
        }
        socket
            .set_read_timeout(Some(Duration::from_millis(200)))
            .unwrap();
        let port = socket.local_addr().unwrap().port();
        Self(socket, (group, port).into())
    }

    /// It goes by the payload, since flannel masquerades what is sent to 255.255.255.255.
    fn hears(&self, sender: &Host) -> bool {
        let socket = sender.run(|| UdpSocket::bind(sender.at(0))).unwrap();
        socket.set_broadcast(true).unwrap();
        let (payload, mut heard) = (socket.local_addr().unwrap().to_string(), [0; 64]);
        socket.send_to(payload.as_bytes(), self.1).unwrap();
        let next = || {
            self.0
                .recv(&mut heard)
                .ok()
                .map(|length| heard[..length].to_vec())
        };
        std::iter::from_fn(next).any(|heard| heard == payload.as_bytes())
    }

    #[track_caller]
    fn wait_to_hear(&self, sender: &Host) {
        wait_until(&format!("{} to arrive", self.1), PATIENCE, || {
            self.hears(sender)
        });
    }
}

#[test]
fn f6_with_the_flag_the_pods_of_a_node_hear_each_other_as_behind_a_bridge() {
    Site::each(EACH, &["--multicast"], |site| {
        let [alder, birch] = &site.nodes;
        let [gone, sender, near] = ["gone", "sender", "near"].map(|name| alder.add_pod(name));
        let (late, far) = (alder.add_pod("late"), birch.add_pod("far"));
        gone.delete().unwrap();
        for group in GROUPS {
            let sender = sender.using(Family::of(group.parse().unwrap()));
            for listener in [&late, &near] {
                Member::join(listener, group).wait_to_hear(&sender);
            }
            assert!(!Member::join(&far, group).hears(&sender));
        }
        if site.under != Under::Flannel {
            let member = Member::join(&near, GROUPS[0]);
            sender.sh(&format!("ip address add {} dev eth0", late.address));
            assert!(!member.hears(&sender.with_address(late.address)));
            alder.sh("nft flush ruleset");
            member.wait_to_hear(&sender);
        }
    });
}

#[test]
fn f6_it_ends_without_the_flag_and_with_an_uninstall() {
    let mut site = Site::start(OVERLAY[0], &["--multicast"]);
    let [sender, near] = ["sender", "near"].map(|name| site.nodes[0].add_pod(name));
    let member = Member::join(&near, GROUPS[0]);
    member.wait_to_hear(&sender);
    site.agents[0].restart_with(&["--nodes-file", overlay_tests::NODES_FILE]);
    wait_until("silence", PATIENCE, || !member.hears(&sender));

    let birch = &site.nodes[1];
    let [sender, near] = ["sender", "near"].map(|name| birch.add_pod(name));
    Member::join(&near, GROUPS[0]).wait_to_hear(&sender);
    site.agents[1].kill();
    birch.overlayctl(&["uninstall"]);
    assert!(!birch.sh("nft list tables").contains("overlay"));
}

#[test]
fn f6_a_pod_under_a_policy_neither_hears_nor_is_heard() {
    let cluster = Cluster::borrow();
    let alder = cluster.join_with(&NodeSpec::alder(), Datapath::Tc, &["--multicast"]);
    let mut spec = PodSpec::new("guarded");
    spec.kubernetes_namespace = "kube-public".into();
    let (guarded, open) = (
        alder.node.try_add_pod(spec).unwrap(),
        alder.node.add_pod("open"),
    );
    let [in_guarded, in_open] = [&guarded, &open].map(|pod| Member::join(pod, GROUPS[0]));
    in_guarded.wait_to_hear(&alder.pod);

    cluster.plane.create(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": { "name": "deny", "namespace": "kube-public" },
        "spec": { "podSelector": {} },
    }));
    wait_until("silence", PATIENCE, || !in_guarded.hears(&alder.pod));
    in_open.wait_to_hear(&alder.pod);
    assert!(!in_open.hears(&guarded));
}
