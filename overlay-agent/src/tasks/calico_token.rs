//! Renews calico-ipam's token, as calico-node did. It lasts a day, and without it no pod starts or
//! stops.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::kernel::files::{self, Durability};
use crate::kernel::runtime::unblock;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::{Config, SubnetSource};
use crate::model::problem::Problem;
use crate::model::status::Status;
use crate::source::calico_token::{Claims, Kubeconfig};

const PERIOD: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// What calico-node asks for.
const LIFETIME_SECONDS: i64 = 24 * 60 * 60;

pub async fn run(
    client: Client,
    config: Config,
    cluster: watch::Sender<Cluster>,
    status: watch::Receiver<Status>,
) {
    let find_due = || {
        let found = uses_calico(&cluster, &status).then(|| Kubeconfig::find(&config))?;
        found.filter(|file| file.claims.is_due(Timestamp::now()))
    };
    let is_about_it = |held: &Problem| held.code == Code::CalicoTokenExpires.name();
    loop {
        let (due, mut problem) = (find_due(), None);
        if let Some(file) = &due {
            let renewed = renew(&client, file).await;
            problem = renewed.err().map(|error| cannot_renew(file, &error));
        }
        cluster.send_if_modified(|cluster| cluster.replace_problems(is_about_it, problem));
        let (tried, began) = (due.map(|file| file.claims), Instant::now());
        // Every node would repeat a refused request, so the same token is tried only slowly.
        loop {
            sleep(PERIOD).await;
            if began.elapsed() > RETRY || find_due().map(|file| file.claims) != tried {
                break;
            }
        }
    }
}

/// A node has no part of its own until calico-ipam has given it a tunnel address.
fn uses_calico(cluster: &watch::Sender<Cluster>, status: &watch::Receiver<Status>) -> bool {
    let source = (status.borrow().local.as_ref()).map(|local| local.subnet_source);
    match source {
        Some(source) => source == SubnetSource::Calico,
        None => {
            let cluster = cluster.borrow();
            let mut blocks =
                (cluster.calico_blocks.values()).chain(cluster.calico_affinities.values());
            blocks.any(|block| {
                block
                    .node
                    .as_ref()
                    .is_some_and(|node| cluster.node(node).is_some())
            })
        }
    }
}

async fn renew(client: &Client, file: &Kubeconfig) -> Result<()> {
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &file.claims.namespace);
    let request = json!({"spec": {"audiences": [], "expirationSeconds": LIFETIME_SECONDS}});
    let (request, options): (TokenRequest, _) =
        (serde_json::from_value(request)?, Default::default());
    let answer = accounts.create_token_request(&file.claims.account, &options, &request);
    let answer = timeout(REQUEST_TIMEOUT, answer).await;
    let granted = match answer.context("the API server does not answer")? {
        Err(kube::Error::Api(status)) => anyhow::bail!("{}", status.message),
        other => other?.status.context("the API server gave no token")?,
    };
    let (path, text) = (file.path.clone(), file.with_token(&granted.token));
    unblock(move || files::replace(&path, text.as_bytes(), 0o600, Durability::Synced)).await?;
    tracing::info!("renewed the token in {}", file.path.display());
    Ok(())
}

fn cannot_renew(file: &Kubeconfig, error: &anyhow::Error) -> Problem {
    let Claims {
        namespace,
        account,
        expires,
        ..
    } = &file.claims;
    let token = format!("calico-ipam's token in {}", file.path.display());
    let cause = format!("The agent cannot renew it: {error:#}");
    let fix = format!(
        "keep the ServiceAccount {namespace}/{account} and its ClusterRoleBinding, and allow the \
         agent's ServiceAccount to create serviceaccounts/token for it; deploy/overlay.yaml does \
         so for calico-cni-plugin"
    );
    match *expires > Timestamp::now() {
        true => Code::CalicoTokenExpires.warning(
            format!("{token} expires at {expires}; pods then cannot start or stop. {cause}"),
            fix,
        ),
        false => Code::CalicoTokenExpires.error(
            format!("{token} expired at {expires}, so pods cannot start or stop. {cause}"),
            fix,
        ),
    }
}
