//! Follows what policy needs. A cluster with no policy costs no watch here, and other nodes' pods are
//! followed only where a rule of this node can match them.

pub mod manifests;
pub mod objects;
pub mod snapshot;
pub mod spec;

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::api::DynamicObject;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use self::objects::{NamespaceObject, NodeObject, Object, PodObject};
use super::api::dynamic;
use super::follow::Follower;
use crate::model::cluster::{Cluster, Listing};
use crate::model::other_policy::{OtherPolicy, PolicyKind};
use crate::model::policy::sources::{Scope, Scopes, Sources};
use crate::model::policy::{Holder, Policy};

/// The first that the cluster serves counts.
const CLUSTER_POLICY_VERSIONS: [&str; 2] = ["v1beta1", "v1alpha2"];

fn network_policies(client: &Client) -> Vec<Api<DynamicObject>> {
    vec![dynamic(client, "networking.k8s.io/v1", "networkpolicies")]
}

fn cluster_policies(client: &Client) -> Vec<Api<DynamicObject>> {
    let (group, plural) = (
        PolicyKind::Cluster.groups()[0],
        PolicyKind::Cluster.plural(),
    );
    (CLUSTER_POLICY_VERSIONS.map(|version| dynamic(client, &format!("{group}/{version}"), plural)))
        .into()
}

fn policy(object: DynamicObject) -> Arc<Policy> {
    let (name, spec) = (object.name_any(), &object.data["spec"]);
    Arc::new(match object.namespace() {
        Some(namespace) => spec::network_policy(&namespace, &name, spec),
        None => spec::cluster_policy(&name, spec),
    })
}

/// The namespaces that the two kinds cover, and whether there may be a ClusterNetworkPolicy.
fn covered(policies: &Listing<String>) -> (Listing<()>, bool) {
    let of_others = Vec::from_iter(OtherPolicy::all_in(policies));
    let may_be_ours = |it: &&OtherPolicy| it.kind().is_none_or(|kind| kind == PolicyKind::Cluster);
    let of_cluster = of_others.iter().filter(may_be_ours);
    let namespaced = policies.iter().filter_map(|(key, namespace)| {
        (key.strip_prefix(namespace.as_str())?.starts_with('/')).then_some(namespace.as_str())
    });
    let mut all = Vec::from_iter(namespaced.chain(of_cluster.clone().map(OtherPolicy::namespace)));
    all.dedup();
    let listing = Listing {
        items: (policies.items.as_ref())
            .map(|_| all.into_iter().map(|it| (it.into(), ())).collect()),
        failure: policies.failure.clone(),
    };
    (listing, of_cluster.count() > 0)
}

/// Never returns.
pub async fn follow(
    client: Client,
    node: String,
    mut cluster: watch::Receiver<Cluster>,
    sources: watch::Sender<Sources>,
    mut wanted: watch::Receiver<Scopes>,
) {
    let (mut watches, mut scopes) = (
        FuturesUnordered::new(),
        BTreeMap::<Scope, AbortHandle>::new(),
    );
    let (mut is_following, mut follows_cluster_policies) = (false, false);
    watches.push(pending().boxed());
    loop {
        let (now, has_cluster_policy) = covered(&cluster.borrow_and_update().policies);
        if !is_following && now.iter().next().is_some() {
            is_following = true;
            watches.push(follow_own(client.clone(), node.clone(), sources.clone()).boxed());
        }
        let starts = has_cluster_policy && !follows_cluster_policies;
        follows_cluster_policies |= starts;
        if starts {
            let place = place(|all| &mut all.cluster_policies);
            let follower = Follower::keeping(cluster_policies, |it| Some(policy(it)), place);
            watches.push(follower.run(client.clone(), sources.clone()).boxed());
        }
        let wanted_now = wanted.borrow_and_update().clone();
        for (_, watch) in scopes.extract_if(.., |scope, _| !wanted_now.contains(scope)) {
            watch.abort();
        }
        sources.send_if_modified(|all| {
            // The kind may not even be installed.
            if starts || !follows_cluster_policies {
                all.cluster_policies.items = (!starts).then(BTreeMap::new);
            }
            let before = all.peers.len();
            all.peers.retain(|scope, _| wanted_now.contains(scope));
            (std::mem::replace(&mut all.covered, now) != all.covered)
                || starts
                || before != all.peers.len()
        });
        for scope in wanted_now {
            scopes.entry(scope).or_insert_with_key(|scope| {
                let follow =
                    follow_peers(client.clone(), node.clone(), scope.clone(), sources.clone());
                let (watch, handle) = abortable(follow);
                watches.push(watch.map(drop).boxed());
                handle
            });
        }
        tokio::select! {
            Ok(()) = cluster.changed() => {}
            Ok(()) = wanted.changed() => {}
            _ = watches.next() => {}
        }
    }
}

/// Tells the compiler that the result borrows from the argument.
fn place<T, F: Fn(&mut Sources) -> &mut Listing<T>>(place: F) -> F {
    place
}

async fn follow_own(client: Client, node: String, sources: watch::Sender<Sources>) {
    let policies = Follower::keeping(
        network_policies,
        |it| Some(policy(it)),
        |all: &mut Sources| &mut all.policies,
    );
    let namespaces = Follower::keeping(
        |client| vec![Api::all(client.clone())],
        |namespace: NamespaceObject| Some(Arc::new(namespace.labels())),
        |all: &mut Sources| &mut all.namespaces,
    );
    let mut pods = Follower::keeping(
        |client| vec![Api::all(client.clone())],
        |pod: PodObject| pod.object.holder.map(Arc::new),
        |all: &mut Sources| &mut all.local_pods,
    );
    pods.field_selector = Some(format!("spec.nodeName={node}"));
    tokio::join!(
        policies.run(client.clone(), sources.clone()),
        namespaces.run(client.clone(), sources.clone()),
        pods.run(client, sources),
    );
}

async fn follow_peers(client: Client, node: String, scope: Scope, sources: watch::Sender<Sources>) {
    let own = scope.clone();
    let place = place(move |all| all.peers.entry(own.clone()).or_default());
    let read = move |object: Object| {
        let is_remote = |holder: &Holder| object.node != node && !holder.addresses.is_empty();
        object.holder.clone().filter(is_remote).map(Arc::new)
    };
    if scope == Scope::Nodes {
        let apis = |client: &Client| vec![Api::all(client.clone())];
        let follower = Follower::keeping(apis, move |it: NodeObject| read(it.object), place);
        return follower.run(client, sources).await;
    }
    let apis = move |client: &Client| match &scope {
        Scope::Namespace(name) => vec![Api::namespaced(client.clone(), name)],
        _ => vec![Api::all(client.clone())],
    };
    let follower = Follower::keeping(apis, move |it: PodObject| read(it.object), place);
    follower.run(client, sources).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::cluster::Failure;

    #[test]
    fn a_server_that_does_not_name_its_kinds_may_have_a_policy_for_every_namespace() {
        let refusal = || Failure::Forbidden("403".into());
        for (other, is_ours) in [
            (OtherPolicy::Undiscovered(refusal()), true),
            (
                OtherPolicy::Unreadable(PolicyKind::Cluster, refusal()),
                true,
            ),
            (
                OtherPolicy::Unreadable(PolicyKind::ALL[1], refusal()),
                false,
            ),
        ] {
            let mut policies = Listing::empty();
            OtherPolicy::replace_all(&mut policies, &[other]);
            let (namespaces, follows) = covered(&policies);
            assert_eq!(
                (namespaces.iter().any(|(it, ())| it == "*"), follows),
                (is_ours, is_ours)
            );
        }
    }
}
