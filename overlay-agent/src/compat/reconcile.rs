//! `overlay_agent::reconcile::run`.

use std::thread;

use anyhow::{Context, Result};
use tokio::sync::{oneshot, watch};

use super::apply::fast_path::FastPath;
use crate::kernel::runtime::block_on;
use crate::metrics::PassMetrics;
use crate::model::config::Config;
use crate::model::heartbeat::Heartbeat;
use crate::model::options::Options;
use crate::model::policy::mode::PolicyMode;
use crate::model::status::Status;
use crate::reconcile::{Inputs, follow};

/// Runs the agent's loop on a thread of its own, until it fails or this future is dropped.
pub async fn run(
    config: Config,
    fast_path: FastPath,
    inputs: Inputs,
    published: watch::Sender<Status>,
    metrics: PassMetrics,
) -> Result<()> {
    let (pinned, (mut ended, end)) = (fast_path.into_pinned(), oneshot::channel());
    let options = Options {
        network_policy: PolicyMode::Off,
        ..Options::default()
    };
    thread::spawn(move || {
        let outcome = block_on(async {
            tokio::select! {
                outcome = follow(config, options, pinned, inputs, published, metrics, Heartbeat::new()) => outcome,
                () = ended.closed() => Ok(()),
            }
        });
        ended.send(outcome.flatten())
    });
    end.await.context("the reconciler crashed")?
}
