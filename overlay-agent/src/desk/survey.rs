//! Reads a cluster or a saved node list once, for the views that run from a workstation.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kube::Client;
use kube::api::{DynamicObject, ListParams};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::model::cluster::{Cluster, Failure};
use crate::model::config::SubnetSource;
use crate::source::api::{self, Interest};
use crate::source::origin::NodeSource;
use crate::source::{calico, discovery, node_list};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Survey {
    pub cluster: Cluster,
    client: Option<Client>,
}

pub async fn take(source: NodeSource) -> Result<Survey> {
    match source {
        NodeSource::Api(access) => of_cluster(api::connect(&access).await?).await,
        NodeSource::File(path) => of_file(&path),
    }
}

pub fn of_file(path: &Path) -> Result<Survey> {
    let fix = "save it with `kubectl get nodes -o yaml`";
    let unusable = |error| anyhow!("cannot use {}: {error:#}; {fix}", path.display());
    let list = node_list::read(path).map_err(unusable)?;
    let mut cluster = Cluster::offline();
    (cluster.nodes.items, cluster.problems) = (Some(list.nodes), list.problems);
    Ok(Survey {
        cluster,
        client: None,
    })
}

pub async fn of_cluster(client: Client) -> Result<Survey> {
    let (sender, mut receiver) = watch::channel(Cluster::default());
    let _tasks = api::follow(&client, Interest::Survey, &sender);
    let has_answer = |cluster: &Cluster| cluster.is_complete() || cluster.nodes.failure.is_some();
    let answered = timeout(TIMEOUT, receiver.wait_for(has_answer)).await;
    let cluster = answered
        .context("the API server did not answer within a minute; check that `kubectl get nodes` works with this kubeconfig")??
        .clone();
    if let Some(Failure::Forbidden(why) | Failure::Unavailable(why)) = &cluster.nodes.failure {
        bail!(
            "cannot list Nodes: {why}; check that `kubectl get nodes` works with this kubeconfig"
        );
    }
    Ok(Survey {
        cluster,
        client: Some(client),
    })
}

impl Survey {
    /// Only agents that allocate make claims.
    pub fn evident_source(&self) -> Option<SubnetSource> {
        let mut claims = self.cluster.claims.values();
        claims.next().map(|_| SubnetSource::Allocate)
    }

    /// Its `net-conf.json`, or nothing where that cannot be read.
    pub(super) async fn flannels_configuration(&self) -> String {
        for (client, namespace) in self
            .client
            .iter()
            .flat_map(|it| [(it, "kube-flannel"), (it, "kube-system")])
        {
            match discovery::entry(client, namespace, "kube-flannel-cfg", "net-conf.json").await {
                Ok(json) if !json.is_empty() => return json,
                _ => {}
            }
        }
        String::new()
    }

    /// The spec of Calico's object of that kind which is named `default`, or null.
    pub(super) async fn calicos_default(&self, plural: &str) -> Value {
        for api in self
            .client
            .iter()
            .flat_map(|client| calico::apis(client, plural))
        {
            if let Ok(mut object) = api.get("default").await {
                return object.data["spec"].take();
            }
        }
        Value::Null
    }

    /// Visits the matching pods, a page at a time. A node list has none.
    pub async fn each_pod(
        &self,
        labels: Option<&str>,
        mut visit: impl FnMut(&DynamicObject),
    ) -> kube::Result<()> {
        let Some(client) = &self.client else {
            return Ok(());
        };
        let mut params = ListParams::default().limit(500);
        params.label_selector = labels.map(str::to_owned);
        loop {
            let page = api::dynamic(client, "v1", "pods").list(&params).await?;
            page.items.iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}
