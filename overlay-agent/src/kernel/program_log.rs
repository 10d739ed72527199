//! Carries the programs' aya-log records to `tracing`.

use anyhow::{Context, Result};
use aya::Ebpf;
use aya_log::EbpfLogger;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn forward(object: &mut Ebpf) -> Result<()> {
    let logger = EbpfLogger::init(object).context("cannot open the programs' log")?;
    // SAFETY: the logger owns its ring buffer's descriptor, and never closes or changes it.
    let registered = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) };
    let mut logger = registered.map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}
