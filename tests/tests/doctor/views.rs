//! `overlayctl`'s tables, explanations and completions, for people and for scripts.

use anyhow::{Context, ensure};
use overlay_tests::checks::taps::assert_captures_all;
use overlay_tests::{Datapath, Host, Member, NodeSpec, PodSpec, ping};
use serde_json::{Value, json};

use crate::site::{
    FLAGS, TIMEOUT, assert_mentions, eventually, routed_pair, shell, spawn_overlayctl, start,
    wait_for_health,
};

/// Sends three pings from an address that is not the pod's.
pub fn spoof(pod: &Host, to: &Host) {
    pod.sh(&format!(
        "ip address replace 10.71.1.200/32 dev lo
         ! ping -c 3 -i 0.01 -W 0.05 -I 10.71.1.200 {}",
        to.address
    ));
}

/// Each cell of `row` begins where its heading does.
#[track_caller]
fn assert_columns(table: &str, row: &[(&str, &str)]) {
    let header = table.lines().next().unwrap();
    let is_aligned = |line: &str| {
        row.iter().all(|(heading, cell)| {
            let rest = header.find(heading).and_then(|start| line.get(start..));
            rest.is_some_and(|rest| rest.split("  ").next() == Some(cell))
        })
    };
    assert!(table.lines().any(is_aligned), "no {row:?} in\n{table}");
}

/// What a command prints on a terminal.
fn on_terminal(member: &Member, command: &str) -> String {
    shell(
        &member.node,
        &format!("script -qec '{command}' /dev/null || true"),
    )
    .unwrap()
}

#[test]
fn tables_are_aligned_and_coloured_only_on_a_terminal() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    let node = &alder.node;
    let limited = node
        .try_add_pod(PodSpec::new("limited").bandwidth(1_000_000))
        .unwrap();
    ping(&alder.pod, cedar.pod.address).unwrap();
    spoof(&alder.pod, &cedar.pod);
    wait_for_health(node, "cedar", "up");

    let [status, peers, pods, drops] = ["status", "peers", "pods", "drops"].map(|view| {
        let table = node.overlayctl(&[view]);
        assert!(!table.contains('\x1b'), "{table:?}");
        table
    });
    assert_mentions(
        &status,
        &["alder", "ready", "192.0.2.11:8472", "spoofed_source"],
    );
    assert_columns(
        &peers,
        &[
            ("NODE", "cedar"),
            ("ENDPOINT", "198.51.100.13"),
            ("HEALTH", "up"),
        ],
    );
    assert_columns(
        &pods,
        &[
            ("POD", "default/alder-pod"),
            ("ADDRESS", "10.71.1.2"),
            ("PATH", "fast"),
        ],
    );
    assert_columns(
        &pods,
        &[("DEVICE", &limited.host_device()), ("PATH", "kernel")],
    );
    assert_columns(&drops, &[("REASON", "spoofed_source"), ("PACKETS", "3")]);

    let rows: Vec<Value> = node.overlayctl_json("pods");
    assert_eq!([&rows[1]["name"], &rows[1]["path"]], ["limited", "kernel"]);
    let rows: Vec<Value> = node.overlayctl_json("drops");
    let dropped = rows.iter().filter(|row| row["packets"] != 0);
    assert_eq!(
        Vec::from_iter(dropped.map(|row| &row["reason"])),
        ["spoofed_source"]
    );

    assert_mentions(
        &on_terminal(alder, "overlayctl peers"),
        &["\x1b[32mup\x1b[0m"],
    );
    for plain in [
        "NO_COLOR=1 overlayctl peers",
        "overlayctl peers --output json",
    ] {
        let text = on_terminal(alder, plain);
        assert!(text.contains("cedar") && !text.contains('\x1b'), "{text:?}");
    }
    let refusal = on_terminal(alder, "overlayctl capture --seconds 1");
    assert_mentions(&refusal, &["--write"]);
}

