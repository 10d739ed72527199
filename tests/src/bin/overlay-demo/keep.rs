//! `--keep`: a background process holds the namespaces, so that killing it is all the clean-up.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{self, ExitCode};
use std::{env, thread};

use anyhow::Result;
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};
use overlay_tests::{Daemon, Namespace, Network};

use crate::cluster::Cluster;
use crate::tour;

/// Runs `start` in a process that stays, and returns once that has said how to get in.
/// It must be called before any thread is started.
pub fn in_background(start: impl FnOnce() -> Cluster) -> Result<ExitCode> {
    let (mut wait_for_ready, mut say_ready) = io::pipe()?;
    // SAFETY: the process has one thread, so the child inherits no lock that another holds.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        drop(say_ready);
        return Ok(match wait_for_ready.read(&mut [0])? {
            0 => ExitCode::FAILURE,
            _ => ExitCode::SUCCESS,
        });
    }
    drop(wait_for_ready);
    setsid()?;
    let cluster = start();
    let _doors = explain(&cluster.network);
    // Whoever reads our output would otherwise wait for this process to end.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    dup2_stderr(&null)?;
    // This fails if the user interrupted the parent, and the network is then not kept.
    say_ready.write_all(&[1])?;
    loop {
        thread::park();
    }
}

/// Prints the ways in and out, and returns the processes that `nsenter` is pointed at.
fn explain(network: &Network<3>) -> Vec<Daemon> {
    let sudo = if env::var_os("SUDO_USER").is_some() {
        "sudo "
    } else {
        ""
    };
    let open_door = |kind: &str, machine: &Namespace| {
        let mut sleep = machine.command("sleep");
        sleep.arg("infinity");
        let door = Daemon::spawn(machine.name(), sleep);
        let label = format!("{kind} {}", machine.name());
        println!("  {label:<12}{sudo}nsenter -t {} -n -m -u", door.pid());
        door
    };
    tour::heading("Left running");
    println!("Open a shell, or add a command to the line:");
    let mut doors = Vec::new();
    for member in &network.members {
        doors.push(open_door("node", &member.node));
        doors.push(open_door("pod", &member.pod));
    }
    println!("\nOn a node, try {}/overlayctl status", tour::binaries());
    println!(
        "\nStop it and remove everything with:\n  {sudo}kill {}",
        process::id()
    );
    doors
}
