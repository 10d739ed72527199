//! An operator's first day, with kubectl, its plugin and the plain manifest, on Nodes that have no podCIDR.

use std::thread;
use std::time::Duration;

use overlay_tests::checks::assert_mentions;
use overlay_tests::{ProxyMode, wait_for};
use serde_json::{Value, json};

use crate::artifacts::deploy;
use crate::cluster::{Cluster, TIMEOUT};
use crate::desk;
use crate::manual::{command_in, documented};

/// The range that the printed fix suggests here.
pub const POD_NETWORK: &str = "10.244.0.0/16";

#[test]
fn an_operator_installs_runs_and_removes_overlay_with_kubectl() {
    let mut cluster = Cluster::start_without_pod_cidrs();
    cluster.start_kube_proxy_with(ProxyMode::Iptables, &["--cluster-cidr", POD_NETWORK]);
    let cluster = &cluster;
    o6_the_plan_warns_before_anything_is_installed(cluster);
    o5_the_printed_fix_completes_the_installation(cluster);
    o6_the_plan_sees_the_claims(cluster);
    desk::run_the_cluster_from_a_desk(cluster);
    a_viewer_reads_an_agents_status(cluster);
    o9_bpftool_is_reached_through_kubectl_debug(cluster);
    o7_a_node_rejoins_without_a_warning(cluster);
    o1_a_blocked_tunnel_is_an_event_on_each_node(cluster);
    o5_the_printed_and_the_manuals_commands_add_a_range(cluster);
    o7_a_new_port_is_announced_first(cluster);
    o7_uninstalling_leaves_nothing_on_the_nodes(cluster);
}

fn o6_the_plan_warns_before_anything_is_installed(cluster: &Cluster) {
    let desk = desk::desk(cluster);
    let plan = desk.text(
        1,
        &format!("plan --pod-network {POD_NETWORK} --subnet-source node"),
    );
    assert_mentions(&plan, &["kubectl patch node alder", "cannot be"]);
    assert_mentions(
        &desk.text(1, "status"),
        &["no agent pod", "install overlay"],
    );
}

/// Leaves a healthy cluster.
fn o5_the_printed_fix_completes_the_installation(cluster: &Cluster) {
    cluster.shell(&format!("kubectl apply -f {}", deploy("overlay.yaml")));
    let advice = wait_for_event(cluster, "alder", "NoPodCIDR");
    assert_mentions(&advice, &[POD_NETWORK]);
    cluster.shell_twice(command_in(&advice, "kubectl"));
    cluster.wait_for_rollout();
    cluster.wait_until_installed();

    // The fix outlasts an upgrade.
    cluster.shell(&format!("kubectl apply -f {}", deploy("overlay.yaml")));
    assert_mentions(
        &cluster.kubectl(&["set", "env", "daemonset/overlay", "--list"]),
        &[POD_NETWORK],
    );
    // O8: kubectl does not remark on its choice of container.
    let doctor = "kubectl -n overlay-system exec daemonset/overlay -- overlayctl doctor 2>&1";
    assert_eq!(cluster.shell(doctor), "No problems found.\n");
    cluster.passed("installed by the printed fix");
}

fn o6_the_plan_sees_the_claims(cluster: &Cluster) {
    let plan = desk::desk(cluster).json(0, "plan");
    for (place, node) in cluster.nodes.iter().enumerate() {
        let (row, own) = (
            &plan["nodes"][place],
            &node.overlayctl_json::<Value>("status")["subnets"],
        );
        assert_eq!(row["subnets"], *own, "{plan:#}");
    }
    assert_eq!(plan["pod_cidr_commands"], json!([]), "{plan:#}");
}

