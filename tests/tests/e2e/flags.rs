//! The agent's flags and their `OVERLAY_*` variables.

use anyhow::ensure;
use overlay_tests::Datapath::Tc;
use overlay_tests::checks::PATIENCE;
use overlay_tests::{
    Agent, Daemon, Datapath, EchoServer, Fabric, NIC, NODES_FILE, Network, Node, NodeSpec,
    Protocol, assert_mesh, product_binary, seen_as, wait_for,
};
use serde_json::{Value, json};

type Variables<'a> = &'a [(&'a str, &'a str)];

/// Unlike [`Agent`], this adds no flag of its own.
fn spawn(node: &Node, flags: &[&str], variables: Variables) -> Daemon {
    let mut command = node.command(product_binary("overlay-agent"));
    command.args(flags).envs(variables.iter().copied());
    Daemon::spawn("overlay-agent", command)
}

/// What an agent prints as it fails to start.
pub fn refusal(node: &Node, flags: &[&str], variables: Variables) -> String {
    let mut agent = spawn(node, flags, variables);
    let what = format!("the agent to refuse {flags:?} {variables:?}");
    let status = wait_for(&what, PATIENCE, || agent.exit_status().ok_or("it runs"));
    let log = agent.log();
    assert!(!status.success() && !log.contains("panicked"), "{log}");
    log
}

#[test]
fn a_bad_value_gives_an_error_that_names_it() {
    let node = Fabric::new().add_node(&NodeSpec::alder());
    node.write_nodes_file([node.spec.to_json()]);
    node.write("/run/a-file", "");
    for (flag, value) in [
        ("datapath", "warp"),
        ("subnet-source", "guess"),
        ("vni", "16777216"),
        ("vni", "one"),
        ("port", "70000"),
        ("pod-network", "10.71.0.0/33"),
        ("pod-network", "everything"),
        ("iface-regex", "enp(4"),
        ("iface-can-reach", "192.0.2.256"),
        ("ip-masq", "perhaps"),
        ("http-address", "nowhere"),
        ("http-address", "198.51.100.77:9473"),
        ("log-level", "overlay=loud"),
        ("state-dir", "/run/a-file/state"),
    ] {
        let argument = format!("--{flag}={value}");
        let error = refusal(&node, &["--nodes-file", NODES_FILE, &argument], &[]);
        assert!(
            error.contains(value) && error.contains(flag),
            "{argument}: {error}"
        );
        let variable = format!("OVERLAY_{}", flag.to_uppercase().replace('-', "_"));
        let error = refusal(&node, &["--nodes-file", NODES_FILE], &[(&variable, value)]);
        assert!(error.contains(value), "{variable}: {error}");
    }
    let error = refusal(&node, &["--kubeconfig", "/run/missing.conf"], &[]);
    assert!(error.contains("/run/missing.conf"), "{error}");
    let error = refusal(&node, &[], &[]);
    assert!(
        error.contains("--kubeconfig") && error.contains("--nodes-file"),
        "{error}"
    );
}

#[test]
fn flags_choose_among_nics() {
    const STORAGE: &str = "enp5s0f1";
    let network = Network::start([Tc, Tc]);
    let [mut alder, mut birch] = network.members;
    alder.node.connect(STORAGE, &birch.node, STORAGE);
    for (node, host) in [(&alder.node, 11), (&birch.node, 12)] {
        node.sh(&format!("ip address add 203.0.113.{host}/24 dev {STORAGE}"));
    }
    for (choice, nic, endpoint) in [
        (&["--iface", STORAGE][..], STORAGE, "203.0.113.11"),
        (&[], NIC, "192.0.2.11"),
        (&["--iface", "203.0.113.11"], STORAGE, "203.0.113.11"),
        (&["--iface", "absent0", "--iface", NIC], NIC, "192.0.2.11"),
        (&["--iface-regex", "^enp5"], STORAGE, "203.0.113.11"),
        (&["--iface-can-reach", "198.51.100.13"], NIC, "192.0.2.11"),
        (
            &["--iface-can-reach", "203.0.113.12"],
            STORAGE,
            "203.0.113.11",
        ),
    ] {
        alder
            .agent
            .restart_with(&[&["--nodes-file", NODES_FILE], choice].concat());
        let status: Value = alder.node.overlayctl_json("status");
        assert_eq!(
            [&status["interface"], &status["endpoint"]],
            [nic, endpoint],
            "{choice:?}"
        );
    }

    // With no API to announce itself in, each node must be listed under its tunnel address.
    let specs = [
        NodeSpec::new("alder", "203.0.113.11", "10.71.1.0/24"),
        NodeSpec::new("birch", "203.0.113.12", "10.71.2.0/24"),
    ];
    for member in [&mut alder, &mut birch] {
        member
            .node
            .write_nodes_file(specs.iter().map(NodeSpec::to_json));
        member
            .agent
            .restart_with(&["--nodes-file", NODES_FILE, "--iface", STORAGE]);
    }
    assert_mesh(&[&alder.pod, &birch.pod]);
    assert!(alder.node.device_counters(STORAGE).tx_bytes > 20_000_000);
    assert!(alder.node.status().packets("decap") > 0);

    alder.agent.kill();
    let mut lost = Agent::spawn(
        &alder.node,
        &["--nodes-file", NODES_FILE, "--iface", "absent0"],
    );
    lost.process.wait_for_log("absent0", PATIENCE);
    wait_for("the reason", PATIENCE, || {
        let (code, reason) = lost.get("/readyz")?;
        let names_all = ["absent0", NIC, STORAGE]
            .iter()
            .all(|name| reason.contains(name));
        ensure!(code == 503 && names_all, "{code}: {reason}");
        Ok(())
    });
}

