//! The agent finds the pod network by itself, with only the rights that the manifest gives it.

use std::time::Duration;

use overlay_tests::{Agent, NodeSpec, checks};
use serde_json::{Value, json};

use crate::artifacts::{NAMESPACE, deploy};

fn config_map(namespace: &str, name: &str, key: &str, text: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": { "namespace": namespace, "name": name },
        "data": { key: text },
    })
}

pub fn kubeadm_config(range: &str) -> Value {
    let text = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n\
         networking:\n  podSubnet: {range}\n  serviceSubnet: 10.96.0.0/16\n"
    );
    config_map(
        "kube-system",
        "kubeadm-config",
        "ClusterConfiguration",
        &text,
    )
}

fn kube_proxy_config(range: &str) -> Value {
    let text = format!("clusterCIDR: {range}\nkind: KubeProxyConfiguration\nmode: \"\"\n");
    config_map("kube-system", "kube-proxy", "config.conf", &text)
}

fn flannel_config(range: &str) -> Value {
    let text = json!({ "Network": range, "Backend": { "Type": "vxlan" } }).to_string();
    config_map("kube-flannel", "kube-flannel-cfg", "net-conf.json", &text)
}

#[track_caller]
fn assert_logs_pod_network(agent: &mut Agent, range: &str, source: &str) {
    let what = format!("the pod network {range} from {source} in the log");
    agent
        .process
        .wait_for(&what, Duration::from_secs(30), |process| {
            let names_both = |line: &str| {
                let parts = line
                    .split_once("the pod network is ")
                    .and_then(|(_, rest)| rest.split_once(" from "));
                parts.is_some_and(|(ranges, origin)| {
                    ranges.contains(range) && origin.contains(source)
                })
            };
            anyhow::ensure!(process.log().lines().any(names_both), "not written");
            Ok(())
        });
}

#[test]
fn the_pod_network_is_discovered_with_the_manifests_rights_alone() {
    let shared = checks::Cluster::borrow();
    let checks::Cluster { plane, fabric } = &*shared;
    let alder = fabric.add_node(&NodeSpec::alder());
    plane.create(&alder.spec.to_json());
    plane.kubectl(&["apply", "-f", &deploy("overlay.yaml")]);
    plane.kubectl(&["create", "namespace", "kube-flannel"]);
    let kubeconfig = plane.install_agent_kubeconfig(&alder);

    let mut agent = Agent::start(&alder, &["--kubeconfig", kubeconfig]);
    // These could be thousands, so the log does not list them.
    (agent.process).wait_for_log("each Node's subnet is routed", Duration::from_secs(30));
    assert!(alder.sh("nft list ruleset").contains("10.71.1.0/24"));
    // Each source outranks those before it.
    for (config, range, source) in [
        (
            flannel_config as fn(&str) -> Value,
            "10.71.0.0/18",
            "flannel",
        ),
        (kube_proxy_config, "10.71.0.0/17", "kube-proxy"),
        (kubeadm_config, "10.71.0.0/16", "kubeadm"),
    ] {
        plane.create(&config(range));
        agent.restart();
        assert_logs_pod_network(&mut agent, range, source);
        assert!(
            alder.sh("nft list ruleset").contains(range),
            "{range} is not in use"
        );
    }
    plane.create(&config_map(
        NAMESPACE,
        "overlay",
        "pod-network",
        "10.80.0.0/16",
    ));
    assert_logs_pod_network(&mut agent, "10.80.0.0/16", "");
    assert!(!agent.log().contains("forbidden"), "{}", agent.log());

    for request in [
        "get secrets",
        "list configmaps",
        "patch nodes",
        "create pods",
    ] {
        let request = format!("{request} --namespace=kube-system");
        assert!(!plane.agent_may(&request), "{request}");
    }
}
