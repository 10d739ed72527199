//! Faults, as the plugin reports them. The `doctor` suite passes each of its own through the
//! plugin's merging too.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use overlay_tests::checks::assert_mentions;
use overlay_tests::wait_until;
use serde_json::json;

use super::{Shop, desk};
use crate::cluster::{Cluster, RealNode, TIMEOUT};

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
