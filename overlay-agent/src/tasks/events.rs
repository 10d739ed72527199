//! Warning Events about Nodes.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::model::node::Node;
use crate::model::problem::Problem;

const COMPONENT: &str = "overlay-agent";

/// `reporter` is this node. Of Events with one `name`, only the first is created.
pub async fn create(
    client: &Client,
    reporter: &str,
    about: &Node,
    problem: &Problem,
    name: Option<String>,
) -> Result<()> {
    let (now, is_named) = (Some(Time(Timestamp::now())), name.is_some());
    let event = Event {
        metadata: ObjectMeta {
            generate_name: (!is_named).then(|| format!("{}-overlay-", about.name)),
            name,
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(about.name.clone()),
            uid: Some(about.uid.clone()),
            ..ObjectReference::default()
        },
        type_: Some("Warning".into()),
        reason: Some(problem.code.clone()),
        message: Some(problem.to_string()),
        source: Some(EventSource {
            component: Some(COMPONENT.into()),
            host: Some(reporter.to_owned()),
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    // Events of cluster-wide objects live in the default namespace.
    let events = Api::<Event>::namespaced(client.clone(), "default");
    match events.create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.code == 409 && is_named => Ok(()),
        created => {
            (created.map(drop)).context("cannot create an Event (the agent needs create on events)")
        }
    }
}
