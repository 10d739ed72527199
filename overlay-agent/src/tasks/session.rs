//! Runs the tasks that use the API server, and reconnects them when the host loses its address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{FutureExt, Stream, StreamExt};
use hyper::Uri;
use kube::Client;
use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;

use super::supervisor::Supervisor;
use super::{calico_token, claims, flanneld, mailbox, node_status, peer_events, policy};
use crate::kernel::netlink::Netlink;
use crate::model::cluster::Cluster;
use crate::model::config::{Config, SubnetSource};
use crate::model::health::Health;
use crate::model::installation::Installation;
use crate::model::policy::mode::PolicyMode;
use crate::model::services::Sources;
use crate::model::status::Status;
use crate::source;
use crate::source::api::{self, Access, Interest};
use crate::source::changes::{self, HostChange};

/// How often the route to the API server is looked up again.
const ROUTE_PERIOD: Duration = Duration::from_secs(5);
const MODE_PATIENCE: Duration = Duration::from_secs(10);
const DNS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Session {
    access: Access,
    client: Client,
    /// The API server, or the proxy in front of it.
    server: Uri,
}

impl Session {
    /// Checks the configuration. It sends no request.
    pub async fn new(access: Access) -> Result<Self> {
        let config = api::client_config(&access).await?;
        let server = config.proxy_url.as_ref().unwrap_or(&config.cluster_url);
        Ok(Self {
            access,
            server: server.clone(),
            client: api::client(config)?,
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Returns only when one of its tasks has ended.
    pub async fn run(
        mut self,
        config: Config,
        cluster: watch::Sender<Cluster>,
        status: watch::Receiver<Status>,
        health: watch::Receiver<Health>,
        services: Option<watch::Sender<Sources>>,
        policy: policy::Channels,
    ) -> Result<()> {
        let netlink = Netlink::open()?;
        let mut address_changes = changes::subscribe(&changes::ADDRESSES)?;
        let mut announced = BTreeSet::new();
        let source = config.addressing.source;
        loop {
            let (client, mut tasks) = (self.client.clone(), Supervisor::default());
            let interest = Interest::Agent(&config.node_name, source);
            let of_services = (services.iter())
                .flat_map(|sources| source::services::watches(&client, &config.node_name, sources));
            for (name, watch) in
                (api::watches(&client, interest, &cluster).into_iter()).chain(of_services)
            {
                tasks.spawn(&name, watch);
            }
            if policy.flag != PolicyMode::Off {
                let (node, wanted) = (config.node_name.clone(), policy.wanted.subscribe());
                let sources = policy.sources.clone();
                let follow = source::policy::follow(
                    client.clone(),
                    node,
                    cluster.subscribe(),
                    sources,
                    wanted,
                );
                tasks.spawn("watches for policy", follow);
            }
            if policy.flag == PolicyMode::Auto {
                let seek =
                    policy::mode::run(client.clone(), cluster.subscribe(), policy.sources.clone());
                tasks.spawn("the mode of policy", seek);
            }
            if source == Some(SubnetSource::Allocate) {
                let allocate = claims::run(client.clone(), config.clone(), cluster.clone());
                tasks.spawn("subnet allocation", allocate);
            }
            if matches!(source, None | Some(SubnetSource::Calico)) {
                let renew = calico_token::run(
                    client.clone(),
                    config.clone(),
                    cluster.clone(),
                    status.clone(),
                );
                tasks.spawn("Calico's token", renew);
            }
            let look = flanneld::run(client.clone(), config.clone(), cluster.clone());
            tasks.spawn("watch for flanneld", look);
            if !Installation::current().is_in_pod() {
                let answer = mailbox::run(client.clone(), config.clone());
                tasks.spawn("answers for kubectl overlay", answer);
            }
            let report = peer_events::run(
                client.clone(),
                config.paths.state.clone(),
                status.clone(),
                health.clone(),
                cluster.subscribe(),
            );
            tasks.spawn("Events about peers", report);
            let publish = async {
                // Another agent that finds no record takes a Node that runs overlay for an earlier release's.
                let mut sources = policy.sources.subscribe();
                let _ = timeout(
                    MODE_PATIENCE,
                    sources.wait_for(|all| all.has_sought_mode).map(drop),
                )
                .await;
                node_status::publish(client, status.clone(), cluster.subscribe(), &mut announced)
                    .await;
            };
            // A connection from an address that the host has lost hangs, and reports nothing.
            let lost = source_address_lost(&self.server, &netlink, &mut address_changes);
            tokio::select! {
                failure = tasks.first_failure() => return Err(failure),
                () = publish => bail!("the updates of this Node's status ended"),
                lost = lost => tracing::info!("this host lost {}; reconnecting to the API server", lost?),
            }
            self = Self::new(self.access.clone()).await.unwrap_or(self);
        }
    }
}

/// Waits until the host loses an address that connections to `server` may have as their source.
async fn source_address_lost(
    server: &Uri,
    netlink: &Netlink,
    changes: &mut (impl Stream<Item = HostChange> + Unpin),
) -> Result<IpAddr> {
    let (mut destinations, mut sources) = (Vec::new(), BTreeSet::new());
    loop {
        if destinations.is_empty() {
            destinations = resolve(server).await.unwrap_or_default();
        }
        for &destination in &destinations {
            sources.extend(netlink.way_to(destination).await.map(|(_, source)| source));
        }
        let Ok(change) = timeout(ROUTE_PERIOD, changes.next()).await else {
            continue;
        };
        // With no source known, a route may have appeared since the last lookup.
        if let HostChange::AddressRemoved(lost) = change.context("netlink address events ended")?
            && (sources.is_empty() || sources.contains(&lost))
        {
            return Ok(lost);
        }
    }
}

async fn resolve(server: &Uri) -> Option<Vec<IpAddr>> {
    let host = server.host()?.trim_matches(['[', ']']);
    let found = timeout(DNS_TIMEOUT, lookup_host((host, 0))).await.ok()?;
    Some(found.ok()?.map(|address| address.ip()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_of_either_family_resolves_to_its_address() {
        for (url, address) in [
            ("https://192.0.2.1:6443", "192.0.2.1"),
            ("https://[2001:db8::1]/prefix", "2001:db8::1"),
        ] {
            let found = resolve(&url.parse().unwrap()).await;
            assert_eq!(found, Some(vec![address.parse().unwrap()]));
        }
    }

    #[tokio::test]
    async fn the_end_of_the_address_subscription_is_an_error() {
        let server = "https://127.0.0.1".parse().unwrap();
        let (netlink, mut ended) = (Netlink::open().unwrap(), futures::stream::empty());
        let lost = source_address_lost(&server, &netlink, &mut ended).await;
        assert!(lost.unwrap_err().to_string().contains("events ended"));
    }

    #[tokio::test]
    async fn only_the_loss_of_the_source_address_reconnects() {
        let server = "https://127.0.0.1".parse().unwrap();
        let [other, source] = ["192.0.2.9", "127.0.0.1"].map(|text| text.parse().unwrap());
        let mut changes = futures::stream::iter([other, source].map(HostChange::AddressRemoved));
        let lost = source_address_lost(&server, &Netlink::open().unwrap(), &mut changes).await;
        assert_eq!(lost.unwrap(), source);
    }
}
