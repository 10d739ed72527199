//! One node moves from flannel's wireguard backend and back, beside a stand-in for one that stays.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::wait_for_problem;
use overlay_tests::checks::services::assert_work;
use overlay_tests::checks::{Way, assert_mentions, exchange};
use overlay_tests::{Backend, Family, Flanneld, NodeSpec, Stack, wait_until};

use super::lab::{Lab, connect, wait_for_echo};
use super::underlay::{Beacon, Underlay};
use crate::site::PATIENCE;

const PSK: &str = "/run/psk";

#[test]
#[ignore = "runs in a guest"]
fn a_node_moves_and_moves_back_with_its_key_and_ports_and_never_sends_in_clear() {
    let lab = Lab::new();
    let [alder, birch] =
        NodeSpec::standard([Stack::DUAL; 2]).map(|spec| lab.fabric.add_node(&spec));
    let preshared = alder.sh("wg genpsk");
    alder.write(PSK, &preshared);
    birch.write(PSK, &preshared);
    let [moving, staying] =
        Flanneld::install_mesh([&alder, &birch], Backend::WireGuard(40_000, PSK));
    let announced = moving.node_json();
    lab.api.create_node(announced.clone());
    lab.api.create_node(staying.node_json());
    let (old, pb) = (alder.add_pod("old"), birch.add_pod("pb"));
    let mut connections = Vec::new();
    for family in Family::BOTH {
        let [old, pb] = [&old, &pb].map(|pod| pod.using(family));
        connections.extend([connect(&old, &pb), connect(&pb, &old), connect(&alder, &pb)]);
    }
    let underlay = Underlay::tap(&lab.fabric);
    let routes = [(&old, &pb), (&pb, &old)]
        .map(|(from, to)| Family::BOTH.map(|it| (&**from, to.using(it).address)));
    let beacon = Beacon::start(routes.as_flattened());

    // The steps that `overlayctl plan` prints.
    for family in Family::BOTH {
        alder.sh(&format!(
            "ip route replace unreachable {} metric 4294908472",
            family.pod_network()
        ));
    }
    moving.stop();
    let unencrypted = lab.spawn(&alder, Kernel, "off", &[]);
    wait_until("a status", PATIENCE, || {
        alder.try_overlayctl(&["status"]).is_ok()
    });
    assert_mentions(
        &wait_for_problem(&alder, "EncryptionRequired").1,
        &["--encryption wireguard"],
    );
    drop(unencrypted);
    let mut agent = lab.start(
        &alder,
        Tc,
        "wireguard",
        &["--preshared-key-file", PSK, "--network-policy=enforce"],
    );
    assert_work(&connections);
    wait_until("alder to announce itself", PATIENCE, || {
        lab.api.node("alder").to_string().contains("OverlayIsUp")
    });
    // flanneld on birch would find nothing new.
    for (key, value) in announced["metadata"]["annotations"].as_object().unwrap() {
        assert_eq!(lab.annotation(&alder, key), *value, "{key}");
    }
    drop(beacon);
    let new = alder.add_pod("new");
    for family in Family::BOTH {
        let [new, old, pb] = [&new, &old, &pb].map(|pod| pod.using(family));
        let [counts] = exchange(&new, &pb, [&alder]);
        counts.assert_only(Way::Tunnel, Tc, "a new pod");
        connections.extend([connect(&new, &pb), connect(&pb, &new), connect(&old, &new)]);
    }

    let _beacon = Beacon::start(routes.as_flattened());
    assert!(agent.process.terminate().success());
    alder.overlayctl(&["uninstall"]);
    assert_work(&connections);
    moving.start();
    moving.follow(&lab.api.node("birch")).unwrap();
    assert_eq!(moving.node_json(), announced);
    for family in Family::BOTH {
        wait_for_echo(&alder.add_pod("latest").using(family), &pb.using(family));
    }
    assert_work(&connections);
    let seen = underlay.take();
    seen.assert_nothing_in_clear("through both moves");
    assert!(seen.wireguard > 0);
}
