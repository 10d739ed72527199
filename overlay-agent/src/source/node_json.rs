//! The parts of a Node object that overlay reads. The rest, such as a long list of images, is
//! skipped without being held in memory.

use std::collections::BTreeMap;

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Deserializer};

use crate::model::annotations::Annotations;
use crate::model::limits::{ADDRESSES_PER_NODE, NAME};
use crate::model::node::{Node, OVERLAY_IS_UP};
use crate::model::text::{clip_note, clipped};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Object")]
pub struct NodeObject {
    /// Only the name and resource version, for the watcher.
    meta: ObjectMeta,
    pub node: Node,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Text,
    uid: Option<Text>,
    resource_version: Option<Text>,
    creation_timestamp: Option<Text>,
    annotations: Option<BTreeMap<String, Text>>,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
struct Labels {
    #[serde(rename = "kubernetes.io/os")]
    os: Option<Text>,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Text>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<Text>>,
}

#[derive(Default, Deserialize)]
struct Status {
    addresses: Option<Vec<Address>>,
    conditions: Option<Vec<Condition>>,
}

#[derive(Deserialize)]
struct Address {
    r#type: Option<Text>,
    address: Option<Text>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: Option<Text>,
    status: Option<Text>,
    reason: Option<Text>,
}

/// A string, or in hand-written YAML a number or boolean that was meant as one.
#[derive(Default)]
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            serde_json::Value::Null => String::new(),
            other => other.to_string(),
        }))
    }
}

fn text(field: Option<Text>) -> String {
    clipped(&field.unwrap_or_default().0, NAME)
}

/// With no spare capacity, since thousands of Nodes are held.
fn bounded_list<'a>(mut texts: impl Iterator<Item = &'a Text>) -> Vec<String> {
    let kept = texts.by_ref().take(ADDRESSES_PER_NODE);
    let mut list = Vec::from_iter(kept.map(|Text(text)| clipped(text, NAME)));
    list.extend((texts.next()).map(|_| clip_note("", format!("{ADDRESSES_PER_NODE} entries"))));
    list.shrink_to_fit();
    list
}

fn is(field: &Option<Text>, expected: &str) -> bool {
    field
        .as_ref()
        .is_some_and(|Text(text)| text.trim().eq_ignore_ascii_case(expected))
}

impl From<Object> for NodeObject {
    fn from(
        Object {
            metadata,
            spec,
            status,
        }: Object,
    ) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let mut pod_cidrs = spec.pod_cidrs.unwrap_or_default();
        if pod_cidrs.is_empty() {
            pod_cidrs.extend(spec.pod_cidr);
        }
        let addresses = |kind| {
            let all = status.addresses.iter().flatten();
            let texts = all
                .filter(|entry| is(&entry.r#type, kind))
                .filter_map(|entry| entry.address.as_ref());
            bounded_list(texts)
        };
        let annotations = metadata.annotations.unwrap_or_default();
        let node = Node {
            name: clipped(metadata.name.0.trim(), NAME),
            uid: text(metadata.uid),
            created: text(metadata.creation_timestamp),
            pod_cidrs: bounded_list(
                pod_cidrs
                    .iter()
                    .filter(|Text(cidr)| !cidr.trim().is_empty()),
            ),
            internal_ips: addresses("InternalIP"),
            external_ips: addresses("ExternalIP"),
            annotations: Annotations::select(|key| annotations.get(key).map(|Text(value)| value)),
            is_windows: metadata
                .labels
                .is_some_and(|labels| is(&labels.os, "windows")),
            runs_overlay: status.conditions.iter().flatten().any(|entry| {
                is(&entry.r#type, "NetworkUnavailable")
                    && is(&entry.status, "False")
                    && is(&entry.reason, OVERLAY_IS_UP)
            }),
        };
        let meta = ObjectMeta {
            name: Some(node.name.clone()),
            resource_version: metadata.resource_version.map(|Text(version)| version),
            ..ObjectMeta::default()
        };
        Self { meta, node }
    }
}

super::slim::resource!(NodeObject: ClusterResourceScope, "", "Node", "nodes");
