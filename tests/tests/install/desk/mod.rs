//! `kubectl overlay` on a cluster with real kubelets.

mod faults;
mod processes;
mod rights;
mod taps;
mod testing;
mod views;

use std::net::SocketAddr;
use std::thread;

use overlay_tests::checks::policy::network_policy;
use overlay_tests::{Connection, Desk, Protocol, wait_for};
use serde_json::json;

pub use self::faults::assert_blocked_tunnel_is_one_finding;
pub use self::testing::assert_test_passes;
use crate::cluster::{Cluster, ECHO_PORT, RealPod, TIMEOUT, Workload};

/// `web` is on alder. `db` is on birch, behind a Service and a policy that allows only the echo port.
struct Shop<'a> {
    cluster: &'a Cluster,
    desk: Desk,
    web: RealPod,
    db: RealPod,
    service: SocketAddr,
}

pub fn desk(cluster: &Cluster) -> Desk {
    Desk::of_admin(&cluster.fabric, &cluster.plane)
}

/// It finds a healthy cluster with no pods, and leaves one.
pub fn run_the_cluster_from_a_desk(cluster: &Cluster) {
    let [alder, birch] = &cluster.nodes;
    let ingress = json!([{ "from": [{ "podSelector": {} }], "ports": [{ "port": ECHO_PORT }] }]);
    let policy = json!({ "podSelector": { "matchLabels": { "name": "db" } }, "ingress": ingress });
    cluster.plane.create(&network_policy("default/db", policy));
    let spec = json!({ "selector": { "name": "db" }, "ports": [{ "port": 5432, "targetPort": ECHO_PORT }] });
    let service = cluster.plane.create(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "db" }, "spec": spec }));
    let service = SocketAddr::new(
        service["spec"]["clusterIP"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap(),
        5432,
    );
    let [web, db] = cluster.run_pods([Workload::new("web", alder), Workload::new("db", birch)]);
    wait_for("the Service", TIMEOUT, || {
        Connection::open(Protocol::Tcp, &web, service)
    });
    let shop = Shop {
        cluster,
        desk: desk(cluster),
        web,
        db,
        service,
    };

    views::the_cluster_is_shown(&shop);
    views::o4_a_connection_is_explained_by_name(&shop);
    cluster.passed("the plugin shows the cluster");
    // The first mostly waits for pods and namespaces.
    thread::scope(|scope| {
        scope.spawn(|| testing::every_path_is_tested_and_nothing_is_left(&shop));
        taps::o2_traces_run_side_by_side_and_end_with_their_clients(&shop);
        taps::o3_a_capture_has_every_packet_of_the_pod(&shop);
    });
    rights::a_viewer_may_look_and_is_told_what_else_it_lacks(&shop);
    cluster.passed("the plugin traces and tests");
    faults::the_doctor_names_the_node_and_the_cause(&shop);
    faults::the_doctor_sees_damage_to_the_host(&shop);
    cluster.passed("the plugin finds faults");
    drop(shop);
    cluster.plane.kubectl(&[
        "delete",
        "pod/web",
        "pod/db",
        "service/db",
        "networkpolicy/db",
    ]);
}
