//! Polling with a deadline.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

/// Most attempts start a program, so a long wait makes fewer and leaves the CPU to other tests.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Polls until `condition` holds. Panics, naming `what`, once `timeout` has passed.
#[track_caller]
pub fn wait_until(what: &str, timeout: Duration, mut condition: impl FnMut() -> bool) {
    wait_for(what, timeout, || {
        condition().then_some(()).ok_or("still not so")
    });
}

/// Polls until `attempt` succeeds. Panics with its last error once `timeout` has passed.
#[track_caller]
pub fn wait_for<T, E: Display>(
    what: &str,
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if began.elapsed() >= timeout => {
                panic!("waited {timeout:?} for {what}: {error:#}")
            }
            Err(_) => thread::sleep((began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        }
    }
}
