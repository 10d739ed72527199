//! Damage to a host. A running agent repairs most of it, so most is done with the agent down.

use overlay_tests::{EchoServer, Member, NIC, NodeSpec, Protocol, VXLAN_DEVICE, ping, seen_as};

use crate::report::Report;
use crate::site::{FLAGS, assert_mentions, eventually, routed_pair, shell, start, wait_for_metric};

/// A shell command, the code that it must cause, and words of that finding.
type Fault<'a> = (&'a str, &'a str, &'a [&'a str]);

/// The cause comes first and alone, and the fix, which is to start the agent, works.
fn assert_named_with_the_agent_down(member: &mut Member, faults: &[Fault]) {
    for (command, code, words) in faults {
        member.agent.kill();
        member.node.sh(command);
        Report::wait_for(&member.node, &[code, "AgentNotRunning"]).assert_cause("error", words);
        member.agent.restart();
        assert_eq!(
            Report::of(&member.node).codes(),
            [""; 0],
            "after `{command}`"
        );
    }
}

#[test]
fn damage_to_the_fast_path_is_named() {
    let mut network = routed_pair();
    let forget_peer = "bpftool map delete pinned /sys/fs/bpf/overlay/tables-v*/peers_v4 \
 key 24 0 0 0 10 71 3 0";
    assert_named_with_the_agent_down(
        &mut network.members[0],
        &[
            (
                "rm /sys/fs/bpf/overlay/tables-v*/counters",
                "PinMissing",
                &["/counters does not exist"],
            ),
            (
                "rm /sys/fs/bpf/overlay/links/*-overlay_wire",
                "PinMissing",
                &["overlay_wire", NIC],
            ),
            (
                "bpftool link detach pinned /sys/fs/bpf/overlay/links/*-overlay_pod",
                "PinMissing",
                &["is detached"],
            ),
            (forget_peer, "MapDrift", &["10.71.3.0/24 in peers_v4"]),
        ],
    );
}

#[test]
fn damage_to_the_kernel_path_is_named() {
    let mut network = routed_pair();
    assert_named_with_the_agent_down(
        &mut network.members[0],
        &[
            (
                "ip link set flannel.1 down",
                "TunnelDrift",
                &[VXLAN_DEVICE, "is down"],
            ),
            (
                "ip route del 10.71.3.0/24",
                "TunnelDrift",
                &["route to 10.71.3.0/24"],
            ),
            ("ip route del 10.71.1.2", "PodDrift", &["10.71.1.2"]),
            (
                "echo 0 > /proc/sys/net/ipv4/ip_forward",
                "SysctlDrift",
                &["ip_forward is 0"],
            ),
            ("nft flush ruleset", "RulesMissing", &["inet overlay"]),
            (
                "iptables -P FORWARD DROP",
                "FirewallDropsForwarding",
                &["FORWARD", "DROP"],
            ),
            (
                "rm /opt/cni/bin/overlay-cni",
                "CNIFileMissing",
                &["/opt/cni/bin/overlay-cni"],
            ),
        ],
    );
}

#[test]
fn a_tunnel_device_with_another_vni_or_port_is_named() {
    let mut network = start([NodeSpec::alder()]);
    let member = &mut network.members[0];
    // With no programs on the device, its settings are all that a new one lacks.
    let flags = [&FLAGS[..], &["--datapath=kernel"]].concat();
    member.agent.restart_with(&flags);
    let remake = |settings: &str| {
        format!(
            "cd /sys/class/net/flannel.1; mac=$(cat address) mtu=$(cat mtu); cd /
             ip link del flannel.1
             ip link add flannel.1 up address $mac mtu $mtu \
                 type vxlan {settings} local 192.0.2.11 dev {NIC} nolearning
             ip address add 10.71.1.0/32 dev flannel.1"
        )
    };
    let [vni, port] = ["id 4242 dstport 8472", "id 1 dstport 4789"].map(remake);
    assert_named_with_the_agent_down(
        member,
        &[
            (&vni, "TunnelDrift", &[VXLAN_DEVICE, "VNI", "4242"]),
            (&port, "TunnelDrift", &[VXLAN_DEVICE, "4789", "8472"]),
        ],
    );
}

#[test]
fn the_other_commands_point_to_the_doctor_when_a_pin_is_gone() {
    let mut network = start([NodeSpec::alder()]);
    let Member { node, agent, .. } = &mut network.members[0];
    agent.kill();
    node.sh("rm /sys/fs/bpf/overlay/tables-v*/counters");
    for command in ["status", "drops", "trace --seconds 1"] {
        let said = shell(node, &format!("overlayctl {command} 2>&1 || true")).unwrap();
        assert!(
            said.contains("doctor") && !said.contains("root"),
            "{command}: {said}"
        );
    }
}

#[test]
fn a_leaked_lease_is_named() {
    let mut network = start([NodeSpec::alder()]);
    let Member { node, agent, .. } = &mut network.members[0];
    let crashed = node.add_pod("crashed");
    let address = crashed.address.to_string();
    agent.kill();
    Report::wait_for(node, &["AgentNotRunning"]);
    drop(crashed);
    let report = Report::wait_for(node, &["AgentNotRunning", "LeakedLeases"]);
    assert_mentions(&report.findings[1].evidence, &[&address]);
    agent.restart();
    assert_eq!(Report::of(node).codes(), [""; 0]);
}

#[test]
fn a_pin_that_is_deleted_under_a_running_agent_is_reported_as_repaired() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    alder.node.sh("rm /sys/fs/bpf/overlay/tables-v*/counters");
    Report::wait_for(&alder.node, &["Repaired"]).assert_cause("warning", &["pinned eBPF"]);
    wait_for_metric(&alder.agent, "overlay_repairs_total", 1.0);
    ping(&alder.pod, cedar.pod.address).unwrap();
    assert!(alder.node.status().fast_packets() > 0);
}

