//! Reads policies and pods from manifests, or from a saved `kubectl get`, however they were saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::objects::Object;
use super::snapshot::Snapshot;
use super::spec;
use crate::input;
use crate::model::limits::{DEPTH, MANIFESTS, NAME};
use crate::model::policy::Policy;
use crate::model::policy::labels::Labels;
use crate::model::text::clipped;
use crate::source::{text_file, yaml};

/// kubectl prints nothing until it has fetched everything.
const PATIENCE: Duration = Duration::from_secs(600);
const CORE: [&str; 4] = ["Pod", "Node", "Namespace", "Service"];
/// The kinds whose template stands for a pod with their own name.
const WORKLOADS: [&str; 6] = [
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "Job",
    "CronJob",
];

pub struct Manifests {
    pub snapshot: Snapshot,
    /// One for each object that was skipped.
    pub warnings: Vec<String>,
    policies: BTreeMap<String, Arc<Policy>>,
    /// For objects that name none.
    namespace: String,
    room: usize,
}

impl Manifests {
    /// A path may be a directory, or `-` for standard input. Of two objects with one name the later
    /// counts, as with `kubectl apply`.
    pub fn read(paths: &[PathBuf], namespace: &str) -> Result<Self> {
        let mut all = Self {
            snapshot: Snapshot::default(),
            warnings: Vec::new(),
            policies: BTreeMap::new(),
            namespace: namespace.into(),
            room: MANIFESTS.0,
        };
        for path in paths {
            let path = if path == Path::new("-") {
                Path::new("/dev/stdin")
            } else {
                path
            };
            all.add_path(path, 0)?;
        }
        all.snapshot.policies = all.policies.values().cloned().collect();
        Ok(all)
    }

    fn add_path(&mut self, path: &Path, depth: usize) -> Result<()> {
        let shown = path.display();
        if !path.is_dir() {
            let fix = "give manifests, or the output of `kubectl get -A -o yaml namespaces,pods,networkpolicies`";
            let added = self.add_file(path);
            return added.map_err(|error| anyhow::anyhow!("cannot use {shown}: {error:#}; {fix}"));
        }
        ensure!(
            depth < DEPTH,
            "{shown} nests deeper than the limit of {DEPTH} levels"
        );
        let entries = fs::read_dir(path).with_context(|| format!("cannot read {shown}"))?;
        let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
        paths.sort();
        let is_wanted = |path: &&PathBuf| {
            let is_hidden = path
                .file_name()
                .is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
            let is = |kind| {
                path.extension()
                    .is_some_and(|it| it.eq_ignore_ascii_case(kind))
            };
            !is_hidden
                && (path.is_dir() && !path.is_symlink()
                    || ["yaml", "yml", "json"].into_iter().any(is))
        };
        paths
            .iter()
            .filter(is_wanted)
            .try_for_each(|path| self.add_path(path, depth + 1))
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let bytes = input::read_file_or_pipe(path, MANIFESTS, PATIENCE)?;
        self.room = (self.room.checked_sub(bytes.len())).with_context(|| {
            format!("the files are together larger than the limit of {MANIFESTS}")
        })?;
        let text = text_file::decode(bytes)?;
        // YAML takes JSON too, but not several values in a row, and it is slower.
        let json = serde_json::Deserializer::from_str(&text)
            .into_iter()
            .collect::<Result<Vec<Value>, _>>();
        let documents = json.or_else(|_| yaml::documents(&text, "YAML or JSON"))?;
        for (number, document) in (1..).zip(documents) {
            match document {
                Value::Null => {}
                Value::Array(items) => items.into_iter().for_each(|it| self.add(it, None, path)),
                Value::Object(_) => self.add(document, None, path),
                _ => bail!("document {number} is plain text, and no Kubernetes object"),
            }
        }
        Ok(())
    }

    /// The API's own lists give the kind of their items once.
    fn add(&mut self, mut object: Value, listed_as: Option<&str>, path: &Path) {
        let kind = object["kind"]
            .as_str()
            .or(listed_as)
            .unwrap_or_default()
            .to_owned();
        if let (Some(kind), Some(items)) = (
            kind.strip_suffix("List"),
            object.get_mut("items").and_then(Value::as_array_mut),
        ) {
            return items
                .drain(..)
                .for_each(|item| self.add(item, Some(kind), path));
        }
        let name = clipped(
            object["metadata"]["name"].as_str().unwrap_or_default(),
            NAME,
        );
        if let Err(error) = self.add_object(&kind, object) {
            (self.warnings).push(format!(
                "{kind} {name:?} in {} is skipped: {error:#}",
                path.display()
            ));
        }
    }

    fn add_object(&mut self, kind: &str, mut object: Value) -> Result<()> {
        let version = object["apiVersion"].as_str().unwrap_or_default().to_owned();
        let is_policy = kind.ends_with("NetworkPolicy");
        let is_read = CORE.contains(&kind) && ["", "v1"].contains(&&*version);
        ensure!(!kind.is_empty(), "it has no kind");
        if !(is_policy || is_read || WORKLOADS.contains(&kind)) {
            let letters = kind.trim_matches(|it: char| !it.is_alphanumeric());
            let known = CORE
                .iter()
                .chain(&WORKLOADS)
                .chain(&["NetworkPolicy", "ClusterNetworkPolicy"]);
            if let Some(meant) = known
                .into_iter()
                .find(|it| **it != kind && it.eq_ignore_ascii_case(letters))
            {
                bail!("write its kind as {meant}");
            }
            ensure!(kind.is_ascii(), "its kind has letters that are not ASCII");
            return Ok(());
        }
        let name = object["metadata"]["name"]
            .as_str()
            .context("its name is missing, or needs quotes")?
            .to_owned();
        let namespace = match &object["metadata"]["namespace"] {
            Value::Null => self.namespace.clone(),
            Value::String(name) if name.is_empty() => self.namespace.clone(),
            other => other
                .as_str()
                .context("its namespace needs quotes")?
                .to_owned(),
        };
        let (key, spec) = (format!("{namespace}/{name}"), &object["spec"]);
        let group = version.split('/').next().unwrap_or_default();
        let policy = match (kind, group) {
            ("NetworkPolicy", "networking.k8s.io" | "") => {
                spec::network_policy(&namespace, &name, spec)
            }
            ("ClusterNetworkPolicy", "policy.networking.k8s.io" | "") => {
                spec::cluster_policy(&name, spec)
            }
            _ if is_policy => bail!("overlay does not enforce that kind of {version}"),
            ("Service", _) => {
                self.snapshot
                    .services
                    .insert(key, serde_json::from_value(object)?);
                return Ok(());
            }
            _ => {
                if WORKLOADS.contains(&kind) {
                    let job = &spec["jobTemplate"]["spec"];
                    let template = &if job.is_null() { spec } else { job }["template"];
                    object = json!({"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]});
                }
                object["metadata"]["namespace"] = (kind != "Node").then_some(namespace).into();
                let read: Object = serde_json::from_value(object)?;
                match kind {
                    "Node" => _ = self.snapshot.nodes.insert(name, read),
                    "Namespace" => {
                        let own = read.holder.unwrap_or_default().labels;
                        let labels = Labels::of_namespace(&name, own.iter());
                        self.snapshot.namespaces.insert(name, labels.into());
                    }
                    "Pod" => _ = self.snapshot.pods.insert(key, read),
                    _ => _ = self.snapshot.pods.entry(key).or_insert(read),
                }
                return Ok(());
            }
        };
        self.policies.insert(policy.to_string(), policy.into());
        Ok(())
    }
}
