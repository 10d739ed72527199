//! Input past a stated limit is refused with that limit, within a cap on memory.

use std::fs::{self, File};
use std::process::Command;

use anyhow::ensure;
use overlay_tests::checks::live::{status_json, wait_for_problem};
use overlay_tests::checks::{Cluster, PATIENCE, assert_mentions, peer, wait_for_peer};
use overlay_tests::{
    Agent, CniError, Daemon, Datapath, Fabric, NODES_FILE, Namespace, NodeSpec, PluginCall,
    PodSpec, Sandbox, Verb, ping, product_binary, wait_for,
};
use serde_json::json;

const CAP_MIB: u64 = 128;
const INPUT: &str = "/run/input";

/// One of the product's programs, which can allocate no more than `mebibytes`.
fn capped(machine: &Namespace, mebibytes: u64, program: &str, arguments: &[&str]) -> Command {
    let mut command = machine.command("prlimit");
    command.args([&format!("--data={}", mebibytes << 20), "--core=0"]);
    command.arg(product_binary(program)).args(arguments);
    command
}

/// The exit code, which an abort does not have, and all that it printed.
#[track_caller]
fn finish(command: Command) -> (Option<i32>, String) {
    let mut process = Daemon::spawn("the capped program", command);
    let status = wait_for("its exit", PATIENCE, || {
        process.exit_status().ok_or("it runs")
    });
    (status.code(), process.log())
}

#[track_caller]
fn assert_refuses(command: Command, mentions: &[&str]) {
    let (code, complaint) = finish(command);
    assert_eq!(code, Some(1), "{complaint:.1000}");
    assert!(complaint.len() < 5000, "{complaint:.1000}");
    assert_mentions(&complaint, mentions);
}

fn plan(machine: &Namespace, text: &str) -> Command {
    machine.write(INPUT, text);
    capped(
        machine,
        CAP_MIB,
        "overlayctl",
        &["plan", "--nodes-file", INPUT],
    )
}

