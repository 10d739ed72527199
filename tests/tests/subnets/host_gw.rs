//! Nodes move from flannel's host-gw backend and back. A stand-in plays flanneld.

use overlay_tests::checks::{exchange, wait_for_peer, while_echoing};
use overlay_tests::{Backend, Family, Flanneld, NodeSpec, NumberedStream, Stack};
use serde_json::json;

use crate::cluster::{Cluster, poll, poll_until};
use crate::migration::{assert_open, connect};
use crate::node_list::{NO_EBPF, list};
use crate::observe::{wait_for_contact, wait_for_problem};

#[test]
fn nodes_move_one_by_one_and_back_and_lose_no_packet() {
    let cluster = Cluster::borrow();
    let nodes = NodeSpec::standard([Stack::DUAL; 2]).map(|spec| cluster.fabric.add_node(&spec));
    let flannels = Flanneld::install_mesh(nodes.each_ref(), Backend::HostGw);
    cluster
        .plane
        .create(&list(flannels.iter().map(Flanneld::node_json)));
    let [alder, birch] = &nodes;
    let (old, pb) = (alder.add_pod("old"), birch.add_pod("pb"));
    let (mut connections, mut streams) = (Vec::new(), Vec::new());
    for family in Family::BOTH {
        let [old, pb] = [&old, &pb].map(|pod| pod.using(family));
        connections.extend([connect(&old, &pb), connect(&pb, &old), connect(alder, &pb)]);
        streams.extend([
            NumberedStream::start(&old, &pb),
            NumberedStream::start(&pb, &old),
        ]);
    }
    let object = |name: &str| cluster.plane.get(&format!("node/{name}"));

    while_echoing(&connections, || {
        let [first] = cluster.start_agents([alder], &[]);
        poll_until("alder to announce itself", || {
            object("alder").to_string().contains("OverlayIsUp")
        });
        flannels[1].follow(&object("alder")).unwrap();
        let new = alder.add_pod("new");
        let assert_direct = |case| {
            for family in Family::BOTH {
                let [new, old, pb] = [&new, &old, &pb].map(|pod| pod.using(family));
                wait_for_contact(&[&new, &old, &pb]);
                // The host forwards the old pod's packets meanwhile.
                let before = alder.status();
                exchange(&new, &pb, []);
                let after = alder.status();
                let rose = |counter| after.packets(counter) > before.packets(counter) + 50;
                assert_eq!(
                    ["direct_out", "direct_in", "encap"].map(rose),
                    [true, true, false],
                    "{case}"
                );
            }
        };
        assert_direct("to flannel");

        let [second] = cluster.start_agents([birch], &[]);
        wait_for_peer(birch, "alder", "transport", "direct");
        poll_until("birch to announce itself", || {
            object("birch").to_string().contains("OverlayIsUp")
        });
        assert_direct("to overlay");

        for (at, mut agent) in [(1, second), (0, first)] {
            assert!(agent.process.terminate().success());
            nodes[at].overlayctl(&["uninstall"]);
            assert!(!nodes[at].sh("ip link").contains("flannel"));
            let name = nodes[at].name();
            let left = object(name).to_string();
            assert!(
                !left.contains("OverlayIsUp") && left.contains("host-gw"),
                "{left}"
            );
            // As flanneld does when it starts, in this order.
            cluster.plane.patch(
                &format!("node/{name}"),
                &json!({ "metadata": flannels[at].node_json()["metadata"] }),
            );
            let condition =
                json!({ "type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp" });
            cluster.plane.patch_status(
                &format!("node/{name}"),
                &json!({ "conditions": [condition] }),
            );
            flannels[at].follow(&object(nodes[1 - at].name())).unwrap();
            wait_for_contact(&[&new, &nodes[at].add_pod("latest"), &pb]);
        }
    });
    assert_open(&connections, "after both moves");
    streams
        .into_iter()
        .for_each(|stream| stream.finish().assert_lossless());
}

#[test]
fn a_new_node_follows_the_others_and_names_a_peer_that_is_off_its_link() {
    let cluster = Cluster::borrow();
    let [birch, cedar] =
        [NodeSpec::birch(), NodeSpec::cedar()].map(|spec| cluster.fabric.add_node(&spec));
    let flannels = [&birch, &cedar].map(|node| Flanneld::install(node, Backend::HostGw));
    cluster
        .plane
        .create(&list(flannels.iter().map(Flanneld::node_json)));
    let [alder] = cluster.register([NodeSpec::alder()]);
    let _agent = cluster.start_agents([&alder], &[NO_EBPF]);
    poll("flanneld to take alder", || {
        flannels[0].follow(&cluster.plane.get("node/alder"))
    });
    wait_for_contact(&[&alder.add_pod("pa"), &birch.add_pod("pb")]);
    wait_for_problem(
        &alder,
        "NoRouteToPeer",
        Some("cedar"),
        &["host-gw", "--iface"],
    );
}
