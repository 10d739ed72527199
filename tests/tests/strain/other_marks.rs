//! Programs that a new agent cannot replace go on with their own packet marks.

use aya_obj::generated::bpf_cmd::BPF_PROG_LOAD;
use overlay_tests::Agent;
use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::port_clashes::assert_second_flow_moves;

use crate::bpf_calls::spawn_agent;
use crate::one_node::{ON_FILE, boot};

#[test]
fn m7a_the_rules_answer_to_the_marks_of_programs_that_could_not_be_replaced() {
    let (_fabric, node) = boot();
    let mut earlier = Agent::start(&node, &[&ON_FILE[..], &["--mark-mask=0x300"]].concat());
    let [client, backend] = ["client", "backend"].map(|name| node.add_pod(name));
    earlier.kill();
    // The second agent must not take the first's marks for those of the programs.
    for port in [40_000, 40_001] {
        let mut agent = spawn_agent(&node, &ON_FILE, BPF_PROG_LOAD, || Some(libc::EACCES));
        agent.process.wait_for_log("still forward", PATIENCE);
        let carried = node.status().packets("local");
        assert_second_flow_moves(&node, &client, &backend, port);
        assert!(node.status().packets("local") > carried);
        agent.kill();
    }
}
