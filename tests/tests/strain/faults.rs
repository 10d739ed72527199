//! Faults of a host that several tests need. Those that hold something end when they are dropped.

use std::fs::File;
use std::{env, fs};

use anyhow::Context;
use overlay_tests::{Agent, Daemon, Node, tools};

use crate::one_node::{STATE_DIR, poll};

const WRAPPERS: &str = "/run/wrappers";

/// Hides the pins, as a container or an installer that mounts its own bpffs does.
pub const MOUNT_SECOND_BPFFS: &str = "mount -t bpf second /sys/fs/bpf";

fn hold(node: &Node, path: &str) -> File {
    let file = node.run(|| File::open(path)).expect(path);
    file.lock().expect(path);
    file
}

/// Holds `turn` or `busy`, as a plugin that hangs would.
pub fn hold_plugin_lock(node: &Node, name: &str) -> File {
    hold(node, &plugin_lock(name))
}

pub fn plugin_lock(name: &str) -> String {
    format!("{STATE_DIR}/leases/{name}.lock")
}

/// Takes the name of overlay's table for one that the kernel lets nobody else change. The table goes
/// when the result is dropped.
pub fn occupy_table(node: &Node) -> Daemon {
    let script = "delete table inet overlay; add table inet overlay { flags owner; }";
    let mut command = node.command("sh");
    // Opened for writing too, the pipe never ends.
    let hold =
        format!("mkfifo /run/owner; exec 3<>/run/owner; echo '{script}' >&3; exec nft -i <&3");
    command.args(["-c", &hold]);
    Daemon::spawn("the table's owner", command)
}

/// A script in front of a real program, which can make it hang.
pub struct Wrapper {
    node: Node,
    path: String,
}

impl Wrapper {
    pub fn install(node: &Node, path: &str, program: &str) -> Self {
        let real = tools::find_program(program).expect(program);
        let script = format!(
            r#"#!/bin/sh
            echo $$ >>{path}.pids
            exec flock --shared --no-fork {path}.gate {} "$@""#,
            real.display()
        );
        node.write(path, &script);
        node.sh(&format!("chmod +x {path}; touch {path}.gate {path}.pids"));
        let (node, path) = (node.clone(), path.to_owned());
        Self { node, path }
    }

    /// Starts an agent that runs `program` through a wrapper. Nothing else on the node does.
    pub fn start_agent(node: &Node, flags: &[&str], program: &str) -> (Agent, Self) {
        let wrapper = Self::install(node, &format!("{WRAPPERS}/{program}"), program);
        let usual = tools::search_path();
        let directories = [WRAPPERS.into()]
            .into_iter()
            .chain(env::split_paths(&usual));
        let path = env::join_paths(directories).expect("a search path");
        let mut agent = Agent::spawn_with(node, flags, |command| _ = command.env("PATH", path));
        agent.wait_ready();
        (agent, wrapper)
    }

    /// Every run hangs until the result is dropped.
    pub fn hang(&self) -> File {
        hold(&self.node, &format!("{}.gate", self.path))
    }

    /// Returns the process id of the oldest run that hangs.
    #[track_caller]
    pub fn wait_for_hung_run(&self) -> u32 {
        poll(&format!("a run of {}", self.path), || {
            let pids = self.node.read(format!("{}.pids", self.path))?;
            let mut pids = pids.lines().filter_map(|line| line.parse().ok());
            pids.find(|&pid| still_hangs(pid)).context("none hangs")
        })
    }
}

/// Also true of a run that was killed and never reaped.
pub fn still_hangs(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "flock\n")
}
