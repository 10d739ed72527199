//! Crosses between blocking code and futures.

use std::panic::resume_unwind;

use anyhow::{Context, Result};
use tokio::task::JoinError;

/// Runs a future on the calling thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(runtime
        .context("cannot start the async runtime")?
        .block_on(future))
}

/// For blocking code that may itself be running inside a runtime.
pub fn block_on_own_thread<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(|| block_on(work())).join())
        .unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs work that waits on a process, a lock, the disk or the verifier, while other futures go on.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work)
        .await
        .map_err(JoinError::try_into_panic)
    {
        Ok(result) => result,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down, and drops this future next.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