#[test]
fn drops_of_the_kernel_path_are_counted_too() {
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    alder
        .agent
        .restart_with(&[&FLAGS[..], &["--datapath=kernel"]].concat());
    assert_eq!(alder.node.status().datapath, Some(Datapath::Kernel));
    spoof(&alder.pod, &cedar.pod);
    let row = [
        ("REASON", "spoofed_source"),
        ("PACKETS", "3"),
        ("BY NFTABLES", "3"),
    ];
    assert_columns(&alder.node.overlayctl(&["drops"]), &row);
    let refusal = shell(&alder.node, "! overlayctl trace --seconds 1 2>&1").unwrap();
    assert_mentions(
        &refusal,
        &["kernel path", "kubectl overlay capture", "tcpdump"],
    );
    assert_captures_all(&alder.node, &alder.pod, "--pod alder-pod", || {
        ping(&alder.pod, cedar.pod.address).unwrap();
        spoof(&alder.pod, &cedar.pod);
    });
}

#[test]
fn route_predicts_the_path_that_the_counters_show() {
    let mut network = routed_pair();
    let visitor = network.fabric.add_visitor();
    let [alder, cedar] = &mut network.members;
    alder
        .agent
        .restart_with(&[&FLAGS[..], &["--service-network=10.96.0.0/16"]].concat());
    let node = &alder.node;
    let neighbour = node.add_pod("neighbour");
    let limited = node
        .try_add_pod(PodSpec::new("limited").bandwidth(1_000_000))
        .unwrap();
    let assert_route = |ends: [&str; 2], path: &str, words: &[&str]| {
        let route: Value = node
            .overlayctl(&["route", ends[0], ends[1], "-ojson"])
            .parse()
            .unwrap();
        assert_eq!(route["path"], path, "{route:#}");
        let text = node.overlayctl(&["route", ends[0], ends[1]]);
        assert_mentions(&text, words);
    };

    let cases: [(&Host, &Host, &str, &[&str]); 7] = [
        (
            &alder.pod,
            &cedar.pod,
            "fast",
            &["node cedar", "eBPF adds VXLAN", "198.51.100.13:8472"],
        ),
        (
            &cedar.pod,
            &alder.pod,
            "fast",
            &["node cedar", "default/alder-pod"],
        ),
        (&alder.pod, &neighbour, "fast", &["an eBPF redirect"]),
        (
            &limited,
            &cedar.pod,
            "kernel",
            &["bandwidth", "flannel.1 adds VXLAN"],
        ),
        (&alder.pod, &limited, "kernel", &["bandwidth"]),
        (&alder.pod, &visitor, "kernel", &["masqueraded"]),
        (node, &cedar.pod, "kernel", &["kernel's network stack"]),
    ];
    for (from, to, path, words) in cases {
        assert_route(
            [&from.address.to_string(), &to.address.to_string()],
            path,
            words,
        );
        let before = node.status().fast_packets();
        ping(from, to.address).unwrap();
        let was_fast = node.status().fast_packets() > before;
        assert_eq!(was_fast, path == "fast", "{} to {}", from.name(), to.name());
    }
    assert_route(
        ["alder-pod", "10.96.0.10"],
        "kernel",
        &["kube-proxy", "cannot tell", "nodes file"],
    );
    assert_route(
        ["default/alder-pod", "10.71.1.99"],
        "none",
        &["no pod has it"],
    );
    assert_route(
        ["alder-pod", "10.71.9.9"],
        "none",
        &["not in the subnet of any reachable node"],
    );
    for (ends, words) in [
        ("nobody 10.71.3.2", "\"nobody\""),
        ("10.71.3.2 10.71.3.3", "neither"),
        ("alder-pod shop/db", "the API server cannot be asked"),
        ("alder-pod svc/shop/db", "cannot tell"),
    ] {
        let refusal = shell(node, &format!("! overlayctl route {ends} 2>&1")).unwrap();
        assert_mentions(&refusal, &[words]);
    }
}

