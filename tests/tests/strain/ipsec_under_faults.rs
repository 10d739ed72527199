//! No packet gets past an IPsec policy, whatever else is wrong on the node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::{assert_datapath, exchange, side_by_side, wait_for_problem};
use overlay_tests::{Agent, Node, NodeSpec, intercept};

use crate::faults::hold_plugin_lock;
use crate::one_node::{ON_FILE, boot, poll_until};

#[derive(Clone, Copy, Debug)]
enum Fault {
    NodeDeleted,
    PluginLocksHeld,
    AgentDownAndNodeDeleted,
}

#[test]
fn m1_a_policy_binds_a_node_that_has_no_plan_or_cannot_detach_its_programs() {
    use Fault::*;
    side_by_side(
        [NodeDeleted, PluginLocksHeld, AgentDownAndNodeDeleted],
        |fault| {
            let (_fabric, node) = boot();
            let mut agent = Agent::start(&node, &ON_FILE);
            let [client, server] = ["client", "server"].map(|name| node.add_pod(name));
            poll_until("the fast path", || {
                exchange(&client, &server, 64).is_ok() && node.status().packets("local") > 0
            });
            let delete_node = || node.write_nodes_file([NodeSpec::birch().to_json()]);
            let mut locks = Vec::new();
            match fault {
                NodeDeleted => {
                    delete_node();
                    wait_for_problem(&node, "NodeNotFound");
                }
                PluginLocksHeld => {
                    locks.extend(["turn", "busy"].map(|name| hold_plugin_lock(&node, name)))
                }
                AgentDownAndNodeDeleted => {
                    agent.kill();
                    delete_node();
                }
            }
            node.sh("ip xfrm policy add src 10.71.0.0/16 dst 10.71.0.0/16 dir fwd tmpl proto esp");
            let _restarted =
                matches!(fault, AgentDownAndNodeDeleted).then(|| Agent::spawn(&node, &ON_FILE));
            wait_for_problem(&node, "IPsecPolicyApplies");
            let carried = node.status().packets("local");
            assert!(exchange(&client, &server, 64).is_err());
            assert_eq!(node.status().packets("local"), carried);
        },
    );
}

/// While the flag is set, the agent gets `errno` for each IPsec socket.
fn start_without_ipsec(node: &Node, errno: i32) -> (Agent, Arc<AtomicBool>) {
    let is_refused = Arc::new(AtomicBool::new(true));
    let flag = is_refused.clone();
    let xfrm = [(0, libc::AF_NETLINK as u32), (2, libc::NETLINK_XFRM as u32)];
    let verdict = move |_| flag.load(Ordering::Relaxed).then_some(errno);
    let start = || Agent::spawn(node, &ON_FILE);
    let mut agent = intercept(&[libc::SYS_socket], &xfrm, verdict, start);
    agent.wait_ready();
    (agent, is_refused)
}

#[test]
fn m1_unreadable_policies_stop_the_fast_path_until_they_can_be_read() {
    let (_fabric, node) = boot();
    let (_agent, is_refused) = start_without_ipsec(&node, libc::EACCES);
    let (message, _) = wait_for_problem(&node, "HostRulesUnreadable");
    assert!(message.contains("Permission denied"), "{message}");
    assert_datapath(&node, Kernel);
    is_refused.store(false, Ordering::Relaxed);
    poll_until("the fast path", || node.status().datapath == Some(Tc));
}

#[test]
fn m1_a_kernel_without_ipsec_keeps_the_fast_path() {
    let (_fabric, node) = boot();
    let _agent = start_without_ipsec(&node, libc::EPROTONOSUPPORT);
    assert_datapath(&node, Tc);
}
