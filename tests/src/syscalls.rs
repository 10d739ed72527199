//! Lets a test delay, count or refuse the system calls of a program that it starts.

use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{io, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JUMP, BPF_LD, BPF_RET, BPF_STMT, BPF_W, seccomp_data};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// In whatever `start` starts, each of these calls whose arguments at those places have those
/// values waits for `verdict`, which is given the calling thread's id. An errno fails the call, and
/// `None` lets the kernel serve it.
pub fn intercept<T: Send>(
    calls: &[libc::c_long],
    arguments: &[(usize, u32)],
    mut verdict: impl FnMut(u32) -> Option<i32> + Send + 'static,
    start: impl FnOnce() -> T + Send,
) -> T {
    // A filter binds only the thread that installs it, and what that thread starts.
    let filtered = || (install_filter(calls, arguments), start());
    let (listener, started) = thread::scope(|scope| scope.spawn(filtered).join()).unwrap();
    thread::spawn(move || {
        while has_call(&listener) {
            answer(&listener, &mut verdict);
        }
    });
    started
}

fn install_filter(calls: &[libc::c_long], arguments: &[(usize, u32)]) -> OwnedFd {
    const LOAD: u16 = (BPF_LD | BPF_W | BPF_ABS) as u16;
    const IF_EQUAL: u16 = (BPF_JMP | BPF_JEQ) as u16;
    // SAFETY: the filter outlives the call, and the descriptor that it returns is ours alone.
    unsafe {
        let allow = BPF_STMT(BPF_RET as u16, libc::SECCOMP_RET_ALLOW);
        let mut filter = vec![BPF_STMT(LOAD, offset_of!(seccomp_data, nr) as u32)];
        for (index, &call) in calls.iter().enumerate() {
            let past_allow = (calls.len() - index) as u8;
            filter.push(BPF_JUMP(IF_EQUAL, call as u32, past_allow, 0));
        }
        filter.push(allow);
        for &(place, argument) in arguments {
            let offset = offset_of!(seccomp_data, args) + place * size_of::<u64>();
            let load = BPF_STMT(LOAD, offset as u32);
            filter.extend([load, BPF_JUMP(IF_EQUAL, argument, 1, 0), allow]);
        }
        filter.push(BPF_STMT(BPF_RET as u16, libc::SECCOMP_RET_USER_NOTIF));
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        let listener = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &raw const program,
        );
        assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

/// Waits for a call. False once the program has gone.
fn has_call(listener: &OwnedFd) -> bool {
    let mut watched = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    while poll(&mut watched, PollTimeout::NONE).is_err() {}
    watched[0].revents() != Some(PollFlags::POLLHUP)
}

fn answer(listener: &OwnedFd, verdict: impl FnOnce(u32) -> Option<i32>) {
    let listener = listener.as_raw_fd();
    // SAFETY: both structures are plain numbers, of the types that these two requests take.
    unsafe {
        let mut call: libc::seccomp_notif = zeroed();
        // Either request fails if a signal has interrupted the caller, which then calls again.
        if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
            let mut reply: libc::seccomp_notif_resp = zeroed();
            reply.id = call.id;
            match verdict(call.pid) {
                Some(errno) => reply.error = -errno,
                None => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            }
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply);
        }
    }
}
