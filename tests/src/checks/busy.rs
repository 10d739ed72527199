//! Connections that stay in use while a test disturbs something.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::services::assert_work;
use crate::{Connection, Guest};

const ECHO_INTERVAL: Duration = Duration::from_millis(10);

/// Every connection must answer throughout `work`, and once more after it.
pub fn while_echoing(connections: &[Connection], work: impl FnOnce()) {
    // An emulated processor would have time for little else.
    let interval = ECHO_INTERVAL * if Guest::is_this_machine() { 10 } else { 1 };
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                assert_work(connections);
            }
        });
        work();
    });
    assert_work(connections);
}
