//! `--network-policy auto`: the first agent decides for the cluster, and records that in a ConfigMap.
//! Agents may only create it, so root on one node cannot turn enforcement off for the others.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::core::ObjectMeta;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::compile::policy::plan::Plan;
use crate::model::cluster::{Cluster, Listing};
use crate::model::code::Code;
use crate::model::installation::Setting;
use crate::model::policy::Direction;
use crate::model::policy::mode::{Mode, RECORD, RECORD_KEY};
use crate::model::policy::sources::Sources;
use crate::model::problem::Problem;
use crate::source::api::NAMESPACE;
use crate::source::follow::Follower;
use crate::source::policy::snapshot::{Snapshot, each_pod};
use crate::source::tracker::jittered;

const RETRY: Duration = Duration::from_secs(20);
/// Deciding may take a listing of every pod.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Never returns.
pub async fn run(
    client: Client,
    cluster: watch::Receiver<Cluster>,
    sources: watch::Sender<Sources>,
) {
    let record = watch::Sender::new(Listing::default());
    let mut follower = Follower::keeping(
        |client| vec![Api::namespaced(client.clone(), NAMESPACE)],
        |map: ConfigMap| {
            Some(
                map.data
                    .unwrap_or_default()
                    .remove(RECORD_KEY)
                    .unwrap_or_default(),
            )
        },
        |listing: &mut Listing<String>| listing,
    );
    follower.field_selector = Some(format!("metadata.name={RECORD}"));
    let follow_record = follow_record(&client, record.subscribe(), cluster, &sources);
    tokio::join!(follower.run(client.clone(), record), follow_record);
}

async fn follow_record(
    client: &Client,
    mut record: watch::Receiver<Listing<String>>,
    mut cluster: watch::Receiver<Cluster>,
    sources: &watch::Sender<Sources>,
) {
    let _ = record.wait_for(Listing::has_answered).await;
    loop {
        let recorded = record.borrow_and_update().values().next().cloned();
        let outcome = match recorded {
            Some(text) => adopt(&text, sources),
            None => {
                let _ = cluster.wait_for(Cluster::is_complete).await;
                let created = timeout(TIMEOUT, create(client, &cluster, sources)).await;
                created
                    .context("the API server did not answer")
                    .flatten()
                    .map_err(|error| {
                        let effect = match sources.borrow().mode {
                            Some(mode) => {
                                format!("this node goes on in {mode} mode, and others may differ")
                            }
                            None => "policies are not enforced".into(),
                        };
                        Code::PolicyModeNotRecorded.warning(
                            format!("cannot record the mode of policy, so {effect}: {error:#}"),
                            format!(
                                "apply this release's manifest or chart, or {}",
                                Setting::NetworkPolicy
                                    .fix(sources.borrow().mode.unwrap_or(Mode::Audit))
                            ),
                        )
                    })
            }
        };
        // Another agent was first. Pods would start open if we went on without its decision.
        let is_awaited = outcome.is_ok() && sources.borrow().mode.is_none();
        if is_awaited && timeout(RETRY, record.changed()).await.is_ok() {
            continue;
        }
        let is_failure = outcome.is_err();
        sources.send_modify(|all| (all.has_sought_mode, all.mode_problem) = (true, outcome.err()));
        tokio::select! {
            _ = record.changed() => {}
            () = sleep(jittered(RETRY)), if is_failure => {}
        }
    }
}

fn adopt(text: &str, sources: &watch::Sender<Sources>) -> Result<(), Problem> {
    let named = [Mode::Enforce, Mode::Audit]
        .into_iter()
        .find(|it| text.trim().eq_ignore_ascii_case(it.name()));
    let mode = named.or(sources.borrow().mode).unwrap_or(Mode::Enforce);
    sources.send_modify(|all| all.mode = Some(mode));
    named.map(drop).ok_or_else(|| {
        Code::PolicyModeNotRecorded.warning(
            format!("the ConfigMap {RECORD} has the {RECORD_KEY} {text:?}, so this node is in {mode} mode"),
            format!(
                "set it to enforce or audit: `kubectl -n {NAMESPACE} patch configmap {RECORD} -p \
                 '{{\"data\":{{\"{RECORD_KEY}\":\"{mode}\"}}}}'`"
            ),
        )
    })
}

