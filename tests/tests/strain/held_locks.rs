//! The plugin never waits for ever, and the agent does not make it wait for the verifier.

use std::fs::File;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use aya_obj::generated::bpf_cmd::BPF_PROG_LOAD;
use overlay_tests::checks::live::{assert_datapath, side_by_side};
use overlay_tests::{Agent, Datapath, NodeSpec, PluginCall, PodSpec, Sandbox, Verb};
use serde_json::json;

use crate::bpf_calls;
use crate::faults::{Wrapper, hold_plugin_lock, plugin_lock, still_hangs};
use crate::one_node::{ON_FILE, STATE_DIR, boot};

const TRY_AGAIN_LATER: u32 = 11;
/// Too short for two of the delegate's deadlines in a row.
const LONGEST_CALL: Duration = Duration::from_secs(55);

fn call(verb: Verb, sandbox: &Sandbox) -> PluginCall {
    let node = &sandbox.node;
    PluginCall::new(node, verb, node.cni_configs().remove(0)).on(sandbox)
}

/// Each call gives up by itself while `obstacle` is held, though not before `deadline` seconds.
/// Returns the obstacle, still held.
fn assert_give_up(calls: &[PluginCall], obstacle: File, deadline: u64) -> File {
    thread::scope(|scope| {
        // Dropped first on a failure, so that calls which still wait can end.
        let held = obstacle;
        let (sender, outcomes) = mpsc::channel();
        let began = Instant::now();
        for call in calls {
            let sender = sender.clone();
            scope.spawn(move || _ = sender.send((call.run(), &call.env["CNI_COMMAND"])));
        }
        for _ in calls {
            let outcome = outcomes.recv_timeout(LONGEST_CALL.saturating_sub(began.elapsed()));
            let (outcome, verb) = outcome.expect("the plugin gives up");
            let error = outcome.expect_err(verb);
            assert_eq!(error.code, TRY_AGAIN_LATER, "{verb}: {error}");
            assert!(began.elapsed().as_secs() >= deadline, "{verb}: {error}");
        }
        held
    })
}

#[test]
fn s4_a_held_lock_or_a_hung_ipam_plugin_ends_in_try_again_later() {
    side_by_side([Some("turn"), Some("busy"), None], |lock| {
        let (_fabric, node) = boot();
        let mut agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
        let newcomer = Sandbox::new(&node, PodSpec::new("newcomer"));
        let add = call(Verb::Add, &newcomer);
        if let Some(lock) = lock {
            let pod = node.add_pod("running");
            let [mut del, mut check] = [Verb::Del, Verb::Check].map(|v| call(v, &pod.sandbox));
            for call in [&mut del, &mut check] {
                call.config["prevResult"] = pod.result.clone();
            }
            assert_give_up(
                &[add, del, check.clone()],
                hold_plugin_lock(&node, lock),
                15,
            );
            check.run().expect("the refused DEL left the pod whole");
            newcomer.add().expect("a later ADD");
        } else {
            // What the agent would write in a cluster with Calico's blocks.
            agent.kill();
            let path = format!("{STATE_DIR}/pod-setup.json");
            let mut setup = node.json(&format!("cat {path}"));
            setup["delegate"] = json!({ "plugin": "hung-ipam", "config": {} });
            node.write(path, &setup.to_string());
            let ipam = Wrapper::install(&node, "/opt/cni/bin/hung-ipam", "false");
            let hanging = ipam.hang();
            thread::scope(|scope| {
                let run = scope.spawn(|| ipam.wait_for_hung_run());
                let _hanging = assert_give_up(&[add], hanging, 30);
                assert!(!still_hangs(run.join().unwrap()));
            });
        }
    });
}

#[test]
fn s4_the_plugins_locks_are_free_while_the_verifier_runs() {
    let (_fabric, node) = boot();
    let (sender, loads) = mpsc::channel();
    let (host, mut was_free) = (node.clone(), true);
    let locks = ["turn", "busy"].map(plugin_lock).join(" ");
    // The load stands still meanwhile, so other work that holds a lock has time to end.
    let take = format!("for lock in {locks}; do [ ! -e $lock ] || flock -s -w 10 $lock true; done");
    let mut agent = bpf_calls::spawn_agent(&node, &ON_FILE, BPF_PROG_LOAD, move || {
        was_free = was_free && host.try_sh(&take).is_ok();
        _ = sender.send(was_free);
        None
    });
    agent.wait_ready();
    assert_datapath(&node, Datapath::Tc);
    assert_eq!(loads.try_iter().last(), Some(true), "a lock was held");
    assert!(node.exists(plugin_lock("busy")));
}
