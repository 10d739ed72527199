//! Starts the agent's parts, and keeps them running until a signal. If any ends, so does the agent.

use std::env;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use crate::compat::agent::{NodeSource, block_on, is_running};
use crate::kernel::files;
use crate::kernel::loader::KernelTypes;
use crate::kernel::runtime::unblock;
use crate::metrics::Metrics;
use crate::model::cluster::Cluster;
use crate::model::config::{Config, Datapath};
use crate::model::health::Health;
use crate::model::heartbeat::Heartbeat;
use crate::model::installation::Installation;
pub use crate::model::marks::Marks;
pub use crate::model::options::Options;
pub use crate::model::policy::mode::PolicyMode;
pub use crate::model::services::ServiceMode;
use crate::model::services::{Reason, Sources};
use crate::model::status::Status;
pub use crate::model::wireguard::{Encryption, Secret};
use crate::probe;
use crate::reconcile::{self, Inputs};
use crate::resource::pinned::Pinned;
use crate::source::nodes_file;
use crate::state::Stored;
use crate::state::lock;
use crate::tasks::services::Services;
use crate::tasks::session::Session;
use crate::tasks::supervisor::Supervisor;
use crate::tasks::{http, policy, saved_cluster, sweep, tunnel_change};

pub async fn run(config: Config, source: NodeSource, http_address: SocketAddr) -> Result<()> {
    run_with(config, Options::default(), source, http_address).await
}

pub async fn run_with(
    config: Config,
    options: Options,
    source: NodeSource,
    http_address: SocketAddr,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let _alone = lock::acquire(&config.paths.state)?;
    let listener = TcpListener::bind(http_address).await.with_context(|| {
        format!("cannot listen on {http_address}; choose another with --http-address")
    })?;
    let arguments = Vec::from_iter(env::args_os().skip(1).map(|it| it.display().to_string()));
    Installation::detect(&config.node_name, |name| env::var(name).ok(), arguments).adopt();
    limit_retained_memory();
    let tunnel_change = tunnel_change::find(&config).await;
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
    // Before the Nodes are listed, so that the two do not take memory at the same time.
    let types = (config.datapath != Some(Datapath::Kernel)).then(KernelTypes::read);
    let mut pinned = Pinned::new(config.paths.pins.clone(), types).with_marks(options.marks);
    pinned.has_policy =
        options.network_policy != PolicyMode::Off && matches!(source, NodeSource::Api(_));
    let pinned = Arc::new(pinned);

    let (path_mtus_sender, path_mtus) = watch::channel(Default::default());
    // Held so that the end of one task does not end others, which might then be reported first.
    let _open_channels = (
        status_sender.clone(),
        cluster_sender.clone(),
        cluster.clone(),
        path_mtus_sender.clone(),
    );

    let disabled = match (options.services, &source) {
        (ServiceMode::Off, _) => Some(Reason::Off),
        (_, NodeSource::File(_)) => Some(Reason::NoApi),
        _ => (config.datapath == Some(Datapath::Kernel)).then_some(Reason::NoFastPath),
    };
    let sources = watch::Sender::new(Sources::default());

    let mut tasks = Supervisor::default();
    let services = Services::start(
        &mut tasks,
        &config.paths,
        &pinned,
        disabled.map_or_else(|| Ok(sources.subscribe()), Err),
        cluster_sender.clone(),
        status.clone(),
    )?;
    let policy = policy::start(
        &mut tasks,
        &config.paths,
        &pinned,
        options.network_policy,
        &source,
        &cluster_sender,
    )?;
    let (health_sender, health) = watch::channel(Health::default());
    match source {
        NodeSource::File(path) => {
            cluster_sender.send_replace(Cluster::offline());
            tasks.spawn_thread("nodes file", move || {
                nodes_file::follow(&path, &cluster_sender);
                Ok(())
            })?;
        }
        NodeSource::Api(access) => {
            let session = Session::new(access).await?;
            if let Some(change) = &tunnel_change {
                tunnel_change::announce(session.client(), &config.node_name, change).await;
            }
            let save = saved_cluster::run(config.paths.state.cluster(), cluster_sender.clone());
            tasks.spawn_fallible("saved cluster state", save);
            let sources = disabled.is_none().then(|| sources.clone());
            let session = session.run(
                config.clone(),
                cluster_sender,
                status.clone(),
                health.clone(),
                sources,
                policy,
            );
            tasks.spawn_fallible("API client", session);
        }
    }
    // A result from before this start would be out of date.
    let _ = files::remove(&config.paths.state.health());
    if config.peer_probes {
        let outputs = probe::Outputs {
            health: health_sender,
            path_mtus: path_mtus_sender,
            file: Some(config.paths.state.health()),
        };
        tasks.spawn("peer probes", probe::run(status.clone(), outputs));
    }
    let metrics = Metrics::new(status.clone(), health, config.paths.state.clone());
    let passes = metrics.passes.clone();
    let heartbeat = Heartbeat::new();
    let serve = http::serve(listener, status, metrics, Some(heartbeat.clone()));
    tasks.spawn("HTTP server", serve);
    let pins = config.paths.pins.clone();
    tasks.spawn_thread("flow sweep", move || {
        sweep::run(&pins);
        Ok(())
    })?;

    // On its own thread, a large compile delays no probe or health check.
    tasks.spawn_thread("reconciler", move || {
        let reconcile = reconcile::follow(
            config,
            options,
            pinned,
            Inputs { cluster, path_mtus },
            status_sender,
            passes,
            heartbeat,
        );
        block_on(reconcile).flatten()
    })?;
    let failure = tokio::select! {
        failure = tasks.first_failure() => Some(failure),
        _ = terminate.recv() => None,
        _ = interrupt.recv() => None,
    };
    unblock(move || services.leave()).await;
    failure.map_or(Ok(()), Err)?;
    tracing::info!("stopping; pod traffic goes on without the agent");
    Ok(())
}

/// By default glibc has an arena for each thread, and does not return large freed buffers.
fn limit_retained_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}
