//! Names are written as `NAMESPACE/NAME`.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::ControlPlane;

const GROUP: &str = "policy.networking.k8s.io";

fn metadata(name: &str) -> Value {
    let (namespace, name) = name.split_once('/').expect("NAMESPACE/NAME");
    json!({ "namespace": namespace, "name": name })
}

/// With the ServiceAccount that its pods need.
pub fn namespace(name: &str, labels: Value) -> [Value; 2] {
    [
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } }),
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(&format!("{name}/default")) }),
    ]
}

/// As a kubelet would leave it, if it has addresses.
pub fn pod_object(name: &str, node: &str, labels: Value, addresses: &[IpAddr]) -> Value {
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": metadata(name),
        "spec": { "nodeName": node, "containers": [{ "name": "main", "image": "workload:test" }] },
    });
    pod["metadata"]["labels"] = labels;
    if let Some(first) = addresses.first() {
        let all = Vec::from_iter(addresses.iter().map(|ip| json!({ "ip": ip })));
        pod["status"] = json!({ "phase": "Running", "podIP": first, "podIPs": all });
    }
    pod
}

/// It selects the whole namespace unless `spec` has a `podSelector`.
pub fn network_policy(name: &str, mut spec: Value) -> Value {
    if spec["podSelector"].is_null() {
        spec["podSelector"] = json!({});
    }
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(name), "spec": spec })
}

pub fn cluster_policy(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": format!("{GROUP}/v1alpha2"), "kind": "ClusterNetworkPolicy",
        "metadata": { "name": name }, "spec": spec,
    })
}

/// A peer of a NetworkPolicy.
pub fn pods_with(key: &str, value: &str) -> Value {
    json!({ "podSelector": { "matchLabels": { key: value } } })
}

/// It validates nothing, so that objects with unknown fields can be stored too.
pub fn install_cluster_policy_crd(plane: &ControlPlane) {
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    plane.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("clusternetworkpolicies.{GROUP}"),
            "annotations": { "api-approved.kubernetes.io": "unapproved, for a test" },
        },
        "spec": {
            "group": GROUP, "scope": "Cluster",
            "names": { "kind": "ClusterNetworkPolicy", "plural": "clusternetworkpolicies" },
            "versions": [{ "name": "v1alpha2", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } }],
        },
    }));
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
}
