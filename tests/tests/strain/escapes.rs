//! Text from the cluster, a file or a request stays text wherever overlay shows it.

use anyhow::ensure;
use overlay_tests::checks::live::wait_for_problem;
use overlay_tests::checks::{Cluster, PATIENCE, assert_mentions};
use overlay_tests::{
    Agent, Daemon, Datapath, Fabric, NODES_FILE, Node, NodeSpec, PluginCall, PodSpec, Sandbox,
    Verb, product_binary, wait_for,
};
use serde_json::{Value, json};

/// Clears the screen, rings, overwrites and forges a line, sets a colour, and reverses the rest.
const ODD: &str = "odd\x1b[2J\x07\r\nforged\x7f\u{9b}31m\u{202e}\u{200f}";
const ESCAPED: &str = r"odd\u{1b}[2J\u{7}\r\nforged\u{7f}\u{9b}31m\u{202e}\u{200f}";

#[track_caller]
fn assert_harmless(text: &str) {
    let is_odd = |c: char| c != '\n' && (c.is_control() || "\u{202e}\u{200f}".contains(c));
    assert!(
        !text.contains(is_odd) && !text.contains("\nforged"),
        "{text:?}"
    );
}

/// Standard output and standard error.
fn overlayctl(node: &Node, arguments: &[&str]) -> [String; 2] {
    let mut command = node.command(product_binary("overlayctl"));
    let output = command.args(arguments).output().unwrap();
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn s8_every_view_and_both_log_formats_escape_control_characters() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let routed = NodeSpec::new(ODD, "192.0.2.14", "10.71.4.0/24").to_json();
    let skipped = NodeSpec::new(&format!("{ODD}2"), "192.0.2.15", "10.71.4.0/25").to_json();
    let mut annotated = NodeSpec::birch().to_json();
    annotated["metadata"]["annotations"] =
        json!({ "flannel.alpha.coreos.com/public-ip-overwrite": ODD });
    let not_a_node = json!({ "kind": ODD, "metadata": { "name": "cedar" } });
    node.write_nodes_file([node.spec.to_json(), routed, skipped, annotated, not_a_node]);
    let flags = ["--nodes-file", NODES_FILE, "--datapath=kernel"];
    let mut agent = Agent::start(&node, &flags);
    let pod = node.add_pod(ODD);
    node.write(format!("/etc/cni/net.d/00-{ODD}.conf"), "{}");
    node.sh("ip link add cni0 type bridge");
    node.write(
        "/var/lib/cni/networks/cbr0/10.71.1.77",
        "odd\x1b[2J\u{202e}",
    );

    let source = pod.address.to_string();
    let views: [&[&str]; 8] = [
        &["status"],
        &["peers"],
        &["pods"],
        &["subnets"],
        &["doctor"],
        &["route", &source, "10.71.4.2"],
        &["plan", "--nodes-file", NODES_FILE],
        &["subnets", "--nodes-file", NODES_FILE],
    ];
    for view in views {
        let table = overlayctl(&node, view).concat();
        assert_harmless(&table);
        assert_mentions(&table, &[ESCAPED]);
        let [json, complaints] = overlayctl(&node, &[view, &["--output=json"]].concat());
        assert_harmless(&(complaints + &json));
        serde_json::from_str::<Value>(&json).unwrap();
    }
    // A script still gets the very name.
    assert!(node.peers().iter().any(|peer| peer["name"] == ODD));
    let [_, complaint] = overlayctl(&node, &["plan", "--nodes-file", ODD]);
    assert_mentions(&complaint, &[ESCAPED]);
    for text in [
        agent.get("/metrics").unwrap().1,
        node.sh("nft list ruleset"),
    ] {
        assert!(text.contains("overlay") && !text.contains("odd"), "{text}");
    }

    for format in ["text", "json"] {
        // Its own name is in the lines that are not about a problem.
        let mut own = node.spec.to_json();
        own["metadata"]["name"] = ODD.into();
        node.write_nodes_file([own]);
        agent.kill();
        let mut command = node.command(product_binary("overlay-agent"));
        command
            .args(flags)
            .args(["--node-name", ODD, "--iface", ODD, "--log-format", format]);
        agent.process = Daemon::spawn("overlay-agent", command);
        agent.process.wait_for_log("NoInterface", PATIENCE);
        let reasons = wait_for("the reason", PATIENCE, || {
            let (_, reasons) = agent.get("/readyz")?;
            ensure!(reasons.contains("--iface"), "{reasons}");
            Ok(reasons)
        });
        assert_mentions(&reasons, &[ESCAPED]);
        agent.kill();
        let log = agent.log();
        assert_harmless(&log);
        let is_json = |line| serde_json::from_str::<Value>(line).is_ok();
        assert!(
            log.lines().all(|line| is_json(line) == (format == "json")),
            "{log}"
        );
    }
}

