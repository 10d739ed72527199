//! Follows every kind of policy that the cluster has, into [`Cluster::policies`].

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use kube::api::DynamicObject;
use kube::{Client, ResourceExt};
use serde_json::Value;
use tokio::sync::watch;

use super::api::dynamic;
use super::follow::{Follower, WhenStale};
use super::policy_kinds::{self, Served};
use crate::model::cluster::{Cluster, Failure, Listing};
use crate::model::other_policy::{ALL_NAMESPACES, OtherPolicy, PolicyKind};
use crate::model::policy::labels::NAME_LABEL;

type Namespaces = BTreeSet<String>;

/// What is known of the kinds other than NetworkPolicy.
#[derive(Clone, Default, PartialEq)]
struct Others {
    by_kind: BTreeMap<PolicyKind, Vec<OtherPolicy>>,
    undiscovered: Option<Failure>,
}

impl Others {
    fn have_answered(&self) -> bool {
        self.undiscovered.is_some() || self.by_kind.len() == PolicyKind::ALL.len()
    }

    fn policies(&self) -> Vec<OtherPolicy> {
        let known = self.by_kind.values().flatten().cloned();
        let unknown = self.undiscovered.clone().map(OtherPolicy::Undiscovered);
        known.chain(unknown).collect()
    }
}

pub async fn run(client: Client, node: String, cluster: watch::Sender<Cluster>) {
    let served = watch::Sender::new(Served::None);
    let by_kind = watch::Sender::new(BTreeMap::new());
    let others = watch::Sender::new(Others::default());
    let follow = |kind| follow_kind(kind, &client, &node, served.subscribe(), &by_kind);
    tokio::join!(
        policy_kinds::run(&client, &node, &served),
        join_all(PolicyKind::ALL.map(follow)),
        gather(served.subscribe(), by_kind.subscribe(), &others),
        publish(&client, &node, others.subscribe(), &cluster),
    );
}

async fn gather(
    mut served: watch::Receiver<Served>,
    mut by_kind: watch::Receiver<BTreeMap<PolicyKind, Vec<OtherPolicy>>>,
    others: &watch::Sender<Others>,
) {
    loop {
        let mut now = Others {
            by_kind: by_kind.borrow_and_update().clone(),
            undiscovered: served.borrow_and_update().clone().and_then(Result::err),
        };
        others.send_if_modified(|held| {
            // A failure stands until every kind has been looked at.
            if !now.have_answered() {
                now.undiscovered = held.undiscovered.clone();
            }
            std::mem::replace(held, now) != *held
        });
        tokio::select! {
            _ = served.changed() => {}
            _ = by_kind.changed() => {}
        }
    }
}

async fn publish(
    client: &Client,
    node: &str,
    mut others: watch::Receiver<Others>,
    cluster: &watch::Sender<Cluster>,
) {
    // A list of NetworkPolicies alone would put pods on the fast path that another kind covers.
    let _ = others.wait_for(Others::have_answered).await;
    let follower = Follower {
        apis: Box::new(|client| vec![dynamic(client, "networking.k8s.io/v1", "networkpolicies")]),
        field_selector: None,
        label_selector: None,
        read: Box::new(|policy: DynamicObject| policy.namespace()),
        listing: Box::new(|cluster: &mut Cluster| &mut cluster.policies),
        when_stale: WhenStale::FailClosed {
            probe_node: node.to_owned(),
        },
    };
    let latest = others.clone();
    let amend = move |listing: &mut Listing<String>| {
        OtherPolicy::replace_all(listing, &latest.borrow().policies())
    };
    let network_policies =
        follower.run_amended(client.clone(), cluster.clone(), Box::new(amend.clone()));
    let other_kinds = async {
        loop {
            cluster.send_if_modified(|cluster| amend(&mut cluster.policies));
            let _ = others.changed().await;
        }
    };
    tokio::select! {
        () = network_policies => {}
        () = other_kinds => {}
    }
}

