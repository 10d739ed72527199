//! Asks the API server for the names of other nodes' pods. The agent follows few of those, if any.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::timeout;

use super::names::Names;
use crate::kernel::runtime::block_on_own_thread;
use crate::model::paths::StateDir;
use crate::source::api::{self, Access};
use crate::source::policy::snapshot::Snapshot;

/// A trace must renew its tap within 3 s.
const PATIENCE: Duration = Duration::from_millis(1500);
const REFRESH: Duration = Duration::from_secs(5);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);

pub struct FarPods {
    access: Access,
    /// With when each was listed.
    by_node: BTreeMap<String, (Instant, BTreeMap<IpAddr, String>)>,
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

    fn on(&mut self, node: &str) -> Option<&BTreeMap<IpAddr, String>> {
        let is_fresh = self
            .by_node
            .get(node)
            .is_some_and(|(at, _)| at.elapsed() < REFRESH);
        if !is_fresh
            && self
                .failed_at
                .is_none_or(|at| at.elapsed() > REST_AFTER_FAILURE)
        {
            match block_on_own_thread(async || timeout(PATIENCE, list(&self.access, node)).await) {
                Ok(Ok(Ok(pods))) => _ = self.by_node.insert(node.into(), (Instant::now(), pods)),
                _ => self.failed_at = Some(Instant::now()),
            }
        }
        self.by_node.get(node).map(|(_, pods)| pods)
    }
}

async fn list(access: &Access, node: &str) -> Result<BTreeMap<IpAddr, String>> {
    let (mut snapshot, fields) = (Snapshot::default(), format!("spec.nodeName={node}"));
    snapshot
        .add_pods(&api::connect(access).await?, Some(&fields))
        .await?;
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
