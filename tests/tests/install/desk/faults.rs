//! Faults, as the plugin reports them from agents' pods. The `doctor` suite runs it on every other fault.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use overlay_tests::checks::assert_mentions;
use overlay_tests::{Connection, Protocol, wait_for, wait_until};
use serde_json::{Value, json};

use super::{Shop, desk};
use crate::cluster::{Cluster, ECHO_PORT, RealNode, TIMEOUT};

/// A process of the node that is stopped until this is dropped.
struct Frozen(Pid);

impl Frozen {
    fn new(node: &RealNode, command: &str) -> Self {
        let found = node.processes(command);
        assert_eq!(found.len(), 1, "{command}");
        kill(found[0], Signal::SIGSTOP).unwrap();
        Self(found[0])
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

pub fn the_doctor_names_the_node_and_the_cause(Shop { cluster, desk, .. }: &Shop) {
    let [alder, birch] = &cluster.nodes;
    for node in [alder, birch] {
        node.write(
            "/etc/cni/net.d/01-other.conf",
            r#"{"cniVersion":"0.4.0","name":"other","type":"loopback"}"#,
        );
    }
    // It would repair the setting, which the test then puts back so that no repair is reported.
    let agent = Frozen::new(birch, "overlay-agent");
    birch.set_net_sysctl("ipv4/ip_forward", "0");
    let text = desk.text(1, "doctor");
    birch.set_net_sysctl("ipv4/ip_forward", "1");
    drop(agent);
    assert_mentions(
        &text,
        &[
            "Error on alder and birch: ",
            "01-other.conf",
            "Error on birch: ",
            "ip_forward is 0",
            "2 problems",
        ],
    );
    for node in [alder, birch] {
        node.sh("rm /etc/cni/net.d/01-other.conf");
    }

    let kubelet = Frozen::new(birch, "kubelet");
    let status = desk.json(1, "status --timeout 5");
    drop(kubelet);
    let row = status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "birch")
        .unwrap();
    assert_eq!(
        (&row["state"], &status["problems"][0]["code"]),
        (&json!("no_answer"), &json!("AgentSilent"))
    );
    assert!(row["subnets"].is_array() && row["agent"].is_null(), "{row}");
}

/// Inside its container, the doctor sees the host only through the manifest's mounts and rights.
pub fn the_doctor_sees_damage_to_the_host(
    Shop {
        cluster,
        desk,
        web,
        db,
        ..
    }: &Shop,
) {
    let [alder, birch] = &cluster.nodes;
    let subnet = |node: &RealNode| node.overlayctl_json::<Value>("status")["subnets"][0].take();
    let [near, far] = [alder, birch].map(|node| subnet(node).as_str().unwrap().to_owned());
    let key = far.trim_end_matches("/24").replace('.', " ");
    let faults = [
        (
            alder,
            format!(
                "bpftool map delete pinned /sys/fs/bpf/overlay/tables-v1/peers_v4 key 24 0 0 0 {key}"
            ),
            format!("{far} in peers_v4"),
        ),
        (
            alder,
            "bpftool link detach pinned /sys/fs/bpf/overlay/links/*-overlay_pod".into(),
            "is detached".into(),
        ),
        (
            alder,
            "rm /opt/cni/bin/overlay-cni".into(),
            "/opt/cni/bin/overlay-cni".into(),
        ),
        (alder, "iptables -P FORWARD DROP".into(), "DROP".into()),
        (
            birch,
            format!("ip route del {near}"),
            format!("route to {near}"),
        ),
        (
            birch,
            format!("ip route del {}", db.address),
            db.address.to_string(),
        ),
        (
            birch,
            "nft delete table inet overlay".into(),
            "inet overlay".into(),
        ),
    ];
    // They would repair it all.
    let agents = [alder, birch].map(|node| Frozen::new(node, "overlay-agent"));
    for (node, command, _) in &faults {
        node.sh(command);
    }
    let diagnosis = desk.json(1, "doctor");
    alder.sh("iptables -P FORWARD ACCEPT");
    drop(agents);
    for (node, command, cause) in &faults {
        let names_both = |finding: &Value| {
            let said = format!("{} {}", finding["message"], finding["evidence"]);
            finding["nodes"] == json!([node.name()]) && said.contains(cause)
        };
        let findings = diagnosis["findings"].as_array().unwrap();
        assert!(
            findings.iter().any(names_both),
            "`{command}`: {diagnosis:#}"
        );
    }
    wait_for("the repairs", TIMEOUT, || {
        Connection::open(Protocol::Tcp, web, db.at(ECHO_PORT))
    });
    assert_mentions(
        &desk.text(1, "doctor"),
        &["Warning on ", "another program changed"],
    );
    // New agents have no repairs to report.
    cluster.kubectl(&["rollout", "restart", "daemonset/overlay"]);
    cluster.wait_for_rollout();
}

/// While birch's tunnel packets are dropped.
pub fn assert_blocked_tunnel_is_one_finding(cluster: &Cluster) {
    const FINDING: &str = "UDP 8472 is blocked from birch to alder";
    let desk = desk(cluster);
    wait_until("the probes' verdict", TIMEOUT, || {
        desk.run("status").stdout.contains(FINDING)
    });
    assert_mentions(&desk.text(1, "status"), &["degraded", "0/1"]);
    assert_mentions(&desk.text(1, "doctor"), &[FINDING, "1 problem found"]);
    assert_mentions(
        &desk.text(1, "test --timeout 1"),
        &["FAIL", "UDP 8472 is blocked", "Fix: allow UDP port 8472"],
    );
}