/// Each level holds the one before it nine times.
fn nested_aliases(text: &str) -> String {
    let level = |n| format!("  a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let levels = String::from_iter((1..9).map(level));
    format!("metadata:\n  a0: &a0 {text}\n{levels}")
}

#[test]
fn s7_yaml_whose_aliases_nest_is_refused_with_the_limit() {
    let machine = Namespace::new("workstation");
    let megabyte = "x".repeat(1 << 20);
    let anchors = String::from_iter((0..25).map(|level| format!("&a{level} [")));
    let inside_anchors = format!(
        "metadata: {anchors}{}{}",
        "0,".repeat(500_000),
        "]".repeat(25)
    );
    let in_each_document = format!(
        "---\na: &a [{}]\nb: [{}]\nkind: List\n",
        "0,".repeat(200),
        "*a,".repeat(200)
    );
    for text in [
        nested_aliases(&megabyte),
        nested_aliases("x"),
        inside_anchors,
        in_each_document.repeat(100),
    ] {
        let limit = "aliases expand past the limit of 100000 values or 16 MiB";
        assert_refuses(plan(&machine, &text), &[INPUT, limit, "kubectl get nodes"]);
    }
}

#[test]
fn a_node_list_past_a_limit_is_refused_and_one_huge_entry_costs_only_itself() {
    let machine = Namespace::new("workstation");
    let zeros = format!("[{}0]", "0,".repeat(5_000_000));
    for (text, limit) in [
        (zeros.clone(), "100000 entries"),
        ("{\"kind\": \"Node\"}".repeat(500_000), "100000 entries"),
        (format!("items: {}", "[".repeat(1 << 20)), "32 levels"),
        (format!("items:\n{}0", "- ".repeat(1 << 20)), "32 levels"),
        (
            format!("{{\"items\": \"{}\"}}", "x".repeat(1 << 20)),
            "expected a list of Nodes",
        ),
    ] {
        assert_refuses(plan(&machine, &text), &[INPUT, limit]);
    }
    let endless = ["plan", "--nodes-file", "/dev/zero"];
    assert_refuses(
        capped(&machine, 512 + CAP_MIB, "overlayctl", &endless),
        &["512 MiB"],
    );

    let alder = NodeSpec::alder().to_json();
    let huge = format!(r#"{{"metadata": {{"name": "birch"}}, "spec": {zeros}}}"#);
    let (code, text) = finish(plan(&machine, &format!("[{huge}, {alder}]")));
    assert_eq!(code, Some(0), "{text:.1000}");
    assert_mentions(&text, &["10.71.1.0/24", "birch", "limit of 100000 values"]);
}

#[test]
fn plan_reads_a_pipe_whose_writer_is_late() {
    let machine = Namespace::new("workstation");
    machine.write(INPUT, &NodeSpec::alder().to_json().to_string());
    let plan = format!(
        "'{}' plan --nodes-file",
        product_binary("overlayctl").display()
    );
    for script in [
        format!("(sleep 0.3; cat {INPUT}) | {plan} /dev/stdin"),
        format!(
            "mkfifo /run/pipe; (sleep 0.3; timeout 60 cp {INPUT} /run/pipe) & {plan} /run/pipe"
        ),
    ] {
        assert_mentions(&machine.sh(&script), &["alder", "10.71.1.0/24"]);
    }
}

#[test]
fn an_endless_net_conf_or_kubeconfig_is_refused() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let kubeconfig = json!({
        "current-context": "lab",
        "contexts": [{ "name": "lab", "context": { "cluster": "lab" } }],
        "clusters": [{ "name": "lab", "cluster": {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": "/dev/zero",
        }}],
    });
    node.write(INPUT, &kubeconfig.to_string());
    for (flag, path, why) in [
        ("--net-config-path", "/dev/zero", "limit of 256 KiB"),
        ("--kubeconfig", "/dev/zero", "limit of 16 MiB"),
        ("--kubeconfig", INPUT, "not a regular file"),
    ] {
        let agent = capped(&node, CAP_MIB, "overlay-agent", &[flag, path]);
        assert_refuses(agent, &[flag, "/dev/zero", why]);
    }
    let mut plan = capped(&node, CAP_MIB, "overlayctl", &["plan"]);
    plan.env("KUBECONFIG", format!("{INPUT}:/dev/zero"));
    assert_refuses(plan, &["/dev/zero", "limit of 16 MiB"]);
}

#[test]
fn a_fifo_a_device_or_a_huge_file_in_a_files_place_stops_nothing() {
    const FILES: &str = "/var/lib/overlay/status.json /var/lib/overlay/pod-setup.json \
        /var/lib/overlay/footprint.json /var/lib/overlay/health.json \
        /var/lib/overlay/leases/last /var/lib/overlay/leases/10.71.1.200 \
        /var/lib/cni/networks/cbr0/10.71.1.201 \
        /etc/cni/net.d/00-other.conflist /etc/cni/net.d/05-overlay.conflist";
    for (make, why) in [
        ("mkfifo", "not a regular file"),
        ("ln -s /dev/zero", "not a regular file"),
        ("truncate -s 1G", "larger than the limit of"),
    ] {
        let fabric = Fabric::new();
        let node = fabric.add_node(&NodeSpec::alder());
        node.sh(&format!(
            "for file in {FILES} {NODES_FILE}; do mkdir -p ${{file%/*}}; {make} $file; done"
        ));
        let overlayctl = |view| capped(&node, CAP_MIB, "overlayctl", &[view]);
        assert_refuses(overlayctl("status"), &["status.json is damaged", why]);

        let flags = [
            "--node-name=alder",
            "--nodes-file",
            NODES_FILE,
            "--datapath=kernel",
        ];
        let mut agent = Daemon::spawn(
            "overlay-agent",
            capped(&node, CAP_MIB, "overlay-agent", &flags),
        );
        agent.wait_for_log("cannot use the nodes file", PATIENCE);
        assert_mentions(&agent.log(), &[why]);
        node.write_nodes_file([node.spec.to_json()]);
        agent.wait_for("readiness", PATIENCE, |_| {
            ensure!(status_json(&node)["ready"] == true);
            Ok(())
        });
        let (code, findings) = finish(overlayctl("doctor"));
        assert_eq!(code, Some(1), "{findings}");
        assert_mentions(&findings, &["00-other.conflist"]);
        node.sh("rm /etc/cni/net.d/00-other.conflist");
        let pod = node.add_pod("web");
        ping(&pod, node.address).unwrap();
        assert_mentions(&finish(overlayctl("pods")).1, &["default/web"]);
        pod.delete().unwrap();
    }
}

#[test]
fn the_plugin_refuses_endless_input_and_long_variables_and_still_deletes() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let _agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
    let sandbox = Sandbox::new(&node, PodSpec::new("web"));
    let call = |verb| PluginCall::new(&node, verb, node.cni_configs().remove(0)).on(&sandbox);

    let mut endless = capped(&node, CAP_MIB, "overlay-cni", &[]);
    endless
        .envs(call(Verb::Add).env)
        .stdin(File::open("/dev/zero").unwrap());
    let error: CniError = serde_json::from_slice(&endless.output().unwrap().stdout).unwrap();
    assert_eq!(error.code, 6, "{error}");
    assert_mentions(&error.to_string(), &["standard input", "limit of 4 MiB"]);

    for name in ["CNI_ARGS", "CNI_CONTAINERID"] {
        let [add, del] = [Verb::Add, Verb::Del].map(|verb| {
            let mut call = call(verb);
            call.env.insert(name, "x".repeat(100_000));
            call.run()
        });
        let error = add.unwrap_err();
        assert_eq!(error.code, 4, "{error:.200}");
        assert_mentions(&error.to_string(), &[name, "limit of 16 KiB"]);
        del.unwrap();
    }

    let mut large = call(Verb::Add);
    large.config["padding"] = "x".repeat(4_000_000).into();
    assert_eq!(large.run().unwrap()["ips"][0]["address"], "10.71.1.2/24");
}

