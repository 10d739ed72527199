//! Asks an agent that runs as a plain process, and so has no pod to run a command in.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use overlay_agent::desk::mailbox::{
    self, ARGUMENTS, FAILURE, NODE, OUTPUT, QUESTION, SIGN, SIGN_PREFIX,
};
use overlay_agent::source::api::NAMESPACE;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::api::{self, Connection, timely};
use crate::exec;

const PAUSE: Duration = Duration::from_millis(200);
/// Longer than any `--timeout`.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_mins(61);

/// The nodes whose agents can be asked this way. For one who may not list them, there are none.
pub async fn nodes(connection: &Connection) -> BTreeSet<String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/configmaps");
    let signs = ListParams::default().labels(&format!("{}={}", SIGN.0, SIGN.1));
    let table = connection.table(&path, &signs).await.ok();
    let names = table.iter().flat_map(|table| table.columns(["Name"]));
    (names.filter_map(|[name]| Some(name.strip_prefix(SIGN_PREFIX)?.into()))).collect()
}

/// Deletes the questions of runs that were interrupted. Their answers go with them.
pub async fn tidy(connection: &Connection) {
    let maps = connection.within::<ConfigMap>(NAMESPACE);
    let questions = timely(maps.list_metadata(&ListParams::default().labels(QUESTION))).await;
    for question in questions.iter().flatten() {
        let age = (question.creation_timestamp()).map(|at| Timestamp::now().duration_since(at.0));
        if age > Some(ABANDONED_AFTER) {
            remove(&maps, &question.name_any()).await;
        }
    }
}

/// `None` if no answer came in time.
pub async fn ask<T: DeserializeOwned>(
    connection: &Connection,
    node: &str,
    arguments: &[&str],
    patience: Duration,
) -> Option<Result<T>> {
    let maps = connection.within::<ConfigMap>(NAMESPACE);
    let fields = [
        (NODE.into(), node.into()),
        (ARGUMENTS.into(), serde_json::json!(arguments).to_string()),
    ];
    let question = ConfigMap {
        metadata: ObjectMeta {
            generate_name: Some("overlay-question-".into()),
            labels: Some([(QUESTION.into(), mailbox::addressee(node).into())].into()),
            ..ObjectMeta::default()
        },
        data: Some(fields.into()),
        ..ConfigMap::default()
    };
    let name = match timely(maps.create(&PostParams::default(), &question)).await {
        Ok(question) => question.name_any(),
        // As text, since a refusal here says nothing of the agents that have pods.
        Err(error) => return Some(Err(anyhow!(api::describe(&error)))),
    };
    let answer = timeout(patience, wait_for(&maps, &mailbox::answer_to(&name))).await;
    remove(&maps, &name).await;
    answer.ok()
}

async fn wait_for<T: DeserializeOwned>(maps: &Api<ConfigMap>, name: &str) -> Result<T> {
    let mut fields = loop {
        sleep(PAUSE).await;
        if let Some(answer) = maps.get_opt(name).await? {
            break answer.data.unwrap_or_default();
        }
    };
    let output = fields.remove(OUTPUT);
    exec::parse((output.with_context(|| fields.remove(FAILURE).unwrap_or_default()))?.as_bytes())
}

async fn remove(maps: &Api<ConfigMap>, question: &str) {
    for name in [&mailbox::answer_to(question), question] {
        // What stays is tidied by a later run.
        let _ = timely(maps.delete(name, &DeleteParams::default())).await;
    }
}
