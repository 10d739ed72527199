//! The fast path follows the cluster after a failed upgrade, and comes back after a passing error.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use aya_obj::generated::bpf_cmd::{BPF_LINK_CREATE, BPF_PROG_LOAD};
use overlay_tests::checks::live::{
    assert_datapath, exchange, join, pair, problem, side_by_side, wait_for_fast_path,
    wait_for_problem,
};
use overlay_tests::{Agent, Datapath, Node, NodeSpec};

use crate::bpf_calls;
use crate::faults::{MOUNT_SECOND_BPFFS, hold_plugin_lock};
use crate::one_node::{ON_FILE, boot, has_map_entry, has_route, list_peers, poll, poll_until};

/// Runs an agent, and then one whose programs the kernel refuses. Counts the refusals.
fn fail_upgrade(node: &Node) -> (Agent, Arc<AtomicUsize>) {
    Agent::start(node, &ON_FILE).kill();
    let refusals = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&refusals);
    let agent = bpf_calls::spawn_agent(node, &ON_FILE, BPF_PROG_LOAD, move || {
        counter.fetch_add(1, Relaxed);
        Some(libc::EACCES)
    });
    wait_for_problem(node, "UpgradeFailed");
    (agent, refusals)
}

#[test]
fn after_a_failed_upgrade_the_running_maps_still_follow_the_nodes() {
    let (_fabric, node) = boot();
    let (birch, cedar) = (NodeSpec::birch(), NodeSpec::cedar());
    list_peers(&node, std::slice::from_ref(&birch));
    let (agent, _) = fail_upgrade(&node);
    assert!(has_map_entry(&node, &birch));
    list_peers(&node, std::slice::from_ref(&cedar));
    poll_until("cedar in place of birch in the map", || {
        has_map_entry(&node, &cedar) && !has_map_entry(&node, &birch)
    });
    poll_until("cedar's route", || has_route(&node, &cedar));
    assert!(!agent.is_ready(), "the rollout must stop here");
}

#[test]
fn a_failed_upgrade_is_tried_again_ever_more_rarely() {
    /// A refused load may be repeated once, for the verifier's log.
    const CALLS_PER_ATTEMPT: usize = 2;
    let (_fabric, node) = boot();
    let (_agent, refusals) = fail_upgrade(&node);
    // From here on, attempts are over three seconds apart.
    thread::sleep(Duration::from_secs(4));
    let before = refusals.load(Relaxed);
    thread::sleep(Duration::from_secs(6));
    let calls = refusals.load(Relaxed) - before;
    assert!(calls <= 2 * CALLS_PER_ATTEMPT, "{calls} loads in 6 s");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Obstacle {
    NoBpffs,
    ReadOnlyBpffs,
    AttachRefused,
}

#[test]
fn an_error_at_the_first_load_or_attach_costs_the_fast_path_only_while_it_lasts() {
    use Obstacle::{AttachRefused, NoBpffs, ReadOnlyBpffs};
    // In the usual place the agent would mount one itself.
    const MOUNT: &str = "mount -t bpf bpf /run/pins";
    let flags = [&ON_FILE[..], &["--pin-dir=/run/pins/overlay"]].concat();
    side_by_side([NoBpffs, ReadOnlyBpffs, AttachRefused], |obstacle| {
        let (_fabric, node) = boot();
        let [cause, mend] = match obstacle {
            NoBpffs => ["", MOUNT],
            ReadOnlyBpffs => [
                "mount -t bpf -o ro bpf /run/pins",
                "mount -o remount,rw /run/pins",
            ],
            AttachRefused => [MOUNT, ""],
        };
        node.sh(&format!("mkdir /run/pins\n{cause}"));
        let is_refusing = Arc::new(AtomicBool::new(obstacle == AttachRefused));
        let refuses = Arc::clone(&is_refusing);
        let mut agent = bpf_calls::spawn_agent(&node, &flags, BPF_LINK_CREATE, move || {
            refuses.load(Relaxed).then_some(libc::ENOMEM)
        });
        agent.wait_ready();
        wait_for_problem(&node, "FastPathUnavailable");
        assert_datapath(&node, Datapath::Kernel);
        let [client, server] = ["client", "server"].map(|name| node.add_pod(name));
        poll("the kernel path", || exchange(&client, &server, 64));

        node.sh(mend);
        is_refusing.store(false, Relaxed);
        poll_until("the warning to go", || {
            problem(&node, "FastPathUnavailable").is_none()
        });
        assert_datapath(&node, Datapath::Tc);
        poll_until("the fast path", || {
            exchange(&client, &server, 64).is_ok() && node.status().packets("local") > 0
        });
    });
}

#[test]
fn s2_programs_that_a_second_bpffs_hides_do_not_keep_a_new_node_away() {
    side_by_side(["agent up", "agent down"], |when| {
        let (fabric, node) = boot();
        let mut alder = join(node, &[NodeSpec::alder()], &[]);
        if when == "agent down" {
            alder.agent.kill();
        }
        alder.node.sh(MOUNT_SECOND_BPFFS);
        if when == "agent down" {
            alder.agent.restart();
        }
        let birch = join(fabric.add_node(&NodeSpec::birch()), &pair(), &[]);
        list_peers(&alder.node, &[NodeSpec::birch()]);
        wait_for_fast_path(&alder, &birch.pod);
    });
}

/// Service flows that leave by such an exit would go unrecorded.
#[test]
fn the_fast_path_is_off_while_an_exit_of_the_stack_cannot_be_hooked() {
    side_by_side(["a pod's veth", "the tunnel"], |exit| {
        let (_fabric, node) = boot();
        let is_refusing = Arc::new(AtomicBool::new(false));
        let refuses = Arc::clone(&is_refusing);
        let mut agent = bpf_calls::spawn_agent(&node, &ON_FILE, BPF_LINK_CREATE, move || {
            refuses.load(Relaxed).then_some(libc::ENOMEM)
        });
        agent.wait_ready();
        let [client, server] = ["client", "server"].map(|name| node.add_pod(name));
        let wait_until_fast = |is_wanted: bool| {
            poll_until(&format!("fast to be {is_wanted}"), || {
                let before = node.status().packets("local");
                exchange(&client, &server, 64).is_ok()
                    && (node.status().packets("local") > before) == is_wanted
            })
        };
        wait_until_fast(true);

        let lock = (exit == "the tunnel").then(|| hold_plugin_lock(&node, "busy"));
        is_refusing.store(lock.is_none(), Relaxed);
        node.sh(&match lock {
            Some(_) => "ip link del flannel.1".to_owned(),
            None => format!(
                "rm /sys/fs/bpf/overlay/links/$(cat /sys/class/net/{}/ifindex)-overlay_stack",
                server.host_device()
            ),
        });
        wait_until_fast(false);
        drop(lock);
        is_refusing.store(false, Relaxed);
        wait_until_fast(true);
    });
}
