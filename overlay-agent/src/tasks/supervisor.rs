//! Runs tasks and threads that must never end, and reports the first that does.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use anyhow::{Context, Error, Result, anyhow};
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

/// Dropping it cancels the tasks. Threads run on until the process exits.
#[derive(Default)]
pub struct Supervisor(JoinSet<Error>);

impl Supervisor {
    pub fn spawn(&mut self, name: &str, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_fallible(name, task.map(Ok));
    }

    pub fn spawn_fallible(
        &mut self,
        name: &str,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let name = name.to_owned();
        let task = AssertUnwindSafe(task).catch_unwind();
        self.0.spawn(task.map(move |end| describe(&name, end)));
    }

    /// For work that blocks.
    pub fn spawn_thread(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (sender, ended) = oneshot::channel();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || sender.send(catch_unwind(AssertUnwindSafe(work))))
            .with_context(|| format!("cannot start a thread for task {name:?}"))?;
        let ended = ended.map(|end| end.unwrap_or(Ok(Ok(()))));
        self.0.spawn(ended.map(|end| describe(name, end)));
        Ok(())
    }

    /// Waits until any of them panics or returns. Cancel safe.
    pub async fn first_failure(&mut self) -> Error {
        match self.0.join_next().await {
            Some(failure) => failure.unwrap_or_else(Error::from),
            None => std::future::pending().await,
        }
    }
}

fn describe(name: &str, end: thread::Result<Result<()>>) -> Error {
    const FIX: &str = "this is a bug: restart the agent, and report it with this log";
    match end {
        Ok(Err(error)) => error.context(format!("task {name:?} failed")),
        Ok(Ok(())) => anyhow!("task {name:?} ended unexpectedly; {FIX}"),
        Err(panic) => anyhow!("task {name:?} panicked: {}; {FIX}", panic_message(&*panic)),
    }
}

fn panic_message(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let literal = panic.downcast_ref::<&str>().copied();
    formatted.or(literal).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use anyhow::bail;

    use super::*;

    type Work = fn() -> Result<()>;

    #[tokio::test]
    async fn every_end_of_a_task_or_thread_is_reported_with_its_name() {
        let ends: [(Work, &str); 4] = [
            (|| Ok(()), "ended unexpectedly"),
            (|| bail!("no socket"), "failed: no socket"),
            (|| panic!("literal"), "panicked: literal"),
            (|| panic!("{}", String::from("made")), "panicked: made"),
        ];
        for (work, expected) in ends {
            let mut supervisor = Supervisor::default();
            supervisor.spawn("healthy", pending());
            supervisor.spawn_fallible("probes", async move { work() });
            let text = format!("{:#}", supervisor.first_failure().await);
            assert!(text.contains(&format!("\"probes\" {expected}")), "{text}");

            supervisor.spawn_thread("sweep", work).unwrap();
            let text = format!("{:#}", supervisor.first_failure().await);
            assert!(text.contains(&format!("\"sweep\" {expected}")), "{text}");
            assert!(supervisor.first_failure().now_or_never().is_none());
        }
    }

    #[tokio::test]
    async fn dropping_the_supervisor_cancels_its_tasks() {
        let (held, released) = oneshot::channel::<()>();
        let mut supervisor = Supervisor::default();
        supervisor.spawn("watch", async move {
            let _held = held;
            pending().await
        });
        drop(supervisor);
        assert!(released.await.is_err());
    }
}