fn a_viewer_reads_an_agents_status(cluster: &Cluster) {
    for binding in ["create clusterrolebinding", "create rolebinding"] {
        cluster.shell(&documented("security.md", binding));
    }
    let exec = "kubectl --as=ann --as-group=support -n overlay-system exec daemonset/overlay --";
    let status = poll("the viewer's rights", || {
        cluster.try_shell(&format!("{exec} overlayctl --output=json status"))
    });
    assert_eq!(status.parse::<Value>().expect("JSON")["ready"], true);
    let refusal = cluster.shell(&format!("! {exec} overlayctl --output=json capture 2>&1"));
    assert_mentions(&refusal, &["Forbidden", "the contents of packets"]);
    cluster.passed("a viewer reads");
}

/// The lab has no registry, so this takes the host's bpftool and not Debian's package.
fn o9_bpftool_is_reached_through_kubectl_debug(cluster: &Cluster) {
    let debug = documented("bpftool.md", "debug node/NODE")
        .replace("$ ", "")
        .replace("NODE -it", "alder")
        .replace("debian:stable", "workload:test");
    let bpftool = cluster.nodes[0].sh("command -v bpftool");
    let dump = format!(
        "{} map dump pinned /sys/fs/bpf/overlay/tables-v1/peers_v4",
        bpftool.trim()
    );
    let said = cluster.shell(&format!("{debug} -- busybox chroot /host {dump}"));
    let pod = said
        .split(' ')
        .find(|word| word.starts_with("node-debugger-"));
    let pod = format!("pod/{}", pod.expect(&said));
    let log = poll("bpftool's output", || {
        let log = cluster.try_shell(&format!("kubectl -n overlay-system logs {pod}"))?;
        anyhow::ensure!(log.trim_end().ends_with(']'), "{log}");
        Ok(log)
    });
    assert_mentions(&log, &[r#""kind": 1"#, r#""kind": 2"#]);
    cluster.kubectl(&["delete", &pod]);
    cluster.passed("bpftool ran");
}

/// A kubelet registers only as it starts, so the test does that for it.
fn o7_a_node_rejoins_without_a_warning(cluster: &Cluster) {
    let old = cluster.plane.get("node/birch");
    // O9
    for words in ["kubectl drain", "kubectl uncordon", "kubectl delete node"] {
        cluster.shell(&documented("install.md", words).replace("NODE", "birch"));
    }
    cluster.shell("kubectl delete events --all");
    poll("the agent to miss its Node", || {
        (cluster.nodes[1]).try_sh("grep NodeNotFound /var/lib/overlay/status.json")
    });
    cluster.plane.create(&json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": "birch", "labels": old["metadata"]["labels"] },
        "status": { "addresses": old["status"]["addresses"] },
    }));
    cluster.wait(&["--for=condition=NetworkUnavailable=false", "node/birch"]);
    cluster.wait_until_installed();
    assert_eq!(events(cluster, "source=overlay-agent"), "");
    cluster.passed("birch rejoined");
}