#[test]
fn variables_alone_move_every_directory_and_set_the_tunnel() {
    let fabric = Fabric::new();
    let specs = [NodeSpec::alder(), NodeSpec::birch()];
    let [alder, birch] = specs.each_ref().map(|spec| fabric.add_node(spec));
    for node in [&alder, &birch] {
        node.write_nodes_file(specs.iter().map(NodeSpec::to_json));
    }
    let _by_flags = Agent::start(
        &birch,
        &["--nodes-file", NODES_FILE, "--vni=7", "--port=4789"],
    );
    assert_eq!(birch.status().datapath, Some(Datapath::Tc));
    alder.sh("hostname not-its-node-name");
    let variables = [
        ("OVERLAY_NODE_NAME", "alder"),
        ("OVERLAY_NODES_FILE", NODES_FILE),
        ("OVERLAY_DATAPATH", "xdp"),
        ("OVERLAY_VNI", "7"),
        ("OVERLAY_PORT", "4789"),
        ("OVERLAY_CNI_CONF_DIR", "/run/moved/net.d"),
        ("OVERLAY_CNI_BIN_DIR", "/run/moved/bin"),
        ("OVERLAY_STATE_DIR", "/run/moved/state"),
        ("OVERLAY_PIN_DIR", "/sys/fs/bpf/moved"),
    ];
    let mut agent = spawn(&alder, &[], &variables);
    let status = || {
        let arguments = ["status", "--output=json", "--state-dir=/run/moved/state"];
        anyhow::Ok(serde_json::from_str::<Value>(
            &alder.try_overlayctl(&arguments)?,
        )?)
    };
    agent.wait_for("readiness", PATIENCE, |_| {
        let status = status()?;
        ensure!(status["ready"] == true, "{status}");
        Ok(())
    });
    assert!(!alder.exists("/etc/cni/net.d") && !alder.exists("/opt/cni/bin/overlay-cni"));

    // The lab's runtime looks only in the usual places.
    alder.sh("ln -s /run/moved/net.d /etc/cni/; ln -s /run/moved/bin/overlay-cni /opt/cni/bin/");
    assert_mesh(&[&alder.add_pod("pa"), &birch.add_pod("pb")]);
    let status = status().unwrap();
    assert_eq!(json!([status["vni"], status["port"]]), json!([7, 4789]));
    assert!(status["counters"]["decap_xdp"]["packets"].as_u64() > Some(0));
    assert!(alder.exists("/sys/fs/bpf/moved"));
    assert!(!alder.exists("/var/lib/overlay") && !alder.exists("/sys/fs/bpf/overlay"));
}

#[test]
fn the_node_name_comes_from_the_flag_then_the_environment_then_the_host() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    node.write_nodes_file([node.spec.to_json()]);
    let both = [
        ("NODE_NAME", "by-pod"),
        ("OVERLAY_NODE_NAME", "by-variable"),
    ];
    for (flags, variables, name) in [
        (&["--node-name=by-flag"][..], &both[..], "by-flag"),
        (&[], &both, "by-variable"),
        (&[], &both[..1], "by-pod"),
        (&[], &[], "alder"),
    ] {
        let flags = [&["--nodes-file", NODES_FILE], flags].concat();
        spawn(&node, &flags, variables).wait_for_log(&format!("on node {name}"), PATIENCE);
    }
}

#[test]
fn masquerade_spares_the_pod_network_and_can_be_turned_off() {
    let mut network = Network::start([Tc]);
    let visitor = network.fabric.add_visitor();
    visitor.sh("ip route add 10.71.1.0/24 via 192.0.2.11");
    let server = EchoServer::start(&visitor, 0);
    let [alder] = &mut network.members;
    for (flag, source) in [
        ("--ip-masq=false", alder.pod.address),
        ("--ip-masq", alder.node.address),
        (
            "--pod-network=10.71.0.0/16,192.0.2.96/28",
            alder.pod.address,
        ),
    ] {
        alder
            .agent
            .restart_with(&["--nodes-file", NODES_FILE, flag]);
        for protocol in Protocol::BOTH {
            let seen = seen_as(protocol, &alder.pod, server.address).unwrap();
            assert_eq!(seen, source, "{flag}");
        }
    }
}
