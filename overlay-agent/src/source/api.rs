//! Connects to the API server, and follows everything there that the network depends on.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::follow::{Follower, WhenStale};
use super::node_json::NodeObject;
use super::{calico, claims, discovery, kubeconfig, policies};
use crate::model::cluster::{Cluster, Listing};
use crate::model::config::SubnetSource;
use crate::model::node;

pub const NAMESPACE: &str = "overlay-system";

#[derive(Clone, Debug, Default)]
pub struct Access {
    /// Else the pod's service account, else `KUBECONFIG`.
    pub kubeconfig: Option<PathBuf>,
    /// Replaces the address that those give.
    pub server: Option<String>,
}

pub async fn connect(access: &Access) -> Result<Client> {
    client(client_config(access).await?)
}

pub(crate) fn client(config: kube::Config) -> Result<Client> {
    Client::try_from(config).context("cannot use the kubeconfig; check its certificates and keys")
}

pub(crate) async fn client_config(access: &Access) -> Result<kube::Config> {
    let mut config = match &access.kubeconfig {
        Some(path) => {
            let unusable = || format!("cannot use {} as --kubeconfig", path.display());
            let file = kubeconfig::read(path).with_context(unusable)?;
            kubeconfig::resolve(file).await.with_context(unusable)?
        }
        None => match kube::Config::incluster() {
            Ok(config) => config,
            Err(_) => kubeconfig::resolve_default().await.context(
                "no cluster is configured; pass --kubeconfig, or --nodes-file to run without one",
            )?,
        },
    };
    if let Some(server) = access.server.as_ref().filter(|server| !server.is_empty()) {
        let url = server
            .parse::<hyper::Uri>()
            .ok()
            .filter(|url| url.scheme().is_some());
        config.cluster_url = url.with_context(|| {
            format!("--api-server {server:?} is not a URL like https://host:6443")
        })?;
    }
    config.connect_timeout = Some(Duration::from_secs(5));
    // Watches end after a minute, so a longer silence is a dead connection.
    config.read_timeout = Some(Duration::from_secs(70));
    Ok(config)
}

/// A kind by its `apiVersion` and plural, which is all that reading needs.
pub fn resource(api_version: &str, plural: &str) -> ApiResource {
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
    ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: api_version.into(),
        kind: String::new(),
        plural: plural.into(),
    }
}

pub fn dynamic(client: &Client, api_version: &str, plural: &str) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &resource(api_version, plural))
}

/// Who is asking, which decides what is worth following.
#[derive(Clone, Copy)]
pub enum Interest<'a> {
    Agent(&'a str, Option<SubnetSource>),
    /// Subnets from every source, and nothing about pods.
    Survey,
}

/// Tasks that keep `cluster` current until they are dropped.
pub fn follow(
    client: &Client,
    interest: Interest,
    cluster: &watch::Sender<Cluster>,
) -> JoinSet<()> {
    let watches = watches(client, interest, cluster).into_iter();
    watches.map(|(_, watch)| watch).collect()
}