#[test]
fn the_fix_for_a_firewall_that_drops_forwarding_works_as_printed() {
    let network = start([NodeSpec::alder()]);
    let Member { node, pod, .. } = &network.members[0];
    let visitor = network.fabric.add_visitor();
    let outside = EchoServer::start(&visitor, 0);
    for (command, culprit) in [
        (
            "nft 'add table inet guard
                  add chain inet guard transit { type filter hook forward priority 0; policy drop; }'",
            "table inet guard, chain transit",
        ),
        ("iptables -A FORWARD -j REJECT", "-A FORWARD -j REJECT"),
    ] {
        node.sh(command);
        let report = Report::wait_for(node, &["FirewallDropsForwarding"]);
        let cause = report.assert_cause("error", &[culprit]);
        assert!(pod.try_sh("ping -c 1 -W 0.2 192.0.2.99").is_err());
        shell(node, &cause.fix).unwrap();
        Report::wait_for(node, &[]);
        eventually("traffic", || seen_as(Protocol::Tcp, pod, outside.address));
    }
}

#[test]
fn a_cni_configuration_competes_only_if_it_sorts_first() {
    let network = start([NodeSpec::alder()]);
    let node = &network.members[0].node;
    let config = |kind| format!(r#"{{"cniVersion":"0.4.0","name":"other","type":"{kind}"}}"#);
    node.write("/etc/cni/net.d/87-podman.conf", &config("bridge"));
    node.write("/etc/cni/net.d/00-multus.conf", &config("multus"));
    node.sh("cd /etc/cni/net.d; cp 05-overlay.conflist 02-istio-cni.conflist");
    assert_eq!(Report::of(node).codes(), [""; 0]);
    node.write("/etc/cni/net.d/01-other.conf", &config("bridge"));
    Report::wait_for(node, &["CompetingCNIConfig"]).assert_cause("error", &["01-other.conf"]);
}
