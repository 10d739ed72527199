//! `status`, `subnets`, `doctor` and `explain` on a healthy cluster.

use overlay_tests::checks::assert_mentions;
use serde_json::json;

use super::Shop;

pub fn the_cluster_is_shown(Shop { cluster, desk, .. }: &Shop) {
    let [alder, birch] = cluster.nodes.each_ref().map(|node| {
        let status: serde_json::Value = node.overlayctl_json("status");
        status["subnets"][0].as_str().unwrap().to_owned()
    });
    assert_mentions(
        &desk.text(0, "status"),
        &[
            &alder,
            &birch,
            "1/253",
            "1/1",
            "2: 2 ready",
            "NetworkPolicy enforce",
        ],
    );
    let status = desk.json(0, "status --node birch");
    assert_eq!(
        (&status["nodes"][0]["state"], &status["nodes"][1]),
        (&json!("ready"), &json!(null))
    );
    assert_mentions(
        &desk.text(0, "subnets"),
        &[&alder, &birch, "1/253", "[#....", "subnets in use"],
    );
    let first = &desk.json(0, "subnets")["nodes"][0]["subnets"][0];
    assert_eq!([&first["pods"], &first["capacity"]], [1, 253]);
    assert_mentions(
        &desk.text(0, "doctor"),
        &["No problems found. Examined 2 of 2 nodes."],
    );
    assert_mentions(
        &desk.text(2, "doctor --node elm"),
        &["no Node \"elm\"", "kubectl get nodes"],
    );
    assert_mentions(
        &desk.text(2, "status --context prod"),
        &["\"prod\"", "one of lab"],
    );
    desk.text(
        0,
        &format!("status --context lab --kubeconfig {}", desk.kubeconfig),
    );
}

pub fn o4_a_connection_is_explained_by_name(
    Shop {
        desk, db, service, ..
    }: &Shop,
) {
    let text = desk.text(0, "explain default/web svc/default/db:5432");
    let backend = format!("default/db ({})", db.address);
    assert_mentions(
        &text,
        &[
            "lets the connection through",
            &service.to_string(),
            &backend,
            "allowed by NetworkPolicy default/db",
            "VXLAN",
            "On alder",
            "On birch",
        ],
    );
    let by_address = desk.json(0, &format!("explain web {service}"));
    assert_eq!(
        ["service/name", "path", "wire", "mtu"]
            .map(|field| by_address.pointer(&format!("/{field}")).cloned()),
        [
            json!("default/db"),
            json!("fast"),
            json!("vxlan"),
            json!(1450)
        ]
        .map(Some)
    );
    assert_mentions(
        &desk.text(1, "explain web db:8080"),
        &[
            "policy denies it on node birch",
            "Isolated by NetworkPolicy default/db",
        ],
    );
    // It has no selector, and its backend is outside the cluster.
    assert_mentions(
        &desk.text(0, "explain web svc/default/kubernetes:https"),
        &["192.0.2.1"],
    );
    assert_mentions(
        &desk.text(0, "explain web 192.0.2.99:443"),
        &["kernel path", "masqueraded"],
    );
    for (ends, words) in [
        ("ghost db:80", "no pod default/ghost"),
        ("web svc/default/ghost:80", "no Service default/ghost"),
        ("web svc/default/db:80", "it has 5432/TCP"),
        ("web db", "has no port"),
    ] {
        assert_mentions(&desk.text(2, &format!("explain {ends}")), &[words]);
    }
}
