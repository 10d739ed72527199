//! From NotReady nodes to a working cluster and back, as docs/install.md tells it. A cluster is
//! slow to start, so each test takes one through all of its life.

use overlay_tests::checks::assert_mentions;
use overlay_tests::{Datapath, NumberedStream, POD_NETWORK, ProxyMode, Stack, VXLAN_DEVICE};
use serde_json::{Value, json};

use crate::artifacts::{NAMESPACE, deploy, fixture};
use crate::cluster::{Cluster, RealNode};
use crate::discovery::kubeadm_config;
use crate::footprint::Footprint;
use crate::manual::{command_in, documented};
use crate::operator::wait_for_event;
use crate::releases::layouts;
use crate::rollout::Rollout;
use crate::traffic::Pods;
use crate::{desk, kernel_path, policy};

#[test]
fn the_manifest_installs_upgrades_and_uninstalls_under_iptables_kube_proxy() {
    let mut cluster = Cluster::start(Stack::IPV4);
    cluster.start_kube_proxy(ProxyMode::Iptables);
    cluster.import_image(&fixture("next-image.tar"));
    cluster.plane.create(&kubeadm_config(POD_NETWORK));
    let before = footprints(&cluster);
    cluster.passed("the nodes are NotReady");

    cluster
        .plane
        .kubectl(&["apply", "-f", &deploy("overlay.yaml")]);
    cluster.wait_until_installed();
    assert_hosts_are_furnished(&cluster);
    assert_agent_is_critical_and_unprivileged(&cluster);
    let log = cluster.kubectl(&["logs", &cluster.agent_pod(&cluster.nodes[0])]);
    assert!(
        log.contains(&format!("the pod network is {POD_NETWORK}, from")),
        "{log}"
    );
    assert!(
        !log.contains("forbidden") && !log.contains("ERROR"),
        "{log}"
    );
    cluster.passed("installed");

    let pods = Pods::start(&cluster);
    let services = pods.assert_all_traffic(&cluster);
    assert_diagnostics_work_in_the_agents_pod(&cluster, &pods);
    cluster.passed("all traffic passes");

    let rollout = Rollout {
        cluster: &cluster,
        pods: &pods,
        services,
    };
    let first = layouts(&cluster.nodes[0]);
    rollout.by_kubectl("rollout restart daemonset/overlay");
    rollout.by_kubectl("set image daemonset/overlay *=overlay:next");
    for node in &cluster.nodes {
        let next = layouts(node);
        assert!(
            next.len() == 2 && next.iter().all(|name| !first.contains(name)),
            "{next:?}"
        );
    }
    rollout.by_kubectl("rollout undo daemonset/overlay");
    for node in &cluster.nodes {
        assert_eq!(layouts(node), first);
    }

    delete_pods(&cluster, pods);
    cluster
        .plane
        .kubectl(&["apply", "-f", &deploy("uninstall.yaml")]);
    cluster.wait_for_rollout();
    assert_restored(&cluster, &before);
    cluster
        .plane
        .kubectl(&["delete", "--wait=false", "-f", &deploy("overlay.yaml")]);
    cluster.passed("uninstalled");
}

