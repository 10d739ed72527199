//! `kubectl overlay bundle`. It reads no Secret, no kubeconfig and no file of a node.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Event};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use overlay_agent::desk::render::View;
use overlay_agent::model::subnet::counted;
use overlay_agent::source::api::NAMESPACE;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::{self, timely};
use crate::fleet::{Fleet, Scope};
use crate::screen::{self, Judged, some};
use crate::{doctor, plan, status, subnets};

const MOST_ASKED: usize = 20;
const VIEWS: [&str; 5] = ["status", "peers", "pods", "services", "drops"];
const LOG_LINES: i64 = 5000;
const MOST_OBJECTS: u32 = 5000;
const LEFT_OUT: &str = "(left out)";

#[derive(Args)]
pub struct Options {
    /// The file to write [default: overlay-bundle-TIME.tar.gz]
    file: Option<PathBuf>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Serialize)]
pub struct Receipt {
    file: PathBuf,
    /// Those whose details and logs it has.
    nodes: Vec<String>,
    all_nodes: usize,
    /// What could not be read, and why.
    missing: Vec<String>,
}

#[derive(Default)]
struct Contents {
    files: Vec<(String, Vec<u8>)>,
    missing: Vec<String>,
}

impl Contents {
    /// A broken cluster is what a bundle is for, so one failure stops nothing.
    fn add(&mut self, name: &str, bytes: Result<impl Into<Vec<u8>>>) {
        match bytes {
            Ok(bytes) => self.files.push((name.into(), bytes.into())),
            Err(error) => self
                .missing
                .push(format!("{name}: {}", api::describe(&error))),
        }
    }

    fn add_json(&mut self, name: &str, value: Result<impl Serialize>) {
        self.add(
            &format!("{name}.json"),
            value.and_then(|it| Ok(serde_json::to_vec_pretty(&it)?)),
        );
    }

    fn add_view(&mut self, name: &str, view: Result<impl View>) {
        self.files.extend(
            view.iter()
                .map(|it| (format!("{name}.txt"), it.text().into())),
        );
        self.add_json(name, view);
    }

    fn pack(&self, file: File) -> Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        for (name, bytes) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            archive.append_data(&mut header, format!("overlay-bundle/{name}"), &bytes[..])?;
        }
        archive.into_inner()?.finish()?;
        Ok(())
    }
}

pub async fn write(fleet: &Fleet, Options { file, scope }: &Options) -> Result<Receipt> {
    let usual = || {
        format!(
            "overlay-bundle-{}.tar.gz",
            Timestamp::now().strftime("%Y%m%d-%H%M%S")
        )
        .into()
    };
    let path: PathBuf = file.clone().unwrap_or_else(usual);
    let unwritable = || format!("cannot write {}; name another file", path.display());
    anyhow::ensure!(
        !path.exists(),
        "{} exists; name another file",
        path.display()
    );
    let members = fleet.select(&scope.node)?;
    let mut contents = Contents::default();
    contents.add_view("status", Ok(status::read(fleet, scope).await?));
    contents.add_view("doctor", doctor::examine(fleet, scope).await);
    add_objects(fleet, &mut contents).await;

    let mut chosen = scope.sample(&members, MOST_ASKED);
    screen::note(&format!(
        "Collecting the details of {}.",
        counted(chosen.len() as u128, "node")
    ));
    for view in VIEWS {
        for (member, answer) in fleet
            .ask_each::<Value>(&chosen, &[view], scope.patience(30))
            .await?
        {
            contents.add_json(
                &format!("nodes/{}/{view}", member.name),
                answer.map_err(anyhow::Error::msg),
            );
        }
    }
    chosen.extend(
        members
            .iter()
            .filter(|it| it.pod.is_some() && !it.can_be_asked())
            .take(MOST_ASKED),
    );
    for batch in chosen.chunks(MOST_ASKED) {
        let logs = batch
            .iter()
            .filter_map(|it| Some((&it.name, it.pod.as_ref()?)))
            .map(async |(node, pod)| {
                (
                    node,
                    tokio::join!(
                        fleet.log(pod, LOG_LINES, false),
                        fleet.log(pod, LOG_LINES, true)
                    ),
                )
            });
        for (node, (current, previous)) in join_all(logs).await {
            contents.add(&format!("nodes/{node}/agent.log"), current);
            // Most agents have never restarted.
            contents
                .files
                .extend(previous.map(|it| (format!("nodes/{node}/previous.log"), it.into())));
        }
    }
    contents.add_json("missing", Ok(contents.missing.clone()));
    let file = File::create_new(&path).with_context(unwritable)?;
    contents
        .pack(file)
        .inspect_err(|_| drop(fs::remove_file(&path)))
        .with_context(unwritable)?;
    Ok(Receipt {
        file: path,
        nodes: chosen.iter().map(|it| it.name.clone()).collect(),
        all_nodes: members.len(),
        missing: contents.missing,
    })
}

