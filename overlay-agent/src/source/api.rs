//! Connects to the API server, and follows everything there that the network depends on.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::follow::Follower;
use super::node_json::NodeObject;
use super::{calico, claims, discovery};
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
    let options = KubeConfigOptions::default();
    let mut config = match &access.kubeconfig {
        Some(path) => {
            let unusable = || format!("cannot use {} as --kubeconfig", path.display());
            let file = Kubeconfig::read_from(path).with_context(unusable)?;
            let config = kube::Config::from_custom_kubeconfig(file, &options).await;
            config.with_context(unusable)?
        }
        None => match kube::Config::incluster() {
            Ok(config) => config,
            Err(_) => kube::Config::from_kubeconfig(&options).await.context(
                "no cluster is configured; pass --kubeconfig, or --nodes-file to run without one",
            )?,
        },
    };
    if let Some(server) = access.server.as_ref().filter(|server| !server.is_empty()) {
        let url = server
            .parse::<hyper::Uri>()
            .ok()
            .filter(|url| url.scheme().is_some());
        config.cluster_url = url
            .with_context(|| format!("--api-server {server:?} is no URL like https://host:6443"))?;
    }
    config.connect_timeout = Some(Duration::from_secs(5));
    // Watches end after a minute, so a longer silence is a dead connection.
    config.read_timeout = Some(Duration::from_secs(70));
    Client::try_from(config).context("cannot make a client from the kubeconfig; check its keys")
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
    let mut tasks = JoinSet::new();
    let (own_node, source) = match interest {
        Interest::Agent(node, source) => (Some(node), source),
        Interest::Survey => (None, None),
    };
    let nodes = Follower {
        apis: vec![Api::<NodeObject>::all(client.clone())],
        field_selector: None,
        read: |object| Some(object.node),
        listing: |cluster| &mut cluster.nodes,
    };
    tasks.spawn(nodes.run(cluster.clone()));
    tasks.spawn(discovery::run(client.clone(), cluster.clone()));

    let config_maps =
        Api::namespaced_with(client.clone(), NAMESPACE, &resource("v1", "configmaps"));
    start(
        &mut tasks,
        cluster,
        true,
        Follower {
            apis: vec![config_maps],
            field_selector: Some("metadata.name=overlay".into()),
            read: |map| Some(map.data["data"]["pod-network"].as_str()?.to_owned()),
            listing: |cluster| &mut cluster.added_networks,
        },
    );
    start(
        &mut tasks,
        cluster,
        own_node.is_some(),
        Follower {
            apis: vec![dynamic(client, "networking.k8s.io/v1", "networkpolicies")],
            field_selector: None,
            read: |policy| policy.namespace(),
            listing: |cluster| &mut cluster.policies,
        },
    );
    start(
        &mut tasks,
        cluster,
        own_node.is_some(),
        Follower {
            apis: vec![dynamic(client, "v1", "pods")],
            field_selector: own_node.map(|node| format!("spec.nodeName={node}")),
            read: |pod| {
                let value = pod.annotations().get(node::DATAPATH)?;
                value.trim().eq_ignore_ascii_case("kernel").then_some(())
            },
            listing: |cluster| &mut cluster.opted_out_pods,
        },
    );
    start(
        &mut tasks,
        cluster,
        own_node.is_none() || source == Some(SubnetSource::Allocate),
        Follower {
            apis: vec![claims::api(client)],
            field_selector: None,
            read: claims::read,
            listing: |cluster| &mut cluster.claims,
        },
    );
    let wants_calico = matches!(source, None | Some(SubnetSource::Calico));
    start(
        &mut tasks,
        cluster,
        wants_calico,
        Follower {
            apis: calico::apis(client, "ipamblocks"),
            field_selector: None,
            read: |object| calico::block(&object.data["spec"]),
            listing: |cluster| &mut cluster.calico_blocks,
        },
    );
    start(
        &mut tasks,
        cluster,
        wants_calico,
        Follower {
            apis: calico::apis(client, "blockaffinities"),
            field_selector: None,
            read: |object| calico::affinity(&object.data["spec"]),
            listing: |cluster| &mut cluster.calico_affinities,
        },
    );
    start(
        &mut tasks,
        cluster,
        wants_calico,
        Follower {
            apis: calico::apis(client, "ippools"),
            field_selector: None,
            read: |object| calico::pool(&object.data["spec"]),
            listing: |cluster| &mut cluster.calico_pools,
        },
    );
    tasks
}

fn start<T: PartialEq + Send + 'static>(
    tasks: &mut JoinSet<()>,
    cluster: &watch::Sender<Cluster>,
    is_wanted: bool,
    follower: Follower<DynamicObject, T>,
) {
    if is_wanted {
        tasks.spawn(follower.run(cluster.clone()));
    } else {
        cluster.send_modify(|cluster| *(follower.listing)(cluster) = Listing::empty());
    }
}
