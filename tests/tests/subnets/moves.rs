//! F7: `overlayctl plan` says how each earlier network moves, before anything is installed.

use overlay_tests::NodeSpec;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::node_list::{FLANNEL, annotated, flannel_annotations, list};
use crate::observe::assert_mentions;
use crate::workstation::Workstation;

fn on_flannel(backend: &str) -> Value {
    let mut annotations = flannel_annotations("192.0.2.11", 1, "02:00:00:00:00:01");
    annotations[format!("{FLANNEL}/backend-type")] = json!(backend);
    annotated(NodeSpec::alder().to_json(), annotations)
}

fn on_calico(tunnel: &str) -> Value {
    let annotations = json!({
        "projectcalico.org/IPv4Address": "192.0.2.11/24",
        format!("projectcalico.org/{tunnel}"): "10.71.1.1",
    });
    annotated(NodeSpec::alder().to_json(), annotations)
}

#[test]
fn f7_each_backend_and_tunnel_gets_its_verdict_and_its_first_steps() {
    let workstation = Workstation::offline();
    let cases: [(_, _, &[&str]); 7] = [
        (on_flannel("vxlan"), true, &["vxlan backend", "Gap: none"]),
        (
            on_flannel("host-gw"),
            true,
            &["host-gw backend", "Gap: none"],
        ),
        (
            on_flannel("wireguard"),
            true,
            &[
                "ip route replace unreachable 10.71.0.0/16 metric 4294908472",
                "encryption=wireguard",
            ],
        ),
        (
            on_flannel("udp\u{1b}[2J"),
            false,
            &["not possible", "move flannel to"],
        ),
        (
            on_calico("IPv4VXLANTunnelAddr"),
            true,
            &["Calico with VXLAN"],
        ),
        (
            on_calico("IPv4IPIPTunnelAddr"),
            true,
            &["Calico with IPIP", "programClusterRoutes: Enabled"],
        ),
        (
            on_calico("ASNumber"),
            false,
            &["no tunnel", "vxlanMode: Always"],
        ),
    ];
    for (node, is_possible, words) in cases {
        let file = workstation.save(list([node]).to_string());
        let plan = ["plan", "--nodes-file", file, "--pod-network=10.71.0.0/16"];
        let text = workstation.overlayctl(&plan);
        assert_mentions(&text, words);
        assert!(!text.contains('\u{1b}'));
        assert_eq!(
            workstation.json(&plan)["moves"][0]["node_by_node"],
            is_possible,
            "{text}"
        );
    }
}

#[test]
fn f7_calicos_version_and_flannels_preshared_key_decide_the_steps() {
    let cluster = Cluster::borrow();
    let (plane, workstation) = (&cluster.plane, Workstation::of(&cluster));
    plane.create(&on_calico("IPv4IPIPTunnelAddr"));
    for (version, is_possible, steps) in [
        ("v3.29.1", false, 1),
        ("v3.32.0", true, 2),
        ("v3.33.0", true, 0),
    ] {
        plane.apply(&json!({
            "apiVersion": "crd.projectcalico.org/v1", "kind": "ClusterInformation",
            "metadata": { "name": "default" }, "spec": { "calicoVersion": version },
        }));
        let found = workstation.json(&["plan"])["moves"][0].take();
        assert_eq!(found["node_by_node"], is_possible, "{found}");
        assert_eq!(found["first"].as_array().unwrap().len(), steps, "{found}");
    }

    plane.delete("node/alder");
    plane.create(&on_flannel("wireguard"));
    let conf =
        json!({ "Network": "10.71.0.0/16", "Backend": { "Type": "wireguard", "PSK": "c2VjcmV0" } });
    plane.create(&json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": { "net-conf.json": conf.to_string() },
        "metadata": { "name": "kube-flannel-cfg", "namespace": "kube-system" },
    }));
    let text = workstation.try_overlayctl(&["plan"]);
    plane.kubectl(&[
        "--namespace=kube-system",
        "delete",
        "configmap/kube-flannel-cfg",
    ]);
    let text = text.unwrap();
    assert_mentions(&text, &["unreachable 10.71.0.0/16", "presharedKeySecret"]);
    assert!(!text.contains("c2VjcmV0"));
}
