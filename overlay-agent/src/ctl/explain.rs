//! `overlayctl explain`, which asks the cluster as the agent does, or reads files.

use std::path::PathBuf;
use std::slice;

use anyhow::{Context, Result};
use tokio::time::timeout;

pub use crate::desk::explain::Explanation;
use crate::desk::explain::{Request, TIMEOUT};
use crate::model::paths::StateDir;
use crate::model::policy::mode::{Mode, SavedPolicy};
use crate::model::services::Protocol;
use crate::source::api::{self, Access};
use crate::source::policy::manifests::Manifests;

#[derive(clap::Args)]
pub struct Query {
    /// NAMESPACE/POD, or an IP address. In files, a Deployment or the like stands for its pods
    from: String,
    /// The same or svc/NAMESPACE/NAME, and then :PORT, by number or name
    #[arg(value_name = "TO:PORT")]
    to: String,
    #[arg(long, value_enum, ignore_case = true, default_value = "tcp")]
    protocol: Protocol,
    /// Read manifests or a saved `kubectl get`, and no cluster: a file, a directory or -; repeatable
    #[arg(
        short,
        long,
        visible_alias = "filename",
        value_name = "PATH",
        conflicts_with = "kubeconfig"
    )]
    file: Vec<PathBuf>,
    /// For names and objects that have none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// The kubeconfig to use [default: the agent's, else the pod's service account, else KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Explanation {
    pub async fn find(query: &Query, state: &StateDir) -> Result<Self> {
        let to = slice::from_ref(&query.to);
        let request = Request::parse(&query.from, to, query.protocol, &query.namespace)?;
        if !query.file.is_empty() {
            let files = Manifests::read(&query.file, &query.namespace)?;
            return Self::of(&request, &files.snapshot, files.warnings, true);
        }
        let access = match &query.kubeconfig {
            Some(path) => Access {
                kubeconfig: Some(path.clone()),
                server: None,
            },
            None => super::agents_access(state),
        };
        let fetch = async { request.fetch(&api::connect(&access).await?).await };
        let snapshot = (timeout(TIMEOUT, fetch).await)
            .context("the API server did not answer")
            .flatten()
            .context("cannot ask the cluster; pass --kubeconfig, or saved objects with --file")?;
        let warnings = Vec::from_iter(mode_warning(state).filter(|_| query.kubeconfig.is_none()));
        Self::of(&request, &snapshot, warnings, false)
    }
}

fn mode_warning(state: &StateDir) -> Option<String> {
    let mode = SavedPolicy::read(state)?
        .mode
        .map_or("undecided", Mode::name);
    (mode != Mode::Enforce.name())
        .then(|| format!("this node drops nothing, because its mode for policy is {mode}"))
}