#[test]
fn the_chart_installs_yields_to_policy_upgrades_and_uninstalls_under_nftables_kube_proxy() {
    let mut cluster = Cluster::start(Stack::DUAL);
    let before = footprints(&cluster);
    cluster.passed("the nodes are NotReady");

    // No kube-proxy runs yet, so only the direct address leads to the API.
    let chart = deploy("chart");
    cluster.helm(&format!(
        "install overlay '{chart}' --set apiServer=https://192.0.2.1:6443 \
         --set 'nodeSelector.pod-network=overlay,extraArgs={{--mtu=700,--log-level=info}}'"
    ));
    o5_helms_commands_work_as_printed(&cluster);
    cluster.wait_until_installed();
    assert_hosts_are_furnished(&cluster);
    o7_helm_warns_of_a_new_tunnel(&cluster);
    o8_helm_refuses_a_misspelt_value(&cluster);
    cluster.passed("installed");

    cluster.start_kube_proxy(ProxyMode::Nftables);
    let pods = Pods::start(&cluster);
    let services = pods.assert_all_traffic(&cluster);
    pods.assert_ipv6_traffic(&cluster);
    desk::assert_test_passes(&cluster);
    cluster.passed("all traffic passes");

    policy::assert_upstream_situations(&cluster);
    cluster.passed("policies are enforced");
    kernel_path::assert_annotations_opt_out(&cluster, &pods);
    kernel_path::assert_bandwidth_is_limited(&cluster, &pods);
    cluster.passed("the fast path yields");

    let rollout = Rollout {
        cluster: &cluster,
        pods: &pods,
        services,
    };
    cluster
        .nodes
        .iter()
        .for_each(|node| node.keep_receive_queue());
    let datapaths = || cluster.nodes.each_ref().map(|node| node.status().datapath);
    rollout.by_helm(&format!(
        "upgrade overlay '{chart}' --reuse-values --set datapath=xdp"
    ));
    assert_eq!(datapaths(), [Some(Datapath::Xdp); 2]);
    rollout.by_helm("rollback overlay");
    assert_eq!(datapaths(), [Some(Datapath::Tc); 2]);

    delete_pods(&cluster, pods);
    cluster.helm(&format!(
        "upgrade overlay '{chart}' --reuse-values --set uninstall=true"
    ));
    cluster.wait_for_rollout();
    assert_restored(&cluster, &before);
    cluster.helm("uninstall overlay");
    cluster.passed("uninstalled");
}