async fn add_objects(fleet: &Fleet, contents: &mut Contents) {
    let (connection, client) = (&fleet.connection, &fleet.connection.client);
    let server = timely(client.apiserver_version()).await;
    contents.add_json(
        "versions",
        server
            .map(|it| json!({ "plugin": env!("CARGO_PKG_VERSION"), "kubernetes": it.git_version })),
    );
    contents.add_json(
        "daemonset",
        fleet
            .daemon_set
            .as_ref()
            .map(without_credentials)
            .context("there is none"),
    );
    let columns = [
        "Name",
        "Status",
        "Version",
        "Internal-IP",
        "OS-Image",
        "Kernel-Version",
        "Container-Runtime",
    ];
    let nodes = connection
        .table("/api/v1/nodes", &ListParams::default())
        .await;
    contents.add(
        "nodes.txt",
        nodes.map(|it| {
            Vec::from_iter(it.columns(columns).map(|row| row.join("  ") + "\n")).concat()
        }),
    );
    contents.add_view(
        "subnets",
        subnets::read(connection, &subnets::Options { all: true }).await,
    );
    // Only the fields and annotations that the agents read.
    contents.add_json(
        "cluster",
        plan::survey(connection)
            .await
            .map(|(survey, _)| survey.cluster),
    );

    let maps = api::list(&connection.within::<ConfigMap>(NAMESPACE), "").await;
    let ours = |it: &ConfigMap| ["overlay", "overlay-network-policy"].contains(&&*it.name_any());
    contents.add_json(
        "configmaps",
        maps.map(|all| {
            Vec::from_iter(
                all.into_iter()
                    .filter(ours)
                    .map(|it| json!({ "name": it.name_any(), "data": it.data })),
            )
        }),
    );
    let bounded = ListParams::default().limit(MOST_OBJECTS);
    let policies = timely(Api::<NetworkPolicy>::all(client.clone()).list(&bounded)).await;
    let brief = |it: NetworkPolicy| json!({ "namespace": it.namespace(), "name": it.name_any(), "spec": it.spec });
    contents.add_json(
        "networkpolicies",
        policies.map(|all| Vec::from_iter(all.into_iter().map(brief))),
    );
    for (name, namespace, fields) in [
        ("node-events", "default", "source=overlay-agent"),
        ("pod-events", NAMESPACE, ""),
    ] {
        let events = timely(
            connection
                .within::<Event>(namespace)
                .list(&bounded.clone().fields(fields)),
        )
        .await;
        let brief = |it: Event| json!({ "object": it.involved_object.name, "time": it.last_timestamp, "reason": it.reason, "message": it.message });
        contents.add_json(
            name,
            events.map(|all| Vec::from_iter(all.into_iter().map(brief))),
        );
    }
}

/// People put credentials into annotations, variables, URLs and containers of their own.
fn without_credentials(daemon_set: &DaemonSet) -> Value {
    let clean = |text: &str| {
        if text.contains("://") && text.contains('@') {
            LEFT_OUT.to_owned()
        } else {
            text.into()
        }
    };
    let agent = api::agent_container(daemon_set)
        .cloned()
        .unwrap_or_default();
    let variables = agent.env.iter().flatten().map(|it| {
        let value = it
            .value
            .as_deref()
            .filter(|_| it.name.starts_with("OVERLAY_"));
        (
            it.name.clone(),
            Value::from(value.map_or(LEFT_OUT.into(), clean)),
        )
    });
    let pod = daemon_set
        .spec
        .as_ref()
        .and_then(|it| it.template.spec.as_ref());
    json!({
        "image": agent.image,
        "args": Vec::from_iter(agent.args.iter().flatten().map(|it| clean(it))),
        "env": serde_json::Map::from_iter(variables),
        "resources": agent.resources,
        "nodeSelector": pod.map(|it| &it.node_selector),
        "status": daemon_set.status,
    })
}

impl View for Receipt {
    fn text(&self) -> String {
        let mut lines = Vec::from_iter(
            self.missing
                .iter()
                .take(10)
                .map(|it| format!("Warning: it lacks {it}")),
        );
        lines.push(format!(
            "Wrote {}, with the details of {} of {}: {}.",
            self.file.display(),
            self.nodes.len(),
            counted(self.all_nodes as u128, "node"),
            some(&self.nodes, 3)
        ));
        lines.push(
            "It has names, addresses, policies and the agents' logs, and no token or private key."
                .into(),
        );
        lines.join("\n")
    }
}

impl Judged for Receipt {
    fn is_well(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemonset_keeps_overlays_settings_and_loses_what_may_be_secret() {
        let env = [
            ("OVERLAY_MTU", "9000"),
            ("HTTPS_PROXY", "hush"),
            ("OVERLAY_API_SERVER", "https://me:hush@api"),
        ];
        let agent = json!({ "name": "agent", "args": ["--api-server=https://me:hush@api"], "env": env.map(|(name, value)| json!({ "name": name, "value": value })) });
        let pod = json!({ "containers": [agent, { "name": "sidecar", "args": ["hush"] }] });
        let object = json!({ "metadata": { "annotations": { "a": "hush" } }, "spec": { "selector": {}, "template": { "spec": pod } } });
        let kept = without_credentials(&serde_json::from_value(object).unwrap());
        assert!(
            kept["env"]["OVERLAY_MTU"] == "9000" && !kept.to_string().contains("hush"),
            "{kept}"
        );
    }
}
