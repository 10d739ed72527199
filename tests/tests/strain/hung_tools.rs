//! A tool that hangs or fails holds up only its own rules, and a stuck loop fails `/healthz`.

use std::fs;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use overlay_tests::checks::live::side_by_side;
use overlay_tests::{Agent, Datapath, Node, NodeSpec};

use crate::faults::{Wrapper, occupy_table, still_hangs};
use crate::one_node::{
    ON_FILE, boot, findings, has_map_entry, has_route, list_peers, naming, poll, poll_until,
    wait_for_problem_naming,
};

#[track_caller]
fn assert_learns_of_cedar(node: &Node) {
    let cedar = NodeSpec::cedar();
    list_peers(node, std::slice::from_ref(&cedar));
    poll_until("cedar's route and map entry", || {
        has_route(node, &cedar) && has_map_entry(node, &cedar)
    });
}

#[track_caller]
fn assert_rules_catch_up(node: &Node, agent: &mut Agent) {
    poll("cedar in overlay's table", || {
        let table = node.try_sh("nft list table inet overlay")?;
        let address = NodeSpec::cedar().address.to_string();
        ensure!(table.contains(&address), "{table}");
        Ok(())
    });
    agent.wait_ready();
}

fn code_of(agent: &Agent, path: &str) -> u16 {
    let answer = agent.get(path);
    answer.unwrap_or_else(|error| panic!("{path}: {error}")).0
}

#[test]
fn s3_a_tool_that_hangs_is_killed_and_keeps_no_node_waiting() {
    side_by_side(["iptables-nft", "iptables-legacy"], |tool| {
        let (_fabric, node) = boot();
        let (mut agent, wrapper) = Wrapper::start_agent(&node, &ON_FILE, tool);
        let hanging = wrapper.hang();
        node.sh(&format!(
            "nft delete table inet overlay; {tool} -P FORWARD DROP"
        ));
        let run = wrapper.wait_for_hung_run();
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_learns_of_cedar(&node);
                assert!(still_hangs(run), "cedar had to wait for {tool}");
                for path in ["/healthz", "/metrics"] {
                    assert_eq!(code_of(&agent, path), 200, "{path}");
                }
            });
            poll_until(&format!("{tool} to be killed"), || !still_hangs(run));
        });
        wait_for_problem_naming(&node, &[tool]);
        assert_eq!(code_of(&agent, "/healthz"), 200);

        drop(hanging);
        assert_rules_catch_up(&node, &mut agent);
        poll_until("overlay's FORWARD rules", || {
            node.sh(&format!("{tool} -S FORWARD")).contains("overlay")
        });
    });
}

#[test]
fn a_table_that_cannot_be_written_is_named_and_keeps_no_node_waiting() {
    const COMPLAINT: &str = "nftables refused";
    let (_fabric, node) = boot();
    let mut agent = Agent::start(&node, &ON_FILE);
    let owner = occupy_table(&node);
    poll_until("the agent to be unready", || !agent.is_ready());
    assert_learns_of_cedar(&node);
    assert!(agent.log().contains(COMPLAINT));
    let problem = wait_for_problem_naming(&node, &[COMPLAINT]);
    let finding = naming(&findings(&node), &[COMPLAINT]).unwrap();
    for shown in [problem, finding] {
        assert_eq!(shown["severity"], "error");
        naming(&[shown], &["no other program owns"]).unwrap();
    }
    drop(owner);
    assert_rules_catch_up(&node, &mut agent);
}

/// One thread of an agent, which stands still until this is dropped.
struct StoppedThread(libc::pid_t);

impl StoppedThread {
    fn named(agent: &Agent, name: &str) -> Self {
        // At work it might hold a lock that the other threads need, such as the allocator's.
        let asleep = format!("({name}) S ");
        let id = poll(&format!("the thread {name} to sleep"), || {
            for task in fs::read_dir(format!("/proc/{}/task", agent.process.pid()))? {
                let stat = fs::read_to_string(task?.path().join("stat"))?;
                if let Some((id, _)) = stat.split_once(&asleep) {
                    return Ok(id.trim().parse::<libc::pid_t>()?);
                }
            }
            anyhow::bail!("it does not")
        });
        // SAFETY: none of these calls is given memory to read or write.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, id, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, id, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(id, null_mut(), libc::__WALL), id);
        }
        Self(id)
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        // SAFETY: the call is given no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn s3_a_stuck_loop_fails_healthz_until_it_runs_again() {
    let (_fabric, node) = boot();
    let agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
    let began = Instant::now();
    let stopped = StoppedThread::named(&agent, "reconciler");
    poll_until("/healthz to fail", || code_of(&agent, "/healthz") >= 500);
    let is_patient = began.elapsed() > Duration::from_secs(10);
    assert!(is_patient, "a short stall would get the agent restarted");
    drop(stopped);
    poll_until("/healthz to pass", || code_of(&agent, "/healthz") == 200);
}