fn resident_peak_mib(agent: &Agent) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        >> 10
}

#[test]
fn an_oversized_annotation_or_config_map_is_named_and_not_kept() {
    const PUBLIC_IP: &str = "flannel.alpha.coreos.com/public-ip-overwrite";
    let cluster = Cluster::borrow();
    let plane = &cluster.plane;
    let annotated = |spec: NodeSpec, key: &str| {
        let mut object = spec.to_json();
        object["metadata"]["annotations"] = json!({ key: "7".repeat(200_000) });
        plane.create(&object);
    };
    annotated(NodeSpec::alder(), "overlay.internal/datapath");
    annotated(NodeSpec::birch(), PUBLIC_IP);
    plane.create(&NodeSpec::cedar().to_json());
    for (name, key, text) in [
        (
            "kubeadm-config",
            "ClusterConfiguration",
            nested_aliases(&"x".repeat(100_000)),
        ),
        (
            "kube-flannel-cfg",
            "net-conf.json",
            format!("[{}0]", r#"{"":0},"#.repeat(140_000)),
        ),
    ] {
        let metadata = json!({ "name": name, "namespace": "kube-system" });
        plane.create(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { key: text } }));
    }
    let node = cluster.fabric.add_node(&NodeSpec::alder());
    let agent = plane.start_agent(&node, Datapath::Kernel);
    plane.kubectl(&[
        "delete",
        "-nkube-system",
        "configmap",
        "kubeadm-config",
        "kube-flannel-cfg",
    ]);
    assert_mentions(
        &agent.log(),
        &[
            "kubeadm-config is ignored: its YAML aliases expand past the limit",
            "kube-flannel-cfg is ignored: it is larger than the limit of 256 KiB",
        ],
    );
    assert!(resident_peak_mib(&agent) < CAP_MIB);

    wait_for_peer(&node, "cedar", "state", "routed");
    let birch = peer(&node, "birch");
    assert_eq!(birch["state"], "skipped");
    assert_mentions(
        &birch.to_string(),
        &[PUBLIC_IP, "limit of 1 KiB", "kubectl annotate"],
    );
    wait_for_problem(&node, "BadAnnotation");
    let events = wait_for("alder's event", PATIENCE, || {
        let events = plane.get("events").to_string();
        ensure!(events.contains("overlay.internal/datapath"));
        Ok(events)
    });
    assert_mentions(&events, &["limit of 1 KiB"]);
    let saved = wait_for("the saved Nodes", PATIENCE, || {
        node.read("/var/lib/overlay/cluster.json")
    });
    let status = status_json(&node);
    for text in [events, saved, agent.log(), status.to_string()] {
        assert!(!text.contains(&"7".repeat(100)), "{text:.1000}");
    }
}