/// The release selects no node, and its MTU is too small for IPv6.
fn o5_helms_commands_work_as_printed(cluster: &Cluster) {
    cluster.shell_twice(&documented(
        "migration.md",
        "nodeSelector.pod-network=false",
    ));
    let advice = wait_for_event(cluster, "alder", "MtuTooSmall");
    let command = command_in(&advice, "helm upgrade overlay deploy/chart -n default ");
    cluster.shell_twice(command);
    cluster.wait_for_rollout();
    let arguments = cluster.kubectl(&["get", "daemonset/overlay", "--output=jsonpath={..args}"]);
    assert_eq!(arguments, r#"["--log-level=info"]"#);
}

fn o7_helm_warns_of_a_new_tunnel(cluster: &Cluster) {
    cluster.wait(&["--for=condition=NetworkUnavailable=false", "node/alder"]);
    let notes = |values: &str| {
        let upgrade = "helm upgrade overlay deploy/chart --reuse-values --dry-run=server";
        cluster.shell(&format!(
            "{upgrade} --set '{values}' | sed -n '/^NOTES/,$p'"
        ))
    };
    let warnings = [
        "port from 8472 to 4789",
        "vni from 1 to 7",
        "helm rollback overlay",
    ];
    assert_mentions(&notes("port=4789,extraArgs={--vni=7}"), &warnings);
    let same = notes("port=8472,vni=1");
    assert!(
        same.contains("kubectl overlay doctor") && !same.contains("WARNING"),
        "{same}"
    );
}

fn o8_helm_refuses_a_misspelt_value(cluster: &Cluster) {
    let upgrade = "helm upgrade overlay deploy/chart --reuse-values --set podNetwrok=10.1.0.0/16";
    assert_mentions(
        &cluster.shell(&format!("! {upgrade} 2>&1")),
        &["'podNetwrok'"],
    );
}

fn footprints(cluster: &Cluster) -> [Footprint; 2] {
    cluster.nodes.each_ref().map(|node| Footprint::of(node))
}

/// birch got all that it lacked, and alder kept what it had.
fn assert_hosts_are_furnished(cluster: &Cluster) {
    let [alder, birch] = &cluster.nodes;
    for node in [alder, birch] {
        let plugins = node.list("/opt/cni/bin").expect("the directory exists");
        assert_eq!(plugins, ["bandwidth", "loopback", "overlay-cni", "portmap"]);
        assert_eq!(
            node.sh("grep -c ' /sys/fs/bpf bpf ' /proc/self/mounts")
                .trim(),
            "1"
        );
        let installed = Footprint::of(node);
        for part in [
            VXLAN_DEVICE,
            "/sys/fs/bpf/overlay",
            "/etc/cni/net.d/",
            "table ",
        ] {
            assert!(installed.mentions(part), "the survey misses {part}");
        }
    }
    let portmap = |node: &RealNode| node.sh("sha256sum /opt/cni/bin/portmap");
    assert_ne!(
        portmap(alder),
        portmap(birch),
        "alder's own portmap was replaced"
    );

    let agent = cluster.agent_pod(birch);
    let run = |command: &[&str]| cluster.kubectl(&[&["exec", &agent, "--"], command].concat());
    assert!(run(&["overlayctl", "peers"]).contains("alder"));
    // A match proves that the extensions are there.
    for program in [
        "iptables-nft",
        "iptables-legacy",
        "ip6tables-nft",
        "ip6tables-legacy",
    ] {
        assert!(run(&[program, "-m", "comment", "--help"]).contains("--comment"));
    }
}

fn assert_agent_is_critical_and_unprivileged(cluster: &Cluster) {
    let name = cluster.agent_pod(&cluster.nodes[0]);
    let pod = cluster.kubectl(&["get", &name, "--output=json"]);
    let pod: Value = pod.parse().expect("kubectl prints JSON");
    for (field, expected) in [
        ("priorityClassName", json!("system-node-critical")),
        ("nodeSelector", json!({ "kubernetes.io/os": "linux" })),
        ("tolerations/0", json!({ "operator": "Exists" })),
        ("containers/0/readinessProbe/httpGet/path", json!("/readyz")),
        ("containers/0/livenessProbe/httpGet/path", json!("/healthz")),
        (
            "containers/0/securityContext/capabilities/drop",
            json!(["ALL"]),
        ),
        // Kubernetes refuses this beside `privileged`.
        (
            "containers/0/securityContext/allowPrivilegeEscalation",
            json!(false),
        ),
    ] {
        assert_eq!(
            pod["spec"].pointer(&format!("/{field}")),
            Some(&expected),
            "{field}"
        );
    }
    assert_eq!(pod["status"]["qosClass"], "Burstable", "it has requests");
}

/// The container's capabilities and mounts suffice for what docs/troubleshooting.md runs there.
fn assert_diagnostics_work_in_the_agents_pod(cluster: &Cluster, pods: &Pods) {
    let agent = cluster.agent_pod(&cluster.nodes[0]);
    let overlayctl = |arguments: &str| {
        let command = format!("exec {agent} -- overlayctl {arguments}");
        cluster.kubectl(&command.split(' ').collect::<Vec<_>>())
    };
    assert_eq!(overlayctl("doctor"), "No problems found.\n");
    // The kubelet's probes keep the pod talking to its node.
    let traced = overlayctl("trace --pod client --count 1 --seconds 30");
    assert!(traced.contains("default/client"), "{traced}");
    let stream = NumberedStream::start(&pods.client, &pods.server);
    let captured = overlayctl("capture --count 10 --seconds 30");
    stream.finish().assert_lossless();
    assert!(captured.len() > 10 * 42, "{captured:?}");
}

fn delete_pods(cluster: &Cluster, pods: Pods) {
    drop(pods);
    cluster
        .plane
        .kubectl(&["delete", "pods", "--all", "--timeout=120s"]);
}

/// The uninstaller's second container runs the command again, and must survive that.
fn assert_restored(cluster: &Cluster, before: &[Footprint; 2]) {
    for (node, before) in cluster.nodes.iter().zip(before) {
        let pod = cluster.agent_pod(node);
        cluster.kubectl(&[
            "exec",
            &pod,
            "--container=done",
            "--",
            "overlayctl",
            "uninstall",
        ]);
        Footprint::of(node).assert_same_as(before);
    }
    let nodes = cluster.plane.get("nodes").to_string();
    assert!(
        !nodes.contains("OverlayIsUp") && !nodes.contains("flannel"),
        "{nodes}"
    );
    let restarts = "--output=jsonpath={..restartCount}";
    let counts = cluster
        .plane
        .kubectl(&["get", "pods", "--namespace", NAMESPACE, restarts]);
    assert_eq!(counts, "0 0 0 0");
}
