//! Hosts that refuse the agent eBPF, or the memory for it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use aya_obj::generated::bpf_cmd::{BPF_MAP_CREATE, BPF_PROG_LOAD};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{
    Daemon, Datapath, Fabric, NODES_FILE, Node, NodeSpec, assert_mesh, product_binary,
};

use crate::checks::{
    assert_datapath, join, pair, problem, tunnelled, wait_for_fast_path, wait_for_ready_status,
};

/// Runs the agent that `command` starts on alder, beside an ordinary birch.
fn assert_serves_pods(
    command: impl FnOnce(&Node) -> Command,
    datapath: Datapath,
) -> Option<(String, String)> {
    let fabric = Fabric::new();
    let [alder, birch] = pair().map(|spec| fabric.add_node(&spec));
    let birch = join(birch, &pair(), &[]);
    alder.write_nodes_file(pair().iter().map(NodeSpec::to_json));
    let mut command = command(&alder);
    command.args(["--nodes-file", NODES_FILE]);
    let mut agent = Daemon::spawn("overlay-agent on alder", command);
    wait_for_ready_status(&alder, &mut agent);
    assert_datapath(&alder, datapath);
    let pod = alder.add_pod("pa");
    assert_mesh(&[&pod, &birch.pod]);
    // The wire format is the same, so the peer loses nothing.
    wait_for_fast_path(&birch, &pod);
    assert_eq!(
        tunnelled(&alder).map(|count| count > 0),
        [datapath == Tc; 2]
    );
    let alert = problem(&alder, "FastPathUnavailable");
    assert_eq!(agent.log().contains("FastPathUnavailable"), alert.is_some());
    alert
}

/// Makes one command of the `bpf` system call fail in the program that `command` runs.
fn refuse(command: &mut Command, bpf_command: u32, error: i32) {
    let step = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let mut filter = [
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        step(BPF_JMP | BPF_JEQ, libc::SYS_bpf as u32, 3),
        load(std::mem::offset_of!(libc::seccomp_data, args)),
        step(BPF_JMP | BPF_JEQ, bpf_command, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let install = move || {
        let program = sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        // SAFETY: the program points at that many steps, which outlive the call.
        match unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(install) };
}

#[test]
fn p6_a_kernel_that_refuses_maps_or_programs_gets_the_kernel_path_and_an_alert() {
    for (bpf_command, error, cause) in [
        (BPF_MAP_CREATE, libc::ENOSYS, "Function not implemented"),
        (BPF_PROG_LOAD, libc::EACCES, "Permission denied"),
    ] {
        let command = |node: &Node| {
            let mut command = node.command(product_binary("overlay-agent"));
            refuse(&mut command, bpf_command as u32, error);
            command
        };
        let (message, _) = assert_serves_pods(command, Kernel).expect("an alert");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn p6_a_memlock_limit_that_cannot_be_raised_costs_nothing() {
    let command = |node: &Node| {
        let mut command = node.command("prlimit");
        command.args(["--memlock=65536", "setpriv"]);
        command.args(["--bounding-set=-sys_resource,-ipc_lock", "--inh-caps=-all"]);
        command.arg(product_binary("overlay-agent"));
        command
    };
    assert_eq!(assert_serves_pods(command, Tc), None);
}
