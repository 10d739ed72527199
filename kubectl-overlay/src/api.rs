//! The connection to the API server, and what to say when it refuses.

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Container;
use kube::api::ListParams;
use kube::core::Request;
use kube::{Api, Client, Resource};
use overlay_agent::desk;
use overlay_agent::source::api::NAMESPACE;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(60);
/// In the agents' pods.
pub const CONTAINER: &str = "agent";

pub struct Connection {
    pub client: Client,
    /// For names that have none.
    pub namespace: String,
}

/// What `kubectl get` prints. For thousands of objects it is a hundredth of their JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    column_definitions: Vec<Column>,
    rows: Option<Vec<Row>>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<Value>,
}

impl Table {
    /// A column that the server lacks is empty.
    pub fn columns<const N: usize>(
        &self,
        names: [&str; N],
    ) -> impl Iterator<Item = [&str; N]> + use<'_, N> {
        let places = names.map(|name| {
            self.column_definitions
                .iter()
                .position(|it| it.name == name)
        });
        (self.rows.iter().flatten()).map(move |row| {
            places.map(|place| {
                place
                    .and_then(|at| row.cells.get(at)?.as_str())
                    .unwrap_or_default()
            })
        })
    }
}

impl Connection {
    pub async fn open(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<Self> {
        let mut config = desk::as_kubectl(kubeconfig, context).await?;
        config.connect_timeout = Some(Duration::from_secs(10));
        // A trace may be silent for hours. Each other request has a deadline of its own.
        config.read_timeout = None;
        Ok(Self {
            namespace: namespace.unwrap_or(&config.default_namespace).into(),
            client: Client::try_from(config)
                .context("cannot use the kubeconfig; check its certificates and keys")?,
        })
    }

    pub fn within<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        namespace: &str,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub async fn table(&self, path: &str, selection: &ListParams) -> Result<Table> {
        // From the server's cache, in one piece.
        let mut request = Request::new(path).list(&selection.clone().match_any())?;
        *request.uri_mut() = format!("{}&includeObject=None", request.uri()).parse()?;
        let accepted = "application/json;as=Table;v=v1;g=meta.k8s.io";
        request.headers_mut().insert("accept", accepted.parse()?);
        timely(self.client.request(request)).await
    }

    pub async fn daemon_set(&self) -> Result<Option<DaemonSet>> {
        timely(self.within(NAMESPACE).get_opt("overlay")).await
    }
}

pub fn agent_container(daemon_set: &DaemonSet) -> Option<&Container> {
    let pod = daemon_set.spec.as_ref()?.template.spec.as_ref()?;
    pod.containers.iter().find(|it| it.name == CONTAINER)
}

pub async fn timely<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(TIMEOUT, request).await.map_err(|_| {
        anyhow!(
            "the API server did not answer within a minute; check that `kubectl get nodes` works"
        )
    });
    Ok(answer??)
}

pub async fn list<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    fields: &str,
) -> Result<Vec<K>> {
    Ok(timely(api.list(&ListParams::default().fields(fields)))
        .await?
        .items)
}

/// Whether RBAC or an admission policy said no, and so would say it for every node.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if matches!(status.code, 401 | 403 | 422))
}

/// One line, with the causes. The server's own words name the verb and resource that are lacking.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let Some(of_kube) = cause.downcast_ref::<kube::Error>() else {
            parts.push(cause.to_string());
            continue;
        };
        parts.push(match of_kube {
            kube::Error::Api(status) => {
                let fix = match status.code {
                    401 => "; log in again, or renew the kubeconfig's credentials",
                    403 if status.message.contains(" cannot ") => "; ask for that permission. The ClusterRole and Role `overlay-viewer` allow every command but `test` and `capture`",
                    _ => "",
                };
                format!("{}{fix}", status.message.trim_end())
            }
            kube::Error::Service(_) | kube::Error::HyperError(_) => format!(
                "cannot reach the API server: {}; check that `kubectl get nodes` works",
                error.root_cause()
            ),
            other => other.to_string(),
        });
        break;
    }
    desk::message(&parts.join(": "))
}