#[test]
fn watch_prints_each_change_once() {
    let network = start([NodeSpec::alder()]);
    let node = &network.members[0].node;
    let mut json = spawn_overlayctl(node, "pods --watch --output json");
    let mut table = spawn_overlayctl(node, "status --watch");
    json.wait_for_log("alder-pod", TIMEOUT);
    table.wait_for_log("1 of 253", TIMEOUT);
    let _newcomer = node.add_pod("newcomer");
    json.wait_for_log("newcomer", TIMEOUT);
    table.wait_for_log("2 of 253", TIMEOUT);
    let log = json.log();
    let pods = |line| serde_json::from_str::<Vec<Value>>(line).unwrap().len();
    // A look in the middle of ADD shows the newcomer half made, which is a change too.
    let lines = Vec::from_iter(log.lines());
    assert!(lines.is_sorted_by(|line, next| line != next), "{log}");
    let counts = Vec::from_iter(lines.into_iter().map(pods));
    assert!(matches!(counts[..], [1, 2] | [1, 2, 2]), "{log}");

    // flannel's leases count once for each pod, and only while its bridge exists.
    for address in ["10.71.1.77", "fd71:0:0:1::77"] {
        node.write(
            format!("/var/lib/cni/networks/cbr0/{address}"),
            "c0ffee\r\neth0",
        );
    }
    assert_eq!(node.overlayctl_json::<Value>("status")["pods"], 2);
    node.sh("ip link add cni0 type bridge
             ip link add cali1 up type veth
             ip route add 10.71.1.78 dev cali1");
    table.wait_for_log("4 of 253", TIMEOUT);
    let pods = node.overlayctl(&["pods"]);
    assert_mentions(
        &pods,
        &[
            "flannel/c0ffee",
            "10.71.1.77, fd71:0:0:1::77",
            "calico/cali1",
        ],
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let node = overlay_tests::Fabric::new().add_node(&NodeSpec::alder());
    let complete = |words: &str, last: &str| {
        let script = format!(
            r#"bash -c 'source <(overlayctl completions bash); COMP_WORDS=({words} {last})
               COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _overlayctl overlayctl {last} "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}"'"#
        );
        shell(&node, &script).unwrap()
    };
    assert_eq!(complete("overlayctl", "doc"), "doctor\n");
    assert_eq!(complete("overlayctl peers", "--wa"), "--watch\n");
    for other in ["zsh", "fish"] {
        assert_mentions(
            &node.overlayctl(&["completions", other]),
            &["doctor", "snap-length"],
        );
    }
}

#[test]
fn text_from_the_cluster_cannot_steer_the_terminal() {
    const ESCAPES: &str = "\x1b[2J\x07\r\u{9b}31m\u{202e}";
    let is_harmless = |text: &str| !text.contains(['\x1b', '\x07', '\r', '\u{9b}', '\u{202e}']);
    let network = start([NodeSpec::alder()]);
    let Member { node, agent, .. } = &network.members[0];
    let pod = node.add_pod(&format!("odd{ESCAPES}"));
    let routed = NodeSpec::new(&format!("odd{ESCAPES}"), "192.0.2.14", "10.71.4.0/24");
    let mut skipped =
        NodeSpec::new(&format!("odder{ESCAPES}"), "192.0.2.15", "10.71.5.0/24").to_json();
    skipped["spec"] = json!({ "podCIDR": ESCAPES, "podCIDRs": [ESCAPES] });
    node.write_nodes_file([node.spec.to_json(), routed.to_json(), skipped]);
    eventually("the odd nodes", || {
        let peers = node.peers();
        ensure!(peers.get(1).context("not listed")?["state"] == "skipped");
        Ok(())
    });

    let mut trace = spawn_overlayctl(node, "trace");
    trace.wait_for_log("Listening", TIMEOUT);
    ping(&pod, node.address).unwrap();
    trace.wait_for_log("default/odd", TIMEOUT);
    let route = format!("route {} 10.71.4.2", pod.address);
    let views = ["status", "peers", "pods", "subnets", "doctor", &route];
    let views = views.map(|view| shell(node, &format!("overlayctl {view} 2>&1 || true")).unwrap());
    for text in views.into_iter().chain([trace.log(), agent.log()]) {
        assert!(text.contains("odd") && is_harmless(&text), "{text:?}");
    }
}
