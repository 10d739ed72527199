//! From flannel and back as docs/migration.md tells it, with the shipped manifests and real kubelets.

use overlay_tests::checks::{assert_mentions, while_echoing};
use overlay_tests::{
    Connection, Flannel, Host, Node, NumberedStream, POD_NETWORK, Protocol, ProxyMode, Stack,
    assert_mesh,
};

use crate::artifacts::{NAMESPACE, deploy};
use crate::cluster::{Cluster, ECHO_PORT, RealNode, Workload};
use crate::desk::desk;
use crate::discovery::kubeadm_config;
use crate::footprint::Footprint;
use crate::traffic::assert_fast_path;

/// A container cannot follow the lab's links to the plugins.
const COPY_PLUGINS: &str = "cd /opt/cni/bin; for name in $(find . -type l); do
    cp --remove-destination $(readlink $name) $name; done";

fn install_flannel(cluster: &Cluster) {
    for node in &cluster.nodes {
        node.install_cni_plugin("loopback");
    }
    cluster.nodes[1].install_cni_plugin("portmap");
    let with_its_range = |node: &RealNode| {
        let (mut node, name) = (Node::clone(node), format!("node/{}", node.name()));
        cluster.wait(&["--for=jsonpath={.spec.podCIDR}", &name]);
        let range = (cluster.plane).kubectl(&["get", &name, "--output=jsonpath={.spec.podCIDR}"]);
        node.spec.pod_cidrs = vec![range.parse().expect("a range")];
        node
    };
    let nodes = cluster.nodes.each_ref().map(with_its_range);
    let nodes = nodes.each_ref();
    for (flannel, node) in Flannel::install_mesh(&nodes).iter().zip(nodes) {
        node.sh(COPY_PLUGINS);
        let patch = serde_json::json!({ "metadata": { "annotations": flannel.node_json()["metadata"]["annotations"] } });
        (cluster.plane).kubectl(&["patch", "node", node.name(), "--patch", &patch.to_string()]);
    }
    cluster.wait(&["--for=condition=Ready", "node/alder", "node/birch"]);
}

/// Nothing is lost between any two neighbours in `pods` while `step` runs.
fn without_loss<T>(pods: &[&Host], step: impl FnOnce() -> T) -> T {
    let pairs = || pods.windows(2).map(|pair| (pair[0], pair[1]));
    let open = |(from, to): (&Host, &Host)| Connection::open(Protocol::Tcp, from, to.at(ECHO_PORT));
    let connections: Vec<_> = pairs()
        .map(open)
        .collect::<Result<_, _>>()
        .expect("pods connect");
    let streams = Vec::from_iter(pairs().map(|(from, to)| NumberedStream::start(from, to)));
    let mut result = None;
    while_echoing(&connections, || result = Some(step()));
    for stream in streams {
        stream.finish().assert_lossless();
    }
    result.expect("the step ran")
}

/// alder has `old` and `back` from flannel, and `new` from an earlier overlay.
fn o4_inherited_pods_are_named_and_counted(cluster: &Cluster, old: &Host) {
    let desk = desk(cluster);
    assert_mentions(&desk.text(0, "status"), &["3/253", "2/253"]);
    let path = desk.text(0, &format!("explain {} far:{ECHO_PORT}", old.address));
    assert_mentions(&path, &["default/old", "default/far"]);
    let agent = cluster.agent_pod(&cluster.nodes[0]);
    let pods = cluster.kubectl(&["exec", &agent, "--", "overlayctl", "pods"]);
    assert_mentions(&pods, &["default/old", "default/back", "default/new"]);
    assert!(!(path + &pods).contains("flannel/"), "{pods}");
}

fn assert_overlay_is_gone(cluster: &Cluster) {
    for node in &cluster.nodes {
        assert!(!Footprint::of(node).mentions("overlay"));
        let object = cluster
            .plane
            .get(&format!("node/{}", node.name()))
            .to_string();
        let has = ["OverlayIsUp", "overlay.internal", "VtepMAC"].map(|word| object.contains(word));
        assert_eq!(has, [false, false, true], "{object}");
    }
}

#[test]
fn f8_pods_of_both_networks_talk_throughout_two_moves_from_flannel_and_back() {
    let mut cluster = Cluster::start(Stack::IPV4);
    cluster.start_kube_proxy(ProxyMode::Iptables);
    cluster.plane.create(&kubeadm_config(POD_NETWORK));
    install_flannel(&cluster);
    let (cluster, chart) = (&cluster, deploy("chart"));
    let [alder, birch] = &cluster.nodes;
    let kubectl = |words: &str| drop(cluster.plane.kubectl(&Vec::from_iter(words.split(' '))));
    let [old, far] = cluster.run_pods([Workload::new("old", alder), Workload::new("far", birch)]);
    cluster.passed("flannel runs");

    let [new] = without_loss(&[&old, &far], || {
        cluster.helm(&format!(
            "install overlay '{chart}' --set nodeSelector.pod-network=overlay"
        ));
        kubectl("label node alder pod-network=overlay");
        let is_ready = "--for=jsonpath={.status.numberReady}=1";
        cluster.wait(&["--namespace", NAMESPACE, is_ready, "daemonset/overlay"]);
        cluster.run_pods([Workload::new("new", alder)])
    });
    assert_fast_path(alder, &new, &far);
    cluster.passed("alder has moved, by Helm");

    let [back] = without_loss(&[&old, &new, &far, &old], || {
        for _ in 0..2 {
            cluster.helm(&format!(
                "upgrade overlay '{chart}' --reuse-values --set uninstall=true"
            ));
            cluster.wait_for_rollout();
        }
        assert_overlay_is_gone(cluster);
        cluster.helm("uninstall overlay");
        cluster.run_pods([Workload::new("back", alder)])
    });
    cluster.passed("alder has moved back, by Helm");

    let [newer] = without_loss(&[&back, &new, &far, &old], || {
        cluster.wait(&["--for=delete", &format!("namespace/{NAMESPACE}")]);
        for _ in 0..2 {
            kubectl(&format!("apply -f {}", deploy("overlay.yaml")));
        }
        cluster.wait_until_installed();
        cluster.run_pods([Workload::new("newer", birch)])
    });
    assert_fast_path(birch, &newer, &new);
    o4_inherited_pods_are_named_and_counted(cluster, &old);
    cluster.passed("both have moved, by the manifest");

    let [last] = without_loss(&[&back, &newer, &new, &far, &newer], || {
        kubectl(&format!("apply -f {}", deploy("uninstall.yaml")));
        cluster.wait_for_rollout();
        cluster.kubectl(&["rollout", "restart", "daemonset/overlay"]);
        cluster.wait_for_rollout();
        assert_overlay_is_gone(cluster);
        kubectl(&format!(
            "delete --wait=false -f {}",
            deploy("overlay.yaml")
        ));
        cluster.run_pods([Workload::new("last", birch)])
    });
    assert_mesh(&[&last, &newer, &new]);
    cluster.passed("both have moved back, by the manifest");
}
