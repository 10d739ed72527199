//! The one loop: wait, read, compile, apply, publish.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::apply::fast_path::{FastPath, Wanted};
use crate::apply::firewall::Firewall;
use crate::apply::{cni_files, pods, sysctl, tunnel};
use crate::compile::compile;
use crate::compile::ruleset::Ruleset;
use crate::compile::tables::TunnelTables;
use crate::files::Stored;
use crate::ipam::store::{Busy, Store};
use crate::kernel::netlink::Netlink;
use crate::model::config::{Config, Datapath};
use crate::model::host::Host;
use crate::model::node::Cluster;
use crate::model::plan::{Local, Peer};
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::source;

/// Catches drift that no event announces.
const AUDIT_PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// Lets a burst of netlink events end.
const SETTLE: Duration = Duration::from_millis(20);
/// How long new pods may be held up while the agent waits for running plugins.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(5);

pub struct Reconciler {
    config: Config,
    netlink: Netlink,
    store: Store,
    firewall: Firewall,
    fast_path: FastPath,
    plugin_is_installed: bool,
    /// The datapath in use, and why if it is not the one asked for.
    datapath: Option<(Datapath, Option<Problem>)>,
}

impl Reconciler {
    pub fn new(config: Config) -> Result<Self> {
        Ok(Self {
            netlink: Netlink::open()?,
            store: Store::new(&config.paths.state),
            firewall: Firewall::default(),
            fast_path: FastPath::new(config.paths.pins.clone(), config.datapath),
            plugin_is_installed: false,
            datapath: None,
            config,
        })
    }

    pub async fn run(
        mut self,
        mut cluster: watch::Receiver<Cluster>,
        published: watch::Sender<Status>,
    ) -> Result<()> {
        let host_changed = source::changes::subscribe()?;
        loop {
            let (mut status, failed) = self.pass(&mut cluster).await;
            if let Err(error) = status.save(&self.config.paths.state.status()) {
                let message = format!("overlayctl will show old facts: {error:#}");
                let fix = "make the state directory writable";
                status
                    .problems
                    .push(Problem::warning("CannotSaveStatus", message, fix));
            }
            published.send_if_modified(|previous| {
                log_changes(previous, &status);
                std::mem::replace(previous, status) != *previous
            });
            let deadline = Instant::now() + if failed { RETRY } else { AUDIT_PERIOD };
            tokio::select! {
                changed = cluster.changed() => changed?,
                () = host_changed.notified() => sleep(SETTLE).await,
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// Returns the status, and whether a step failed and is worth trying again soon.
    async fn pass(&mut self, cluster: &mut watch::Receiver<Cluster>) -> (Status, bool) {
        let mut status = Status::starting(&self.config.node_name, &self.config.paths.pins);
        let outcome = async {
            let host = source::host(&self.netlink, &self.config.nic).await?;
            let plan = compile(&self.config, &cluster.borrow_and_update(), &host);
            (status.local, status.peers, status.problems) = (plan.local, plan.peers, plan.problems);
            match &status.local {
                Some(local) => self.apply(local, &status.peers, &host).await,
                None => Ok(0),
            }
        };
        let outcome = outcome.await;
        if let (Some(_), Some((datapath, problem))) = (&status.local, &self.datapath) {
            status.datapath = Some(*datapath);
            status.problems.extend(problem.clone());
        }
        let failed = outcome.is_err();
        match outcome {
            Ok(0) => {}
            Ok(changes) => tracing::info!(changes, peers = status.peers.len(), "applied the plan"),
            Err(error) => status.problems.push(failure(error)),
        }
        (status, failed)
    }

    /// The kernel path comes first, since the fast path hands packets to it. Returns the number of
    /// changes.
    async fn apply(&mut self, local: &Local, peers: &[Peer], host: &Host) -> Result<usize> {
        let (netlink, paths) = (&self.netlink, &self.config.paths);
        let mut changes = self.firewall.apply(Ruleset::of(local, peers))?;
        sysctl::apply()?;
        let (device, adjusted) = tunnel::ensure_device(netlink, local, host).await?;
        changes += adjusted + tunnel::reject_unused_addresses(netlink, local).await?;
        let routed = tunnel::apply_tables(netlink, device.index, &TunnelTables::of(peers)).await;
        changes += self.fast_path.apply_peers(local, peers)?;

        let lock = self.store.exclude(PLUGIN_PATIENCE)?;
        let pods = pods::settle(netlink, &self.store, &lock, &paths.pins).await?;
        let applied = self.fast_path.apply(&Wanted {
            local,
            peers,
            tunnel: &device,
            pods: &pods,
        })?;
        if !self.plugin_is_installed || !paths.plugin().exists() {
            cni_files::install_plugin(paths)?;
            self.plugin_is_installed = true;
        }
        changes += applied.changes + cni_files::write_configuration(paths, local)?;
        self.datapath = Some((applied.datapath, applied.problem));
        Ok(changes + routed?)
    }
}

fn failure(error: anyhow::Error) -> Problem {
    if error.is::<Busy>() {
        return Problem::warning("PluginHangs", error.to_string(), "see the runtime's log");
    }
    error.downcast().unwrap_or_else(|error| {
        let fix = "correct that; the agent needs to run as root, and tries again every second";
        Problem::error("ApplyFailed", format!("{error:#}"), fix)
    })
}

/// Each problem is logged once when it appears, and once when it goes.
fn log_changes(previous: &Status, current: &Status) {
    let [before, now] = [previous, current].map(|s| BTreeSet::from_iter(&s.problems));
    for problem in now.difference(&before) {
        match problem.severity {
            Severity::Error => tracing::error!(code = %problem.code, "{problem}"),
            Severity::Warning => tracing::warn!(code = %problem.code, "{problem}"),
        }
    }
    for problem in before.difference(&now) {
        tracing::info!(code = %problem.code, peer = problem.peer, "a problem is gone");
    }
    if let (true, Some(local), Some(datapath)) =
        (current.is_ready(), &current.local, current.datapath)
        && (!previous.is_ready() || previous.local != current.local)
    {
        let (nic, subnets) = (&local.nic, listed(&local.subnets));
        tracing::info!(
            "ready: pods get {subnets} with MTU {}; the {datapath} datapath uses {} on {}, which {}",
            local.mtu,
            nic.address,
            nic.name,
            nic.reason,
        );
    }
}
