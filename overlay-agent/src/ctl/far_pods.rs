//! Asks the API server about the pods that this node has no lease for: other nodes', and those that
//! an earlier network started. The agent follows few of those, if any.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::names::Names;
use crate::kernel::runtime::block_on_own_thread;
use crate::model::paths::StateDir;
use crate::source::api::{self, Access};
use crate::source::policy::snapshot::Snapshot;

/// A trace must renew its tap within 3 s.
const PATIENCE: Duration = Duration::from_millis(1500);
/// For an answer that the command cannot do without.
const LONG_PATIENCE: Duration = Duration::from_secs(5);
const REFRESH: Duration = Duration::from_secs(5);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);

/// `NAMESPACE/NAME` by address.
pub type PodNames = BTreeMap<IpAddr, String>;

pub struct FarPods {
    access: Access,
    /// With when each was listed.
    by_node: BTreeMap<String, (Instant, PodNames)>,
    failed_at: Option<Instant>,
}

impl FarPods {
    pub fn new(state: &StateDir) -> Self {
        Self {
            access: super::agents_access(state),
            by_node: BTreeMap::new(),
            failed_at: None,
        }
    }

    /// As [`Names::describe`], which it falls back on.
    pub fn describe(&mut self, address: IpAddr, names: &Names) -> Option<String> {
        let node = names.owner(address).map(|(peer, _)| &peer.name);
        node.and_then(|node| self.on(node)?.get(&address).cloned())
            .or_else(|| names.describe(address))
    }

    /// `None` if the API server does not answer.
    pub fn on(&mut self, node: &str) -> Option<&PodNames> {
        let is_fresh = self
            .by_node
            .get(node)
            .is_some_and(|(at, _)| at.elapsed() < REFRESH);
        if !is_fresh
            && self
                .failed_at
                .is_none_or(|at| at.elapsed() > REST_AFTER_FAILURE)
        {
            match list(&self.access, node) {
                Ok(pods) => _ = self.by_node.insert(node.into(), (Instant::now(), pods)),
                Err(_) => self.failed_at = Some(Instant::now()),
            }
        }
        self.by_node.get(node).map(|(_, pods)| pods)
    }
}

/// As [`FarPods::on`], with one memory for the process. Empty with no answer.
pub fn on_own_node(state: &StateDir, node: &str) -> PodNames {
    static KNOWN: Mutex<Option<FarPods>> = Mutex::new(None);
    let mut known = KNOWN.lock();
    let pods = known.get_or_insert_with(|| FarPods::new(state)).on(node);
    pods.cloned().unwrap_or_default()
}

/// The addresses of a pod on any node, IPv4 first.
pub fn addresses_of(state: &StateDir, namespace: &str, name: &str) -> Result<Vec<IpAddr>> {
    let key = format!("{namespace}/{name}");
    let unknown = format!("there is no pod {key:?}; `kubectl get pods -A` lists them");
    // They go into a field selector.
    let is_name = |word: &str| {
        !word.is_empty() && (word.chars()).all(|it| it.is_ascii_alphanumeric() || "-.".contains(it))
    };
    ensure!(is_name(namespace) && is_name(name), unknown);
    let fields = format!("metadata.namespace={namespace},metadata.name={name}");
    let mut found = fetch(&super::agents_access(state), &fields, LONG_PATIENCE).with_context(|| {
        format!("{key:?} is not a pod on this node, and the API server cannot be asked; give its address")
    })?;
    let pod = found.pods.remove(&key).context(unknown)?;
    match pod.holder {
        Some(holder) if !holder.addresses.is_empty() => Ok(holder.addresses.into()),
        Some(_) => bail!("the pod {key} has no address yet; wait until it runs"),
        None if pod.is_finished => bail!("the pod {key} has finished; give a running one"),
        None => bail!("the pod {key} uses the host's network; give its node's address"),
    }
}

fn fetch(access: &Access, fields: &str, patience: Duration) -> Result<Snapshot> {
    let ask = async || {
        let (mut snapshot, client) = (Snapshot::default(), api::connect(access).await?);
        snapshot.add_pods(&client, Some(fields)).await?;
        Ok(snapshot)
    };
    block_on_own_thread(async || timeout(patience, ask()).await)?.context("no answer in time")?
}

fn list(access: &Access, node: &str) -> Result<PodNames> {
    let snapshot = fetch(access, &format!("spec.nodeName={node}"), PATIENCE)?;
    let mut pods = Vec::from_iter(
        snapshot
            .pods
            .into_iter()
            .filter_map(|(name, it)| Some((name, it.holder?))),
    );
    pods.sort_by_key(|(_, pod)| pod.precedence);
    let named = pods
        .iter()
        .flat_map(|(name, pod)| pod.addresses.iter().map(|&it| (it, name.clone())));
    Ok(named.collect())
}
