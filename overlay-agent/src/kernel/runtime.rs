//! Crosses between blocking code and futures.

use anyhow::{Context, Result};

/// Runs a future on the calling thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(runtime
        .context("cannot start the async runtime")?
        .block_on(future))
}
