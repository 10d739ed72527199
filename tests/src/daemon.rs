//! Long-running processes that cannot outlive the lab.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::checks::PATIENCE;
use crate::namespace::cannot_start;
use crate::wait_for;

const LINES_SHOWN_ON_PANIC: usize = 60;

/// A process that is killed when this is dropped. A panic prints the end of its log.
pub struct Daemon {
    label: String,
    child: Child,
    log: File,
    /// The kernel's parent-death signal follows the thread that forked, not its process. So a
    /// thread of its own spawns the child, and lives until this is dropped.
    _parent_thread: mpsc::Sender<()>,
}

impl Daemon {
    /// Starts a command made by [`crate::Namespace::command`].
    pub fn spawn(label: &str, mut command: Command) -> Self {
        let log = tempfile::tempfile().expect("a temporary file for the log");
        let sink = || log.try_clone().expect("a second handle on the log");
        command.stdin(Stdio::null()).stdout(sink()).stderr(sink());
        let failure = cannot_start(&command);
        let (send_child, child) = mpsc::channel();
        let (parent_thread, dropped) = mpsc::channel();
        thread::spawn(move || {
            let _ = send_child.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        });
        let child = child.recv().expect("the parent thread answers");
        Self {
            label: label.to_owned(),
            child: child.unwrap_or_else(|error| panic!("{failure}: {error}")),
            log,
            _parent_thread: parent_thread,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written to standard output and error.
    pub fn log(&self) -> String {
        // Opened anew, so that reading does not move the offset that the process writes at.
        let bytes = fs::read(format!("/proc/self/fd/{}", self.log.as_raw_fd()));
        String::from_utf8_lossy(&bytes.expect("the log is readable")).into_owned()
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the process is our child")
    }

    /// As [`wait_for`], but fails at once if the process exits.
    #[track_caller]
    pub fn wait_for<T>(
        &mut self,
        what: &str,
        timeout: Duration,
        mut attempt: impl FnMut(&Self) -> anyhow::Result<T>,
    ) -> T {
        wait_for(&format!("{what} of {}", self.label), timeout, || {
            if let Some(status) = self.exit_status() {
                panic!("{} ended before {what}: {status}", self.label);
            }
            attempt(self)
        })
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str, timeout: Duration) {
        wait_for(
            &format!("{text:?} in the log of {}", self.label),
            timeout,
            || {
                // It may be the last that the process says.
                let (status, is_written) = (self.exit_status(), self.log().contains(text));
                assert!(
                    is_written || status.is_none(),
                    "{} ended before {text:?}: {status:?}",
                    self.label
                );
                is_written.then_some(()).ok_or("not written")
            },
        );
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be another process's.
        if self.exit_status().is_none() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("our child takes signals");
        }
    }

    /// Waits for a state as `ps` shows it: S for blocked with nothing to do, T for stopped.
    #[track_caller]
    pub fn wait_for_state(&mut self, state: char) {
        self.wait_for(&format!("the state {state}"), PATIENCE, |daemon| {
            let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid()))?;
            anyhow::ensure!(status.contains(&format!("State:\t{state}")), "{status}");
            Ok(())
        });
    }

    /// Sends SIGTERM and waits for the exit.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        let what = format!("{} to exit", self.label);
        wait_for(&what, PATIENCE, || {
            self.exit_status().ok_or("still running")
        })
    }

    /// Sends SIGKILL and waits for the exit.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_PANIC)..];
            eprintln!("---- log of {} ----\n{}", self.label, tail.join("\n"));
        }
    }
}
