//! Starts the agent's parts, and keeps them running until a signal.

use std::fs::{self, File, TryLockError};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

use crate::apply::{flow_sweep, node_status};
use crate::files::Stored;
use crate::model::config::Config;
use crate::model::node::Cluster;
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::reconcile::Reconciler;
use crate::source::{api, nodes_file};

pub enum NodeSource {
    Api { kubeconfig: Option<PathBuf> },
    File(PathBuf),
}

pub async fn run(config: Config, source: NodeSource, http_address: SocketAddr) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let _alone = lock(&config.paths.state)?;
    let listener = TcpListener::bind(http_address).await.with_context(|| {
        format!("cannot listen on {http_address}; choose another with --http-address")
    })?;
    let starting = Status::starting(&config.node_name, &config.paths.pins);
    // The last agent's file may say "ready". The reconciler reports it if this one cannot write.
    let _ = starting.save(&config.paths.state.status());
    let (status_sender, status) = watch::channel(starting);
    let (cluster_sender, cluster) = watch::channel(Cluster::default());
    tracing::info!(
        "overlay {} starts on node {}",
        env!("CARGO_PKG_VERSION"),
        config.node_name
    );

    match source {
        NodeSource::File(path) => {
            thread::spawn(move || nodes_file::follow(&path, &cluster_sender));
        }
        NodeSource::Api { kubeconfig } => {
            let client = api::connect(kubeconfig.as_deref()).await?;
            tokio::spawn(node_status::publish(
                client.clone(),
                status.clone(),
                cluster.clone(),
            ));
            tokio::spawn(api::follow(client, cluster_sender));
        }
    }
    tokio::spawn(crate::http::serve(listener, status));
    let pins = config.paths.pins.clone();
    thread::spawn(move || flow_sweep::run(&pins));

    // Applying blocks on locks, the verifier and nft. On its own thread it delays no probe.
    let (stopped_sender, stopped) = oneshot::channel();
    thread::spawn(move || {
        let reconcile = async { Reconciler::new(config)?.run(cluster, status_sender).await };
        stopped_sender.send(block_on(reconcile).flatten())
    });
    tokio::select! {
        result = stopped => return result.context("the reconciler crashed")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; pod traffic goes on without the agent");
    Ok(())
}

/// Runs a future on the calling thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(runtime
        .context("cannot start the async runtime")?
        .block_on(future))
}

fn lock(state: &StateDir) -> Result<File> {
    let path = state.agent_lock();
    let shown = path.display();
    let file = fs::create_dir_all(&state.0)
        .and_then(|()| File::create(&path))
        .with_context(|| format!("cannot create {shown}; run as root, or change --state-dir"))?;
    // `is_running` holds the lock for a moment, and a killed agent takes one to let go.
    for _ in 0..100 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(error)) => bail!("cannot lock {shown}: {error}"),
        }
    }
    bail!("another overlay-agent holds {shown}; stop it first")
}

pub fn is_running(state: &StateDir) -> bool {
    let file = File::open(state.agent_lock());
    file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
