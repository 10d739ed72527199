//! The shipped read-only role, and what the plugin says without it.

use overlay_tests::checks::assert_mentions;
use overlay_tests::{Desk, wait_until};

use super::{Shop, desk};
use crate::cluster::TIMEOUT;

pub fn a_viewer_may_look_and_is_told_what_else_it_lacks(Shop { cluster, .. }: &Shop) {
    let viewer = Desk {
        kubeconfig: "/run/viewer.conf".into(),
        ..desk(cluster)
    };
    cluster.kubectl(&["create", "serviceaccount", "desk"]);
    let token = cluster.kubectl(&["create", "token", "desk"]);
    cluster
        .plane
        .install_kubeconfig(&viewer.machine, &viewer.kubeconfig, &token);
    assert_mentions(
        &viewer.text(2, "status"),
        &["list", "\"nodes\"", "overlay-viewer"],
    );

    let account = "--serviceaccount=overlay-system:desk";
    cluster.kubectl(&[
        "create",
        "clusterrolebinding",
        "desk",
        "--clusterrole=overlay-viewer",
        account,
    ]);
    cluster.kubectl(&[
        "create",
        "rolebinding",
        "desk",
        "--role=overlay-viewer",
        account,
    ]);
    wait_until("the viewer's rights", TIMEOUT, || {
        viewer.run("status").code == Some(0)
    });
    for command in [
        "plan",
        "explain web svc/default/db:5432",
        "trace web --seconds 1 --drops",
    ] {
        assert!(!viewer.text(0, command).contains("Warning"));
    }
    assert_mentions(&viewer.text(2, "capture web"), &["contents", "packets"]);
    assert_mentions(&viewer.text(2, "test"), &["create", "\"namespaces\""]);

    // It runs `status`, `doctor` and `subnets` too.
    let receipt = viewer.json(0, "bundle /run/bundle.tar.gz");
    assert_eq!(receipt["missing"], serde_json::json!([]));
    assert_mentions(&viewer.text(2, "bundle /run/bundle.tar.gz"), &["exists"]);
    let names = viewer.machine.sh("tar -tzf /run/bundle.tar.gz");
    assert_mentions(
        &names,
        &[
            "doctor.txt",
            "daemonset.json",
            "nodes/alder/peers.json",
            "nodes/birch/agent.log",
        ],
    );
    let contents = viewer.machine.sh("tar -xzOf /run/bundle.tar.gz");
    assert_mentions(&contents, &["No problems found", "ready: pods get"]);
    // Every token of a ServiceAccount begins like the first.
    for secret in ["eyJhbGci", "PRIVATE KEY", "lab-admin"] {
        assert!(!contents.contains(secret), "{secret}");
    }
}
