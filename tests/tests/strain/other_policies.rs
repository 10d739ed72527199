//! Policies of other APIs than NetworkPolicy, with the manifest's rights on a real API server.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::problem;
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{Build, ControlPlane, Fabric, NumberedStream, wait_until};
use serde_json::{Value, json};

use crate::api_faults::{MANIFEST, Site};

const ENFORCER: &str = "nft 'add table inet enforcer
    add chain inet enforcer deny { type filter hook forward priority 0; policy drop; }'";

/// Each by its `apiVersion` and `kind`.
const KINDS: [(&str, &str); 5] = [
    ("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy"),
    ("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy"),
    (
        "policy.networking.k8s.io/v1alpha1",
        "BaselineAdminNetworkPolicy",
    ),
    ("crd.projectcalico.org/v1", "GlobalNetworkPolicy"),
    ("crd.projectcalico.org/v1", "NetworkPolicy"),
];

type Kind = (&'static str, &'static str);

fn resource((api_version, kind): Kind) -> String {
    let group = api_version.split('/').next().unwrap();
    format!(
        "{}.{group}",
        kind.to_lowercase().replace("policy", "policies")
    )
}

fn install(plane: &ControlPlane, kinds: &[Kind]) {
    let crd = |&kind: &Kind| {
        let (name, version) = (resource(kind), kind.0.split('/').nth(1));
        let (plural, group) = name.split_once('.').unwrap();
        let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
        let approval = json!({ "api-approved.kubernetes.io": "unapproved, for a test" });
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": name, "annotations": approval },
            "spec": {
                "group": group,
                "scope": if kind.1 == "NetworkPolicy" { "Namespaced" } else { "Cluster" },
                "names": { "kind": kind.1, "plural": plural },
                "versions": [{
                    "name": version, "served": true, "storage": true,
                    "schema": { "openAPIV3Schema": schema },
                }],
            },
        })
    };
    let items = Vec::from_iter(kinds.iter().map(crd));
    plane.create(&json!({ "apiVersion": "v1", "kind": "List", "items": items }));
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
}

fn policy((api_version, kind): Kind, namespaces: &Value) -> Value {
    json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": { "name": "default" },
        "spec": { "subject": { "namespaces": namespaces } },
    })
}

fn apply(plane: &ControlPlane, manifest: &str) {
    plane.kubectl_with_input(&["apply", "--validate=false", "-f-"], manifest);
}

fn start(fabric: &Fabric, manifest: &str) -> (ControlPlane, Site) {
    let plane = ControlPlane::start(fabric);
    let site = Site::with_the_rights_of(manifest, fabric, &plane);
    (plane, site)
}

#[test]
fn m10_each_kind_of_policy_takes_its_pods_off_the_fast_path_and_is_named() {
    let fabric = Fabric::new();
    let (mut plane, mut site) = start(&fabric, MANIFEST);
    install(&plane, &KINDS);
    for kind in KINDS {
        plane.create(&policy(kind, &json!({})));
        site.wait_for_path(Kernel);
        site.wait_for_problem("OtherPolicyKind", kind.1);
        assert_mentions(&site.node.overlayctl(&["pods"]), &[kind.1]);
        plane.delete(&format!("{}/default", resource(kind)));
        site.wait_for_path(Tc);
    }

    let named = |name: &str| json!({ "matchLabels": { "kubernetes.io/metadata.name": name } });
    plane.apply(&policy(KINDS[0], &named("shop")));
    site.wait_for_problem("OtherPolicyKind", "the namespaces that it covers");
    site.assert_path(Tc);
    plane.apply(&policy(KINDS[0], &named("default")));
    site.wait_for_path(Kernel);
    plane.apply(&policy(KINDS[0], &json!({})));
    site.wait_for_problem("OtherPolicyKind", "all pods");

    // No packet passes an enforcer while an agent starts.
    site.node.sh(ENFORCER);
    let stream = NumberedStream::start(&site.pods[0], &site.pods[1]);
    site.agent.restart();
    let report = stream.finish();
    assert_eq!(report.lost.len(), report.sent as usize);
    site.node.sh("nft delete table inet enforcer");

    wait_until("the policy to be saved", PATIENCE, || {
        let saved = site.node.json("cat /var/lib/overlay/cluster.json");
        let mut covered = saved["policies"]["items"].as_object().into_iter().flatten();
        covered.any(|(_, namespace)| namespace == "*")
    });
    plane.stop_api_server();
    site.agent.restart();
    site.wait_for_problem("OtherPolicyKind", "ClusterNetworkPolicy");
    assert_eq!(problem(&site.node, "MissingPermission"), None);
    site.assert_path(Kernel);

    // The last release knows no such kind, but starts from the saved files.
    site.agent.remove_flag("--network-policy=off");
    site.agent.restart_as(Build::Released);
}

#[test]
fn m10_the_last_releases_rights_cost_the_fast_path_only_where_the_kind_exists() {
    let fabric = Fabric::new();
    let earlier_rights = (MANIFEST.replace("[policy.networking.k8s.io]", "[example.com]"))
        .replace("[globalnetworkpolicies, networkpolicies]", "[tiers]")
        .replace("[/apis, /apis/*]", "[/version]");
    let (plane, site) = start(&fabric, &earlier_rights);
    site.wait_until_api_is_well();

    let kind = KINDS[1];
    install(&plane, &[kind]);
    site.wait_for_path(Kernel);
    site.wait_for_problem("MissingPermission", &resource(kind));
    plane.kubectl(&["delete", "crd", &resource(kind)]);
    site.wait_for_path(Tc);

    // It comes back in another version.
    apply(&plane, MANIFEST);
    let kind = ("policy.networking.k8s.io/v1", kind.1);
    install(&plane, &[kind]);
    let path = "/apis/policy.networking.k8s.io/v1/adminnetworkpolicies";
    let object = policy(kind, &json!({})).to_string();
    plane.kubectl_with_input(&["create", "--raw", path, "-f-"], &object);
    site.wait_for_problem("OtherPolicyKind", kind.1);
    site.wait_for_path(Kernel);
}
