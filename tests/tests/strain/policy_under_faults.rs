//! With `--network-policy off`, a new NetworkPolicy takes running pods off the fast path, whatever else
//! is wrong on their node.

use anyhow::ensure;
use overlay_tests::checks::live::{exchange, side_by_side, wait_for_problem};
use overlay_tests::checks::{Cluster, PATIENCE};
use overlay_tests::{Agent, ControlPlane, Node, NodeSpec, Pod, PodSpec, Stack};
use serde_json::{Value, json};

use crate::faults::{MOUNT_SECOND_BPFFS, Wrapper, hold_plugin_lock, occupy_table};
use crate::one_node::{STATE_DIR, poll, wait_for_problem_naming};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ReadOnlyStateDir,
    PluginLocksHeld,
    IptablesHangs,
    TableRefused,
    SecondBpffs,
    SecondBpffsWithAgentDown,
    NodeDeleted,
    PodRepairFails,
}

const FAULTS: [Fault; 8] = [
    Fault::ReadOnlyStateDir,
    Fault::PluginLocksHeld,
    Fault::IptablesHangs,
    Fault::TableRefused,
    Fault::SecondBpffs,
    Fault::SecondBpffsWithAgentDown,
    Fault::NodeDeleted,
    Fault::PodRepairFails,
];

impl Fault {
    /// Each has a node of its own, and a Kubernetes namespace of the same name.
    fn node(self) -> NodeSpec {
        let number = 21 + self as u8;
        let spec = NodeSpec::new(
            &format!("fault-{number}"),
            &format!("192.0.2.{number}"),
            &format!("10.71.{number}.0/24"),
        );
        match self {
            Self::PodRepairFails => spec.with_stack(Stack::DUAL),
            _ => spec,
        }
    }
}

/// A node whose enforcer drops all that reaches FORWARD, so that only the fast path delivers.
struct Site<'a> {
    plane: &'a ControlPlane,
    agent: Agent,
    iptables: Wrapper,
    /// In the namespace that gets the policy.
    guarded: [Pod; 2],
    others: [Pod; 2],
    node: Node,
}

impl<'a> Site<'a> {
    fn start(cluster: &'a Cluster, spec: &NodeSpec) -> Self {
        let (plane, node) = (&cluster.plane, cluster.fabric.add_node(spec));
        let flags = [
            "--kubeconfig",
            plane.install_agent_kubeconfig(&node),
            "--network-policy=off",
        ];
        let (agent, iptables) = Wrapper::start_agent(&node, &flags, "iptables-nft");
        let [others, guarded] = ["unguarded", node.name()].map(|namespace| {
            ["client", "server"].map(|name| {
                let mut spec = PodSpec::new(name);
                spec.kubernetes_namespace = namespace.to_owned();
                node.try_add_pod(spec).expect("ADD")
            })
        });
        node.sh("nft 'table ip enforcer {
                 counter denied {}
                 chain forward { type filter hook forward priority -10; counter name denied drop; }
             }'");
        wait_until_fast(&guarded);
        Self {
            plane,
            agent,
            iptables,
            guarded,
            others,
            node,
        }
    }

    fn denied_packets(&self) -> u64 {
        let listing = self.node.json("nft -j list counter ip enforcer denied");
        let packets = listing["nftables"][1]["counter"]["packets"].as_u64();
        packets.expect("a count")
    }

    #[track_caller]
    fn wait_until_denied(&self, [client, server]: &[Pod; 2]) {
        poll("the enforcer to drop the pods' packets", || {
            let before = self.denied_packets();
            ensure!(exchange(client, server, 64).is_err(), "they get past it");
            ensure!(self.denied_packets() > before, "they are lost elsewhere");
            Ok(())
        });
    }

    #[track_caller]
    fn assert_policy_takes_effect(&self) {
        self.plane.create(&json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": { "name": "deny-all", "namespace": self.node.name() },
            "spec": { "podSelector": {} },
        }));
        self.wait_until_denied(&self.guarded);
    }

    /// Brings the fault about, creates the policy, and mends what an operator would.
    fn undergo(&mut self, fault: Fault) {
        let node = &self.node;
        match fault {
            Fault::ReadOnlyStateDir => {
                node.sh(&format!("mount -o bind,ro {STATE_DIR} {STATE_DIR}"));
                self.assert_policy_takes_effect();
                // The plugin cannot be told of the policy, so no pod may skip the enforcer.
                self.wait_until_denied(&self.others);
                self.agent.process.wait_for_log("FastPathStopped", PATIENCE);
                node.sh(&format!("mount -o remount,bind,rw {STATE_DIR}"));
            }
            Fault::PluginLocksHeld => {
                let _held = ["turn", "busy"].map(|name| hold_plugin_lock(node, name));
                self.assert_policy_takes_effect();
            }
            Fault::TableRefused => {
                let _owner = occupy_table(node);
                wait_for_problem(node, "ApplyFailed");
                self.assert_policy_takes_effect();
            }
            Fault::IptablesHangs => {
                let _hanging = self.iptables.hang();
                node.sh("iptables-nft -A FORWARD -i none -j ACCEPT");
                self.iptables.wait_for_hung_run();
                self.assert_policy_takes_effect();
            }
            Fault::SecondBpffs => {
                node.sh(MOUNT_SECOND_BPFFS);
                self.assert_policy_takes_effect();
            }
            Fault::SecondBpffsWithAgentDown => {
                self.agent.kill();
                node.sh(MOUNT_SECOND_BPFFS);
                self.agent.restart();
                self.assert_policy_takes_effect();
            }
            Fault::NodeDeleted => {
                self.plane.delete(&format!("node/{}", node.name()));
                wait_for_problem(node, "NodeNotFound");
                self.assert_policy_takes_effect();
                self.plane.create(&node.spec.to_json());
            }
            Fault::PodRepairFails => {
                // The pod with the lowest address loses its IPv6 gateway, and cannot get it back.
                let veth = self.others[0].host_device();
                let switch = format!("ipv6/conf/{veth}/disable_ipv6");
                node.set_net_sysctl(&switch, "1");
                wait_for_problem(node, "ApplyFailed");
                self.assert_policy_takes_effect();
                wait_for_problem_naming(node, &[&veth, "unguarded/client"]);
                node.set_net_sysctl(&switch, "0");
            }
        }
    }
}

#[track_caller]
fn wait_until_fast([client, server]: &[Pod; 2]) {
    poll("the fast path", || exchange(client, server, 64));
}

#[test]
fn s2_a_new_policy_takes_effect_on_a_node_with_another_fault() {
    let cluster = Cluster::borrow();
    let objects = FAULTS.map(Fault::node).map(|spec| {
        let metadata = json!({ "name": spec.name });
        let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });
        [namespace, spec.to_json()]
    });
    let items: Vec<Value> = objects.concat();
    (cluster.plane).create(&json!({ "apiVersion": "v1", "kind": "List", "items": items }));
    side_by_side(FAULTS, |fault| {
        let mut site = Site::start(&cluster, &fault.node());
        site.undergo(fault);
        site.agent.wait_ready();
        wait_until_fast(&site.others);
        site.wait_until_denied(&site.guarded);
    });
}
