//! The state directory is wiped, or its disk fills, under a running agent.

use anyhow::ensure;
use nix::sys::signal::Signal;
use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::live::side_by_side;
use overlay_tests::{Agent, Datapath, Node, NodeSpec};

use crate::one_node::{
    ON_FILE, STATE_DIR, boot, codes, findings, has_route, list_peers, poll, poll_until,
};

#[derive(Clone, Copy, Debug)]
enum Wipe {
    Directory,
    Contents,
}

impl Wipe {
    const BOTH: [Self; 2] = [Self::Directory, Self::Contents];

    /// Leaves the agent paused, so that it cannot write while the files go.
    fn under_paused(self, agent: &mut Agent, node: &Node) {
        agent.process.signal(Signal::SIGSTOP);
        let depth = match self {
            Self::Directory => 0,
            Self::Contents => 1,
        };
        node.sh(&format!("find {STATE_DIR} -mindepth {depth} -delete"));
    }
}

#[test]
fn s6_a_wiped_state_directory_lets_no_second_agent_start() {
    side_by_side(Wipe::BOTH, |wipe| {
        let (_fabric, node) = boot();
        let mut agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
        wipe.under_paused(&mut agent, &node);
        let flags = [&ON_FILE[..], &["--http-address=127.0.0.1:9474"]].concat();
        let mut second = Agent::spawn(&node, &flags);
        poll_until("the second agent to end or be ready", || {
            second.process.exit_status().is_some() || second.log().contains("ready: ")
        });
        let exit = second.process.exit_status().expect("only one agent runs");
        assert!(!exit.success());
        assert_mentions(&second.log(), &["another overlay-agent"]);
    });
}

#[test]
fn s6_a_wiped_state_directory_is_written_again_and_named() {
    side_by_side(Wipe::BOTH, |wipe| {
        let (_fabric, node) = boot();
        let mut agent = Agent::start(&node, &ON_FILE);
        let pod = node.add_pod("survivor");
        // A repair shows that the agent has seen the pod.
        node.sh(&format!("ip route del {}", pod.address));
        let show = format!("ip route show {}", pod.address);
        poll_until("the pod's route", || !node.sh(&show).is_empty());
        let lease = format!("leases/{}", pod.address);
        let read = || {
            ["pod-setup.json", "footprint.json", &lease]
                .map(|name| node.read(format!("{STATE_DIR}/{name}")).ok())
        };
        let before = read();
        assert!(before.iter().all(Option::is_some), "{before:?}");
        assert_mentions(before[2].as_ref().unwrap(), &["survivor"]);

        wipe.under_paused(&mut agent, &node);
        agent.process.signal(Signal::SIGCONT);
        poll("the files, as they were", || {
            let now = read();
            ensure!(now == before, "{now:#?}, not {before:#?}");
            node.try_overlayctl(&["status"])
        });
        poll("the doctor's warning", || {
            let found = findings(&node);
            let is_warning = found.iter().all(|finding| finding["severity"] == "warning");
            let is_named = codes(&found).contains(&"StateDirWiped");
            ensure!(is_named && is_warning, "{found:#?}");
            Ok(())
        });
        assert!(agent.is_ready());
        assert_ne!(node.add_pod("newcomer").address, pod.address);
    });
}

#[test]
fn s6_a_full_disk_is_named_and_an_outdated_status_blames_nothing_else() {
    let (_fabric, node) = boot();
    let _agent = Agent::start(&node, &ON_FILE);
    // The node's `/var/lib` is a tmpfs of its own.
    node.sh("mount -o remount,size=1m /var/lib; ! head -c 2000000 /dev/zero >/var/lib/filler");
    list_peers(&node, &[NodeSpec::cedar()]);
    poll_until("cedar's route", || has_route(&node, &NodeSpec::cedar()));
    let found = findings(&node);
    assert_eq!(codes(&found), ["StateDiskFull"], "{found:#?}");
    assert_mentions(&found[0].to_string(), &[STATE_DIR]);

    node.sh("rm /var/lib/filler");
    poll_until("a current status", || node.peers().len() == 1);
    list_peers(&node, &[]);
    poll_until("a clean report", || findings(&node).is_empty());
}
