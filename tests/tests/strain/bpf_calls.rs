//! Lets a test delay, count or refuse one command of an agent's `bpf` system call.

use aya_obj::generated::bpf_cmd;
use overlay_tests::{Agent, Node, intercept};

/// Each such call waits for `verdict`: an errno fails it, and `None` lets the kernel serve it.
pub fn spawn_agent(
    node: &Node,
    flags: &[&str],
    command: bpf_cmd,
    mut verdict: impl FnMut() -> Option<i32> + Send + 'static,
) -> Agent {
    let (verdict, start) = (move |_| verdict(), || Agent::spawn(node, flags));
    intercept(&[libc::SYS_bpf], &[(0, command as u32)], verdict, start)
}