/// A future that never ends, with its name.
pub(crate) type Task = (String, BoxFuture<'static, ()>);

/// Futures that keep `cluster` current while they run.
pub(crate) fn watches(
    client: &Client,
    interest: Interest,
    cluster: &watch::Sender<Cluster>,
) -> Vec<Task> {
    let (own_node, source) = match interest {
        Interest::Agent(node, source) => (Some(node), source),
        Interest::Survey => (None, None),
    };
    let nodes = Follower {
        apis: Box::new(|client| vec![Api::<NodeObject>::all(client.clone())]),
        field_selector: None,
        label_selector: None,
        read: Box::new(|object: NodeObject| Some(object.node)),
        listing: Box::new(|cluster: &mut Cluster| &mut cluster.nodes),
        when_stale: WhenStale::Keep,
    };
    let nodes = nodes.run(client.clone(), cluster.clone());
    let discovery = discovery::run(client.clone(), cluster.clone());
    let mut watches = Watches {
        client,
        cluster,
        tasks: vec![
            ("watch nodes".into(), nodes.boxed()),
            ("network discovery".into(), discovery.boxed()),
        ],
    };

    let config_map = Follower {
        apis: Box::new(|client| {
            let kind = resource("v1", "configmaps");
            vec![Api::namespaced_with(client.clone(), NAMESPACE, &kind)]
        }),
        field_selector: Some("metadata.name=overlay".into()),
        label_selector: None,
        read: Box::new(|map: DynamicObject| {
            Some(map.data["data"]["pod-network"].as_str()?.to_owned())
        }),
        listing: Box::new(|cluster: &mut Cluster| &mut cluster.added_networks),
        when_stale: WhenStale::Keep,
    };
    watches.add("configmaps", true, config_map);

    match own_node {
        Some(node) => {
            let task = policies::run(client.clone(), node.to_owned(), cluster.clone());
            (watches.tasks).push(("watch networkpolicies".into(), task.boxed()));
        }
        None => cluster.send_modify(|cluster| cluster.policies = Listing::empty()),
    }

    let pods = Follower {
        apis: Box::new(|client| vec![dynamic(client, "v1", "pods")]),
        field_selector: own_node.map(|node| format!("spec.nodeName={node}")),
        label_selector: None,
        read: Box::new(|pod: DynamicObject| {
            let value = pod.annotations().get(node::DATAPATH)?;
            value.trim().eq_ignore_ascii_case("kernel").then_some(())
        }),
        listing: Box::new(|cluster: &mut Cluster| &mut cluster.opted_out_pods),
        when_stale: WhenStale::Keep,
    };
    watches.add("pods", own_node.is_some(), pods);

    let claims = Follower {
        apis: Box::new(|client| vec![claims::api(client)]),
        field_selector: None,
        label_selector: None,
        read: Box::new(claims::read),
        listing: Box::new(|cluster: &mut Cluster| &mut cluster.claims),
        when_stale: WhenStale::Keep,
    };
    let wants_claims = own_node.is_none() || source == Some(SubnetSource::Allocate);
    watches.add("subnetclaims", wants_claims, claims);

    watches.add_calico(matches!(source, None | Some(SubnetSource::Calico)));
    watches.tasks
}

struct Watches<'a> {
    client: &'a Client,
    cluster: &'a watch::Sender<Cluster>,
    tasks: Vec<Task>,
}

impl Watches<'_> {
    /// A kind that is not wanted counts as listed and empty.
    fn add<T: PartialEq + Send + 'static>(
        &mut self,
        plural: &str,
        is_wanted: bool,
        follower: Follower<DynamicObject, T>,
    ) {
        if is_wanted {
            let task = follower.run(self.client.clone(), self.cluster.clone());
            self.tasks.push((format!("watch {plural}"), task.boxed()));
        } else {
            (self.cluster).send_modify(|cluster| *(follower.listing)(cluster) = Listing::empty());
        }
    }

    fn add_calico(&mut self, is_wanted: bool) {
        let blocks = Follower {
            apis: Box::new(|client| calico::apis(client, "ipamblocks")),
            field_selector: None,
            label_selector: None,
            read: Box::new(|object: DynamicObject| calico::block(&object.data["spec"])),
            listing: Box::new(|cluster: &mut Cluster| &mut cluster.calico_blocks),
            when_stale: WhenStale::Keep,
        };
        self.add("ipamblocks", is_wanted, blocks);
        let affinities = Follower {
            apis: Box::new(|client| calico::apis(client, "blockaffinities")),
            field_selector: None,
            label_selector: None,
            read: Box::new(|object: DynamicObject| calico::affinity(&object.data["spec"])),
            listing: Box::new(|cluster: &mut Cluster| &mut cluster.calico_affinities),
            when_stale: WhenStale::Keep,
        };
        self.add("blockaffinities", is_wanted, affinities);
        let pools = Follower {
            apis: Box::new(|client| calico::apis(client, "ippools")),
            field_selector: None,
            label_selector: None,
            read: Box::new(|object: DynamicObject| calico::pool(&object.data["spec"])),
            listing: Box::new(|cluster: &mut Cluster| &mut cluster.calico_pools),
            when_stale: WhenStale::Keep,
        };
        self.add("ippools", is_wanted, pools);
    }
}
