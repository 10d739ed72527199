//! Reads policies and pods once, for a question that is asked once.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::objects::{NamespaceObject, NodeObject, Object, PodObject};
use super::{cluster_policies, network_policies, policy};
use crate::model::other_policy::PolicyKind;
use crate::model::policy::Policy;
use crate::model::policy::labels::Labels;

#[derive(Default)]
pub struct Snapshot {
    pub policies: Vec<Arc<Policy>>,
    pub namespaces: BTreeMap<String, Arc<Labels>>,
    /// By `NAMESPACE/NAME`, as are the Services.
    pub pods: BTreeMap<String, Object>,
    pub nodes: BTreeMap<String, Object>,
    pub services: BTreeMap<String, Service>,
}

/// Visits the objects that have these fields, a page at a time.
async fn each<K>(
    api: &Api<K>,
    fields: Option<&str>,
    mut visit: impl FnMut(K) -> ControlFlow<()>,
) -> kube::Result<()>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let mut params = ListParams::default().limit(500);
    params.field_selector = fields.map(Into::into);
    loop {
        let page = api.list(&params).await?;
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if page.items.into_iter().try_for_each(&mut visit).is_break()
            || params.continue_token.is_none()
        {
            return Ok(());
        }
    }
}

async fn all<K>(api: &Api<K>, fields: Option<&str>) -> Result<Vec<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let mut found = Vec::new();
    let listed = each(api, fields, |object| {
        found.push(object);
        ControlFlow::Continue(())
    });
    listed
        .await
        .with_context(|| format!("cannot list {}", api.resource_url()))?;
    Ok(found)
}

fn key(object: &impl Resource) -> String {
    format!(
        "{}/{}",
        object.namespace().unwrap_or_default(),
        object.name_any()
    )
}

pub async fn each_pod(
    client: &Client,
    fields: Option<&str>,
    mut visit: impl FnMut(String, Object) -> ControlFlow<()>,
) -> Result<()> {
    let api = Api::<PodObject>::all(client.clone());
    let listed = each(&api, fields, |pod| visit(key(&pod), pod.object));
    listed.await.context("cannot list Pods")
}

impl Snapshot {
    pub async fn add_policies(&mut self, client: &Client) -> Result<()> {
        for api in network_policies(client) {
            self.policies
                .extend(all(&api, None).await?.into_iter().map(policy));
        }
        // RBAC refuses a kind before the server looks for it.
        let groups = client.list_api_groups().await?.groups;
        let is_installed =
            (groups.iter()).any(|group| group.name == PolicyKind::Cluster.groups()[0]);
        for api in cluster_policies(client)
            .into_iter()
            .filter(|_| is_installed)
        {
            let is_absent = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404);
            match all(&api, None).await {
                Err(error) if is_absent(&error) => {}
                listed => {
                    self.policies.extend(listed?.into_iter().map(policy));
                    break;
                }
            }
        }
        Ok(())
    }

    pub async fn add_namespaces(&mut self, client: &Client) -> Result<()> {
        let listed = all(&Api::<NamespaceObject>::all(client.clone()), None).await?;
        (self.namespaces).extend(
            listed
                .into_iter()
                .map(|it| (it.name_any(), Arc::new(it.labels()))),
        );
        Ok(())
    }

    pub async fn add_nodes(&mut self, client: &Client) -> Result<()> {
        let listed = all(&Api::<NodeObject>::all(client.clone()), None).await?;
        (self.nodes).extend(listed.into_iter().map(|it| (it.name_any(), it.object)));
        Ok(())
    }

    /// The agent's account may list these kinds, but not get one.
    pub async fn add_pods(&mut self, client: &Client, fields: Option<&str>) -> Result<()> {
        let listed = all(&Api::<PodObject>::all(client.clone()), fields).await?;
        self.pods
            .extend(listed.into_iter().map(|it| (key(&it), it.object)));
        Ok(())
    }

    pub async fn add_services(&mut self, client: &Client, fields: &str) -> Result<()> {
        let listed = all(&Api::<Service>::all(client.clone()), Some(fields)).await?;
        self.services
            .extend(listed.into_iter().map(|it| (key(&it), it)));
        Ok(())
    }
}