/// Watches a kind for as long as the cluster has it. A server that is starting may leave groups out
/// of its list, so the watch decides that the kind has gone, unless it is forbidden.
async fn follow_kind(
    kind: PolicyKind,
    client: &Client,
    node: &str,
    mut served: watch::Receiver<Served>,
    by_kind: &watch::Sender<BTreeMap<PolicyKind, Vec<OtherPolicy>>>,
) {
    let report = |found: Vec<OtherPolicy>| {
        by_kind.send_if_modified(|all| all.insert(kind, found).as_ref() != all.get(&kind));
    };
    while served.changed().await.is_ok() {
        let Some(Ok(mut versions)) = served.borrow_and_update().clone() else {
            continue;
        };
        let Some(version) = versions.remove(&kind) else {
            report(Vec::new());
            continue;
        };
        let follower = Follower {
            apis: Box::new(move |client| vec![dynamic(client, &version, kind.plural())]),
            field_selector: None,
            label_selector: None,
            read: Box::new(|policy: DynamicObject| Some(covered_namespaces(&policy))),
            listing: Box::new(|listing: &mut Listing<Namespaces>| listing),
            when_stale: WhenStale::FailClosed {
                probe_node: node.to_owned(),
            },
        };
        let (sender, mut listing) = watch::channel(Listing::default());
        let latest = listing.clone();
        let until_gone = listing.wait_for(|listing| {
            let is_gone = listing.failure == Some(Failure::NotInstalled);
            // It may only have moved to another version, so what was found stands for now.
            if !is_gone && *listing != Listing::default() {
                report(findings(kind, listing));
            }
            is_gone
        });
        let until_unlisted = served.wait_for(|served| {
            matches!(served, Some(Ok(versions)) if !versions.contains_key(&kind))
                && matches!(latest.borrow().failure, Some(Failure::Forbidden(_)))
        });
        tokio::select! {
            () = follower.run(client.clone(), sender) => {}
            () = async { drop(until_gone.await) } => {}
            () = async { drop(until_unlisted.await) } => {}
        }
        by_kind.send_modify(|all| _ = all.entry(kind).or_default());
        served.mark_unchanged();
    }
}

fn findings(kind: PolicyKind, listing: &Listing<Namespaces>) -> Vec<OtherPolicy> {
    if let (None, Some(failure)) = (&listing.items, &listing.failure) {
        return vec![OtherPolicy::Unreadable(kind, failure.clone())];
    }
    let covered = BTreeSet::from_iter(listing.values().flatten());
    let covers = |namespace: &String| OtherPolicy::Covers(kind, namespace.clone());
    covered.into_iter().map(covers).collect()
}

fn covered_namespaces(policy: &DynamicObject) -> Namespaces {
    let own = policy.namespace().map(|namespace| [namespace].into());
    let named = || named_namespaces(&policy.data["spec"]["subject"]);
    (own.or_else(named)).unwrap_or_else(|| [ALL_NAMESPACES.to_owned()].into())
}

/// A selector's terms must all hold, so one that names namespaces bounds the whole.
fn named_namespaces(subject: &Value) -> Option<Namespaces> {
    let fields = subject.as_object().filter(|fields| fields.len() == 1)?;
    let selector = (fields.get("namespaces")).unwrap_or(&subject["pods"]["namespaceSelector"]);
    if let Some(name) = selector["matchLabels"][NAME_LABEL].as_str() {
        return Some([name.to_owned()].into());
    }
    let mut terms = selector["matchExpressions"].as_array()?.iter();
    let term = terms.find(|term| term["key"] == NAME_LABEL && term["operator"] == "In")?;
    let names: Namespaces = serde_json::from_value(term["values"].clone()).ok()?;
    Some(names).filter(|names| !names.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn m10_a_subject_is_narrowed_only_by_the_names_of_namespaces() {
        let shop = json!({ "matchLabels": { NAME_LABEL: "shop", "team": "a" } });
        let term = |operator: &str, values: &[&str]| {
            let term = json!({ "key": NAME_LABEL, "operator": operator, "values": values });
            json!({ "namespaces": { "matchExpressions": [term] } })
        };
        for (subject, expected) in [
            (json!({ "namespaces": shop }), "shop"),
            (json!({ "pods": { "namespaceSelector": shop } }), "shop"),
            (term("In", &["shop", "bank"]), "bank shop"),
            (term("NotIn", &["shop"]), "*"),
            (term("In", &[]), "*"),
            (json!({ "namespaces": {} }), "*"),
            (
                json!({ "namespaces": { "matchLabels": { "a": "b" } } }),
                "*",
            ),
            (json!({ "pods": { "podSelector": shop } }), "*"),
            (json!({ "namespaces": shop, "nodes": {} }), "*"),
            (json!("nonsense"), "*"),
            (Value::Null, "*"),
        ] {
            let policy = json!({ "metadata": { "name": "p" }, "spec": { "subject": subject } });
            let covered = covered_namespaces(&serde_json::from_value(policy).unwrap());
            assert_eq!(Vec::from_iter(covered).join(" "), expected, "{subject}");
        }
    }
}