#[test]
fn s8_cni_errors_escape_control_characters() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let _agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
    let sandbox = Sandbox::new(&node, PodSpec::new("web"));
    let add = PluginCall::new(&node, Verb::Add, node.cni_configs().remove(0)).on(&sandbox);
    let mut calls = Vec::from(
        ["CNI_COMMAND", "CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"].map(|name| {
            let mut call = add.clone();
            call.env.insert(name, ODD.into());
            call
        }),
    );
    calls.extend(["cniVersion", "name"].map(|key| {
        let mut call = add.clone();
        call.config[key] = ODD.into();
        call
    }));
    for call in calls {
        // As the runtime decodes it, and the kubelet puts it in the pod's events.
        let error = call.run().unwrap_err().to_string();
        assert_harmless(&error);
        assert_mentions(&error, &[ESCAPED]);
    }
}

#[test]
fn s8_a_nodes_event_escapes_its_annotation() {
    let cluster = Cluster::borrow();
    let mut object = NodeSpec::alder().to_json();
    object["metadata"]["annotations"] = json!({ "flannel.alpha.coreos.com/node-public-ip": ODD });
    cluster.plane.create(&object);
    let node = cluster.fabric.add_node(&NodeSpec::alder());
    let kubeconfig = cluster.plane.install_agent_kubeconfig(&node);
    let _agent = Agent::spawn(&node, &["--kubeconfig", kubeconfig]);
    let message = wait_for("the event", PATIENCE, || {
        let events = cluster.plane.get("events");
        let mut events = events["items"].as_array().into_iter().flatten();
        let event = events.find(|event| event["reason"] == "BadAnnotation");
        event
            .map(|event| event["message"].clone())
            .ok_or("none yet")
    });
    assert_mentions(message.as_str().unwrap(), &[ESCAPED]);
}

#[test]
fn a_name_from_a_file_never_becomes_part_of_a_command() {
    const NAME: &str = "birch; touch /run/ran";
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let announced = |name, address, subnet, data: &str| {
        let mut object = NodeSpec::new(name, address, subnet).to_json();
        object["metadata"]["annotations"] = json!({
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/public-ip": address,
            "flannel.alpha.coreos.com/backend-data": data,
        });
        object
    };
    let mac = r#"{"VtepMAC":"0e:00:00:00:00:01"}"#;
    node.write_nodes_file([
        node.spec.to_json(),
        announced("--all", "192.0.2.14", "10.71.4.0/24", "broken"),
        announced("aspen", "192.0.2.15", "10.71.5.0/24", mac),
        announced(NAME, "192.0.2.16", "10.71.6.0/24", mac),
    ]);
    let _agent = Agent::start(&node, &["--nodes-file", NODES_FILE, "--datapath=kernel"]);
    for (code, name) in [("BadAnnotation", "--all"), ("DuplicateVtepMAC", NAME)] {
        let (message, fix) = wait_for_problem(&node, code);
        assert_mentions(&message, &[name]);
        assert_mentions(&fix, &["kubectl annotate node NODE flannel"]);
    }
}
