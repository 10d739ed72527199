//! Asks which other kinds of policy the cluster has. Listing them would not tell, because RBAC
//! refuses a kind before the server looks for it. Any account may ask this.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kube::Client;
use kube::runtime::watcher::Error::InitialListFailed;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::follow;
use super::tracker::{Fault, Tracker, jittered};
use crate::model::cluster::{Failure, Listing};
use crate::model::other_policy::PolicyKind;

/// A new cluster gets its CRDs at about the time that it gets the agent.
const FIRST_PERIOD: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(10);

/// The `apiVersion` of each kind that the cluster has.
type Versions = BTreeMap<PolicyKind, String>;

/// `None` until the API server has answered, or has kept failing to although it is up.
pub type Served = Option<Result<Versions, Failure>>;

/// Sends each answer, changed or not. A request for `probe_node` tells whether the server is up.
pub async fn run(client: &Client, probe_node: &str, served: &watch::Sender<Served>) {
    // The tracker takes this listing's items away once the last answer is too old to trust.
    let (mut tracker, mut trust) = (Tracker::new(true), Listing::<()>::empty());
    let mut period = FIRST_PERIOD;
    loop {
        let fault = match timeout(TIMEOUT, discover(client)).await {
            Ok(Ok(versions)) => {
                tracker.watching(&mut trust);
                served.send_replace(Some(Ok(versions)));
                sleep(jittered(period)).await;
                period = PERIOD.min(period * 2);
                continue;
            }
            Ok(Err(error)) => follow::fault(&InitialListFailed(error)),
            Err(_) => None,
        };
        let fault = fault.unwrap_or_else(|| Fault::Unreachable("no answer".into()));
        let fault = follow::unless_api_is_up(fault, client, probe_node).await;
        tracker.failed(&mut trust, fault, Instant::now());
        if trust.items.is_none() {
            served.send_replace(trust.failure.clone().map(Err));
        }
        sleep(tracker.next_retry(&trust)).await;
    }
}

/// One request, on a cluster that has none of the groups.
async fn discover(client: &Client) -> kube::Result<Versions> {
    let groups = or_empty(client.list_api_groups().await)?.groups;
    let (mut versions, mut lists) = (Versions::new(), BTreeMap::<String, _>::new());
    for kind in PolicyKind::ALL {
        let mut candidates = Vec::<&String>::new();
        for name in kind.groups() {
            if let Some(group) = groups.iter().find(|group| group.name == *name) {
                candidates.extend(group.versions.iter().map(|served| &served.group_version));
            }
        }
        for version in candidates {
            if !lists.contains_key(version) {
                let list = or_empty(client.list_api_group_resources(version).await)?;
                lists.insert(version.clone(), list.resources);
            }
            if lists[version].iter().any(|r| r.name == kind.plural()) {
                versions.insert(kind, version.clone());
                break;
            }
        }
    }
    Ok(versions)
}

fn or_empty<T: Default>(answer: kube::Result<T>) -> kube::Result<T> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(T::default()),
        other => other,
    }
}
