//! What calico-ipam asks of its caller.

use overlay_tests::calico::{IPAM, block, install_ipam};
use overlay_tests::{Agent, Node, NodeSpec, PodSpec, ping};
use serde_json::json;

use crate::cluster::{Cluster, poll_until};
use crate::node_list::NO_EBPF;
use crate::observe::{assert_mentions, report, wait_for_problem};

const MANIFEST: &str = include_str!("../../../deploy/overlay.yaml");
const KUBECONFIG: &str = "/etc/cni/net.d/calico-kubeconfig";

/// A node with a whole block to give out, and no tunnel address yet.
fn new_node(cluster: &Cluster) -> Node {
    let [node] = cluster.register([NodeSpec::alder()]);
    cluster.plane.create(&block("10.2.56.0/24", "alder"));
    let free = Vec::from_iter((1..255).map(|host| format!("10.2.56.{host}")));
    install_ipam(&node, &Vec::from_iter(free.iter().map(String::as_str)));
    node
}

fn held(node: &Node) -> Vec<String> {
    let all = node.sh(&format!("find {IPAM}/held -type f -exec cat {{}} +"));
    all.lines().map(str::to_owned).collect()
}

#[test]
fn m3_a_node_holds_one_tunnel_address_however_its_earlier_tries_ended() {
    let cluster = Cluster::borrow();
    let node = new_node(&cluster);
    node.write(format!("{IPAM}/lose-answers"), "");
    let mut agent = cluster.spawn_agent(&node, &[NO_EBPF]);
    wait_for_problem(&node, "ApplyFailed", None, &["deadline exceeded"]);
    poll_until("the failed ADD to be undone", || held(&node).is_empty());

    // As if it were killed after ADD, twice, before it could save the address.
    agent.kill();
    let handle = format!("{IPAM}/held/k8s-pod-network.overlay-tunnel-alder");
    node.write(handle, "10.2.56.0\n10.2.56.255\n");
    node.sh(&format!("rm {IPAM}/lose-answers"));
    agent.restart();
    let tunnel = node.json("ip -j -4 address show dev vxlan.calico");
    let tunnel = [tunnel[0]["addr_info"][0]["local"].as_str().unwrap()];
    assert_eq!(held(&node), tunnel);
    agent.restart();
    assert_eq!(held(&node), tunnel);

    node.write(format!("{IPAM}/lose-answers"), "");
    assert!(node.try_add_pod(PodSpec::new("unlucky")).is_err());
    assert_eq!(held(&node), tunnel);
    node.sh(&format!("rm {IPAM}/lose-answers"));
    ping(&node, node.add_pod("pod").address).unwrap();

    // Calico has lost track of a pod that it started.
    node.sh("ip link add cali0 up type veth; ip route add 10.2.56.0 dev cali0");
    node.write(format!("{IPAM}/free"), "10.2.56.0\n");
    let refusal = node.try_add_pod(PodSpec::new("twin")).err().unwrap();
    assert_mentions(&refusal.to_string(), &["10.2.56.0", "a running pod"]);
}

/// The root file system is read-only, and ADD fails unless it can write its marker there.
#[test]
fn m3_the_agents_container_has_room_for_calico_ipams_files() {
    assert_mentions(MANIFEST, &["mountPath: /var/run/calico\n"]);
}

fn token_of(cluster: &Cluster, namespace: &str, account: &str, lifetime: &str) -> String {
    let arguments = [
        "create",
        "token",
        account,
        "-n",
        namespace,
        "--duration",
        lifetime,
    ];
    cluster.plane.kubectl(&arguments)
}

/// The API server issues none for under ten minutes, and refuses this as it would one of its own.
fn expired_token(node: &Node, account: &str) -> String {
    let subject = format!("system:serviceaccount:kube-system:{account}");
    let payload = json!({ "sub": subject, "iat": 1_000_000_000, "exp": 1_000_086_400 });
    let encoded = node.sh(&format!(
        "printf %s '{payload}' | basenc --base64url -w0 | tr -d ="
    ));
    format!("e30.{}.c2ln", encoded.trim())
}

#[test]
fn m4_calicos_token_is_renewed_with_the_manifests_rights_or_its_end_is_announced() {
    let cluster = Cluster::borrow();
    let (plane, node) = (&cluster.plane, new_node(&cluster));
    plane.kubectl_with_input(&["apply", "--validate=false", "-f-"], MANIFEST);
    // Calico before 3.26 used the second, whose rights are far wider.
    for account in ["calico-cni-plugin", "calico-node"] {
        plane.kubectl(&["create", "serviceaccount", account, "-n", "kube-system"]);
    }
    let conflist = "/etc/cni/net.d/10-calico.conflist";
    let mut list = node.json(&format!("cat {conflist}"));
    list["plugins"][0]["kubernetes"] = json!({ "kubeconfig": KUBECONFIG });
    node.write(conflist, &list.to_string());
    let leave = |token: &str| {
        plane.install_kubeconfig(&node, KUBECONFIG, token);
        node.read(KUBECONFIG).unwrap()
    };
    let own = token_of(&cluster, "overlay-system", "overlay", "1h");
    plane.install_kubeconfig(&node, "/run/agent.kubeconfig", &own);

    // The node was off for days, and even its tunnel needs calico-ipam.
    leave(&expired_token(&node, "calico-cni-plugin"));
    let flags = ["--kubeconfig=/run/agent.kubeconfig", NO_EBPF];
    let _agent = Agent::start(&node, &flags);
    node.add_pod("pod").delete().unwrap();
    assert_eq!(held(&node).len(), 1);
    assert_eq!(node.sh(&format!("stat -c %a {KUBECONFIG}")).trim(), "600");

    let ending = leave(&token_of(
        &cluster,
        "kube-system",
        "calico-cni-plugin",
        "10m",
    ));
    poll_until("a new token", || node.read(KUBECONFIG).unwrap() != ending);
    let user = node.sh(&format!("kubectl --kubeconfig {KUBECONFIG} auth whoami"));
    assert_mentions(&user, &["kube-system:calico-cni-plugin"]);

    leave(&token_of(&cluster, "kube-system", "calico-node", "10m"));
    let words = [
        KUBECONFIG,
        "expires at 2",
        "forbidden",
        "kube-system/calico-node",
    ];
    wait_for_problem(&node, "CalicoTokenExpires", None, &words);
    assert_mentions(
        &node.overlayctl(&["doctor"]),
        &["expires", "serviceaccounts/token"],
    );
    leave(&expired_token(&node, "calico-node"));
    cluster.wait_for_event("CalicoTokenExpires", &["expired at 2001-09-10T01:46:40Z"]);

    let fresh = leave(&token_of(
        &cluster,
        "kube-system",
        "calico-cni-plugin",
        "24h",
    ));
    poll_until("the problem to go", || {
        node.try_overlayctl(&["status"]).is_ok() && report(&node).problems.is_empty()
    });
    assert_eq!(node.read(KUBECONFIG).unwrap(), fresh);
}
