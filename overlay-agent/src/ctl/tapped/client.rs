//! Notices when whoever started a trace or capture has had enough, or has gone.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::PollFlags;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use super::output::{Output, events, say};

/// How long the last records wait for a reader that was told to stop.
const GRACE: Duration = Duration::from_secs(2);
const STALL: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_secs(3600);

/// What ends a trace or capture, beside its limits, a signal and the end of its reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    Stopped,
    StdinCloses,
}

pub struct Client {
    signals: [Signal; 2],
    until: Until,
    /// When `kubectl exec` ends, containerd's shim holds the output's pipe open and sends no signal.
    /// The only sign is that the pipe fills.
    may_vanish: bool,
    has_deadline: bool,
    has_left: bool,
}

impl Client {
    pub fn new(until: Until, has_deadline: bool) -> Result<Self> {
        Ok(Self {
            signals: [
                signal(SignalKind::interrupt())?,
                signal(SignalKind::terminate())?,
            ],
            may_vanish: crate::ctl::is_in_pod() && until == Until::Stopped,
            has_left: false,
            until,
            has_deadline,
        })
    }

    pub async fn watch(&mut self, pause: Duration, output: &Output) {
        let [interrupt, terminate] = &mut self.signals;
        self.has_left |= tokio::select! {
            _ = interrupt.recv() => true,
            _ = terminate.recv() => true,
            () = sleep(pause) => false,
        };
        self.has_left |= output.is_closed() || self.until == Until::StdinCloses && is_stdin_over();
        if self.may_vanish
            && !self.has_left
            && let Some(why) = absence(output.blocked_for(), output.unread_for(), self.has_deadline)
        {
            say(why);
            self.has_left = true;
        }
    }

    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Whether the rest of the output is still worth writing.
    pub fn waits_for(&self, output: &Output) -> bool {
        output.unwritten() > 0 && !(self.has_left && output.blocked_for() >= GRACE)
    }
}

/// The tap is not kept on for such an output.
pub fn is_stalled(output: &Output) -> bool {
    output.blocked_for() >= STALL
}

/// Why a client that cannot be seen is taken to have gone.
fn absence(blocked: Duration, unread: Duration, has_deadline: bool) -> Option<&'static str> {
    if blocked >= STALL {
        Some("Stopping, as nothing has read the output for a minute.")
    } else if unread >= SILENCE && !has_deadline {
        Some("Stopping, as kubectl has been sent nothing for an hour; --seconds runs for longer.")
    } else {
        None
    }
}

/// Throws away any input.
fn is_stdin_over() -> bool {
    let stdin = io::stdin();
    !events(stdin.as_fd(), PollFlags::POLLIN, 0).is_empty()
        && !matches!(
            nix::unistd::read(&stdin, &mut [0; 4096]),
            Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR)
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unseen_client_is_given_up_on_when_the_output_is_blocked_or_long_unused() {
        for (blocked, unread, has_deadline, is_absent) in [
            (59, 3599, false, false),
            (60, 60, false, true),
            (60, 60, true, true),
            (0, 3600, false, true),
            (0, 3600, true, false),
        ] {
            let [blocked, unread] = [blocked, unread].map(Duration::from_secs);
            let why = absence(blocked, unread, has_deadline);
            assert_eq!(why.is_some(), is_absent, "{blocked:?} {unread:?}");
        }
    }
}
