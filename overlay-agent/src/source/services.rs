//! Follows what kube-proxy follows: Services, EndpointSlices and this Node's zone.

use std::sync::Arc;

use futures::FutureExt;
use kube::api::DynamicObject;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use super::api::{Task, dynamic};
use super::follow::{Follower, WhenStale};
use super::kube_proxy;
use super::service_json::{ServiceObject, SliceObject};
use crate::model::services::Sources;

/// Futures that keep `sources` current while they run.
pub fn watches(client: &Client, node: &str, sources: &watch::Sender<Sources>) -> Vec<Task> {
    let services = Follower {
        apis: Box::new(|client| vec![Api::all(client.clone())]),
        field_selector: None,
        label_selector: Some("!service.kubernetes.io/service-proxy-name"),
        read: Box::new(|object: ServiceObject| object.read().map(Arc::new)),
        listing: Box::new(|sources: &mut Sources| &mut sources.services),
        when_stale: WhenStale::Keep,
    };
    let own_name = node.to_owned();
    let slices = Follower {
        apis: Box::new(|client| vec![Api::all(client.clone())]),
        field_selector: None,
        label_selector: Some("!service.kubernetes.io/headless"),
        read: Box::new(move |object: SliceObject| object.read(&own_name).map(Arc::new)),
        listing: Box::new(|sources: &mut Sources| &mut sources.slices),
        when_stale: WhenStale::Keep,
    };
    let zone = Follower {
        apis: Box::new(|client| vec![dynamic(client, "v1", "nodes")]),
        field_selector: Some(format!("metadata.name={node}")),
        label_selector: None,
        read: Box::new(|node: DynamicObject| {
            node.labels().get("topology.kubernetes.io/zone").cloned()
        }),
        listing: Box::new(|sources: &mut Sources| &mut sources.zone),
        when_stale: WhenStale::Keep,
    };
    let mut listed = sources.subscribe();
    let (client, sources) = (|| client.clone(), || sources.clone());
    let zone = zone.run(client(), sources());
    let zone = async move {
        // Of no use to an agent that may not read Services.
        let _ = listed
            .wait_for(|all| all.services.items.is_some())
            .await
            .map(drop);
        zone.await;
    };
    [
        ("watch services", services.run(client(), sources()).boxed()),
        (
            "watch endpointslices",
            slices.run(client(), sources()).boxed(),
        ),
        ("watch this Node's zone", zone.boxed()),
        (
            "kube-proxy's settings",
            kube_proxy::follow(client(), sources()).boxed(),
        ),
    ]
    .map(|(name, task)| (name.to_owned(), task))
    .into()
}