/// A node that has had a mode keeps it, so that deleting the ConfigMap changes nothing.
async fn create(
    client: &Client,
    cluster: &watch::Receiver<Cluster>,
    sources: &watch::Sender<Sources>,
) -> Result<()> {
    let remembered = sources.borrow().mode;
    let (mode, why) = match remembered {
        Some(mode) => (mode, "a node was in this mode".into()),
        None => decide(client, cluster).await?,
    };
    let map = ConfigMap {
        metadata: ObjectMeta {
            name: Some(RECORD.into()),
            ..ObjectMeta::default()
        },
        data: Some(
            [
                (RECORD_KEY.into(), mode.to_string()),
                ("reason".into(), why.clone()),
            ]
            .into(),
        ),
        ..ConfigMap::default()
    };
    let created = Api::namespaced(client.clone(), NAMESPACE)
        .create(&PostParams::default(), &map)
        .await;
    // Another agent was first, and the watch brings its decision.
    if matches!(&created, Err(kube::Error::Api(status)) if status.code == 409) {
        return Ok(());
    }
    if remembered.is_none() {
        tracing::info!("NetworkPolicy mode is {mode}, because {why}");
    }
    sources.send_modify(|all| all.mode = Some(mode));
    Ok(created.map(drop)?)
}

/// A policy that nobody has enforced may forbid traffic that its cluster relies on.
async fn decide(client: &Client, cluster: &watch::Receiver<Cluster>) -> Result<(Mode, String)> {
    const NONE: &str = "no policy selected a running pod";
    let (calico_blocks, ran_overlay) = {
        let cluster = cluster.borrow();
        if cluster
            .policies
            .items
            .as_ref()
            .is_some_and(|all| all.is_empty())
        {
            return Ok((Mode::Enforce, NONE.into()));
        }
        let blocks = Vec::from_iter(cluster.calico_blocks.values().map(|block| block.subnet));
        (blocks, cluster.nodes.values().any(|node| node.runs_overlay))
    };
    let mut snapshot = Snapshot::default();
    snapshot.add_policies(client).await?;
    // Release 0.1.0's account may not list them, and NetworkPolicies do without.
    if snapshot
        .policies
        .iter()
        .any(|policy| !policy.name.contains('/'))
    {
        snapshot.add_namespaces(client).await?;
    }
    let plan = Plan::new([], snapshot.namespaces, Vec::new());
    let (mut dormant, mut was_enforced, mut has_calico_node) = (None, false, false);
    each_pod(client, None, |name, object| {
        has_calico_node |= object.is_calico_node;
        let Some(pod) = object
            .holder
            .filter(|pod| !pod.addresses.is_empty() && dormant.is_none())
        else {
            return ControlFlow::Continue(());
        };
        let labels = plan.labels_of(&pod.namespace);
        let selecting = snapshot.policies.iter().find(|policy| {
            policy.subject.selects(&pod, &labels)
                && Direction::BOTH.iter().any(|&it| policy.rules(it).is_some())
        });
        let is_in_block = || {
            calico_blocks
                .iter()
                .any(|block| block.contains(pod.addresses[0]))
        };
        match selecting {
            Some(_) if !ran_overlay && (object.was_started_by_calico || is_in_block()) => {
                was_enforced = true
            }
            Some(policy) => {
                dormant = Some(format!("{policy} already selected the running pod {name}"))
            }
            None => {}
        }
        match dormant.is_some() && ran_overlay {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    })
    .await?;
    Ok(match dormant {
        Some(why) if ran_overlay || !has_calico_node => (Mode::Audit, why),
        None if !was_enforced => (Mode::Enforce, NONE.into()),
        _ => (Mode::Enforce, "Calico enforced the policies".into()),
    })
}
