//! The chart's admission policies, with tokens that are bound to a node as a real agent's is.

use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::policy::pod_object;
use overlay_tests::{Agent, Api, Node};
use serde_json::{Value, json};

use crate::cluster::{CLAIMS, Cluster, poll, poll_until};
use crate::node_list::{NO_EBPF, standard_specs, without_pod_cidr};
use crate::observe::report;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");
const KUBECONFIG: &str = "/run/kubernetes/pod.conf";

pub fn render(cluster: &Cluster, template: &str, options: &str) -> String {
    cluster.fabric.sh(&format!(
        "helm template overlay '{CHART}' {options} --show-only templates/{template}"
    ))
}

/// The policies stay, since they bind no other test's token.
fn install_policies(cluster: &Cluster) {
    let options = "--set subnetSource=allocate --kube-version 1.31.0";
    let policies = render(cluster, "admission.yaml", options);
    (cluster.plane).kubectl_with_input(&["apply", "--validate=false", "-f-"], &policies);
}

fn token_of_agent_pod(cluster: &Cluster, node: &Node) -> String {
    // This makes the ServiceAccount.
    cluster.plane.install_agent_kubeconfig(node);
    let name = node.name();
    let mut pod = pod_object(&format!("overlay-system/{name}"), name, json!({}), &[]);
    pod["spec"]["serviceAccountName"] = "overlay".into();
    cluster.plane.create(&pod);
    let request = format!(
        "create token overlay -n overlay-system --bound-object-kind Pod --bound-object-name {name}"
    );
    let token = cluster.plane.kubectl(&Vec::from_iter(request.split(' ')));
    token.trim().to_owned()
}

fn claim(node: &str, subnet: &str, confirmed: bool) -> Value {
    json!({
        "apiVersion": "overlay.internal/v1", "kind": "SubnetClaim",
        "metadata": { "name": name_of(subnet) },
        "spec": { "node": node, "nodeUID": "gone", "subnet": subnet, "confirmed": confirmed },
    })
}

fn name_of(subnet: &str) -> String {
    subnet.replace(['.', ':', '/'], "-")
}

#[test]
fn an_agent_writes_its_own_node_and_claims_and_no_others() {
    let cluster = Cluster::borrow();
    install_policies(&cluster);
    let [alder, birch, _] = standard_specs().map(without_pod_cidr);
    let nodes = cluster.register([alder, birch]);
    let tokens = (nodes.each_ref()).map(|node| token_of_agent_pod(&cluster, node));
    (cluster.plane).install_kubeconfig(&cluster.fabric, KUBECONFIG, &tokens[0]);
    let as_alder = Api::open_as(&cluster.fabric, KUBECONFIG);
    let attempt = |request: &str, body: &Value| {
        let is_patch = request.starts_with("PATCH");
        let format = if is_patch { "merge-patch+json" } else { "json" };
        as_alder.request(&format!("{request}?dryRun=All"), format, &body.to_string())
    };
    // The server takes a moment to load a policy, and the claims that it compares with.
    let assert_refused = |request: &str, body: &Value, words: &[&str]| {
        let error = poll(request, || match attempt(request, body) {
            Ok(answer) => anyhow::bail!("it is allowed: {answer}"),
            Err(error) => Ok(error),
        });
        assert_mentions(&format!("{error:#}"), words);
    };
    let not_alders = ["the agent on alder", "belongs to birch", "--node-name"];
    let annotation = json!({ "metadata": { "annotations": { "a": "b" } } });
    assert_refused("PATCH /api/v1/nodes/birch/status", &annotation, &not_alders);

    // Nothing else would ever remove this claim, and birch needs its block.
    cluster.plane.create(&claim("gone", "10.71.1.0/24", true));
    let [_on_alder, on_birch] = [0, 1].map(|at| {
        let node = &nodes[at];
        cluster
            .plane
            .install_kubeconfig(node, KUBECONFIG, &tokens[at]);
        let pool = ["--pod-network=10.71.0.0/23", "--block-size=24"];
        let usual = [
            "--kubeconfig",
            KUBECONFIG,
            "--subnet-source=allocate",
            NO_EBPF,
        ];
        Agent::start(node, &[&usual[..], &pool].concat())
    });
    poll_until("both Nodes' annotations", || {
        let annotated = |node: &Value| node["metadata"]["annotations"].is_object();
        cluster.items("nodes").iter().all(annotated)
    });

    let block = report(&nodes[1]).subnets[0];
    let (create, held) = (
        format!("POST {CLAIMS}"),
        format!("{CLAIMS}/{}", name_of(&block.to_string())),
    );
    for (request, body) in [
        (format!("DELETE {held}"), json!({ "dryRun": ["All"] })),
        (
            format!("PATCH {held}"),
            json!({ "spec": { "confirmed": false } }),
        ),
        (
            format!("PATCH {held}"),
            json!({ "metadata": { "ownerReferences": null } }),
        ),
        (create.clone(), claim("birch", "10.72.0.0/24", false)),
    ] {
        assert_refused(&request, &body, &not_alders);
    }
    for subnet in ["10.71.0.0/16".to_owned(), format!("{}/25", block.ip())] {
        let words = [&*subnet, &block.to_string(), "of node birch"];
        assert_refused(&create, &claim("alder", &subnet, true), &words);
    }
    for free in ["10.72.0.0/24", "fd72::/64"] {
        attempt(&create, &claim("alder", free, true)).unwrap();
    }

    // This cluster has no garbage collector.
    drop(on_birch);
    cluster.plane.delete("node/birch");
    cluster.wait_for_event(
        "CannotClaim",
        &["kubectl delete subnetclaim", &name_of(&block.to_string())],
    );
}
