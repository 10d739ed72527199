//! Carries the programs' debug records to `tracing`.

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::RingBuf;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn forward(object: &mut Ebpf) -> Result<()> {
    let map = object.take_map("debug_log");
    let ring = RingBuf::try_from(map.context("cannot open the programs' log")?)?;
    // SAFETY: the ring owns its descriptor, and never closes or changes it.
    let registered = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
    let mut ring = registered.map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = ring.readable_mut().await {
            while let Some(record) = ready.get_inner_mut().next() {
                if let ([outcome, length], []) = record.as_chunks() {
                    let [outcome, length] = [*outcome, *length].map(u32::from_ne_bytes);
                    tracing::debug!(target: "overlay_ebpf::report", "outcome {outcome} for {length} bytes");
                }
            }
            ready.clear_ready();
        }
    });
    Ok(())
}