/// Leaves the tunnel open again.
fn o1_a_blocked_tunnel_is_an_event_on_each_node(cluster: &Cluster) {
    cluster.fabric.sh("nft 'add table netdev lab
        add chain netdev lab entry { type filter hook ingress device birch priority 0; udp dport 8472 drop; }'");
    for node in ["alder", "birch"] {
        let message = wait_for_event(cluster, node, "TunnelBlocked");
        assert_mentions(&message, &["UDP 8472", "alder", "birch"]);
    }
    desk::assert_blocked_tunnel_is_one_finding(cluster);
    let agent = cluster.agent_pod(&cluster.nodes[0]);
    let status = || cluster.kubectl(&["exec", &agent, "--", "overlayctl", "status"]);
    assert_mentions(&status(), &["1 unreachable", "birch"]);
    cluster.fabric.sh("nft delete table netdev lab");
    poll("birch to answer again", || {
        anyhow::ensure!(!status().contains("unreachable"), "it does not");
        Ok(())
    });
    assert_eq!(events(cluster, "reason=TunnelBlocked").lines().count(), 2);
    cluster.passed("the blocked tunnel was reported");
}

fn o5_the_printed_and_the_manuals_commands_add_a_range(cluster: &Cluster) {
    let desk = desk::desk(cluster);
    let nodes = desk.json(0, "status")["nodes"].take();
    let [first, second] = [0, 1].map(|place| nodes[place]["subnets"][0].as_str().unwrap());
    let no_room = format!("OVERLAY_POD_NETWORK={first},{second}");
    cluster.kubectl(&["set", "env", "daemonset/overlay", "-c", "agent", &no_room]);
    cluster.wait_for_rollout();
    let findings = desk.json(1, "doctor")["findings"].take();
    assert_eq!(findings[0]["code"], "PodNetworkNearlyFull", "{findings:#}");
    let printed = command_in(findings[0]["fix"].as_str().unwrap(), "kubectl");
    for command in [
        printed,
        &documented("subnets.md", "create configmap overlay"),
    ] {
        cluster.shell_twice(command);
        let (_, rest) = command.split_once("pod-network=").expect(command);
        let range = rest.split(' ').next().unwrap();
        poll("the agents to take the range", || {
            let ran = desk.run("status --output json");
            anyhow::ensure!(ran.code == Some(0) && ran.stdout.contains(range), "{ran:?}");
            Ok(())
        });
    }
    cluster.passed("a range was added");
}

fn o7_a_new_port_is_announced_first(cluster: &Cluster) {
    assert_eq!(events(cluster, "reason=TunnelChanging"), "");
    cluster.kubectl(&[
        "set",
        "env",
        "daemonset/overlay",
        "-c",
        "agent",
        "OVERLAY_PORT=4789",
    ]);
    cluster.wait_for_rollout();
    for node in &cluster.nodes {
        let message = wait_for_event(cluster, node.name(), "TunnelChanging");
        assert_mentions(
            &message,
            &["port 8472 to VNI 1 on port 4789", "OVERLAY_PORT=8472`"],
        );
        let log = cluster.kubectl(&["logs", &cluster.agent_pod(node)]);
        let place = |words| log.find(words).expect(&log);
        assert!(place("about to change") < place("updated "), "{log}");
    }
    cluster.passed("the port changed");
}

fn o7_uninstalling_leaves_nothing_on_the_nodes(cluster: &Cluster) {
    const OURS: [&str; 3] = [
        "overlay.internal/port",
        "flannel.alpha",
        "NetworkUnavailable",
    ];
    let nodes = || cluster.plane.get("nodes").to_string();
    assert_mentions(&nodes(), &OURS);
    cluster.shell(&format!("kubectl apply -f {}", deploy("uninstall.yaml")));
    cluster.wait_for_rollout();
    let nodes = nodes();
    for word in OURS.into_iter().chain(["overlay.internal"]) {
        assert!(!nodes.contains(word), "{word} is still in {nodes}");
    }
    assert_mentions(&nodes, &["MemoryPressure"]);
    cluster.shell(&format!(
        "kubectl delete --wait=false -f {}",
        deploy("overlay.yaml")
    ));
    cluster.passed("uninstalled");
}

/// Their messages, one on a line.
fn events(cluster: &Cluster, selector: &str) -> String {
    let selector = format!("--field-selector={selector}");
    let output = r#"--output=jsonpath={range .items[*]}{.message}{"\n"}{end}"#;
    cluster.plane.kubectl(&["get", "events", &selector, output])
}

pub fn wait_for_event(cluster: &Cluster, node: &str, reason: &str) -> String {
    poll(&format!("a {reason} Event on {node}"), || {
        let found = events(
            cluster,
            &format!("reason={reason},involvedObject.name={node}"),
        );
        anyhow::ensure!(!found.is_empty(), "there is none");
        Ok(found)
    })
}

/// At a pace that suits kubectl, which is costly to start.
#[track_caller]
fn poll<T>(what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> T {
    wait_for(what, TIMEOUT, || {
        attempt().inspect_err(|_| thread::sleep(Duration::from_millis(500)))
    })
}
