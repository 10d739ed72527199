//! A value whose source may be slow or hang. It is read only on demand, so an idle node does nothing.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

#[derive(Debug)]
pub struct Cached<T> {
    read: fn() -> Result<T>,
    /// From the start of one refresh to the start of the next.
    min_interval: Duration,
    /// How long after the start of a refresh callers stop waiting for it.
    max_wait: Duration,
    value: T,
    started: Option<Instant>,
    /// At most one refresh runs, on a thread of its own.
    running: Option<Receiver<Result<T>>>,
}

impl<T: Default + Send + 'static> Cached<T> {
    pub fn new(read: fn() -> Result<T>, min_interval: Duration, max_wait: Duration) -> Self {
        Self {
            read,
            min_interval,
            max_wait,
            value: T::default(),
            started: None,
            running: None,
        }
    }

    /// The last good value, after a refresh if one is due and ends in time.
    pub fn get(&mut self) -> &T {
        self.await_refresh();
        let is_due = (self.started).is_none_or(|time| time.elapsed() >= self.min_interval);
        if is_due && self.running.is_none() {
            let (read, (sender, receiver)) = (self.read, mpsc::channel());
            // If the thread cannot start, the dropped sender says so.
            let _ = thread::Builder::new().spawn(move || sender.send(read()).ok());
            (self.started, self.running) = (Some(Instant::now()), Some(receiver));
            self.await_refresh();
        }
        &self.value
    }

    fn await_refresh(&mut self) {
        let (Some(running), Some(started)) = (&self.running, self.started) else {
            return;
        };
        match running.recv_timeout(self.max_wait.saturating_sub(started.elapsed())) {
            Err(RecvTimeoutError::Timeout) => return,
            Ok(Ok(value)) => self.value = value,
            Ok(Err(error)) => tracing::debug!("cannot refresh a metric: {error:#}"),
            Err(RecvTimeoutError::Disconnected) => tracing::warn!("a metric's refresh crashed"),
        }
        self.running = None;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use anyhow::ensure;

    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    #[test]
    fn a_refresh_is_reused_for_the_interval_and_a_failed_one_keeps_the_value() {
        static READS: AtomicU32 = AtomicU32::new(0);
        let read = || {
            let number = READS.fetch_add(1, Relaxed) + 1;
            ensure!(number != 2, "the second fails");
            Ok(number)
        };
        let mut cached = Cached::new(read, LONG, LONG);
        assert_eq!(READS.load(Relaxed), 0);
        assert_eq!([*cached.get(), *cached.get(), *cached.get()], [1, 1, 1]);
        cached.min_interval = Duration::ZERO;
        assert_eq!([*cached.get(), *cached.get()], [1, 3]);
    }
}
